"""Rules for the ops of com.microsoft that an optimiser puts in place of a few standard ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import UnimplementedError
from flowexec.formats.onnx.rules.convolution import convolve
from flowexec.formats.onnx.rules.elementwise import gelu
from flowexec.formats.onnx.rules.normalization import layer_norm, rms_norm
from flowexec.formats.onnx.rules.operands import (
    Stored,
    cast,
    count_to,
    moved,
    rank_of,
    reshaped,
    size,
    sizes,
)
from flowexec.formats.onnx.rules.pooling import average_pool
from flowexec.formats.onnx.rules.products import gemm
from flowexec.formats.onnx.rules.quantization import (
    dequantize,
    integer_product,
    quantize,
    quantize_dynamically,
)
from flowexec.formats.onnx.rules.recurrent import activations_named
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.graph.building import add_node
from flowexec.graph.operators import matmul
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat, stack
from flowexec.kernels.math.magnitudes import clip
from flowexec.kernels.nn.softmax import softmax

_EPSILON = 1e-12


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@rule("com.microsoft.Gelu com.microsoft.BiasGelu")
def _gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias), approximate="none")


@rule("com.microsoft.FastGelu")
def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias), approximate="tanh")


@rule("com.microsoft.QuickGelu")
def _quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * add_node("Sigmoid", alpha * x)


@rule("com.microsoft.BiasSplitGelu")
def _gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    y, half = x + bias, size(x, -1) // 2
    return y[..., :half] * _gelu(y[..., half:])


@rule("com.microsoft.BiasAdd")
def _bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@rule("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Any = None,
    bias: Any = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    total = _plus(x + skip, bias)
    return [*layer_norm(total, scale, shift, axis=-1, epsilon=epsilon), total]


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    site: Site,
    epsilon: float = _EPSILON,
) -> list[Any]:
    if site.uses(1) or site.uses(2):
        raise UnimplementedError("its statistics are for training")
    total = _plus(x + skip, bias)
    return [rms_norm(total, scale, epsilon=epsilon), None, None, total]


def _embedded(
    rows: Callable[[Any, Tensor], Tensor],
    ids: Tensor,
    segments: Tensor | None,
    word_table: Any,
    position_table: Any,
    segment_table: Any,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    """`rows` picks those of a table."""
    places = count_to(size(ids, 1)) if positions is None else positions
    total = rows(word_table, ids) + rows(position_table, places)
    if segments is not None:
        total = total + rows(segment_table, segments)
    is_real = add_node("ZerosLike", ids) if mask is None else mask == 1
    lengths = add_node("Sum", cast(is_real, "int32"), 1)
    return [layer_norm(total, scale, shift, axis=-1, epsilon=epsilon)[0], lengths, total]


rule("com.microsoft.EmbedLayerNormalization", ignore="mask_index_type")(
    functools.partial(_embedded, lambda table, picks: add_node("GatherV2", table, picks, 0))
)


@rule("com.microsoft.QEmbedLayerNormalization", passed_on="epsilon")
def _quantized_embed(
    ids: Tensor, segments: Tensor | None, *inputs: Any, **attrs: Any
) -> list[Tensor]:
    tables, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    words, positions, kinds, scale, shift = zip(tables, scales, zeros, strict=True)

    def rows(table: Any, picks: Tensor) -> Tensor:
        return dequantize(add_node("GatherV2", table[0], picks, 0), *table[1:])

    return _embedded(
        rows,
        ids,
        segments,
        words,
        positions,
        kinds,
        dequantize(*scale),
        dequantize(*shift),
        mask,
        **attrs,
    )[:2]


@rule("com.microsoft.FusedMatMul com.microsoft.TransposeMatMul")
def _fused_product(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (
        moved(x, 0, -2) if is_moved else x for x, is_moved in ((a, transBatchA), (b, transBatchB))
    )
    y = matmul(a, b, bool(transA), bool(transB))
    return y if alpha == 1 else y * alpha


def _activated(x: Tensor, activation: str, settings: Sequence[float]) -> Tensor:
    if activation == "Clip":
        return clip(x, *settings[:2])
    return next(activations_named([activation], settings[:1], settings[1:]))(x) if activation else x


@rule("com.microsoft.FusedGemm")
def _fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(
        y, activation, [x for x in (activation_alpha, activation_beta) if x is not None]
    )


@rule(
    "com.microsoft.FusedConv",
    stored=[1],
    ignore="kernel_shape",
    passed_on="auto_pad dilations group pads strides",
)
def _fused_convolution(
    x: Tensor,
    filters: Stored,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Tensor:
    return _activated(
        _plus(convolve(x, filters, bias, **attrs), skip), activation, activation_params
    )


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
    return _plus(
        cast(integer_product(a, b, a_zero, b_zero), a_scale.dtype) * (a_scale * b_scale), bias
    )


@rule("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Any = None, bias: Any = None
) -> Tensor:
    levels, scale, zero = quantize_dynamically(a)
    return _integer_product_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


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
    total = _plus(integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero), c)
    y = cast(total, "float32") * (alpha * a_scale * b_scale)
    return y if scale is None else quantize(y, scale, zero)


def _in_floats(op: str, fn: Callable[..., Tensor], arity: int = 1, attrs: str = "") -> None:
    """Register a rule for `fn`, whose inputs and result each have a scale and a zero point."""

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


def _global_mean(x: Tensor) -> Tensor:
    return add_node("Mean", x, list(range(2, rank_of(x))), keep_dims=True)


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
    "GlobalAveragePool", functools.partial(_channels_first, _global_mean), attrs="channels_last"
)
_in_floats(
    "AveragePool",
    functools.partial(_channels_first, average_pool),
    attrs="auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
)


@rule("com.microsoft.QLinearConcat")
def _quantized_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return quantize(concat(parts, axis), scale, zero)


def _fields(packed: Tensor, bits: int) -> Tensor:
    """Return the numbers of `bits` bits in the bytes along the last axis, the low ones first."""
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
    levels = cast(
        _fields(reshaped(packed, [N, blocks, block_size * bits // 8]), bits), scales.dtype
    )
    offsets: Any = 2 ** (bits - 1)
    if zeros is not None:
        offsets = reshaped(zeros, [N, -1])
        offsets = cast(
            _fields(offsets, bits) if zeros.dtype == np.uint8 else offsets, scales.dtype
        )[:, :blocks, None]
    weights = reshaped(
        (levels - offsets) * reshaped(scales, [N, blocks, 1]), [N, blocks * block_size]
    )
    return _plus(matmul(a, weights[:, :K], transpose_b=True), bias)
