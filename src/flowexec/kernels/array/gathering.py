"""Define the ops that pick elements or slices by position."""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import product
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape, normalize_axis, unknown_shape
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.positions import counted_from_start, int_tensor
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.array.filling import scalar_of
from flowexec.kernels.builders import as_tensor, flat_unless_axis, static_axis
from flowexec.kernels.define import builtin, output_cost
from flowexec.kernels.inputs import axis_in, elements, known_ints, require_axes
from flowexec.kernels.value_functions import rearranged

_INDICES = "Tindices: {int16, int32, int64}"
BAD_INDICES_POLICY = "bad_indices_policy: {'', 'DEFAULT', 'ERROR', 'IGNORE'} = ''"


def check_range(indices: Array, size: int) -> None:
    """Refuse any index that is negative, or is `size` or more."""
    # Read as unsigned, a negative index is a huge one, so one pass finds both faults.
    limit = min(size, 1 << 8 * indices.itemsize - 1)
    if indices.size and indices.view(f"u{indices.itemsize}").max() >= limit:
        index = indices[(indices < 0) | (indices >= size)][0]
        advice = "; only fx.take and x[indices] count from the end" * bool(-size <= int(index) < 0)
        raise InvalidArgumentError(
            f"index {index} is out of range for a dimension of {size}{advice}"
        )


def in_range(xp: ModuleType, points: Array, shape: tuple[int, ...]) -> Any:
    """Return a mask of the rows of `points` that are valid positions in `shape`."""
    return ((points >= 0) & (points < xp.array(shape))).all(1)


def _batch_rank(batch_dims: int, indices_rank: int) -> int:
    """Return the number of batch axes. A negative `batch_dims` counts back from `indices_rank`."""
    if abs(batch_dims) > indices_rank:
        raise InvalidArgumentError(
            f"batch_dims is {batch_dims}, but indices has rank {indices_rank}"
        )
    return batch_dims + indices_rank if batch_dims < 0 else batch_dims


def _batch_shape(params: Shape, indices: Shape, axis: int, batch_rank: int) -> Shape:
    """Return the shape of the batch axes, on which `params` and `indices` must agree."""
    if axis < batch_rank:
        raise InvalidArgumentError(f"axis {axis} is one of the {batch_rank} batch axes")
    if any(map(d.provably_differ, params[:batch_rank], indices[:batch_rank])):
        raise InvalidArgumentError(
            f"params {params} and indices {indices} must agree in their first {batch_rank} axes"
        )
    return params[:batch_rank].merge(indices[:batch_rank])


def _gather_shape(c: InferenceContext, axes: list[int] | None, batch_dims: int) -> None:
    params, indices = c.input(0), c.input(1)
    require_axes(params, "params")
    axis = None if axes is None or not params else normalize_axis(axes[0], len(params))
    if not params or not indices:
        return
    batch_rank = _batch_rank(batch_dims, len(indices))
    if axis is None and batch_rank < len(params) - 1:
        c.set_output(0, unknown_shape(len(params) - 1 + len(indices) - batch_rank))
        return
    axis = len(params) - 1 if axis is None else axis
    batch = _batch_shape(params, indices, axis, batch_rank)
    c.set_output(0, [*batch, *params[batch_rank:axis], *indices[batch_rank:], *params[axis + 1 :]])


def _gather_value(c: InferenceContext, axis: Array | None, batch_dims: int) -> Any:
    params, indices = elements(c, 0), c.input_value(1)
    if params is None or indices is None or axis is None:
        return None
    return _gather(params, indices, axis, xp=np, batch_dims=batch_dims)


def _lower_gather(
    site: Site, params: AbstractArray, indices: AbstractArray, axis: Array | None = None
) -> AbstractArray:
    along = axis_in(np.array(0) if axis is None else axis, "axis", params.ndim)
    if batch_rank := _batch_rank(site.attrs.get("batch_dims", 0), indices.ndim):
        if along != batch_rank:
            raise Unsupported
        site.tape.merge(params.shape[:along], indices.shape[:along])
    return site.tape.gather(params, indices, along, is_batched=batch_rank > 0)


@builtin(
    "GatherV2",
    inputs=["params: Tparams", "indices: Tindices", "axis: Taxis"],
    outputs=["output: Tparams"],
    attrs=["batch_dims: int = 0", "Tparams: type", _INDICES, "Taxis: {int32, int64}"],
    shape_fn=lambda c: _gather_shape(c, known_ints(c, 2, "axis", 0), c.get_attr("batch_dims")),
    value_fn=lambda c: _gather_value(c, c.input_value(2), c.get_attr("batch_dims")),
    host_memory=["axis"],
    lowering=Lowering(_lower_gather),
    cost=output_cost,
)
def _gather(params: Array, indices: Array, axes: Array, *, xp: ModuleType, batch_dims: int) -> Any:
    axis = axis_in(axes, "axis", params.ndim)
    if batch_rank := _batch_rank(batch_dims, indices.ndim):
        _batch_shape(Shape(params.shape), Shape(indices.shape), axis, batch_rank)
    shape = (*params.shape[:axis], *indices.shape[batch_rank:], *params.shape[axis + 1 :])
    if 0 in shape:
        return xp.empty(shape, params.dtype)
    check_range(indices, params.shape[axis])
    if batch_rank:
        before = params.shape[:axis]
        grid = xp.ix_(*map(xp.arange, (*before, 1)))[:-1]
        positions = indices.reshape(*before[:batch_rank], *[1] * (axis - batch_rank), -1)
        return params[(*grid, positions)].reshape(shape)
    # `take` is quicker, but would copy a table that is not contiguous.
    if params.flags.c_contiguous:
        return params.take(indices.ravel(), axis).reshape(shape)
    whole: list[Any] = [slice(None)] * axis
    return params[(*whole, indices.ravel())].reshape(shape)


@builtin(
    "Gather",
    inputs=["params: Tparams", "indices: Tindices"],
    outputs=["output: Tparams"],
    attrs=["validate_indices: bool = true", "Tparams: type", "Tindices: {int32, int64}"],
    shape_fn=lambda c: _gather_shape(c, [0], 0),
    value_fn=lambda c: _gather_value(c, np.array(0), 0),
    lowering=Lowering(_lower_gather),
    cost=output_cost,
)
def _gather_rows(params: Array, indices: Array, *, xp: ModuleType) -> Any:
    return _gather(params, indices, np.array(0), xp=xp, batch_dims=0)


def gather(
    x: TensorLike,
    indices: TensorLike,
    axis: int | Tensor | None = None,
    *,
    batch_dims: int = 0,
    name: str | None = None,
) -> Tensor:
    """Return the slices of `x` at `indices` along `axis`. A negative index is an error.

    `x` and `indices` share their first `batch_dims` axes, so that each row has its own indices. By
    default, `axis` is the first axis after those.
    """
    with all_or_nothing("GatherV2", name, x, indices, axis):
        positions = int_tensor(indices)
        if axis is None:
            axis = static_axis(batch_dims)
            if axis < 0:
                axis = _batch_rank(axis, len(positions.shape))
        return add_node("GatherV2", x, positions, axis, batch_dims=batch_dims, name=name)


def take(
    x: TensorLike, indices: TensorLike, axis: int | None = None, *, name: str | None = None
) -> Tensor:
    """Return the slices of `x` at `indices` along `axis`, counting negative indices from the end.

    With no `axis`, `x` is flattened first.
    """
    with all_or_nothing("GatherV2", name, x, indices):
        x, axis = flat_unless_axis(x, axis)
        x = as_tensor(x)
        positions = counted_from_start(indices, x, static_axis(axis))
        return add_node("GatherV2", x, positions, axis, name=name)


def _gather_nd_shape(c: InferenceContext) -> None:
    params, indices = c.input(0), c.input(1)
    require_axes(params, "params")
    require_axes(indices, "indices")
    if params and isinstance(depth := indices[-1], int):
        if depth > len(params):
            raise InvalidArgumentError(f"{depth} indices are too many for shape {params}")
        c.set_output(0, [*indices[:-1], *params[depth:]])


def _gather_nd_value(c: InferenceContext) -> Any:
    return rearranged(c, functools.partial(_gather_nd, xp=np, bad_indices_policy="ERROR"), [0])


def _lower_gather_nd(site: Site, params: AbstractArray, indices: AbstractArray) -> AbstractArray:
    tape, depth = site.tape, indices.shape[-1] if indices.ndim else None
    if not isinstance(depth, int) or not 0 < depth <= params.ndim:
        raise Unsupported
    places = tape.number(0)
    for axis, size in enumerate(params.shape[:depth]):
        inputs = places, indices.pick(-1, axis), tape.number(size)
        places = tape.apply(_fuse_next_axis, inputs, places.dtype)
    rows = tape.reshape(params, [product(params.shape[:depth]), *params.shape[depth:]])
    return tape.gather(rows, places, 0)


def _fuse_next_axis(e: Emitter, place: Element, index: Element, size: Element) -> Element:
    """Add one axis's index to a position in the flattened array, which a bad index makes -1.

    The position then stays -1, so the gather that reads it finds the fault.
    """
    index, bad = e.cast(index, np.dtype(np.int64)), e.constant(-1, place)
    is_good = e.bitwise(
        "&", e.compare(">", e.minimum(place, index), bad), e.compare("<", index, size)
    )
    return e.select(is_good, e.add(e.multiply(place, size), index), bad)


@builtin(
    "GatherNd",
    inputs=["params: Tparams", "indices: Tindices"],
    outputs=["output: Tparams"],
    attrs=["Tparams: type", _INDICES, BAD_INDICES_POLICY],
    shape_fn=_gather_nd_shape,
    value_fn=_gather_nd_value,
    lowering=Lowering(_lower_gather_nd),
    cost=output_cost,
)
def _gather_nd(params: Array, indices: Array, *, xp: ModuleType, bad_indices_policy: str) -> Any:
    require_axes(params.shape, "params")
    *leading, depth = indices.shape
    shape = (*leading, *params.shape[depth:])
    if not depth:
        return xp.broadcast_to(params, shape).copy()
    points = indices.reshape(math.prod(leading), depth)
    if bad_indices_policy == "IGNORE":
        return _gather_or_zero(xp, params, points).reshape(shape)
    for column, size in zip(points.T, params.shape[:depth], strict=True):
        check_range(column, size)
    return params[tuple(points.T)].reshape(shape)


def _gather_or_zero(xp: ModuleType, params: Array, points: Array) -> Any:
    count, depth = points.shape
    valid = in_range(xp, points, params.shape[:depth])
    slices = xp.full((count, *params.shape[depth:]), scalar_of(0, params.dtype), params.dtype)
    slices[valid] = params[tuple(points[valid].T)]
    return slices


def gather_nd(x: TensorLike, indices: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x[i, j, ...]` for each `[i, j, ...]` along the last axis of `indices`.

    A negative index is an error.
    """
    with all_or_nothing("GatherNd", name, x, indices):
        return add_node("GatherNd", x, int_tensor(indices), name=name)
