"""Define the ops that add, drop or reorder axes. Their results are views."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import equal
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import normalize_axis, unknown_shape
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, as_list, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import all_axes
from flowexec.kernels.define import INDEX_TYPE, builtin, output_cost
from flowexec.kernels.inputs import ints, known_ints, same_elements
from flowexec.kernels.value_functions import rearranged


def _expand_dims_shape(c: InferenceContext) -> None:
    if d.provably_differ(c.input(1).size, 1):
        raise InvalidArgumentError(f"dim must hold one value, but has shape {c.input(1)}")
    dims = c.input(0).dims
    if dims is None:
        return
    if (dim := c.input_value(1)) is None:
        c.set_output(0, unknown_shape(len(dims) + 1))
    else:
        axis = normalize_axis(dim.item(), len(dims) + 1)
        c.set_output(0, [*dims[:axis], 1, *dims[axis:]])


@builtin(
    "ExpandDims",
    inputs=["input: T", "dim: Tdim"],
    outputs=["output: T"],
    attrs=["T: type", f"Tdim: {INDEX_TYPE}"],
    shape_fn=_expand_dims_shape,
    value_fn=same_elements,
    host_memory=["dim"],
    lowering=Lowering(lambda site, x, dim: x.expand(normalize_axis(dim.item(), x.ndim + 1))),
    is_view=True,
)
def _expand_dims(x: Array, dim: Array) -> Array:
    axis = normalize_axis(dim.item(), x.ndim + 1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def expand_dims(x: TensorLike, axis: int | Tensor, *, name: str | None = None) -> Tensor:
    """Insert a dimension of size 1 into `x` at `axis`."""
    return add_node("ExpandDims", x, axis, name=name)


def _squeezed(dims: Sequence[Dim], squeeze_dims: list[int]) -> list[Dim] | None:
    if not squeeze_dims:
        # A size that may or may not be 1 leaves the rank open.
        is_known = all(dim == 1 or d.provably_differ(dim, 1) for dim in dims)
        return [dim for dim in dims if dim != 1] if is_known else None
    axes = {normalize_axis(axis, len(dims)) for axis in squeeze_dims}
    for axis in axes:
        if d.provably_differ(dims[axis], 1):
            raise InvalidArgumentError(
                f"cannot squeeze axis {axis}: its size is {dims[axis]}, not 1"
            )
    return [dim for axis, dim in enumerate(dims) if axis not in axes]


def _squeeze_shape(c: InferenceContext) -> None:
    if (dims := c.input(0).dims) is not None:
        c.set_output(0, _squeezed(dims, c.get_attr("squeeze_dims")))


def _lower_squeeze(site: Site, x: AbstractArray) -> AbstractArray:
    axes = {normalize_axis(axis, x.ndim) for axis in site.attrs["squeeze_dims"]}
    if not axes and not all(isinstance(size, int) for size in x.shape):
        raise Unsupported
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    site.tape.require(*[equal(x.shape[axis], 1) for axis in axes])
    return x.transpose([axis for axis in range(x.ndim) if axis not in axes])


@builtin(
    "Squeeze",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=["T: type", "squeeze_dims: list(int) >= 0 = []"],
    shape_fn=_squeeze_shape,
    value_fn=same_elements,
    lowering=Lowering(_lower_squeeze),
    is_view=True,
)
def _squeeze(x: Array, *, squeeze_dims: list[int]) -> Array:
    if len(squeeze_dims) == 1:
        return x.squeeze(normalize_axis(squeeze_dims[0], x.ndim))
    return x.squeeze(tuple({normalize_axis(axis, x.ndim) for axis in squeeze_dims}) or None)


def squeeze(
    x: TensorLike, axis: int | Iterable[int] | None = None, *, name: str | None = None
) -> Tensor:
    """Remove the dimensions at `axis` from `x`, or by default every dimension of size 1.

    Each dimension that `axis` names must have size 1.
    """
    if axis is None:
        return add_node("Squeeze", x, name=name)
    axes = as_list(axis)
    # The op would take an empty list to mean every axis of size 1.
    return (
        add_node("Squeeze", x, squeeze_dims=axes, name=name)
        if axes
        else add_node("Identity", x, name=name)
    )


def _permutation(perm: list[int], rank: int) -> list[int]:
    axes = [normalize_axis(axis, rank) for axis in perm]
    if sorted(axes) != list(range(rank)):
        raise InvalidArgumentError(f"perm {perm} must list each of the {rank} axes once")
    return axes


def _transpose_shape(c: InferenceContext) -> None:
    x, perm = c.input(0), known_ints(c, 1, "perm", 1)
    length = c.input(1).size
    if d.provably_differ(length, x.rank):
        raise InvalidArgumentError(f"perm has {length} entries, but x has rank {x.rank}")
    if perm is not None:
        c.set_output(0, [x[axis] for axis in _permutation(perm, len(perm))])
    elif x.rank in (0, 1):
        c.set_output(0, x)
    else:
        c.set_output(0, unknown_shape(length if isinstance(length, int) else x.rank))


def _transpose_value(c: InferenceContext) -> Any:
    return rearranged(c, _transpose, [0])


def _lower_transpose(site: Site, x: AbstractArray, perm: Array) -> AbstractArray:
    return x.transpose(_permutation(ints(perm, "perm", 1), x.ndim))


@builtin(
    "Transpose",
    inputs=["x: T", "perm: Tperm"],
    outputs=["y: T"],
    attrs=["T: type", f"Tperm: {INDEX_TYPE}"],
    shape_fn=_transpose_shape,
    value_fn=_transpose_value,
    host_memory=["perm"],
    lowering=Lowering(_lower_transpose),
    is_view=True,
    cost=output_cost,  # The op that reads the view pays for reordering it.
)
def _transpose(x: Array, perm: Array) -> Array:
    return x.transpose(_permutation(ints(perm, "perm", 1), x.ndim))


def transpose(x: TensorLike, axes: IntsLike | None = None, *, name: str | None = None) -> Tensor:
    """Put the axes of `x` in the order `axes`, or by default reverse them."""
    with all_or_nothing("Transpose", name, x, axes):
        perm = all_axes(x)[::-1] if axes is None else int_vector(axes)
        return add_node("Transpose", x, perm, name=name)
