"""Define the ops that fill a new tensor with one value, and OneHot, which fills it with two."""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.inference import InferenceContext, unchanged_shape
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site
from flowexec.core.types.dtypes import ALL, Array, DType, DTypeLike, as_dtype
from flowexec.core.types.shapes import normalize_axis
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.positions import int_tensor
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.array.repeating import lower_broadcast
from flowexec.kernels.builders import as_tensor, checked_int32, common_dtype, static_axis
from flowexec.kernels.define import INDEX_TYPE, builtin, type_attr
from flowexec.kernels.inputs import elements, ints, known_shape, known_size, require_rank
from flowexec.kernels.value_functions import rearranged


def scalar_of(number: int, dtype: DType) -> Array:
    """Return 0 or 1 as a scalar of `dtype`. As in TensorFlow, the zero of objects is empty text."""
    return np.array("" if dtype.hasobject and not number else number, dtype)


def _fill_shape(c: InferenceContext) -> None:
    require_rank(c.input(1), "the value", 0)
    c.set_output(0, known_shape(c, 0, "dims"))


def _fill_value(c: InferenceContext) -> Any:
    shape, value = c.input_value(0), elements(c, 1)
    return None if shape is None else np.full(shape, value, object)


def _lower_fill(site: Site, dims: Array, value: AbstractArray) -> AbstractArray:
    site.tape.merge(value.shape, ())
    return lower_broadcast(site, value, dims)


@builtin(
    "Fill",
    inputs=["dims: index_type", "value: T"],
    outputs=["output: T"],
    attrs=["T: type", f"index_type: {INDEX_TYPE}"],
    shape_fn=_fill_shape,
    value_fn=_fill_value,
    host_memory=["dims"],
    lowering=Lowering(_lower_fill),
)
def _fill(dims: Array, value: Array, *, xp: ModuleType) -> Any:
    require_rank(value.shape, "the value", 0)
    return xp.full(ints(dims, "dims", 1), value, value.dtype)


def full(
    shape: IntsLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    name: str | None = None,
) -> Tensor:
    """Return a tensor of `shape` that is filled with `fill_value`.

    A `fill_value` that is not a scalar is broadcast to `shape`.
    """
    with all_or_nothing("Fill", name, shape, fill_value):
        sizes, value = int_vector(shape), as_tensor(fill_value, dtype)
        if value.shape.rank == 0:
            return add_node("Fill", sizes, value, name=name)
        return add_node("BroadcastTo", value, sizes, name=name)


def _filled(number: int, shape: IntsLike, dtype: DTypeLike, name: str | None) -> Tensor:
    with all_or_nothing("Fill", name, shape):
        return add_node("Fill", int_vector(shape), scalar_of(number, as_dtype(dtype)), name=name)


def zeros(shape: IntsLike, dtype: DTypeLike = "float32", *, name: str | None = None) -> Tensor:
    """Return a tensor of zeros, whose `shape` may mix ints and scalar tensors.

    A tensor of dtype object is filled with empty strings.
    """
    return _filled(0, shape, dtype, name)


def ones(shape: IntsLike, dtype: DTypeLike = "float32", *, name: str | None = None) -> Tensor:
    """Return a tensor of ones, whose `shape` may mix ints and scalar tensors."""
    return _filled(1, shape, dtype, name)


def _define_like(name: str, number: int, types: frozenset[str]) -> None:
    def fuse(e: Emitter, x: Element) -> Element:
        return e.constant(number, x)

    @builtin(
        name,
        inputs=["x: T"],
        outputs=["y: T"],
        attrs=[type_attr("T", types)],
        shape_fn=unchanged_shape,
        value_fn=lambda c: np.full(tuple(c.input(0)), number),
        fusion=lambda attrs: fuse,
    )
    def fill_like(x: Array, *, xp: ModuleType) -> Any:
        if x.dtype.hasobject and x.size and isinstance(x.flat[0], bytes):
            return xp.full(x.shape, b"", x.dtype)  # An empty str would never equal bytes.
        return xp.full(x.shape, scalar_of(number, x.dtype), x.dtype)


def _like(op: str, number: int, x: TensorLike, dtype: DTypeLike | None, name: str | None) -> Tensor:
    if dtype is None:
        return add_node(op, x, name=name)
    with all_or_nothing(op, name, x):
        return _filled(number, add_node("Shape", x, out_type="int64"), dtype, name)


_define_like("ZerosLike", 0, ALL)


def zeros_like(x: TensorLike, dtype: DTypeLike | None = None, *, name: str | None = None) -> Tensor:
    """Return zeros in the shape of `x`, and by default in its dtype."""
    return _like("ZerosLike", 0, x, dtype, name)


_define_like("OnesLike", 1, ALL - {"object"})


def ones_like(x: TensorLike, dtype: DTypeLike | None = None, *, name: str | None = None) -> Tensor:
    """Return ones in the shape of `x`, and by default in its dtype."""
    return _like("OnesLike", 1, x, dtype, name)


def _one_hot_shape(c: InferenceContext) -> None:
    dims, depth, axis = c.input(0).dims, known_size(c, 1, "depth"), c.get_attr("axis")
    require_rank(c.input(2), "on_value", 0)
    require_rank(c.input(3), "off_value", 0)
    if axis < -1:
        raise InvalidArgumentError(f"axis must be -1 or count from the front, but is {axis}")
    if dims is not None:
        axis = normalize_axis(axis, len(dims) + 1)
        c.set_output(0, [*dims[:axis], depth, *dims[axis:]])


def _one_hot_value(c: InferenceContext) -> Any:
    return rearranged(c, functools.partial(_one_hot, xp=np, axis=c.get_attr("axis")), [2, 3])


@builtin(
    "OneHot",
    inputs=["indices: TI", "depth: int32", "on_value: T", "off_value: T"],
    outputs=["output: T"],
    attrs=["axis: int = -1", "T: type", "TI: {uint8, int8, int32, int64} = DT_INT64"],
    shape_fn=_one_hot_shape,
    value_fn=_one_hot_value,
    host_memory=["depth"],
)
def _one_hot(
    indices: Array, depth: Array, on: Array, off: Array, *, xp: ModuleType, axis: int
) -> Any:
    require_rank(on.shape, "on_value", 0)
    require_rank(off.shape, "off_value", 0)
    (size,), axis = ints(depth, "depth", 0), normalize_axis(axis, indices.ndim + 1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    grid = indices.reshape(math.prod(before), math.prod(after))
    rows, columns = xp.nonzero((grid >= 0) & (grid < size))
    marks = xp.full((grid.shape[0], size, grid.shape[1]), off, off.dtype)
    marks[rows, grid[rows, columns], columns] = on
    return marks.reshape(*before, size, *after)


def one_hot(
    indices: TensorLike,
    depth: int | Tensor,
    *,
    on_value: TensorLike | None = None,
    off_value: TensorLike | None = None,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Encode each index as a vector of length `depth`, along a new axis.

    The vector has `on_value` (by default 1) at the index, and `off_value` (by default 0) elsewhere.
    An index that is out of range gives only `off_value`. The dtype is by default that of the two
    values, or float32 if neither is given.
    """
    with all_or_nothing("OneHot", name, indices, depth, on_value, off_value):
        positions = int_tensor(indices)
        if static_axis(axis) < -1:
            axis = normalize_axis(axis, len(positions.shape) + 1)
        given = [x for x in (on_value, off_value) if x is not None]
        if dtype is None:
            dtype = common_dtype(given) if given else "float32"
        kind = as_dtype(dtype)
        on = scalar_of(1, kind) if on_value is None else on_value
        off = scalar_of(0, kind) if off_value is None else off_value
        size = checked_int32(depth, "depth")
        return add_node("OneHot", positions, size, on, off, axis=axis, T=kind, name=name)
