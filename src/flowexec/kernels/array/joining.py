"""Define the ops that join several tensors into one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape, normalize_axis, unknown_shape
from flowexec.graph.building import add_node, all_or_nothing, is_list
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import static_axis
from flowexec.kernels.define import INDEX_TYPE, builtin
from flowexec.kernels.inputs import axis_in, elements, known_ints


def _concat_shape(c: InferenceContext, axis_input: int) -> None:
    shapes = [c.input(i) for i in range(c.num_inputs) if i != axis_input]
    axes = known_ints(c, axis_input, "axis", 0)
    ranks = {shape.rank for shape in shapes if shape.rank is not None}
    if len(ranks) > 1 or 0 in ranks:
        raise InvalidArgumentError(f"inputs must share one rank above 0, but have {sorted(ranks)}")
    rank = max(ranks, default=None)
    if rank is None or axes is None:
        c.set_output(0, unknown_shape(rank))
        return
    axis = normalize_axis(axes[0], rank)
    dims = [d.total(shape[axis] for shape in shapes)] * rank
    for other in set(range(rank)) - {axis}:
        sizes = [shape[other] for shape in shapes]
        dims[other] = functools.reduce(d.most_precise, sizes)
        for size in sizes:
            if d.provably_differ(size, dims[other]):
                raise InvalidArgumentError(
                    f"inputs may differ along axis {axis} only, but axis {other} is both"
                    f" {dims[other]} and {size}"
                )
    c.set_output(0, dims)


def _concat_value(c: InferenceContext, axis_input: int) -> Array | None:
    parts = [elements(c, i) for i in range(c.num_inputs) if i != axis_input]
    axis = c.input_value(axis_input)
    known = [part for part in parts if part is not None]
    return None if axis is None or len(known) < len(parts) else np.concatenate(known, axis.item())


def _lower_concat(site: Site, values: Sequence[AbstractArray], axis: int) -> AbstractArray:
    length = sum(x.shape[axis] for x in values)
    shapes = [[*x.narrow(axis, 0, length).shape] for x in values]
    joined = site.tape.empty_like(functools.reduce(site.tape.merge, shapes), *values)
    start: Int = 0
    for x in values:
        site.tape.copy(joined.narrow(axis, start, x.shape[axis]), x)
        start += x.shape[axis]
    return joined


def _lower_along(site: Site, axis: Array, *values: AbstractArray) -> AbstractArray:
    return _lower_concat(site, values, axis_in(axis, "axis", values[0].ndim))


@builtin(
    "ConcatV2",
    inputs=["values: N * T", "axis: Tidx"],
    outputs=["output: T"],
    attrs=["N: int >= 2", "T: type", f"Tidx: {INDEX_TYPE}"],
    shape_fn=lambda c: _concat_shape(c, c.num_inputs - 1),
    value_fn=lambda c: _concat_value(c, c.num_inputs - 1),
    host_memory=["axis"],
    lowering=Lowering(lambda site, *xs: _lower_along(site, xs[-1], *xs[:-1])),
)
def _concat(*inputs: Array, xp: ModuleType) -> Array:
    joined: Array = xp.concatenate(inputs[:-1], axis_in(inputs[-1], "axis", inputs[0].ndim))
    return joined


@builtin(
    "Concat",
    inputs=["concat_dim: int32", "values: N * T"],
    outputs=["output: T"],
    attrs=["N: int >= 2", "T: type"],
    shape_fn=lambda c: _concat_shape(c, 0),
    value_fn=lambda c: _concat_value(c, 0),
    host_memory=["concat_dim"],
    lowering=Lowering(_lower_along),
)
def _concat_after_axis(axis: Array, *values: Array, xp: ModuleType) -> Any:
    return _concat(*values, axis, xp=xp)


def concat(xs: Iterable[TensorLike], axis: int | Tensor = 0, *, name: str | None = None) -> Tensor:
    """Join the tensors `xs` end to end along an existing axis."""
    parts: Any = list(xs) if is_list(xs) else xs
    if not isinstance(parts, list) or len(parts) != 1:
        return add_node("ConcatV2", parts, axis, name=name)
    with all_or_nothing("ConcatV2", name, *parts, axis):  # The op takes two or more.
        alone = add_node("Identity", parts[0], name=name)
        if alone.shape.rank is not None and not isinstance(axis, Tensor):
            normalize_axis(static_axis(axis), alone.shape.rank)
        return alone


def _pack_shape(c: InferenceContext) -> None:
    dims = functools.reduce(Shape.merge, map(c.input, range(c.num_inputs))).dims
    if dims is not None:
        axis = normalize_axis(c.get_attr("axis"), len(dims) + 1)
        c.set_output(0, [*dims[:axis], c.num_inputs, *dims[axis:]])


def _pack_value(c: InferenceContext) -> Array | None:
    known = [part for i in range(c.num_inputs) if (part := elements(c, i)) is not None]
    return np.stack(known, c.get_attr("axis")) if len(known) == c.num_inputs else None


def _lower_pack(site: Site, *values: AbstractArray) -> AbstractArray:
    axis = normalize_axis(site.attrs["axis"], values[0].ndim + 1)
    return _lower_concat(site, [x.expand(axis) for x in values], axis)


@builtin(
    "Pack",
    inputs=["values: N * T"],
    outputs=["output: T"],
    attrs=["N: int >= 1", "T: type", "axis: int = 0"],
    shape_fn=_pack_shape,
    value_fn=_pack_value,
    lowering=Lowering(_lower_pack),
)
def _pack(*values: Array, xp: ModuleType, axis: int) -> Array:
    stacked: Array = xp.stack(values, axis)
    return stacked


def stack(xs: Iterable[TensorLike], axis: int = 0, *, name: str | None = None) -> Tensor:
    """Join the tensors `xs`, which must have one shape, along a new axis."""
    return add_node("Pack", xs, axis=axis, name=name)
