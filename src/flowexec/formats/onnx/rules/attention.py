"""These rules build the attention ops of com.microsoft, which optimised transformers use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from flowexec.core.errors import UnimplementedError
from flowexec.formats.onnx.rules.operands import (
    Size,
    cast,
    count_to,
    inferred_elements,
    larger,
    rank_of,
    reshaped,
    scalar,
    size,
    sizes,
    vector,
    widened,
)
from flowexec.formats.onnx.rules.padding import padded
from flowexec.formats.onnx.rules.quantization import integer_product
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.graph.building import add_node
from flowexec.graph.operators import matmul
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat, stack
from flowexec.kernels.array.selecting import where
from flowexec.kernels.builders import add_outputs
from flowexec.kernels.control.checks import assert_that

_MASKED = -10000.0


def _by_head(x: Tensor, heads: int) -> Tensor:
    """Reshape [batch, length, width] to [batch, heads, length, width of a head]."""
    batch, length, width = sizes(x, range(3))
    return add_node("Transpose", reshaped(x, [batch, length, heads, width // heads]), [0, 2, 1, 3])


def _joined(x: Tensor) -> Tensor:
    """Join the heads again, which undoes `_by_head`."""
    batch, heads, length, width = sizes(x, range(4))
    return reshaped(add_node("Transpose", x, [0, 2, 1, 3]), [batch, length, heads * width])


def _scaled_products(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """Return the attention scores. A `scale` of 0 stands for the inverse root of a head's width."""
    products = matmul(widened(q), widened(k), transpose_b=True)
    return products * (scale or add_node("Rsqrt", cast(size(q, -1), products.dtype)))


def _weighted(scores: Tensor, v: Tensor) -> Tensor:
    return cast(matmul(add_node("Softmax", scores), widened(v)), v.dtype)


def _is_attended(mask: Tensor, batch: Size, total: Size) -> Tensor:
    """Return a mask of rank 1, 2 or 3 as bools of rank 4, which are true where a key is attended
    to.
    """
    if rank_of(mask) in (2, 3):
        return (mask > 0)[:, None, None] if rank_of(mask) == 2 else (mask > 0)[:, None]
    if rank_of(mask) != 1:
        raise UnimplementedError(f"a mask of rank {rank_of(mask)} is not supported")
    # A mask of rank 1 holds where each row ends, and then perhaps where each row starts.
    bounds, places = cast(mask, "int64"), count_to(total)
    if mask.shape[0] is not None and mask.shape[0] == inferred_elements(batch)[0]:
        return (places < bounds[:, None])[:, None, None]
    count = cast(size(mask, 0), "int64")
    problem = "a mask of rank 1 must have one or two elements for each row, but has"
    check = assert_that((count == batch) | (count == 2 * batch), problem, count)
    with check.graph.control_dependencies([check]):
        rows, both = count_to(batch)[:, None], concat([bounds, add_node("ZerosLike", bounds)])
    ends, starts = (add_node("GatherV2", both, picks, 0) for picks in (rows, rows + batch))
    return ((places < ends) & (places >= starts))[:, None, None]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float = 0,
    mask_filter_value: float = _MASKED,
    unidirectional: int = 0,
) -> Tensor:
    scores, length, total = _scaled_products(q, k, scale), size(q, 2), size(k, 2)
    if mask is not None:
        penalty = cast(mask_filter_value, scores.dtype)
        scores = scores + where(_is_attended(mask, size(q, 0), total), 0, penalty)
    if bias is not None:
        scores = scores + widened(bias)
    if unidirectional:
        is_seen = count_to(total) <= count_to(length)[:, None] + (total - length)
        scores = where(is_seen, scores, -math.inf)
    return _joined(_weighted(scores, v))


_SHARED = "scale mask_filter_value unidirectional"


def _self_attention(
    projected: Tensor,
    heads: int,
    widths: Sequence[int],
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    site: Site,
    **attrs: Any,
) -> list[Tensor]:
    """Split a packed projection into queries, keys and values, and return the output and the new
    cache.
    """
    if widths:
        parts = add_outputs("SplitV", projected, list(widths), 2, num_split=3)
    else:
        parts = add_outputs("Split", 2, projected, num_split=3)
    q, k, v = (_by_head(part, heads) for part in parts)
    if past is not None:
        k, v = concat([past[0], k], 2), concat([past[1], v], 2)
    present = [stack([k, v])] if site.uses(1) else []
    return [_attend(q, k, v, mask, bias, **attrs), *present]


def _refuse(**options: Any) -> None:
    """Refuse the node if any of `options` is set."""
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise UnimplementedError(f"its {name} is not supported")


@rule("com.microsoft.Attention", passed_on=_SHARED, ignore="rotary_embedding_dim")
def _attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    site: Site,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    **attrs: Any,
) -> list[Tensor]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul(x, weights) if bias is None else matmul(x, weights) + bias
    return _self_attention(
        projected, num_heads, qkv_hidden_sizes, mask, past, attention_bias, site, **attrs
    )


@rule("com.microsoft.QAttention", passed_on=_SHARED)
def _quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weights_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    site: Site,
    **attrs: Any,
) -> list[Tensor]:
    total = cast(integer_product(x, weights, x_zero, weights_zero), bias.dtype)
    projected = total * (x_scale * weights_scale) + bias
    return _self_attention(projected, num_heads, (), mask, past, None, site, **attrs)


@rule("com.microsoft.MultiHeadAttention", passed_on=_SHARED)
def _multi_head(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Tensor]:
    if key is None or value is None:
        raise UnimplementedError("packed keys and values are not supported")
    width = size(query, 2)

    def projected(x: Tensor, part: slice) -> Tensor:
        """Add the bias and split the heads. A cached key or value of rank 4 has had both done."""
        return x if rank_of(x) == 4 else _by_head(x if bias is None else x + bias[part], num_heads)

    q = projected(query, slice(width))
    k, v = projected(key, slice(width, 2 * width)), projected(value, slice(2 * width, None))
    if past_key is not None and past_value is not None:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    return [_attend(q, k, v, mask, attention_bias, **attrs), k, v]


def _rotated(
    x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: int, width: int = 0
) -> Tensor:
    """Rotate pairs of elements in the first `width` of each head by the angles for their
    positions.
    """
    half = width // 2 or size(cosines, 1)
    cos, sin = (
        add_node("GatherV2", table[:, :half], positions, 0)[:, None] for table in (cosines, sines)
    )
    if interleaved:
        a, b = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    else:
        a, b = x[..., :half], x[..., half : 2 * half]
    turned = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        turned = [reshaped(stack(turned, -1), [*sizes(x)[:-1], 2 * half])]
    return concat([*turned, x[..., 2 * half :]], -1)


@rule("com.microsoft.RotaryEmbedding", ignore="scale")
def _rotary(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching)
    heads = x if rank_of(x) == 4 else _by_head(x, num_heads or size(x, 2) // (2 * size(cosines, 1)))
    if rank_of(positions) < 2:  # The input is the position of the first token only.
        positions = (positions + count_to(size(heads, 2)))[None]
    y = _rotated(heads, positions, cosines, sines, interleaved, rotary_embedding_dim)
    return y if rank_of(x) == 4 else _joined(y)


@rule("com.microsoft.GroupQueryAttention")
def _grouped(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total: Tensor,
    cosines: Any = None,
    sines: Any = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = -1,
    softcap: float = 0,
) -> list[Tensor]:
    """Build grouped-query attention. Each row's new tokens go right after its own cached ones."""
    _refuse(smooth_softmax=smooth_softmax > 0)
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = add_outputs("SplitV", _by_head(query, sum(counts)), counts, 1, num_split=3)
    else:
        q = _by_head(query, num_heads)
        k, v = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    batch, _, length, width = sizes(q)
    ends, room = reshaped(cast(last_places, "int64"), [batch, 1]) + 1, cast(scalar(total), "int64")
    starts = add_node("Maximum", ends - length, 0)
    own = starts + count_to(length)
    if do_rotary:
        rotation = own if positions is None else positions, cosines, sines, rotary_interleaved
        q, k = _rotated(q, *rotation), _rotated(k, *rotation)
    if past_key is not None and past_value is not None:
        room = larger(room, size(past_key, 2))
        k, v = (_written(*pair, starts, room) for pair in ((past_key, k), (past_value, v)))
    places = count_to(size(k, 2))
    # A padding token attends to the same keys as the last real token.
    last = add_node("Minimum", own, ends - 1)[..., None]
    is_seen = places <= last
    if local_window_size > 0:
        is_seen = is_seen & (places > last - local_window_size)
    groups = reshaped(q, [batch, kv_num_heads, num_heads // kv_num_heads, length, width])
    scores = _scaled_products(groups, k[:, :, None], scale)
    if softcap:
        scores = softcap * add_node("Tanh", scores / softcap)
    if bias is not None:
        spread = add_node(
            "BroadcastTo", widened(bias), vector([batch, num_heads, length, size(k, 2)])
        )
        scores = scores + reshaped(spread, sizes(scores))
    y = _weighted(where(is_seen[:, None, None], scores, -math.inf), v[:, :, None])
    return [_joined(reshaped(y, [batch, num_heads, length, size(v, 3)])), k, v]


def _written(past: Tensor, new: Tensor, starts: Tensor, room: Tensor) -> Tensor:
    """Return a cache of `room` positions per row: the first `starts` of `past`, then `new`, then
    zeros.
    """
    kept, count = size(past, 2), size(new, 2)
    places = count_to(room)
    sources = where(places < starts, places, kept + add_node("Minimum", places - starts, count))
    spare = padded(concat([past, new], 2), [(0, 0), (0, 0), (0, 1), (0, 0)])
    return add_node("GatherV2", spare, sources, 2, batch_dims=1)
