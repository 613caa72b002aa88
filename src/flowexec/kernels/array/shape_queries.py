"""Define the ops that report shapes."""

from __future__ import annotations

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import Int, Site
from flowexec.core.ops.lowering.integers import product
from flowexec.core.types.dtypes import Array, DType, DTypeLike
from flowexec.core.types.shapes import Shape, broadcast
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import INDEX_TYPE, builtin, no_cost
from flowexec.kernels.inputs import ints, known_shape, scalar_shape


def _counts(counts: int | tuple[int, ...], out_type: DType) -> Array:
    try:
        return np.array(counts, out_type)
    except OverflowError:
        raise InvalidArgumentError(f"{counts} does not fit {out_type}; ask for int64") from None


@builtin(
    "Shape",
    inputs=["input: T"],
    outputs=["output: out_type"],
    attrs=["T: type", f"out_type: {INDEX_TYPE}"],
    shape_fn=lambda c: c.set_output(0, [c.input(0).rank]),
    value_fn=lambda c: c.input(0).dims,
    host_memory=["output"],
    on_sizes=lambda site, shape: shape,
    reads_only_shapes=True,
    cost=no_cost,
)
def _shape(x: Array, *, out_type: DType) -> Array:
    return _counts(x.shape, out_type)


def shape(x: TensorLike, *, dtype: DTypeLike = "int32", name: str | None = None) -> Tensor:
    """Return the shape that `x` has in this step, as a vector of int32 or int64."""
    return add_node("Shape", x, out_type=dtype, name=name)


def _shape_n_shape(c: InferenceContext) -> None:
    for index in range(c.num_inputs):
        c.set_output(index, [c.input(index).rank])


@builtin(
    "ShapeN",
    inputs=["input: N * T"],
    outputs=["output: N * out_type"],
    attrs=["N: int >= 1", "T: type", f"out_type: {INDEX_TYPE}"],
    shape_fn=_shape_n_shape,
    value_fn=lambda c: [c.input(index).dims for index in range(c.num_inputs)],
    host_memory=["output"],
    on_sizes=lambda site, *shapes: shapes,
    reads_only_shapes=True,
    cost=no_cost,
)
def _shape_n(*inputs: Array, out_type: DType) -> list[Array]:
    return [_counts(x.shape, out_type) for x in inputs]


@builtin(
    "Rank",
    inputs=["input: T"],
    outputs=["output: int32"],
    attrs=["T: type"],
    shape_fn=scalar_shape,
    value_fn=lambda c: c.input(0).rank,
    host_memory=["output"],
    on_sizes=lambda site, shape: len(shape),
    reads_only_shapes=True,
    cost=no_cost,
)
def _rank(x: Array) -> Array:
    return np.array(x.ndim, np.int32)


def rank(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the number of dimensions of `x`, as an int32 scalar."""
    return add_node("Rank", x, name=name)


@builtin(
    "Size",
    inputs=["input: T"],
    outputs=["output: out_type"],
    attrs=["T: type", f"out_type: {INDEX_TYPE}"],
    shape_fn=scalar_shape,
    value_fn=lambda c: c.input(0).size,
    host_memory=["output"],
    on_sizes=lambda site, shape: product(shape),
    reads_only_shapes=True,
    cost=no_cost,
)
def _size(x: Array, *, out_type: DType) -> Array:
    return _counts(x.size, out_type)


def size(x: TensorLike, *, dtype: DTypeLike = "int32", name: str | None = None) -> Tensor:
    """Return the number of elements of `x`, as an int32 or int64 scalar."""
    return add_node("Size", x, out_type=dtype, name=name)


def _broadcast_args(c: InferenceContext) -> Shape:
    return broadcast(known_shape(c, 0, "s0"), known_shape(c, 1, "s1"))


def _broadcast_sizes(site: Site, s0: Array, s1: Array) -> list[Int]:
    shapes = ints(s0, "s0", 1), ints(s1, "s1", 1)
    site.tape.require_sizes([*shapes[0], *shapes[1]])
    return site.tape.broadcast_shapes(*shapes)


@builtin(
    "BroadcastArgs",
    inputs=["s0: T", "s1: T"],
    outputs=["r0: T"],
    attrs=[f"T: {INDEX_TYPE}"],
    shape_fn=lambda c: c.set_output(0, [_broadcast_args(c).rank]),
    value_fn=lambda c: _broadcast_args(c).dims,
    host_memory=["s0", "s1", "r0"],
    on_sizes=_broadcast_sizes,
)
def _broadcast_shapes(s0: Array, s1: Array) -> Array:
    return np.array(broadcast(Shape(ints(s0, "s0", 1)), Shape(ints(s1, "s1", 1))).dims, s0.dtype)
