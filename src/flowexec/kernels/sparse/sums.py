"""Define the ops that add up or count what a sparse or ragged tensor holds, into a dense result."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import FLOATS, NUMBERS, REALS, Array, accumulator
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.kernels.array.scattering import combine_rows
from flowexec.kernels.define import INDEX_TYPE, builtin, type_attr
from flowexec.kernels.inputs import (
    distinct_axes,
    ints,
    known_ints,
    known_shape,
    known_size,
    new_dim,
    require_axes,
    require_rank,
    require_shape,
    require_sizes,
)
from flowexec.kernels.sparse.layouts import (
    checked_sparse,
    index_cost,
    lengths_of_ids,
    row_count,
    row_lengths,
    rows_and_columns,
    sparse_dims,
)


def _sums(rows: Array, ids: Array, count: int) -> Any:
    """Return, for each id below `count`, the sum of its rows, in the dtype to compute in."""
    width, dtype = math.prod(rows.shape[1:]), accumulator(rows.dtype)
    flat = rows.reshape(len(rows), width).astype(dtype, copy=False)
    table = combine_rows(np, "add", np.zeros((count, width), dtype), ids.astype(np.intp), flat)
    return table.reshape(count, *rows.shape[1:])


def _check_segments(data: Shape, indices: Shape, ids: Shape) -> None:
    require_axes(data, "data")
    require_rank(indices, "indices", 1)
    require_shape(ids, "segment_ids", indices.with_rank(1))


def _segment_shape(c: InferenceContext) -> None:
    _check_segments(*map(c.input, range(3)))
    count = known_size(c, 3, "num_segments") if c.num_inputs > 3 else new_dim(c, "n")
    if data := c.input(0):
        c.set_output(0, [count, *data[1:]])


def _segment_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """Return the cost of the rows that are read, which may be few of a large table."""
    return index_cost([(*inputs[1], *inputs[0][1:])], output)


def _define_segment(kind: str, is_counted: bool) -> None:
    @builtin(
        f"fx.SparseSegment{kind}{'WithNumSegments' * is_counted}",
        inputs=["data: T", "indices: Tidx", "segment_ids: Tsegmentids"]
        + ["num_segments: Tnumsegments"] * is_counted,
        outputs=["output: T"],
        attrs=[
            type_attr("T", REALS if kind == "Sum" else FLOATS),
            f"Tidx: {INDEX_TYPE}",
            f"Tsegmentids: {INDEX_TYPE}",
            "sparse_gradient: bool = false",
            *[f"Tnumsegments: {INDEX_TYPE}"] * is_counted,
        ],
        shape_fn=_segment_shape,
        cost=_segment_cost,
    )
    def reduce(data: Array, indices: Array, ids: Array, *given: Array) -> Any:
        _check_segments(Shape(data.shape), Shape(indices.shape), Shape(ids.shape))
        (count,) = ints(given[0], "num_segments", 0) if given else [int(ids.max(initial=-1)) + 1]
        require_sizes([count], "num_segments")
        lengths = lengths_of_ids(ids, count, "segment")
        if len(faults := indices[(indices < 0) | (indices >= len(data))]):
            raise InvalidArgumentError(f"index {faults[0]} is out of range for {len(data)} rows")
        sums = _sums(data[indices], ids, count)
        if kind != "Sum":
            divisors = np.maximum(lengths, 1).reshape(count, *[1] * (data.ndim - 1))
            sums /= divisors if kind == "Mean" else np.sqrt(divisors)
        return sums.astype(data.dtype, copy=False)


for _kind in ("Sum", "Mean", "SqrtN"):
    _define_segment(_kind, is_counted=False)
    _define_segment(_kind, is_counted=True)


def _product_dims(a: Shape, b: Shape, adjoint_a: bool, adjoint_b: bool) -> list[Dim]:
    require_rank(a, "the sparse operand", 2)
    require_rank(b, "b", 2)
    rows, inner = a.with_rank(2)[:: -1 if adjoint_a else 1]
    other, columns = b.with_rank(2)[:: -1 if adjoint_b else 1]
    if d.provably_differ(inner, other):
        raise InvalidArgumentError(f"a has {inner} columns, but b has {other} rows")
    return [rows, columns]


def _product_shape(c: InferenceContext) -> None:
    sparse_dims(*map(c.input, range(3)))
    flags = c.get_attr("adjoint_a"), c.get_attr("adjoint_b")
    c.set_output(0, _product_dims(known_shape(c, 2, "a_shape"), c.input(3), *flags))


@builtin(
    "fx.SparseTensorDenseMatMul",
    inputs=["a_indices: Tindices", "a_values: T", "a_shape: int64", "b: T"],
    outputs=["product: T"],
    attrs=[
        type_attr("T", NUMBERS),
        "Tindices: {int32, int64} = DT_INT64",
        "adjoint_a: bool = false",
        "adjoint_b: bool = false",
    ],
    shape_fn=_product_shape,
    cost=lambda inputs, output: index_cost([(*inputs[1], *output[1:])], output),
)
def _product(
    indices: Array, values: Array, shape: Array, b: Array, *, adjoint_a: bool, adjoint_b: bool
) -> Any:
    sizes = checked_sparse(indices, values, shape)
    _product_dims(Shape(sizes), Shape(b.shape), adjoint_a, adjoint_b)
    rows, inner = indices.T[:: -1 if adjoint_a else 1]
    picked = (b.T if adjoint_b else b)[inner].astype(accumulator(b.dtype), copy=False)
    weights = values.astype(picked.dtype, copy=False)[:, None]
    terms = (weights.conj() if adjoint_a else weights) * (picked.conj() if adjoint_b else picked)
    return _sums(terms, rows, sizes[adjoint_a]).astype(b.dtype, copy=False)


def _reduced(shape: Shape, given: list[int], keeps: bool) -> list[Dim]:
    axes = distinct_axes(given, len(shape))
    return [1 if i in axes else size for i, size in enumerate(shape) if keeps or i not in axes]


def _reduce_shape(c: InferenceContext) -> None:
    sparse_dims(*map(c.input, range(3)))
    shape, axes = known_shape(c, 2, "input_shape"), known_ints(c, 3, "reduction_axes", 0, 1)
    if shape and axes is not None:
        c.set_output(0, _reduced(shape, axes, c.get_attr("keep_dims")))


@builtin(
    "fx.SparseReduceSum",
    inputs=[
        "input_indices: int64",
        "input_values: T",
        "input_shape: int64",
        "reduction_axes: int32",
    ],
    outputs=["output: T"],
    attrs=["keep_dims: bool = false", type_attr("T", NUMBERS)],
    shape_fn=_reduce_shape,
    cost=index_cost,
)
def _reduce_sum(
    indices: Array, values: Array, shape: Array, axes: Array, *, keep_dims: bool
) -> Any:
    whole, given = Shape(checked_sparse(indices, values, shape)), ints(axes, "reduction_axes", 0, 1)
    sizes: list[Any] = _reduced(whole, given, True)
    cells = np.zeros(len(indices), np.int64)
    for size, column in zip(sizes, indices.T, strict=True):
        cells = cells * size + column % size
    sums = _sums(values, cells, math.prod(sizes)).astype(values.dtype, copy=False)
    return sums.reshape(_reduced(whole, given, keep_dims))


_COUNTING: dict[str, Any] = {
    "outputs": ["output: T"],
    "attrs": [
        "Tidx: {int32, int64}",
        "T: {int32, int64, float32, float64}",
        "binary_output: bool = false",
    ],
    "cost": index_cost,
}


def _counts(
    rows: Array, count: int, ids: Array, size: Array, weights: Array, is_binary: bool
) -> Any:
    """Return the bins of each of `count` rows. An id past the last bin is dropped."""
    (bins,) = ints(size, "size", 0)
    require_sizes([bins], "size")
    require_sizes([int(ids.min(initial=0))], "a value to count")
    if weights.size:
        require_shape(Shape(weights.shape), "weights that are not empty", ids.shape)
    amounts = weights if weights.size and not is_binary else np.ones(len(ids), weights.dtype)
    counted = ids < bins
    counts = _sums(amounts[counted], (rows * bins + ids)[counted], count * bins)
    return (np.minimum(counts, 1) if is_binary else counts).reshape(count, bins)


def _ragged_bincount_shape(c: InferenceContext) -> None:
    require_rank(c.input(1), "values", 1)
    c.set_output(0, [row_count(c.input(0)), known_size(c, 2, "size")])


@builtin(
    "fx.RaggedBincount",
    inputs=["splits: int64", "values: Tidx", "size: Tidx", "weights: T"],
    shape_fn=_ragged_bincount_shape,
    **_COUNTING,
)
def _ragged_bincount(
    splits: Array, ids: Array, size: Array, weights: Array, *, binary_output: bool
) -> Any:
    require_rank(ids.shape, "values", 1)
    rows, _ = rows_and_columns(row_lengths(splits, len(ids), "splits"))
    return _counts(rows, len(splits) - 1, ids, size, weights, binary_output)


def _sparse_bincount_shape(c: InferenceContext) -> None:
    sparse_dims(*map(c.input, range(3)))
    shape, bins = known_shape(c, 2, "dense_shape"), known_size(c, 3, "size")
    require_rank(shape, "the sparse tensor", 1, 2)
    c.set_output(0, [*shape[:-1], bins] if shape else UNKNOWN)


@builtin(
    "fx.SparseBincount",
    inputs=["indices: int64", "values: Tidx", "dense_shape: int64", "size: Tidx", "weights: T"],
    shape_fn=_sparse_bincount_shape,
    **_COUNTING,
)
def _sparse_bincount(
    indices: Array, ids: Array, shape: Array, size: Array, weights: Array, *, binary_output: bool
) -> Any:
    sizes = checked_sparse(indices, ids, shape)
    require_rank(tuple(sizes), "the sparse tensor", 1, 2)
    if len(sizes) == 1:
        return _counts(np.zeros(len(ids), np.int64), 1, ids, size, weights, binary_output)[0]
    return _counts(indices[:, 0], sizes[0], ids, size, weights, binary_output)
