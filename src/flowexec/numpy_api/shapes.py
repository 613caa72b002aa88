"""This module has the rules that report shapes, or add, drop, reorder or broadcast axes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.shapes import Shape
from flowexec.graph.building import add_node, as_list, int_vector
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array import axes as builders
from flowexec.kernels.array.reshape import reshape as reshaped
from flowexec.kernels.builders import static_axis
from flowexec.numpy_api.dispatch import require_neutral, rule
from flowexec.numpy_api.operands import axes_of, axis_of, flat, items_of, size_argument, tensor


@rule(np.shape)
def shape(a: Tensor) -> Shape:
    return a.shape


@rule(np.ndim)
def ndim(a: Tensor) -> int:
    return a.ndim


@rule(np.size)
def size(a: Tensor, axis: Any = None) -> Dim:
    return a.size if axis is None else d.product([a.shape[i] for i in axes_of(a.ndim, axis)])


@rule(np.reshape)
def reshape(
    a: Any, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: Any = None
) -> Tensor:
    """Serve `np.reshape`, whose `shape` parameter is called `newshape` in NumPy 2.0."""
    require_neutral("order", order)
    return reshaped(tensor(a), newshape if shape is None else shape)


@rule(np.ravel)
def ravel(a: Any, order: Any = "C") -> Tensor:
    require_neutral("order", order)
    return flat(tensor(a))


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    return x if order == list(range(x.ndim)) else add_node("Transpose", x, order)


@rule(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tensor:
    x = tensor(a)
    return builders.transpose(x, range(x.ndim)[::-1] if axes is None else axes)


@rule(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Tensor:
    x = tensor(a)
    order, first, second = list(range(x.ndim)), axis_of(x, axis1), axis_of(x, axis2)
    order[first], order[second] = second, first
    return _permuted(x, order)


@rule(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Tensor:
    return swapaxes(x, -2, -1)


@rule(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    x = tensor(a)
    sources, destinations = axes_of(x.ndim, source), axes_of(x.ndim, destination)
    if len(sources) != len(destinations):
        raise InvalidArgumentError("source and destination must list as many axes as each other")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return _permuted(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


@rule(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Tensor:
    x = tensor(a)
    axis, before = axis_of(x, axis), static_axis(start)
    if before != x.ndim:
        before = axis_of(x, before)
    return moveaxis(x, axis, before - (axis < before))


@rule(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tensor:
    x, axes = tensor(a), list(map(static_axis, as_list(axis)))
    for each in axes if len(axes) == 1 else sorted(axes_of(x.ndim + len(axes), axes)):
        x = add_node("ExpandDims", x, each)
    return x


@rule(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Tensor:
    x = tensor(a)
    return builders.squeeze(x, axes_of(x.ndim, axis) if x.shape and axis is not None else axis)


def at_least(rank: int, a: Any) -> Tensor:
    """Return `a` with the axes of size 1 that NumPy adds to reach a rank of 1, 2 or 3."""
    x = tensor(a)
    if rank == 3 and x.ndim < 3:
        return at_least(2, x)[..., None]
    return expand_dims(x, range(rank - x.ndim))


def _at_least_rule(rank: int) -> Callable[..., Tensor | tuple[Tensor, ...]]:
    def each_at_least(*arys: Any) -> Tensor | tuple[Tensor, ...]:
        results = tuple(at_least(rank, x) for x in arys)
        return results[0] if len(results) == 1 else results

    return each_at_least


rule(np.atleast_1d)(_at_least_rule(1))
rule(np.atleast_2d)(_at_least_rule(2))
rule(np.atleast_3d)(_at_least_rule(3))


@rule(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tensor:
    return add_node("BroadcastTo", tensor(array), int_vector(shape))


@rule(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    tensors = list(map(tensor, args))
    sizes = [add_node("Shape", x, out_type="int64") for x in tensors]
    common = functools.reduce(functools.partial(add_node, "BroadcastArgs"), sizes)
    return tuple(broadcast_to(x, common) for x in tensors)


@rule(np.meshgrid)
def meshgrid(
    *xi: Any, copy: Any = True, sparse: Any = False, indexing: Any = "xy"
) -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    places = list(range(len(xi)))
    if indexing == "xy":
        places[:2] = places[1::-1]
    lines = [
        expand_dims(ravel(x), [axis for axis in range(len(xi)) if axis != place])
        for x, place in zip(xi, places, strict=True)
    ]
    return tuple(lines) if sparse else broadcast_arrays(*lines)


@rule(np.flip)
def flip(m: Any, axis: Any = None) -> Tensor:
    x = tensor(m)
    axes = list(range(x.ndim)) if axis is None else axes_of(x.ndim, axis)
    return add_node("ReverseV2", x, axes) if axes else x


@rule(np.flipud)
def flipud(m: Any) -> Tensor:
    return flip(m, 0)


@rule(np.fliplr)
def fliplr(m: Any) -> Tensor:
    return flip(m, 1)


@rule(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Tensor:
    x, turns = tensor(m), size_argument(k)
    plane = axes_of(x.ndim, axes)
    if len(plane) != 2 or isinstance(turns, Tensor):
        raise InvalidArgumentError("it takes two axes, and a plain int for k")
    flipped = flip(x, [[], plane[1], plane, plane[0]][turns % 4])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


@rule(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = tensor(a)
    if axis is None:
        return reshape(roll(flat(x), shift, 0), add_node("Shape", x, out_type="int64"))
    shifts, axes = items_of(shift), [axis_of(x, each) for each in as_list(axis)]
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    amounts = int_vector(list(map(size_argument, shifts)))
    return add_node("Roll", x, amounts, axes) if axes else x
