"""These rules build quantisation to and from integers, and products of quantised tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowexec.core.types.dtypes import Array, DType, is_float
from flowexec.formats.onnx.rules.convolution import CONVOLUTION_ATTRS, convolve, in_layout
from flowexec.formats.onnx.rules.operands import (
    Stored,
    along,
    axis_of,
    cast,
    count_to,
    is_all_zero,
    rank_of,
    reshaped,
    scalar,
    size,
    sizes,
    transposed,
    widened,
)
from flowexec.formats.onnx.rules.table import rule
from flowexec.formats.onnx.rules.windows import Windows, pad_spatial
from flowexec.formats.onnx.weights import Weight, read_dtype, tensor_of
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.selecting import where
from flowexec.kernels.math.magnitudes import clip

_NARROW_TYPES = "int2", "int4", "uint2", "uint4", "float4", "float6", "float8"


def _broadcastable(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Return a scale or a zero point in a shape that broadcasts against `x`."""
    if block_size:
        blocks = count_to(size(x, axis)) // block_size
        return add_node("GatherV2", parameter, blocks, axis)
    if parameter.shape.size == 1:
        return scalar(parameter)
    return along(parameter, axis_of(x, axis), rank_of(x))


def _saturated(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Round `x`, add the zero point, and clip the result to the range of `dtype`."""
    whole = widened(add_node("Round", x))
    limits = np.iinfo(dtype)
    if zero is not None:
        whole = whole + cast(zero, whole.dtype)
    return cast(clip(whole, limits.min, limits.max), dtype)


@rule("QuantizeLinear com.microsoft.QuantizeLinear", ignore="saturate")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Tensor:
    dtype = np.dtype("uint8") if zero is None else zero.dtype
    if output_dtype:
        dtype = read_dtype(output_dtype)
    working = scale.dtype if is_float(scale.dtype) else np.dtype("float32")
    if precision:
        working = read_dtype(precision)
    ratio = cast(x, working) / cast(_broadcastable(scale, x, axis, block_size), working)
    return _saturated(
        ratio, None if zero is None else _broadcastable(zero, x, axis, block_size), dtype
    )


def unpacked(x: Stored) -> Tensor:
    """Return `x` as a tensor. A weight of a narrow dtype that flowexec lacks becomes int8 or
    bfloat16.
    """

    def widen(array: Array) -> Array:
        return array.astype("int8" if "int" in array.dtype.name else "bfloat16")

    if isinstance(x, Weight) and x.dtype.name.startswith(_NARROW_TYPES):
        return x.arranged("unpacked", widen)
    return tensor_of(x)


@rule("DequantizeLinear com.microsoft.DequantizeLinear", stored=[0, 1, 2])
def dequantize(
    x: Stored,
    scale: Stored,
    zero: Stored | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    levels, factor = unpacked(x), unpacked(scale)
    y = cast(levels, "float32")
    if zero is not None and not is_all_zero(offset := unpacked(zero)):
        y = y - cast(_broadcastable(offset, levels, axis, block_size), "float32")
    y = y * cast(_broadcastable(factor, levels, axis, block_size), "float32")
    return cast(y, read_dtype(output_dtype) if output_dtype else factor.dtype)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> list[Tensor]:
    flat = add_node("Reshape", x, [-1])
    low = add_node("Minimum", add_node("Min", flat, 0), 0)
    high = add_node("Maximum", add_node("Max", flat, 0), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, np.dtype("uint8"))
    return [_saturated(x / scale, zero, zero.dtype), scale, zero]


def _by_row(parameter: Tensor) -> Tensor:
    """Return a scale or zero point of a product's left side, with a vector turned into a column."""
    has_rows = parameter.shape.rank == 1 and parameter.shape.size != 1
    return parameter[:, None] if has_rows else parameter


@rule("MatMulInteger")
def integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if b.shape.rank == 1:
        return integer_product(a, b[:, None], a_zero, b_zero)[..., 0]
    if a.shape.rank == 1:
        return integer_product(a[None], b, a_zero, b_zero)[..., 0, :]
    zeros = 0 if a_zero is None else _by_row(a_zero), 0 if b_zero is None else b_zero
    return add_node("fx.MatMulInteger", a, b, *zeros)


@rule("QLinearMatMul")
def _quantized_product(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    # A vector is a matrix until the end, so that the scales broadcast along the right axes.
    left, right = a[None] if a.shape.rank == 1 else a, b[:, None] if b.shape.rank == 1 else b
    factor = _by_row(widened(a_scale)) * widened(b_scale) / widened(scale)
    total = cast(integer_product(left, right, a_zero, b_zero), "float32")
    y = _saturated(total * factor, zero, zero.dtype)
    dropped = [axis for axis, x in ((-2, a), (-1, b)) if x.shape.rank == 1]
    return add_node("Squeeze", y, squeeze_dims=dropped) if dropped else y


@rule("ConvInteger", stored=[1], ignore="kernel_shape", passed_on=CONVOLUTION_ATTRS)
def _integer_convolution(
    x: Tensor,
    filters: Stored,
    x_zero: Tensor | None = None,
    filters_zero: Tensor | None = None,
    *,
    group: int = 1,
    **attrs: Any,
) -> Tensor:
    if group == 1 and filters.shape.is_static and rank_of(filters) in (3, 4):
        return _product_of_windows(x, filters, x_zero, filters_zero, **attrs)
    return _convolved_in_floats(x, tensor_of(filters), x_zero, filters_zero, group=group, **attrs)


def _product_of_windows(
    x: Tensor,
    filters: Stored,
    x_zero: Tensor | None,
    filters_zero: Tensor | None,
    *,
    auto_pad: str,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """Convolve by laying out each window as a row of bytes, and taking an integer matrix
    product.
    """
    count, *cells = sizes(filters)
    windows = Windows.of(cells[1:], strides, dilations, pads, auto_pad)
    zero = None if x_zero is None else scalar(x_zero)
    x = pad_spatial(x, windows.pads(x), zero)
    if is_line := len(windows.kernel) == 1:
        x, windows = add_node("ExpandDims", x, 2), windows.as_plane()
    steps = {"ksizes": windows.kernel, "strides": windows.strides, "rates": windows.dilations}
    attrs: dict[str, Any] = {name: [1, *values, 1] for name, values in steps.items()}
    rows = add_node("ExtractImagePatches", transposed(x, [0, 2, 3, 1]), padding="VALID", **attrs)
    matrix = reshaped(in_layout(filters, (1, 0)), [math.prod(cells), count])
    y = transposed(integer_product(rows, matrix, zero, filters_zero), [0, 3, 1, 2])
    return add_node("Squeeze", y, squeeze_dims=[2]) if is_line else y


def _convolved_in_floats(
    x: Tensor, filters: Tensor, x_zero: Tensor | None, filters_zero: Tensor | None, **attrs: Any
) -> Tensor:
    """Convolve integers in a float dtype that is wide enough for every sum to be exact."""
    terms = filters.shape[1:].size
    exact = "float32" if isinstance(terms, int) and terms * 255**2 <= 2**24 else "float64"

    def centred(y: Tensor, zero: Tensor | None) -> Tensor:
        return (
            cast(y, exact)
            if zero is None
            else cast(y, exact) - cast(_broadcastable(zero, y, 0), exact)
        )

    return cast(convolve(centred(x, x_zero), centred(filters, filters_zero), **attrs), "int32")


@rule("QLinearConv", stored=[3], ignore="kernel_shape", passed_on=CONVOLUTION_ATTRS)
def _quantized_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    filters: Stored,
    filters_scale: Tensor,
    filters_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    total = _integer_convolution(x, filters, x_zero, filters_zero, **attrs)
    if bias is not None:
        total = total + along(bias, 1, rank_of(total))
    factor = scalar(x_scale) * _broadcastable(filters_scale, total, 1) / scalar(scale)
    return _saturated(cast(total, "float32") * factor, scalar(zero), zero.dtype)
