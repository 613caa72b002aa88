"""Define the ops that rearrange the values of a sparse tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import UNKNOWN, Shape, normalize_axis
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import ints, new_dim, require_rank, require_shape, require_sizes
from flowexec.kernels.sparse.layouts import (
    checked_sparse,
    index_cost,
    set_sparse_outputs,
    sparse_dims,
)

_OUTPUTS = ["output_indices: int64", "output_values: T", "output_shape: int64"]


def _sorted(indices: Array, values: Array) -> list[Array]:
    order = np.lexsort(indices.T[::-1]) if indices.size else np.arange(len(indices))
    return [indices[order], values[order]]


@builtin(
    "fx.SparseReorder",
    inputs=["input_indices: int64", "input_values: T", "input_shape: int64"],
    outputs=_OUTPUTS[:2],
    attrs=["T: type"],
    shape_fn=lambda c: set_sparse_outputs(c, *sparse_dims(*map(c.input, range(3)))),
    cost=index_cost,
)
def _reorder(indices: Array, values: Array, shape: Array) -> list[Array]:
    checked_sparse(indices, values, shape)
    return _sorted(indices, values)


def _new_sizes(old: Sequence[Dim], new: Sequence[Dim]) -> list[Dim]:
    """Return the sizes `new`, with a -1 replaced by the size that keeps the number of elements."""
    known = [size for size in new if size != -1]
    require_sizes(known, "a size in new_shape other than -1")
    total, rest = d.product(old), d.product(known)
    if len(known) == len(new):
        fits, missing = not d.provably_differ(total, rest), None
    else:
        missing = d.quotient(total, rest) if rest != 0 else None
        is_known = isinstance(total, int) and isinstance(rest, int)
        fits = len(known) + 1 == len(new) and rest != 0 and (missing is not None or not is_known)
    if not fits:
        raise InvalidArgumentError(f"cannot reshape a sparse tensor of shape {old} to {new}")
    # A size that is not known to be 0 or more may be the -1.
    return [missing if x == -1 else x if d.never_negative(x) else None for x in new]


def _reshape_shape(c: InferenceContext) -> None:
    count, _ = sparse_dims(c.input(0), UNKNOWN, c.input(1))
    require_rank(c.input(2), "new_shape", 1)
    c.set_output(0, [count, c.input(2)[0]])
    c.set_output(1, [c.input(2)[0]])


def _reshape_value(c: InferenceContext) -> Any:
    try:
        return [None, _new_sizes(c.input_dims(1) or [None], c.input_dims(2) or [])]
    except InvalidArgumentError:  # The run will report this.
        return None


@builtin(
    "fx.SparseReshape",
    inputs=["input_indices: int64", "input_shape: int64", "new_shape: int64"],
    outputs=["output_indices: int64", "output_shape: int64"],
    shape_fn=_reshape_shape,
    value_fn=_reshape_value,
    cost=index_cost,
)
def _reshape(indices: Array, shape: Array, new_shape: Array) -> list[Array]:
    old = checked_sparse(indices, None, shape)
    if math.prod(old) >= 2**63:
        raise InvalidArgumentError(f"the positions in a shape of {old} do not fit int64")
    new: list[Any] = _new_sizes(old, ints(new_shape, "new_shape", 1))
    positions = np.zeros(len(indices), np.int64)
    for size, column in zip(old, indices.T, strict=True):
        positions = positions * size + column
    moved = np.empty((len(indices), len(new)), np.int64)
    for axis in reversed(range(len(new))):
        positions, moved[:, axis] = np.divmod(positions, new[axis])
    return [moved, np.array(new, np.int64)]


def _slice_shape(c: InferenceContext) -> None:
    _, rank = sparse_dims(*map(c.input, range(3)))
    require_shape(c.input(3), "start", [rank])
    require_shape(c.input(4), "size", [rank])
    set_sparse_outputs(c, new_dim(c, "n"), rank)


def _sliced_sizes(*operands: Sequence[Dim]) -> list[Dim]:
    """Return the shape of a slice, given the whole shape, the starts and the sizes."""
    return [
        d.minimum(d.maximum(d.subtract(whole, start), 0), size)
        for whole, start, size in zip(*operands, strict=True)
    ]


def _slice_value(c: InferenceContext) -> Any:
    operands = [dims for index in (2, 3, 4) if (dims := c.input_dims(index)) is not None]
    return [None, None, _sliced_sizes(*operands)] if len(operands) == 3 else None


@builtin(
    "fx.SparseSlice",
    inputs=["indices: int64", "values: T", "shape: int64", "start: int64", "size: int64"],
    outputs=_OUTPUTS,
    attrs=["T: type"],
    shape_fn=_slice_shape,
    value_fn=_slice_value,
    cost=index_cost,
)
def _slice(indices: Array, values: Array, shape: Array, start: Array, size: Array) -> list[Array]:
    whole = checked_sparse(indices, values, shape)
    for operand, what in (start, "start"), (size, "size"):
        require_shape(Shape(operand.shape), what, shape.shape)
        require_sizes(operand.tolist(), what)
    sizes = np.array(_sliced_sizes(whole, start.tolist(), size.tolist()), np.int64)
    moved = indices - start
    kept = ((moved >= 0) & (moved < sizes)).all(1)
    return [moved[kept], values[kept], sizes]


def _concat_shape(c: InferenceContext) -> None:
    count = c.get_attr("N")
    parts = [sparse_dims(*map(c.input, range(i, 3 * count, count))) for i in range(count)]
    rank = UNKNOWN
    for _, size in parts:
        rank = rank.merge([size])
    set_sparse_outputs(c, d.total(n for n, _ in parts), rank[0])


def _joined_sizes(shapes: Sequence[Sequence[Dim]], axis: int) -> list[Dim]:
    axis, others = normalize_axis(axis, len(shapes[0])), UNKNOWN
    for shape in shapes:
        others = others.merge([None if i == axis else size for i, size in enumerate(shape)])
    return [d.total(x[axis] for x in shapes) if i == axis else n for i, n in enumerate(others)]


def _concat_value(c: InferenceContext) -> Any:
    shapes = [c.input_dims(index) for index in range(2 * c.get_attr("N"), c.num_inputs)]
    if len(known := [shape for shape in shapes if shape]) < len(shapes):
        return None
    try:
        return [None, None, _joined_sizes(known, c.get_attr("concat_dim"))]
    except InvalidArgumentError:  # The run will report this.
        return None


@builtin(
    "fx.SparseConcat",
    inputs=["indices: N * int64", "values: N * T", "shapes: N * int64"],
    outputs=_OUTPUTS,
    attrs=["concat_dim: int", "N: int >= 2", "T: type"],
    shape_fn=_concat_shape,
    value_fn=_concat_value,
    cost=index_cost,
)
def _concat(*inputs: Array, concat_dim: int, N: int) -> list[Array]:
    shapes = [checked_sparse(*inputs[index::N]) for index in range(N)]
    sizes = _joined_sizes(shapes, concat_dim)
    offsets = [0, *itertools.accumulate(shape[concat_dim] for shape in shapes[:-1])]
    indices = np.concatenate(inputs[:N])
    indices[:, concat_dim] += np.repeat(offsets, [len(x) for x in inputs[:N]])
    return [*_sorted(indices, np.concatenate(inputs[N : 2 * N])), np.array(sizes, np.int64)]


def _fill_shape(c: InferenceContext) -> None:
    count, rank = sparse_dims(*map(c.input, range(3)))
    require_rank(c.input(3), "default_value", 0)
    rows = d.as_size((c.input_dims(2) or [None])[0])
    require_sizes([rows], "the number of rows")
    for output, shape in enumerate([[new_dim(c, "n"), rank], [new_dim(c, "n")], [rows], [count]]):
        c.set_output(output, shape)


@builtin(
    "fx.SparseFillEmptyRows",
    inputs=["indices: int64", "values: T", "dense_shape: int64", "default_value: T"],
    outputs=[*_OUTPUTS[:2], "empty_row_indicator: bool", "reverse_index_map: int64"],
    attrs=["T: type"],
    shape_fn=_fill_shape,
    cost=index_cost,
)
def _fill_empty_rows(indices: Array, values: Array, shape: Array, default: Array) -> list[Array]:
    # Only the rows are checked: a filled row has a value in column 0 even if there are no columns.
    sparse_dims(Shape(indices.shape), Shape(values.shape), Shape(shape.shape))
    require_rank(default.shape, "default_value", 0)
    if not len(shape):
        raise InvalidArgumentError("a sparse scalar has no rows to fill")
    (rows,) = checked_sparse(indices[:, :1], values, shape[:1])
    is_empty = np.bincount(indices[:, 0], minlength=rows) == 0
    added = np.zeros((is_empty.sum(), len(shape)), np.int64)
    added[:, 0] = np.flatnonzero(is_empty)
    all_indices = np.concatenate([indices, added])
    all_values = np.concatenate([values, default.repeat(len(added))])
    order = all_indices[:, 0].argsort(kind="stable")
    return [all_indices[order], all_values[order], is_empty, order.argsort()[: len(indices)]]
