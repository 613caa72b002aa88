"""Define the ops that put elements in another order."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape, normalize_axis
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import all_axes
from flowexec.kernels.define import INDEX_TYPE, builtin, output_cost
from flowexec.kernels.inputs import (
    distinct_axes,
    ints,
    known_ints,
    require_axes,
    require_rank,
    require_shape,
)
from flowexec.kernels.value_functions import rearranged


def _reverse_shape(c: InferenceContext) -> None:
    x, axes = c.input(0), known_ints(c, 1, "axis", 1)
    if x.rank is not None and axes is not None:
        distinct_axes(axes, x.rank)
    c.set_output(0, x)


def _reversed(x: Array, axis: Array) -> Array:
    axes = distinct_axes(ints(axis, "axis", 1), x.ndim)
    index: list[Any] = [slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)]
    return x[(*index, ...)]


def _lower_reverse(site: Site, x: AbstractArray, axes: Array) -> AbstractArray:
    for axis in distinct_axes(ints(axes, "axis", 1), x.ndim):
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


builtin(
    "ReverseV2",
    inputs=["tensor: T", "axis: Tidx"],
    outputs=["output: T"],
    attrs=[f"Tidx: {INDEX_TYPE}", "T: type"],
    shape_fn=_reverse_shape,
    value_fn=lambda c: rearranged(c, _reversed, [0]),
    host_memory=["axis"],
    lowering=Lowering(_lower_reverse),
    is_view=True,
    cost=output_cost,  # The op that reads the view pays for reordering it.
)(_reversed)


def flip(x: TensorLike, axis: IntsLike | None = None, *, name: str | None = None) -> Tensor:
    """Reverse the order of the elements of `x` along `axis`, or by default along all axes."""
    with all_or_nothing("ReverseV2", name, x, axis):
        axes = all_axes(x) if axis is None else int_vector(axis)
        return add_node("ReverseV2", x, axes, name=name)


def _flagged_shape(x: Shape, flags: Shape) -> Shape:
    require_rank(flags, "dims", 1)
    if d.provably_differ(flags[0], x.rank):
        raise InvalidArgumentError(f"dims has {flags[0]} entries, but x has rank {x.rank}")
    return x


def _flagged_value(c: InferenceContext) -> Any:
    return rearranged(c, _reverse_flagged, [0])


def _lower_flagged(site: Site, x: AbstractArray, flags: Array) -> AbstractArray:
    _flagged_shape(Shape([None] * x.ndim), Shape(flags.shape))
    return _lower_reverse(site, x, np.flatnonzero(list(map(bool, flags))))


@builtin(
    "Reverse",
    inputs=["tensor: T", "dims: bool"],
    outputs=["output: T"],
    attrs=["T: type"],
    shape_fn=lambda c: c.set_output(0, _flagged_shape(c.input(0), c.input(1))),
    value_fn=_flagged_value,
    host_memory=["dims"],
    lowering=Lowering(_lower_flagged),
    is_view=True,
    cost=output_cost,
)
def _reverse_flagged(x: Array, flags: Array) -> Array:
    _flagged_shape(Shape(x.shape), Shape(flags.shape))
    return _reversed(x, np.flatnonzero(flags))


def _check_roll(x: Shape, shift: Shape, axis: Shape) -> None:
    require_axes(x, "input")
    require_rank(axis, "axis", 0, 1)
    require_shape(shift, "shift", axis)


def _roll_shape(c: InferenceContext) -> None:
    _check_roll(x := c.input(0), c.input(1), c.input(2))
    if x:
        for axis in known_ints(c, 2, "axis", 0, 1) or ():
            normalize_axis(axis, len(x))
    c.set_output(0, x)


def _roll_value(c: InferenceContext) -> Any:
    return rearranged(c, functools.partial(_roll, xp=np), [0])


@builtin(
    "Roll",
    inputs=["input: T", "shift: Tshift", "axis: Taxis"],
    outputs=["output: T"],
    attrs=["T: type", "Tshift: {int32, int64}", "Taxis: {int32, int64}"],
    shape_fn=_roll_shape,
    value_fn=_roll_value,
    host_memory=["shift", "axis"],
)
def _roll(x: Array, shift: Array, axis: Array, *, xp: ModuleType) -> Any:
    _check_roll(Shape(x.shape), Shape(shift.shape), Shape(axis.shape))
    return xp.roll(x, shift.ravel().tolist(), axis.ravel().tolist())


def _sequences_shape(x: Shape, lengths: Shape, seq_dim: int, batch_dim: int) -> Shape:
    require_rank(lengths, "seq_lengths", 1)
    if x.dims is None:
        return x
    distinct_axes([seq_dim, batch_dim], len(x))
    dims = list(x.dims)
    if d.provably_differ(dims[batch_dim], lengths[0]):
        raise InvalidArgumentError(
            f"there are {dims[batch_dim]} sequences, but {lengths[0]} lengths"
        )
    dims[batch_dim] = d.most_precise(dims[batch_dim], lengths[0])
    return Shape(dims)


@builtin(
    "ReverseSequence",
    inputs=["input: T", "seq_lengths: Tlen"],
    outputs=["output: T"],
    attrs=[
        "seq_dim: int >= 0",
        "batch_dim: int >= 0 = 0",
        "T: type",
        "Tlen: {int32, int64} = DT_INT64",
    ],
    shape_fn=lambda c: c.set_output(
        0, _sequences_shape(c.input(0), c.input(1), c.get_attr("seq_dim"), c.get_attr("batch_dim"))
    ),
)
def _reverse_sequence(
    x: Array, lengths: Array, *, xp: ModuleType, seq_dim: int, batch_dim: int
) -> Any:
    _sequences_shape(Shape(x.shape), Shape(lengths.shape), seq_dim, batch_dim)
    steps, ends = xp.arange(x.shape[seq_dim]), lengths[:, None]
    if (stray := lengths[(lengths < 0) | (lengths > len(steps))]).size:
        raise InvalidArgumentError(f"a length must be from 0 to {len(steps)}, not {stray[0]}")
    sources = xp.where(steps < ends, ends - 1 - steps, steps)
    rows = xp.moveaxis(x, (batch_dim, seq_dim), (0, 1))[xp.arange(len(ends))[:, None], sources]
    return xp.moveaxis(rows, (0, 1), (batch_dim, seq_dim))


def _inverse_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "x", 1)
    c.set_output(0, [c.input(0)[0]])


def _inverse_value(c: InferenceContext) -> Any:
    x = c.input_value(0)
    if x is None or sorted(x.tolist()) != list(range(len(x))):
        return None
    return x.argsort()


@builtin(
    "InvertPermutation",
    inputs=["x: T"],
    outputs=["y: T"],
    attrs=[f"T: {INDEX_TYPE}"],
    shape_fn=_inverse_shape,
    value_fn=_inverse_value,
)
def _inverse(x: Array, *, xp: ModuleType) -> Any:
    require_rank(x.shape, "x", 1)
    inverse, valid = xp.full(len(x), -1, x.dtype), (x >= 0) & (x < len(x))
    inverse[x[valid]] = xp.flatnonzero(valid)
    if inverse.min(initial=0) < 0:
        raise InvalidArgumentError(f"x is no permutation: it lacks {inverse.argmin()}")
    return inverse
