"""This module has the rules for ops that create, fold or unfold the batch axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.shapes import Shape
from flowexec.kernels.array.slicing import index_of
from flowexec.kernels.mixing.axis_maps import broadcast, channel_axis, kept, rule
from flowexec.kernels.mixing.site import Site, placed
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    BY_COUNT,
    BY_POSITION,
    COUNT,
    Counted,
    Mixes,
    Rows,
    Shared,
    Value,
    is_counted,
    untraceable,
)

# Exporters write the largest int32, or more, for "to the end". No batch is so long.
_ENDLESS = 2**31 - 2


def _counted_axis(sizes: Sequence[Dim]) -> tuple[int, Dim]:
    """Return the axis of the one size that is a multiple of the number of rows, and its factor."""
    axes = [axis for axis, size in enumerate(sizes) if is_counted(size)]
    factor = d.quotient(sizes[axes[0]], COUNT) if len(axes) == 1 else None
    if factor is None or is_counted(factor):
        raise Mixes(untraceable("the shape does not have exactly one multiple of the rows"))
    return axes[0], factor


def _require_shared(site: Site, *indexes: int) -> None:
    for index in indexes:
        if not isinstance(site.inputs[index], Shared):
            raise Mixes(BY_COUNT if isinstance(site.inputs[index], Counted) else ACROSS_ROWS)


def _rows(site: Site, index: int) -> Rows:
    """Return the input at `index`, which must be `Rows` of a known rank."""
    if not isinstance(value := site.inputs[index], Rows):
        raise Mixes(BY_POSITION if isinstance(value, Shared) else BY_COUNT)
    site.rank(index)
    return value


def _new_rows(site: Site, sizes: Sequence[Dim]) -> Rows:
    """Describe a new tensor of shape `sizes`, whose rows are interchangeable."""
    axis, factor = _counted_axis(sizes)
    return placed(Rows(Shape(sizes), axis, 1, factor, interchangeable=True), site.outputs[0].shape)


@rule("Fill RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal")
def _fill(site: Site) -> Sequence[Value]:
    _require_shared(site, *range(1, len(site.inputs)))
    return [_new_rows(site, site.elements(0))]


@rule("BroadcastTo")
def _broadcast_to(site: Site) -> Sequence[Value]:
    sizes = site.elements(1)
    made, axes = _new_rows(site, sizes), broadcast(site.rank(0), len(sizes))
    if isinstance(site.inputs[0], Rows):
        (rows,) = site.follow({0: axes}, shapes=[1])
        if rows.axis != made.axis:
            raise Mixes(ACROSS_ROWS)
        return [rows]
    _require_shared(site, 0)
    if any(to == made.axis and size != 1 for to, size in zip(axes, site.dims(0), strict=True)):
        raise Mixes(BY_POSITION)
    return [made]


@rule("Tile")
def _tile(site: Site) -> Sequence[Value]:
    multiples, shape = site.elements(1), site.outputs[0].shape
    if isinstance(site.inputs[0], Shared):
        axis, factor = _counted_axis(multiples)
        size = site.dims(0)[axis]
        return [placed(Rows(shape, axis, 1, d.multiply(factor, size), size == 1), shape)]
    _require_shared(site, 1)
    rows = _rows(site, 0)
    return [_refolded(rows, d.multiply(rows.outer, multiples[rows.axis]), shape)]


def _refolded(rows: Rows, outer: Dim, shape: Shape) -> Rows:
    """Return `rows` in `shape`, with their axis running over the whole batch `outer` times."""
    if outer is None or is_counted(outer):
        raise Mixes(ACROSS_ROWS)
    is_free = rows.interchangeable and outer == rows.outer
    return placed(dataclasses.replace(rows, outer=outer, interchangeable=is_free), shape)


@rule("Reshape")
def _reshape(site: Site) -> Sequence[Value]:
    """Find the rows in a reshaped tensor.

    In C order, the elements of any `Rows` run over `[before, rows, after]`. A reshape keeps that
    order, so the new shape tells which axis holds the rows and what is folded into it.
    """
    rows, dims, sizes = _rows(site, 0), site.dims(0), site.elements(1)
    before = d.product([*dims[: rows.axis], rows.outer])
    after = d.product([rows.inner, *dims[rows.axis + 1 :]])
    if -1 in sizes:
        at, is_open = sizes.index(-1), not any(map(is_counted, sizes))
        sizes[at] = d.quotient(d.product(dims), d.product(sizes[:at] + sizes[at + 1 :]))
        if sizes[at] is None:
            sizes[at] = _assumed_size(site, before, after) if is_open else site.new_size()
    if not any(map(is_counted, sizes)):
        raise Mixes(untraceable("no size of the new shape follows the number of rows"))
    axis, factor = _counted_axis(sizes)
    front, back = d.product(sizes[:axis]), d.product(sizes[axis + 1 :])
    # Either side determines the other, since the run checks that the number of elements stays.
    outer, inner = d.quotient(before, front), d.quotient(after, back)
    if (rest := d.quotient(factor, outer)) is not None:
        inner = rest
    elif (rest := d.quotient(factor, inner)) is not None:
        outer = rest
    elif rows.interchangeable and len(dims) == 1:
        outer, inner = 1, factor
    else:
        raise Mixes("it moves elements from one row to another")
    # Slices stay interchangeable unless an axis along which they vary is folded in among them.
    is_free = rows.interchangeable and (len(dims) == 1 or factor == 1)
    return [Rows(Shape(sizes), axis, outer, inner, is_free)]


def _assumed_size(site: Site, before: Dim, after: Dim) -> Dim:
    """Name the size that -1 stands for, where a row is not known to divide by the other sizes."""
    if before != 1 or isinstance(after, int):
        raise Mixes("it moves elements from one row to another")
    site.assumed[factor := site.new_size()] = site.node
    return d.multiply(COUNT, factor)


@rule("Concat ConcatV2")
def _concat(site: Site) -> Sequence[Value]:
    indexes = list(range(len(site.inputs)))
    axis_index = indexes.pop(0 if site.node.op == "Concat" else -1)
    (rank,) = {site.rank(index) for index in indexes}
    (axis,) = site.axes(axis_index, rank)
    parts = [x for x in map(site.inputs.__getitem__, indexes) if isinstance(x, Rows)]
    if len(parts) < len(indexes) or {(x.axis, x.inner) for x in parts} != {(axis, parts[0].inner)}:
        return site.follow({index: kept(rank, [axis]) for index in indexes})
    return [_refolded(parts[0], d.total(x.outer for x in parts), site.outputs[0].shape)]


@rule("Split")
def _split(site: Site) -> Sequence[Value]:
    rows = _rows(site, 1)
    (axis,) = site.axes(0, site.rank(1))
    if axis != rows.axis:
        return site.follow({1: kept(site.rank(1), [axis])})
    outer = d.quotient(rows.outer, len(site.outputs))
    return [_refolded(rows, outer, output.shape) for output in site.outputs]


@rule("SplitV")
def _split_by_sizes(site: Site) -> Sequence[Value]:
    rows = _rows(site, 0)
    (axis,) = site.axes(2, site.rank(0))
    if axis != rows.axis:
        return site.follow({0: kept(site.rank(0), [axis])})
    sizes = site.elements(1)
    rest = d.subtract(rows.length, d.total(size for size in sizes if size != -1))
    return [
        _refolded(rows, _passes(rows, rest if size == -1 else size), output.shape)
        for size, output in zip(sizes, site.outputs, strict=True)
    ]


def _passes(rows: Rows, length: Dim) -> int:
    """Return how many times a part of the batch axis of this `length` runs over the whole batch."""
    passes = d.quotient(length, d.multiply(COUNT, rows.inner))
    if not isinstance(passes, int) or passes < 0:
        raise Mixes(f"it takes part of the batch axis, so {BY_POSITION}")
    return passes


def _part(rows: Rows, start: Dim, stop: Dim, shape: Shape) -> Rows:
    """Describe a slice of the batch axis, which must keep whole copies of the batch."""
    if start == 0 and (stop == rows.length or (isinstance(stop, int) and stop >= _ENDLESS)):
        return placed(rows, shape)
    first, last = _passes(rows, start), _passes(rows, stop)
    if not (isinstance(rows.outer, int) and first < last <= rows.outer):
        raise Mixes(ACROSS_ROWS)
    return _refolded(rows, last - first, shape)


@rule("Slice")
def _slice(site: Site) -> Sequence[Value]:
    rows, starts, sizes = _rows(site, 0), site.elements(1), site.elements(2)
    start, size = starts.pop(rows.axis), sizes.pop(rows.axis)
    if any(map(is_counted, starts + sizes)):
        raise Mixes(BY_COUNT)
    stop = rows.length if size == -1 else d.add(start, size)
    return [_part(rows, start, stop, site.outputs[0].shape)]


def sliced_axes(site: Site) -> tuple[dict[int, tuple[Dim, Dim, Dim]], list[int]]:
    """Return the start, stop and step on each axis that a StridedSlice names, and its new axes.

    The stop is None for an axis that the op removes by picking one element. Each new axis is given
    as the axis of the input that it comes before.
    """
    dims, index = site.dims(0), index_of(site.context(), list(map(site.elements, (1, 2, 3))))
    named = sum(item is not None and item is not ... for item in index)
    sliced: dict[int, tuple[Dim, Dim, Dim]] = {}
    axis, added = 0, []
    for item in index:
        if item is ...:
            axis += len(dims) - named
        elif item is None:
            added.append(axis)
        elif isinstance(item, slice):
            sliced[axis] = (
                item.start or 0,
                dims[axis] if item.stop is None else item.stop,
                item.step,
            )
            axis += 1
        else:
            sliced[axis] = item, None, 1
            axis += 1
    return sliced, added


@rule("StridedSlice")
def _strided_slice(site: Site) -> Sequence[Value]:
    rows, (sliced, added) = _rows(site, 0), sliced_axes(site)
    start, stop, step = sliced.pop(rows.axis, (0, rows.length, 1))
    if stop is None or step != 1:
        raise Mixes(ACROSS_ROWS)
    if any(is_counted(bound) for bounds in sliced.values() for bound in bounds):
        raise Mixes(BY_COUNT)
    removed = sum(axis < rows.axis and bounds[1] is None for axis, bounds in sliced.items())
    to = rows.axis - removed + sum(axis <= rows.axis for axis in added)
    return [_part(dataclasses.replace(rows, axis=to), start, stop, site.outputs[0].shape)]


@rule("BatchToSpace BatchToSpaceND SpaceToBatch SpaceToBatchND")
def _blocks(site: Site) -> Sequence[Value]:
    """Fold the cells of each block into the batch axis, outside the rows, or take them out again.

    Dilated convolutions are written with these ops.
    """
    rows, op = _rows(site, 0), site.node.op
    _require_shared(site, *range(1, len(site.inputs)))
    if rows.axis:
        raise Mixes(ACROSS_ROWS)
    cells = d.product(site.elements(1) if op.endswith("ND") else [site.attr("block_size")] * 2)
    fold = d.multiply if op.startswith("Space") else d.quotient
    return [_refolded(rows, fold(rows.outer, cells), site.outputs[0].shape)]


@rule("DepthToSpace SpaceToDepth")
def _depth(site: Site) -> Sequence[Value]:
    """Follow the rows through these ops, even if they are among the channels.

    tf2onnx puts them there when it writes a dilated convolution.
    """
    rows = _rows(site, 0)
    if rows.axis != channel_axis(site):
        return site.follow({0: kept(site.rank(0), range(1, site.rank(0)))})
    fold = d.multiply if site.node.op == "SpaceToDepth" else d.quotient
    return [_refolded(rows, fold(rows.outer, site.attr("block_size") ** 2), site.outputs[0].shape)]


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(site: Site) -> Sequence[Value]:
    if any(map(is_counted, site.elements(0)[1:])):
        raise Mixes(BY_COUNT)
    return site.follow({2: kept(site.rank(2), range(1, site.rank(2)))}, shapes=[0])
