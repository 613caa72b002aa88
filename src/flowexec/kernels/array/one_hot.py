"""OneHot: positions as rows that mark them."""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array, DTypeLike, as_dtype
from flowexec.core.types.shapes import normalize_axis
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.positions import int_tensor
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.array.filling import scalar_of
from flowexec.kernels.builders import checked_int32, common_dtype, plain_axis
from flowexec.kernels.define import builtin
from flowexec.kernels.following import rearranged
from flowexec.kernels.inputs import ints, known_size, require_rank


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
        if plain_axis(axis) < -1:
            axis = normalize_axis(axis, len(positions.shape) + 1)
        given = [x for x in (on_value, off_value) if x is not None]
        if dtype is None:
            dtype = common_dtype(given) if given else "float32"
        kind = as_dtype(dtype)
        on = scalar_of(1, kind) if on_value is None else on_value
        off = scalar_of(0, kind) if off_value is None else off_value
        size = checked_int32(depth, "depth")
        return add_node("OneHot", positions, size, on, off, axis=axis, T=kind, name=name)
