"""These rules build the ops of com.microsoft that an optimiser substitutes for several standard
ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flowexec.core.errors import UnimplementedError
from flowexec.formats.onnx.rules.convolution import CONVOLUTION_ATTRS, convolve
from flowexec.formats.onnx.rules.elementwise import gelu
from flowexec.formats.onnx.rules.normalization import layer_norm, rms_norm
from flowexec.formats.onnx.rules.operands import Stored, cast, count_to, moved, plus, size
from flowexec.formats.onnx.rules.products import gemm
from flowexec.formats.onnx.rules.recurrent import activations_named
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.graph.building import add_node
from flowexec.graph.operators import matmul
from flowexec.graph.tensor import Tensor
from flowexec.kernels.math.magnitudes import clip

EPSILON = 1e-12
# An embedding table is a function that returns the rows with the given indexes.
Table = Callable[[Tensor], Tensor]


@rule("com.microsoft.Gelu com.microsoft.BiasGelu")
def _gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias), approximate="none")


@rule("com.microsoft.FastGelu")
def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias), approximate="tanh")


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
    epsilon: float = EPSILON,
) -> list[Tensor]:
    total = plus(x + skip, bias)
    return [*layer_norm(total, scale, shift, axis=-1, epsilon=epsilon), total]


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    site: Site,
    epsilon: float = EPSILON,
) -> list[Any]:
    if site.uses(1) or site.uses(2):
        raise UnimplementedError("its statistics are for training")
    total = plus(x + skip, bias)
    return [rms_norm(total, scale, epsilon=epsilon), None, None, total]


def embedded(
    ids: Tensor,
    segments: Tensor | None,
    words: Table,
    places: Table,
    kinds: Table,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    positions: Tensor | None,
    epsilon: float,
) -> list[Tensor]:
    """Return BERT's normalised embeddings, each row's length, and the embeddings before
    normalising.
    """
    total = words(ids) + places(count_to(size(ids, 1)) if positions is None else positions)
    if segments is not None:
        total = total + kinds(segments)
    is_real = add_node("ZerosLike", ids) if mask is None else mask == 1
    lengths = add_node("Sum", cast(is_real, "int32"), 1)
    return [layer_norm(total, scale, shift, axis=-1, epsilon=epsilon)[0], lengths, total]


@rule("com.microsoft.EmbedLayerNormalization", ignore="mask_index_type")
def _embed(
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Tensor]:
    def table(rows: Tensor | None) -> Table:
        return lambda picks: add_node("GatherV2", rows, picks, 0)

    words, places, kinds = map(table, (word_table, position_table, segment_table))
    return embedded(ids, segments, words, places, kinds, scale, shift, mask, positions, epsilon)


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
    a = moved(a, 0, -2) if transBatchA else a
    b = moved(b, 0, -2) if transBatchB else b
    y = matmul(a, b, bool(transA), bool(transB))
    return y if alpha == 1 else y * alpha


def _activated(x: Tensor, activation: str, settings: Sequence[float]) -> Tensor:
    if activation == "Clip":
        return clip(x, *settings[:2])
    if not activation:
        return x
    (function,) = activations_named([activation], settings[:1], settings[1:])
    return function(x)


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
    settings = [x for x in (activation_alpha, activation_beta) if x is not None]
    return _activated(y, activation, settings)


@rule("com.microsoft.FusedConv", stored=[1], ignore="kernel_shape", passed_on=CONVOLUTION_ATTRS)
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
    y = plus(convolve(x, filters, bias, **attrs), skip)
    return _activated(y, activation, activation_params)
