"""Ops that bring equal keys together."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any, Literal, overload

import numpy as np

from flowexec.core import dims as d
from flowexec.core.dtypes import NUMBERS, Array, DType, accumulator
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.positions import int_tensor
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import (
    INDEX_TYPE,
    add_outputs,
    as_tensor,
    builtin,
    ints,
    known_size,
    new_dim,
    require_rank,
    type_attr,
)

# What sorting or hashing one element costs, in elementwise operations.
_COST_OF_A_KEY = 32
# Adding one by one, the error of float32 grows with the count.
_LONGEST_FLOAT32_SUM = 1024


def _unique_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "x", 1)
    size = c.input(0)[0]
    c.set_output(0, [size if size in (0, 1) else new_dim(c, "n")])
    c.set_output(1, [size])


@builtin(
    "Unique",
    inputs=["x: T"],
    outputs=["y: T", "idx: out_idx"],
    attrs=["T: type", f"out_idx: {INDEX_TYPE}"],
    shape_fn=_unique_shape,
    cost=lambda inputs, output: _COST_OF_A_KEY * math.prod(inputs[0]),
)
def _unique(x: Array, *, xp: ModuleType, out_idx: DType) -> tuple[Array, Array]:
    require_rank(x.shape, "x", 1)
    first_seen = _first_seen_objects(x) if x.dtype.hasobject else _first_seen(xp, x)
    is_first = first_seen == xp.arange(len(x))
    return x[is_first], (is_first.cumsum(dtype=out_idx) - 1)[first_seen]


def _first_seen(xp: ModuleType, x: Array) -> Any:
    """For each element, the position of the first that equals it.

    `np.unique` needs a stable sort to tell, which takes several times as long.
    """
    keys = x.astype(accumulator(x.dtype), copy=False)
    order = keys.argsort()
    keys = keys[order]
    starts_a_run = xp.ones(len(x), bool)
    starts_a_run[1:] = keys[1:] != keys[:-1]
    earliest = xp.minimum.reduceat(order, xp.flatnonzero(starts_a_run))
    positions = xp.empty_like(order)
    positions[order] = earliest[starts_a_run.cumsum() - 1]
    return positions


def _first_seen_objects(x: Array) -> Array:
    try:
        return np.fromiter(map(dict[Any, int]().setdefault, x, range(len(x))), np.intp, len(x))
    except TypeError as error:
        raise InvalidArgumentError(f"objects must be hashable to be told apart: {error}") from None


@overload
def unique(
    x: TensorLike, *, return_inverse: Literal[False] = False, name: str | None = None
) -> Tensor: ...
@overload
def unique(
    x: TensorLike, *, return_inverse: Literal[True], name: str | None = None
) -> tuple[Tensor, Tensor]: ...
def unique(
    x: TensorLike, *, return_inverse: bool = False, name: str | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """The distinct elements of `x`, in the order first seen, not sorted. Each NaN is distinct.

    With `return_inverse`, also the int32 positions that rebuild `x`: `values[inverse]`.
    """
    with all_or_nothing("Unique", name, x):
        x = as_tensor(x)
        flat = x if x.shape.rank == 1 else add_node("Reshape", x, [-1])
        values, inverse = add_outputs("Unique", flat, name=name)
        if return_inverse and flat is not x:
            inverse = add_node("Reshape", inverse, add_node("Shape", x, out_type="int64"))
        return (values, inverse) if return_inverse else values


def _segment_sum_shape(c: InferenceContext) -> None:
    data, ids, count = c.input(0), c.input(1), known_size(c, 2, "num_segments")
    if data and ids:
        if len(ids) > len(data) or any(map(d.provably_differ, ids, data)):
            raise InvalidArgumentError(
                f"the shape of data, {data}, must begin with that of segment_ids, {ids}"
            )
        c.set_output(0, [count, *data[len(ids) :]])


@builtin(
    "UnsortedSegmentSum",
    inputs=["data: T", "segment_ids: Tindices", "num_segments: Tnumsegments"],
    outputs=["output: T"],
    attrs=[
        type_attr("T", NUMBERS),
        "Tindices: {int16, int32, int64}",
        f"Tnumsegments: {INDEX_TYPE}",
    ],
    shape_fn=_segment_sum_shape,
    host_memory=["num_segments"],
)
def _segment_sum(data: Array, segment_ids: Array, num_segments: Array, *, xp: ModuleType) -> Any:
    (count,), row_shape = ints(num_segments, "num_segments", 0), data.shape[segment_ids.ndim :]
    if count < 0 or data.shape[: segment_ids.ndim] != segment_ids.shape:
        raise InvalidArgumentError(f"cannot sum {list(data.shape)} into {count} segments")
    ids, width = segment_ids.ravel().astype(np.intp, copy=False), math.prod(row_shape)
    rows = data.reshape(len(ids), width)
    if rows.size and ids.max() >= count:
        raise InvalidArgumentError(f"segment id {ids.max()} is out of range for {count} segments")
    if rows.size and ids.min() < 0:
        rows, ids = rows[ids >= 0], ids[ids >= 0]
    dtype = accumulator(data.dtype)
    if dtype.kind in "fc" and len(ids) > _LONGEST_FLOAT32_SUM:
        dtype = np.promote_types(dtype, np.float64)
    totals = xp.zeros(count * width, dtype)
    # `add.at` is quick only on flat arrays of one dtype.
    cells = ids[:, None] * width + xp.arange(width)
    xp.add.at(totals, cells.ravel(), rows.astype(dtype, copy=False).ravel())
    return totals.astype(data.dtype, copy=False).reshape(count, *row_shape)


def unsorted_segment_sum(
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: int | Tensor,
    *,
    name: str | None = None,
) -> Tensor:
    """Row `i` is the sum of the rows of `data` whose id is `i`. A negative id drops its row."""
    with all_or_nothing("UnsortedSegmentSum", name, data, segment_ids, num_segments):
        ids, count = int_tensor(segment_ids), int_tensor(num_segments)
        return add_node("UnsortedSegmentSum", data, ids, count, name=name)
