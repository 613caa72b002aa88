"""Define ArgMax, ArgMin and TopK, which find the largest or smallest elements along an axis."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim, as_int, is_unknown
from flowexec.core.types.dtypes import (
    REALS,
    Array,
    DType,
    DTypeLike,
    accumulator,
    is_float,
)
from flowexec.core.types.shapes import normalize_axis, unknown_shape
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.positions import int_tensor, size_along
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import add_outputs, all_axes, as_tensor, flat_unless_axis
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import (
    axis_in,
    ints,
    known_ints,
    known_size,
    new_dim,
    require_axes,
    require_sizes,
)


def _search_shape(c: InferenceContext) -> None:
    dims, given = c.input(0).dims, known_ints(c, 1, "the axis", 0)
    if dims is None:
        return
    if not dims:
        raise InvalidArgumentError("a scalar has no axis to search")
    if given is None:
        c.set_output(0, unknown_shape(len(dims) - 1))
        return
    axis = normalize_axis(given[0], len(dims))
    if dims[axis] == 0:
        raise InvalidArgumentError(f"axis {axis} is empty, so it has no element to pick")
    c.set_output(0, dims[:axis] + dims[axis + 1 :])


def _define_search(name: str, worst: float, index_types: str, output_types: str) -> None:
    method = name.lower()

    @builtin(
        name,
        inputs=["input: T", "dimension: Tidx"],
        outputs=["output: output_type"],
        attrs=[
            type_attr("T", REALS | {"bool"}),
            f"Tidx: {index_types} = DT_INT32",
            f"output_type: {output_types} = DT_INT64",
        ],
        shape_fn=_search_shape,
        host_memory=["dimension"],
    )
    def search(x: Array, dimension: Array, *, xp: ModuleType, output_type: DType) -> Any:
        axis = axis_in(dimension, "the axis", x.ndim)
        if output_type.itemsize < 8 and (last := x.shape[axis] - 1) > np.iinfo(output_type).max:
            raise InvalidArgumentError(f"positions up to {last} do not fit {output_type}")
        if is_float(x.dtype) and (missing := xp.isnan(x)).any():  # TensorFlow skips a NaN.
            x = xp.where(missing, x.dtype.type(worst), x)
        return getattr(x, method)(axis).astype(output_type, copy=False)


def _search(
    op: str,
    x: TensorLike,
    axis: int | Tensor | None,
    keepdims: bool,
    dtype: DTypeLike,
    name: str | None,
) -> Tensor:
    with all_or_nothing(op, name, x, axis):
        operands = flat_unless_axis(x, axis)
        if not keepdims:
            return add_node(op, *operands, output_type=dtype, name=name)
        positions = add_node(op, *operands, output_type=dtype)
        if axis is None:
            return add_node("Reshape", positions, [1] * len(all_axes(x)), name=name)
        return add_node("ExpandDims", positions, axis, name=name)


_define_search("ArgMax", -math.inf, "{int16, int32, int64}", "{int16, uint16, int32, int64}")


def argmax(
    x: TensorLike,
    axis: int | Tensor | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike = "int64",
    name: str | None = None,
) -> Tensor:
    """Return the position of the first largest element along `axis`, skipping NaN.

    With no `axis`, the position is in `x` flattened.
    """
    return _search("ArgMax", x, axis, keepdims, dtype, name)


_define_search("ArgMin", math.inf, "{int32, int64}", "{int32, int64}")


def argmin(
    x: TensorLike,
    axis: int | Tensor | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike = "int64",
    name: str | None = None,
) -> Tensor:
    """Return the position of the first smallest element along `axis`, skipping NaN.

    With no `axis`, the position is in `x` flattened.
    """
    return _search("ArgMin", x, axis, keepdims, dtype, name)


# Up to this many elements, a full sort is quicker than the extra calls that a partition needs.
_FEW = 512


def _top_k_shape(c: InferenceContext, k: Dim) -> None:
    x = c.input(0)
    require_axes(x, "input")
    if isinstance(k, int) and isinstance(length := x[-1], int) and k > length:
        raise InvalidArgumentError(f"k is {k}, but the last dimension is only {length}")
    if x:
        for output in range(2):
            c.set_output(output, [*x[:-1], new_dim(c, "k") if is_unknown(k) else k])


def _top_k_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 4 * math.prod(inputs[0]) + 32 * math.prod(output)  # A few passes, then a sort.


@builtin(
    "TopKV2",
    inputs=["input: T", "k: Tk"],
    outputs=["values: T", "indices: index_type"],
    attrs=[
        "sorted: bool = true",
        type_attr("T", REALS),
        "Tk: {int16, int32, int64} = DT_INT32",
        "index_type: {int16, int32, int64} = DT_INT32",
    ],
    shape_fn=lambda c: _top_k_shape(c, known_size(c, 1, "k")),
    host_memory=["k"],
    cost=_top_k_cost,
)
def _top_k(x: Array, count: Array, *, xp: ModuleType, index_type: DType) -> tuple[Array, Array]:
    (k,), (*leading, length) = ints(count, "k", 0), x.shape
    if not 0 <= k <= length:
        raise InvalidArgumentError(f"cannot take {k} of {length} elements")
    if length > 1 << 8 * index_type.itemsize - 1:
        raise InvalidArgumentError(f"positions up to {length - 1} do not fit {index_type}")
    rows = x.reshape(math.prod(leading), length)
    keys = rows.astype(accumulator(x.dtype), copy=False)
    if keys.dtype.kind == "f" and (missing := xp.isnan(keys)).any():  # ArgMax skips NaN too.
        keys = xp.where(missing, -math.inf, keys)
    positions = _top_positions(xp, keys, k)
    values = _pick(xp, rows, positions)
    return values.reshape(*leading, k), positions.astype(index_type).reshape(*leading, k)


@builtin(
    "TopK",
    inputs=["input: T"],
    outputs=["values: T", "indices: int32"],
    attrs=["k: int >= 0", "sorted: bool = true", type_attr("T", REALS)],
    shape_fn=lambda c: _top_k_shape(c, c.get_attr("k")),
    cost=_top_k_cost,
)
def _top_k_by_attr(x: Array, *, xp: ModuleType, k: int) -> Any:
    return _top_k(x, np.array(k), xp=xp, index_type=np.dtype("int32"))


def _top_positions(xp: ModuleType, rows: Array, k: int) -> Any:
    """Return the positions of the `k` largest elements of each row, largest first."""
    length = rows.shape[1]
    if k == 0:
        return xp.empty((len(rows), 0), np.intp)
    if k == 1:
        return rows.argmax(1)[:, None]
    if rows.size <= _FEW or 2 * k > length:
        return _descending(rows)[:, :k]
    least = xp.partition(rows, length - k)[:, length - k, None]
    chosen = xp.flatnonzero(rows >= least)
    if len(chosen) > k * len(rows):  # Of those that tie for the last place, the first ones stay.
        above, tied = rows > least, rows == least
        room = k - above.sum(1, keepdims=True)
        chosen = xp.flatnonzero(above | tied & (tied.cumsum(1) <= room))
    positions = chosen.reshape(-1, k) % length
    return _pick(xp, positions, _descending(_pick(xp, rows, positions)))


def _descending(rows: Array) -> Any:
    """Return the stable descending order of each row, without negating, which could overflow."""
    return rows.shape[1] - 1 - rows[:, ::-1].argsort(kind="stable")[:, ::-1]


def _pick(xp: ModuleType, rows: Array, positions: Array) -> Any:
    return rows[xp.arange(len(rows))[:, None], positions]


def top_k(x: TensorLike, k: int | Tensor, *, name: str | None = None) -> tuple[Tensor, Tensor]:
    """Return the `k` largest elements along the last axis, and their int32 positions.

    The largest comes first, and of equal elements the earlier. NaN counts as -inf. An axis that is
    shorter than `k` gives all of its elements.
    """
    with all_or_nothing("TopKV2", name, x, k):
        x = as_tensor(x)
        require_axes(x.shape, "x")
        length, number = size_along(x, -1), as_int(k)
        if isinstance(length, int) and number is not None:
            count: Any = min(number, length)
        else:
            require_sizes([number], "k")
            count = add_node("Minimum", int_tensor(k, "int64"), length)
        values, positions = add_outputs("TopKV2", x, count, name=name)
        return values, positions
