"""Define the ops that reduce each group of rows that share an id."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import NUMBERS, REALS, Array, DType
from flowexec.core.types.shapes import Shape
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.positions import int_tensor
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.array.scattering import combine_rows
from flowexec.kernels.define import INDEX_TYPE, builtin, type_attr
from flowexec.kernels.inputs import ints, known_size, new_dim, require_rank, require_sizes
from flowexec.kernels.math.accumulating import finite_range, mean_of, running_dtype


def row_shape(data: Shape, ids: Shape, what: str) -> Shape:
    """Return the shape of the slice of `data` that each of `ids` stands for."""
    if not (data and ids):
        return Shape(None)
    if len(ids) > len(data) or any(map(d.provably_differ, ids, data)):
        raise InvalidArgumentError(
            f"the shape of data, {data}, must begin with that of {what}, {ids}"
        )
    return data[len(ids) :]


def unsorted_segment_shape(c: InferenceContext) -> None:
    count = known_size(c, 2, "num_segments")
    if row := row_shape(c.input(0), c.input(1), "segment_ids"):
        c.set_output(0, [count, *row])


def _define_unsorted(
    kind: str, ufunc: str, types: frozenset[str], start: Callable[[DType], Any]
) -> None:
    @builtin(
        f"UnsortedSegment{kind}",
        inputs=["data: T", "segment_ids: Tindices", "num_segments: Tnumsegments"],
        outputs=["output: T"],
        attrs=[
            type_attr("T", types),
            "Tindices: {int16, int32, int64}" if kind == "Sum" else "Tindices: {int32, int64}",
            f"Tnumsegments: {INDEX_TYPE}",
        ],
        shape_fn=unsorted_segment_shape,
        host_memory=["num_segments"],
    )
    def reduce(data: Array, segment_ids: Array, num_segments: Array, *, xp: ModuleType) -> Any:
        (count,), row = ints(num_segments, "num_segments", 0), data.shape[segment_ids.ndim :]
        if count < 0 or data.shape[: segment_ids.ndim] != segment_ids.shape:
            raise InvalidArgumentError(f"cannot reduce {list(data.shape)} to {count} segments")
        ids = segment_ids.ravel().astype(np.intp, copy=False)
        rows = data.reshape(len(ids), math.prod(row))
        if rows.size and (last := ids.max()) >= count:
            raise InvalidArgumentError(f"segment id {last} is out of range for {count} segments")
        if rows.size and ids.min() < 0:
            rows, ids = rows[ids >= 0], ids[ids >= 0]
        table = xp.full((count, rows.shape[1]), start(data.dtype), data.dtype)
        return combine_rows(xp, ufunc, table, ids, rows).reshape(count, *row)


_define_unsorted("Sum", "add", NUMBERS, lambda dtype: 0)
_define_unsorted("Prod", "multiply", NUMBERS, lambda dtype: 1)
_define_unsorted("Max", "maximum", REALS, lambda dtype: finite_range(dtype)[0])
_define_unsorted("Min", "minimum", REALS, lambda dtype: finite_range(dtype)[1])


def unsorted_segment_sum(
    x: TensorLike,
    segment_ids: TensorLike,
    num_segments: int | Tensor,
    *,
    name: str | None = None,
) -> Tensor:
    """Sum the rows of `x` by their ids, so that row `i` of the result adds up those with id `i`.

    A row with a negative id is dropped.
    """
    with all_or_nothing("UnsortedSegmentSum", name, x, segment_ids, num_segments):
        ids, count = int_tensor(segment_ids), int_tensor(num_segments)
        return add_node("UnsortedSegmentSum", x, ids, count, name=name)


def _sorted_row(data: Shape, ids: Shape) -> Shape:
    require_rank(ids, "segment_ids", 1)
    return row_shape(data, ids.with_rank(1), "segment_ids")


def _segment_count(ids: Array) -> int:
    if (ids[1:] < ids[:-1]).any():
        raise InvalidArgumentError("segment_ids must be sorted")
    require_sizes(ids[:1].tolist(), "a segment id")
    return int(ids[-1]) + 1 if len(ids) else 0


def _sorted_shape(c: InferenceContext) -> None:
    if row := _sorted_row(c.input(0), c.input(1)):
        ids = c.input_value(1)
        c.set_output(0, [new_dim(c, "n") if ids is None else _segment_count(ids), *row])


def _define_sorted(kind: str, ufunc: str, types: frozenset[str]) -> None:
    @builtin(
        f"Segment{kind}",
        inputs=["data: T", "segment_ids: Tindices"],
        outputs=["output: T"],
        attrs=[type_attr("T", types), "Tindices: {int32, int64}"],
        shape_fn=_sorted_shape,
    )
    def reduce(data: Array, ids: Array, *, xp: ModuleType) -> Any:
        row = _sorted_row(Shape(data.shape), Shape(ids.shape))
        result = xp.full((_segment_count(ids), *row), kind == "Prod", data.dtype)
        starts = xp.flatnonzero(xp.diff(ids, prepend=-1))
        dtype = running_dtype(data.dtype, len(ids) if ufunc == "add" else 0)
        if kind == "Mean" and dtype.kind in "iu":
            dtype = np.dtype(f"{dtype.kind}8")
        found = getattr(xp, ufunc).reduceat(data, starts, 0, dtype)
        if kind == "Mean":
            counts = xp.diff(starts, append=len(ids)).astype(dtype)
            found = mean_of(xp, found, counts.reshape(-1, *[1] * len(row)))
        result[ids[starts]] = found
        return result


_define_sorted("Sum", "add", NUMBERS)
_define_sorted("Mean", "add", NUMBERS)
_define_sorted("Prod", "multiply", NUMBERS)
_define_sorted("Max", "maximum", REALS)
_define_sorted("Min", "minimum", REALS)
