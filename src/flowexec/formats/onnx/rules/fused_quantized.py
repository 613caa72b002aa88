"""These rules build the ops of com.microsoft that a quantiser substitutes for standard ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import UnimplementedError
from flowexec.formats.onnx.rules.fused import EPSILON, Table, embedded
from flowexec.formats.onnx.rules.indexing import gather
from flowexec.formats.onnx.rules.operands import (
    Stored,
    axis_of,
    cast,
    moved,
    plus,
    rank_of,
    reshaped,
    size,
    sizes,
)
from flowexec.formats.onnx.rules.pooling import average_pool, global_average_pool, overhang
from flowexec.formats.onnx.rules.quantization import (
    dequantize,
    integer_product,
    quantize,
    quantize_dynamically,
    unpacked,
)
from flowexec.formats.onnx.rules.recurrent import RECURRENT_ATTRS, Matrix, lstm
from flowexec.formats.onnx.rules.table import rule
from flowexec.formats.onnx.rules.windows import Windows, pad_spatial
from flowexec.graph.building import add_node
from flowexec.graph.operators import matmul
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat, stack
from flowexec.kernels.array.selecting import where
from flowexec.kernels.nn.softmax import softmax


@rule("com.microsoft.MatMulIntegerToFloat")
def _integer_product_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Any = None,
    b_zero: Any = None,
    bias: Any = None,
) -> Tensor:
    total = cast(integer_product(a, b, a_zero, b_zero), a_scale.dtype)
    return plus(total * (a_scale * b_scale), bias)


@rule("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Any = None, bias: Any = None
) -> Tensor:
    levels, scale, zero = quantize_dynamically(a)
    return _integer_product_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


@rule("com.microsoft.DynamicQuantizeLSTM", ignore="hidden_size", passed_on=RECURRENT_ATTRS)
def _dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    direction: str = "forward",
    input_forget: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    def by_direction(levels: Tensor, scale: Tensor, zero: Tensor) -> Callable[[int], Matrix]:
        return lambda i: functools.partial(
            _dynamic_product, b=levels[i], b_scale=scale[i], b_zero=zero[i]
        )

    matrices = by_direction(w, w_scale, w_zero), by_direction(r, r_scale, r_zero)
    attrs |= {"direction": direction, "input_forget": input_forget}
    return lstm(x, *matrices, size(r, 1), b, lengths, h, c, peepholes, **attrs)


@rule("com.microsoft.QEmbedLayerNormalization")
def _quantized_embed(
    ids: Tensor, segments: Tensor | None, *inputs: Any, epsilon: float = EPSILON
) -> list[Tensor]:
    """Build the op, whose `inputs` are five quantised tensors, the mask, five scales and five zero
    points.
    """
    levels, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]

    def table(index: int) -> Table:
        return lambda picks: dequantize(
            add_node("GatherV2", levels[index], picks, 0), scales[index], zeros[index]
        )

    words, places, kinds = map(table, range(3))
    scale, shift = (dequantize(levels[index], scales[index], zeros[index]) for index in (3, 4))
    return embedded(ids, segments, words, places, kinds, scale, shift, mask, None, epsilon)[:2]


@rule("com.microsoft.QGemm")
def _quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    total = plus(integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero), c)
    y = cast(total, "float32") * (alpha * a_scale * b_scale)
    return y if scale is None else quantize(y, scale, zero)


def _in_floats(op: str, fn: Callable[..., Tensor], arity: int = 1, attrs: str = "") -> None:
    """Register a QLinear op's rule, which dequantises the inputs, applies `fn` and quantises the
    result.

    Each of the `arity` inputs is followed by its scale and zero point, and those of the result come
    last.
    """

    @rule(f"com.microsoft.QLinear{op}", passed_on=attrs)
    def convert(*inputs: Any, **given: Any) -> Tensor:
        filled: list[Any] = [*inputs, None]
        *operands, scale, zero = filled[: 3 * arity + 2]
        y = fn(*(dequantize(*operands[i : i + 3]) for i in range(0, len(operands), 3)), **given)
        return quantize(y, scale, cast(0, inputs[0].dtype) if zero is None else zero)


def _channels_first(
    fn: Callable[..., Tensor], x: Tensor, channels_last: int = 0, **attrs: Any
) -> Tensor:
    return moved(fn(moved(x, -1, 1), **attrs), 1, -1) if channels_last else fn(x, **attrs)


def _average_pool(x: Tensor, *, ceil_mode: int = 0, **attrs: Any) -> Tensor:
    """Pool as QLinearAveragePool does, which counts the overhang of a last window as padding."""
    if not (ceil_mode and attrs.get("count_include_pad")):
        return average_pool(x, ceil_mode=ceil_mode, **attrs)
    kernel, auto_pad = attrs["kernel_shape"], attrs.get("auto_pad", "NOTSET")
    windows = Windows.of(kernel, attrs.get("strides"), None, attrs.get("pads"), auto_pad)
    whole = pad_spatial(pad_spatial(x, windows.pads(x)), overhang(windows, ceil_mode))
    return average_pool(whole, kernel_shape=kernel, strides=windows.strides)


def _softmax(x: Tensor, opset: int, axis: int = -1) -> Tensor:
    if opset < 13 and axis not in (-1, rank_of(x) - 1):
        raise UnimplementedError("before opset 13, only the last axis is supported")
    return softmax(x, axis)


_in_floats("Add", functools.partial(add_node, "AddV2"), 2)
_in_floats("Mul", functools.partial(add_node, "Mul"), 2)
_in_floats("Sigmoid", functools.partial(add_node, "Sigmoid"))
_in_floats("LeakyRelu", functools.partial(add_node, "LeakyRelu", alpha=0.01), attrs="alpha")
_in_floats("Softmax", _softmax, attrs="axis opset")
_in_floats(
    "GlobalAveragePool",
    functools.partial(_channels_first, global_average_pool),
    attrs="channels_last",
)
_in_floats(
    "AveragePool",
    functools.partial(_channels_first, _average_pool),
    attrs="auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
)


@rule("com.microsoft.QLinearConcat")
def _quantized_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return quantize(concat(parts, axis), scale, zero)


@rule("com.microsoft.QLinearWhere")
def _quantized_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    x, y = (dequantize(*inputs[start : start + 3]) for start in (0, 3))
    scale, zero = inputs[6:]
    return quantize(where(condition, x, y), scale, zero)


def _fields(packed: Tensor, bits: int) -> Tensor:
    """Unpack the bytes along the last axis into numbers of `bits` bits, lowest bits first."""
    fields = [add_node("RightShift", packed, shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    *leading, count = sizes(packed)
    return reshaped(stack(fields, -1), [*leading, count * len(fields)])


@rule("com.microsoft.MatMulNBits", ignore="accuracy_level")
def _low_bit_product(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> Tensor:
    if bits not in (2, 4, 8) or groups is not None:
        raise UnimplementedError("only blocks of 2, 4 or 8 bits, in order, are supported")
    blocks = -(-K // block_size)
    levels = _fields(reshaped(packed, [N, blocks, block_size * bits // 8]), bits)
    offsets: Any = 2 ** (bits - 1)
    if zeros is not None:
        offsets = reshaped(zeros, [N, -1])
        if zeros.dtype == np.uint8:
            offsets = _fields(offsets, bits)
        offsets = cast(offsets, scales.dtype)[:, :blocks, None]
    by_block = (cast(levels, scales.dtype) - offsets) * reshaped(scales, [N, blocks, 1])
    weights = reshaped(by_block, [N, blocks * block_size])[:, :K]
    return plus(matmul(a, weights, transpose_b=True), bias)


@rule("com.microsoft.GatherBlockQuantized", stored=[0, 3])
def _low_bit_gather(
    table: Stored,
    indices: Tensor,
    scales: Tensor,
    zeros: Stored | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Gather rows of a quantised table, and dequantise only those. A table of uint8 is packed."""
    levels, last = unpacked(table), rank_of(table) - 1
    is_packed = levels.dtype == np.uint8
    axis = axis_of(levels, gather_axis)
    if axis == last or axis_of(levels, quantize_axis) != last:
        raise UnimplementedError("its blocks must lie along the last axis, and it must pick others")
    if bits not in (2, 4, 8):
        raise UnimplementedError("only numbers of 2, 4 or 8 bits are supported")

    def numbers(x: Tensor) -> Tensor:
        picked = gather(x, indices, axis=axis)
        return _fields(picked, bits) if is_packed else picked

    factors, picked = gather(scales, indices, axis=axis), numbers(levels)
    if zeros is not None:
        return dequantize(picked, factors, numbers(unpacked(zeros)), axis=-1, block_size=block_size)
    centred = cast(picked, "int32") - 2 ** (bits - 1) if is_packed else picked
    return dequantize(centred, factors, axis=-1, block_size=block_size)
