"""Build and check the dense arrays that hold a ragged or a sparse tensor.

A ragged tensor is its values and their row splits: row `i` is `values[splits[i]:splits[i + 1]]`. A
sparse tensor is a matrix of indices with a row for each value, the values, and the dense shape.
"""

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
from flowexec.core.types.dtypes import Array, DTypeLike
from flowexec.core.types.shapes import Shape
from flowexec.kernels.inputs import require_rank, require_sizes

SPLITS_TYPE = "Tsplits: {int32, int64} = DT_INT64"


def index_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """Return the cost of an op that makes a few passes over its inputs and its output."""
    return 16 * sum(map(math.prod, [*inputs, output]))


def splits_of(lengths: Array, dtype: DTypeLike = np.int64) -> Array:
    """Return the row splits of rows that have these lengths."""
    splits = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    if splits[-1] > np.iinfo(dtype).max:
        raise InvalidArgumentError(f"{splits[-1]} values are too many for {np.dtype(dtype)} splits")
    return splits.astype(dtype, copy=False)


def row_lengths(splits: Array, count: int | None, what: str) -> Array:
    """Return the length of each row, given splits that must cover `count` values."""
    require_rank(splits.shape, what, 1)
    if not len(splits) or splits[0]:
        raise InvalidArgumentError(f"{what} must start with 0, not with {splits[:1].tolist()}")
    if (splits[1:] < splits[:-1]).any():
        raise InvalidArgumentError(f"{what} must be sorted")
    if count is not None and splits[-1] != count:
        raise InvalidArgumentError(f"{what} ends at {splits[-1]}, but there are {count} values")
    return np.diff(splits).astype(np.int64, copy=False)


def row_count(splits: Shape) -> Dim:
    """Return the number of rows that row splits of this shape describe."""
    require_rank(splits, "row splits", 1)
    if splits[0] == 0:
        raise InvalidArgumentError("row splits must start with 0, but are empty")
    return d.as_size(d.subtract(splits[0], 1))


def lengths_of_ids(ids: Array, count: int, unit: str = "row") -> Array:
    """Return the length of each of `count` rows, given the row of each value."""
    require_rank(ids.shape, f"the {unit} ids", 1)
    if (ids[1:] < ids[:-1]).any():
        raise InvalidArgumentError(f"the {unit} ids must be sorted")
    if len(faults := ids[(ids < 0) | (ids >= count)]):
        raise InvalidArgumentError(f"{unit} id {faults[0]} is out of range for {count} {unit}s")
    return np.bincount(ids, minlength=count)


def rows_and_columns(lengths: Array) -> tuple[Array, Array]:
    """Return the row of each value, and its position in that row."""
    rows = np.repeat(np.arange(len(lengths), dtype=np.int64), lengths)
    return rows, np.arange(len(rows)) - splits_of(lengths)[rows]


def _flattened(rows: Sequence[Sequence[Any]], dtype: DTypeLike) -> tuple[Array, Array]:
    values = np.fromiter(itertools.chain.from_iterable(rows), dtype)
    return values, np.fromiter(map(len, rows), np.int64)


def ragged_of(rows: Sequence[Sequence[Any]], dtype: DTypeLike, to: DTypeLike) -> list[Array]:
    """Return the values of some lists, and their row splits in the dtype `to`."""
    values, lengths = _flattened(rows, dtype)
    return [values, splits_of(lengths, to)]


def sparse_of(rows: Sequence[Sequence[Any]], dtype: DTypeLike) -> list[Array]:
    """Return the indices, values and shape of the sparse matrix that some lists make."""
    return sparse_rows(*_flattened(rows, dtype))


def sparse_rows(values: Array, lengths: Array) -> list[Array]:
    """Return the indices, values and shape of a sparse matrix whose rows each start at column 0."""
    shape = np.array([len(lengths), lengths.max(initial=0)], np.int64)
    return [np.stack(rows_and_columns(lengths), 1), values, shape]


def sparse_dims(indices: Shape, values: Shape, shape: Shape) -> tuple[Dim, Dim]:
    """Return the number of values and the rank of a sparse tensor, given its parts' shapes."""
    require_rank(indices, "the indices of a sparse tensor", 2)
    require_rank(values, "the values of a sparse tensor", 1)
    require_rank(shape, "the shape of a sparse tensor", 1)
    if d.provably_differ(indices[0], values[0]):
        raise InvalidArgumentError(f"there are {indices[0]} indices, but {values[0]} values")
    if d.provably_differ(indices[1], shape[0]):
        raise InvalidArgumentError(f"indices have {indices[1]} axes, but the shape has {shape[0]}")
    return d.most_precise(indices[0], values[0]), d.most_precise(indices[1], shape[0])


def set_sparse_outputs(c: InferenceContext, count: Dim, rank: Dim) -> None:
    """State the shapes of outputs that are the parts of a sparse tensor of `count` values."""
    for output, shape in enumerate([[count, rank], [count], [rank]][: c.num_outputs]):
        c.set_output(output, shape)


def checked_sparse(indices: Array, values: Array | None, shape: Array) -> list[int]:
    """Return the dense shape of a sparse tensor, having checked that its indices lie within it."""
    given = Shape(None if values is None else values.shape)
    sparse_dims(Shape(indices.shape), given, Shape(shape.shape))
    sizes: list[int] = shape.tolist()
    require_sizes(sizes, "a size of a sparse tensor")
    if len(faults := indices[((indices < 0) | (indices >= shape)).any(1)]):
        raise InvalidArgumentError(f"index {faults[0].tolist()} is out of range for shape {sizes}")
    return sizes
