"""These rules build the ops that read or write elements by position."""

from __future__ import annotations

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import is_float
from flowexec.core.types.facts import MAX_FOLLOWED
from flowexec.formats.onnx.rules.generators import diagonal_offsets
from flowexec.formats.onnx.rules.operands import (
    along,
    axis_of,
    cast,
    constant_value,
    count_to,
    moved,
    product,
    rank_of,
    reshaped,
    scalar,
    shape_of,
    size,
    sizes,
    sliced,
    vector,
    with_rank_of,
)
from flowexec.formats.onnx.rules.table import rule
from flowexec.graph.building import add_node
from flowexec.graph.positions import counted_from_start
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.filling import scalar_of
from flowexec.kernels.array.joining import concat, stack
from flowexec.kernels.array.selecting import where
from flowexec.kernels.builders import add_outputs


def _positions(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """Return `indices` into one axis of `x`, with the negative ones counted from the start
    instead.
    """
    if (value := constant_value(indices)) is None:
        return counted_from_start(indices, x, axis)
    if not (value < 0).any():
        return indices
    return counted_from_start(value if value.size <= MAX_FOLLOWED else indices, x, axis)


@rule("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return add_node("GatherV2", x, _positions(indices, x, axis), axis)


@rule("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if not (x.shape or indices.shape):
        return _gather_elements_of_any_rank(x, indices, axis)
    x, indices = with_rank_of(x, indices), with_rank_of(indices, x)
    axis, last = axis_of(x, axis), rank_of(x) - 1
    # On the other axes, the indices may cover just a part of `x`.
    differing = [i for i in range(last + 1) if x.shape[i] is None or x.shape[i] != indices.shape[i]]
    x = sliced(x, {i: slice(size(indices, i)) for i in differing if i != axis})
    picks = moved(_positions(indices, x, axis), axis, last)
    picked = add_node("GatherV2", moved(x, axis, last), picks, last, batch_dims=last)
    return moved(picked, last, axis)


def _gather_elements_of_any_rank(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Build GatherElements for an unknown rank, as a GatherNd.

    The point for each index is that index's own coordinates, with the one on `axis` replaced by its
    value.
    """
    shape = shape_of(indices)
    points = add_node("Where", add_node("Fill", shape, True))
    rank = size(shape, 0)
    is_on_axis = count_to(rank) == (axis if axis >= 0 else rank + axis)
    picks = reshaped(cast(_positions(indices, x, axis), "int64"), [-1, 1])
    return reshaped(add_node("GatherNd", x, where(is_on_axis, picks, points)), shape)


def _points(indices: Tensor, x: Tensor, first: int = 0) -> Tensor:
    """Return points in the axes of `x` from `first` on, with negative coordinates counted from the
    start.
    """
    points = cast(indices, "int64")
    if (value := constant_value(indices)) is not None and not (value < 0).any():
        return points
    limits = shape_of(x)[first : first + size(indices, -1)]
    return where((points < 0) & (points >= -limits), points + limits, points)


def _grid(like: Tensor, axis: int, rank: int) -> Tensor:
    """Return the positions along `axis`, in the shape of the first `rank` axes of `like`."""
    positions = along(count_to(size(like, axis)), axis, rank)
    return add_node("BroadcastTo", positions, vector(sizes(like, range(rank))))


@rule("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    points = _points(indices, x, batch_dims)
    if batch_dims:
        rank = rank_of(indices) - 1
        if not 0 < batch_dims <= rank:
            raise InvalidArgumentError(f"batch_dims cannot be {batch_dims} for these indices")
        own = [_grid(indices, axis, rank)[..., None] for axis in range(batch_dims)]
        points = concat([*own, points], -1)
    return add_node("GatherNd", x, points)


@rule("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, _points(indices, x), updates, reduction)


@rule("ScatterElements Scatter")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    x = with_rank_of(with_rank_of(x, indices), updates)
    axis, rank = axis_of(x, axis), rank_of(x)
    picks = cast(_positions(indices, x, axis), "int64")
    columns = [picks if i == axis else _grid(indices, i, rank) for i in range(rank)]
    return _scattered(x, stack(columns, -1), updates, reduction)


_SCATTERS = {"none": "Update", "add": "Add", "max": "Max", "min": "Min"}
# A sum or maximum of bools is their "or", and a product or minimum is their "and".
_BOOL_REDUCTIONS = {"add": "max", "max": "max", "mul": "min", "min": "min"}


def _scattered(x: Tensor, points: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Return `x` with `updates` written at `points`, or combined with it by `reduction`."""
    if x.dtype == bool and reduction in _BOOL_REDUCTIONS:
        x, updates = cast(x, "uint8"), cast(updates, "uint8")
        return _scattered(x, points, updates, _BOOL_REDUCTIONS[reduction]) != 0
    if reduction in _SCATTERS:
        return add_node(f"TensorScatter{_SCATTERS[reduction]}", x, points, updates)
    if reduction == "mean":
        wide = "float64" if is_float(x.dtype) else "int64"
        x_wide, updates = cast(x, wide), cast(updates, wide)
        total = _scattered(x_wide, points, updates, "add")
        ones = add_node("OnesLike", x_wide)
        count = _scattered(ones, points, add_node("OnesLike", updates), "add")
        return cast(total / count if is_float(x.dtype) else total // count, x.dtype)
    if reduction != "mul":
        raise InvalidArgumentError(f"there is no reduction {reduction!r}")
    own, depth = sizes(x), size(points, -1)
    count = product(own[:depth])
    ids = add_node("GatherNd", reshaped(count_to(count), own[:depth]), points)
    return x * reshaped(add_node("UnsortedSegmentProd", updates, ids, count), own)


@rule("TensorScatter")
def _write_to_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    """Write to a cache by gathering an update for each position, which keeps the batch's rows
    independent.
    """
    axis, rank = axis_of(cache, axis), rank_of(cache)
    length, count = size(cache, axis), size(update, axis)
    starts = add_node("Fill", vector([size(cache, 0)]), np.int64(0)) if starts is None else starts
    if mode == "linear":
        # This gather refuses a write that runs past either end.
        starts = add_node("GatherV2", count_to(length - count + 1), starts, 0)
    offsets = count_to(length) - starts[:, None]
    if mode != "linear":
        offsets = offsets % length
    is_new = (offsets >= 0) & (offsets < count)
    spare = concat([update, sliced(cache, {axis: slice(1)})], axis)
    picked = add_node("GatherV2", spare, where(is_new, offsets, 0), axis, batch_dims=1)
    spread = (slice(None), *[None] * (axis - 1), slice(None), *[None] * (rank - axis - 1))
    return where(is_new[spread], picked, cache)


@rule("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    picks = add_node("Where", condition)[:, 0]
    return add_node("GatherV2", reshaped(x, [-1]) if axis is None else x, picks, axis or 0)


@rule("NonZero")
def _non_zero(x: Tensor) -> Tensor:
    return add_node("Transpose", add_node("Where", x != "" if x.dtype.hasobject else x), [1, 0])


@rule("Unique")
def _unique(x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    rows = reshaped(x, [-1]) if axis is None else moved(x, axis, 0)
    firsts, inverse, counts = add_outputs("fx.UniqueRows", rows, sorted=bool(sorted))
    distinct = add_node("GatherV2", rows if axis is None else x, firsts, axis or 0)
    return [distinct, firsts, inverse, counts]


@rule("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    count, picks = cast(scalar(depth), "int64"), cast(indices, "int64")
    if (given := constant_value(depth)) is not None:
        count = cast(int(given.item()), "int64")
    axis = axis + rank_of(indices) + 1 if axis < -1 else axis
    picks = where(picks < 0, picks + count, picks)
    return add_node("OneHot", picks, cast(count, "int32"), values[1], values[0], axis=axis)


@rule("Trilu")
def _triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    offsets, limit = diagonal_offsets(x), 0 if k is None else scalar(k)
    return where(offsets >= limit if upper else offsets <= limit, x, scalar_of(0, x.dtype))


@rule("ReverseSequence")
def _reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    return add_node("ReverseSequence", x, lengths, seq_dim=time_axis, batch_dim=batch_axis)
