"""Define the ops that make ragged tensors, pick their rows, and make them dense or sparse."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import (
    ints,
    known_size,
    may_broadcast_to,
    new_dim,
    require_axes,
    require_rank,
)
from flowexec.kernels.sparse.layouts import (
    SPLITS_TYPE,
    index_cost,
    lengths_of_ids,
    row_count,
    row_lengths,
    rows_and_columns,
    set_sparse_outputs,
    splits_of,
)

# An array of this many elements could not be allocated, and sums of such sizes would overflow.
_MOST_VALUES = 2**48


def _ragged_rank(kinds: Sequence[str], count: int) -> int:
    """Return the number of ragged axes that `count` partition tensors of these kinds describe."""
    if len(kinds) != count:
        raise InvalidArgumentError(f"there are {count} row partitions, but {len(kinds)} types")
    levels = kinds[kinds[0] == "FIRST_DIM_SIZE" :]
    if not levels or kinds[0] == "VALUE_ROWIDS" or set(levels) - {"ROW_SPLITS", "VALUE_ROWIDS"}:
        raise UnimplementedError(f"the row partition types {list(kinds)} are not supported")
    return len(levels)


def _wanted_sizes(given: Sequence[Dim] | None, rank: int) -> list[Dim]:
    """Return the elements of `shape`, in which -1 is the least size that holds everything."""
    if given is None:
        return [-1] * rank
    if len(given) != rank or any(isinstance(size, int) and size < -1 for size in given):
        raise InvalidArgumentError(f"shape must be {rank} sizes or -1s, but is {list(given)}")
    return list(given)


def _to_dense_shape(c: InferenceContext) -> None:
    kinds, values = c.get_attr("row_partition_types"), c.input(1)
    levels = _ragged_rank(kinds, c.num_inputs - 3)
    require_rank(c.input(0), "shape", 0, 1)
    require_axes(values, "values")
    is_counted = kinds[0] == "FIRST_DIM_SIZE"
    rows = known_size(c, 3, "the number of rows") if is_counted else row_count(c.input(3))
    if not values:
        return
    widths = [new_dim(c, f"width{level or ''}") for level in range(levels)]
    least, given = [rows, *widths, *values[1:]], c.input_dims(0)
    if c.input(0).rank == 0:
        given = None
    elif given is None or not c.input(0):
        given = [None] * len(least)
    wanted = _wanted_sizes(given, len(least))
    # A size that is not known to be 0 or more may turn out to be a -1.
    sizes = [size if size == -1 or d.never_negative(size) else None for size in wanted]
    c.set_output(0, [n if size == -1 else size for size, n in zip(sizes, least, strict=True)])


def _nested_lengths(
    kinds: Sequence[str], partitions: Sequence[Array], values: Array
) -> list[Array]:
    """Return the lengths of the rows at each ragged level, outermost first."""
    require_axes(values.shape, "values")
    count: int | None = None
    levels = []
    for kind, partition in zip(kinds, partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            (count,) = ints(partition, "the number of rows", 0)
            continue
        if kind == "ROW_SPLITS":
            lengths = row_lengths(partition, None, "row splits")
        else:
            lengths = lengths_of_ids(partition, count or 0)
        if count not in (None, len(lengths)):
            raise InvalidArgumentError(f"a partition has {len(lengths)} rows, but needs {count}")
        levels.append(lengths)
        count = int(lengths.sum())
    if count != len(values):
        raise InvalidArgumentError(f"the rows hold {count} values, but there are {len(values)}")
    return levels


def _coordinates(levels: Sequence[Array]) -> list[Array]:
    """Return the position of each value along the first axis and along each ragged one."""
    axes = list(rows_and_columns(levels[0]))
    for lengths in levels[1:]:
        rows, columns = rows_and_columns(lengths)
        axes = [*(axis[rows] for axis in axes), columns]
    return axes


def _bounding_shape(levels: Sequence[Array], values: Array) -> list[int]:
    return [len(levels[0]), *(int(x.max(initial=0)) for x in levels), *values.shape[1:]]


@builtin(
    "fx.RaggedTensorToTensor",
    inputs=[
        "shape: Tshape",
        "values: T",
        "default_value: T",
        "row_partition_tensors: num_row_partition_tensors * Tindex",
    ],
    outputs=["result: T"],
    attrs=[
        "T: type",
        "Tindex: {int32, int64}",
        "Tshape: {int32, int64}",
        "num_row_partition_tensors: int >= 1",
        "row_partition_types: list(string)",
    ],
    shape_fn=_to_dense_shape,
    cost=index_cost,
)
def _to_dense(
    shape: Array, values: Array, default: Array, *partitions: Array, row_partition_types: list[str]
) -> Array:
    levels = _nested_lengths(row_partition_types, partitions, values)
    least, given = _bounding_shape(levels, values), ints(shape, "shape", 0, 1)
    if not shape.ndim and given != [-1]:
        raise InvalidArgumentError(f"a shape that is a scalar must be -1, not {given[0]}")
    wanted: list[Any] = _wanted_sizes(given if shape.ndim else None, len(least))
    sizes = [n if size == -1 else size for size, n in zip(wanted, least, strict=True)]
    axes = _coordinates(levels)
    if (item := sizes[len(axes) :]) != list(values.shape[1:]):
        raise InvalidArgumentError(f"values of shape {list(values.shape)} do not fit shape {given}")
    if not may_broadcast_to(Shape(default.shape), Shape(item)):
        raise InvalidArgumentError(
            f"default_value of shape {list(default.shape)} does not broadcast to {item}"
        )
    dense = np.full(sizes, default, values.dtype)
    fits = np.all([axis < size for axis, size in zip(axes, sizes, strict=False)], 0)
    dense[tuple(axis[fits] for axis in axes)] = values[fits]
    return dense


def _to_sparse_shape(c: InferenceContext) -> None:
    values = c.input(c.num_inputs - 1)
    require_axes(values, "rt_dense_values")
    row_count(c.input(0))
    set_sparse_outputs(c, values.size, d.add(values.rank, c.num_inputs - 1))


def _to_sparse_value(c: InferenceContext) -> Any:
    if not (values := c.input(c.num_inputs - 1)):
        return None
    widths = [new_dim(c, f"width{level or ''}") for level in range(c.num_inputs - 1)]
    return [None, None, [row_count(c.input(0)), *widths, *values[1:]]]


@builtin(
    "fx.RaggedTensorToSparse",
    inputs=["rt_nested_splits: RAGGED_RANK * Tsplits", "rt_dense_values: T"],
    outputs=["sparse_indices: int64", "sparse_values: T", "sparse_dense_shape: int64"],
    attrs=["RAGGED_RANK: int >= 1", "T: type", SPLITS_TYPE],
    shape_fn=_to_sparse_shape,
    value_fn=_to_sparse_value,
    cost=index_cost,
)
def _to_sparse(*inputs: Array) -> list[Array]:
    *splits, values = inputs
    levels = _nested_lengths(["ROW_SPLITS"] * len(splits), splits, values)
    items, *inner = np.indices(values.shape).reshape(values.ndim, values.size)
    indices = np.stack([*(axis[items] for axis in _coordinates(levels)), *inner], 1)
    return [indices, values.flatten(), np.array(_bounding_shape(levels, values), np.int64)]


def _range_count(shapes: Sequence[Shape]) -> Dim:
    """Return the number of rows, which is the length of those bounds that are not scalars."""
    for shape, what in zip(shapes, ["starts", "limits", "deltas"], strict=True):
        require_rank(shape, what, 0, 1)
    if vectors := [shape for shape in shapes if shape.rank]:
        return functools.reduce(Shape.merge, vectors)[0]
    return 1 if all(shapes) else None


def _range_shape(c: InferenceContext) -> None:
    c.set_output(0, [d.add(_range_count(list(map(c.input, range(3)))), 1)])
    c.set_output(1, [new_dim(c, "n")])


@builtin(
    "fx.RaggedRange",
    inputs=["starts: T", "limits: T", "deltas: T"],
    outputs=["rt_nested_splits: Tsplits", "rt_dense_values: T"],
    attrs=["T: {float32, float64, int32, int64} = DT_INT32", SPLITS_TYPE],
    shape_fn=_range_shape,
    cost=index_cost,
)
def _range(*bounds: Array, Tsplits: DType) -> list[Array]:
    _range_count([Shape(x.shape) for x in bounds])
    starts, limits, deltas = np.broadcast_arrays(*map(np.atleast_1d, bounds))
    if not deltas.all():
        raise InvalidArgumentError("deltas must not hold 0")
    if starts.dtype.kind == "f":
        counts = np.ceil((limits - starts) / deltas)
    else:  # Python's integers cannot overflow.
        counts = -((starts.astype(object) - limits) // deltas)
    counts = np.maximum(counts, 0)
    if not counts.sum() < _MOST_VALUES:
        raise InvalidArgumentError(f"the ranges would hold {counts.sum()} values")
    splits = splits_of(lengths := counts.astype(np.int64), Tsplits)
    rows, columns = rows_and_columns(lengths)
    return [splits, starts[rows] + columns.astype(starts.dtype) * deltas[rows]]


def _gather_shape(c: InferenceContext) -> None:
    levels = c.get_attr("PARAMS_RAGGED_RANK")
    values, indices = c.input(levels), c.input(levels + 1)
    require_axes(values, "params_dense_values")
    if indices and c.num_outputs != len(indices) + levels:
        raise InvalidArgumentError(
            f"indices of shape {indices} give {len(indices) + levels - 1} ragged axes,"
            f" but OUTPUT_RAGGED_RANK is {c.num_outputs - 1}"
        )
    rank = c.num_outputs - levels
    counts = [indices[: axis + 1].size for axis in range(rank)]
    counts += [new_dim(c, f"n{level or ''}") for level in range(levels)]
    for output, count in enumerate(counts[:-1]):
        c.set_output(output, [d.add(count, 1)])
    if values:
        c.set_output(c.num_outputs - 1, [counts[-1], *values[1:]])


@builtin(
    "fx.RaggedGather",
    inputs=[
        "params_nested_splits: PARAMS_RAGGED_RANK * Tsplits",
        "params_dense_values: Tvalues",
        "indices: Tindices",
    ],
    outputs=["output_nested_splits: OUTPUT_RAGGED_RANK * Tsplits", "output_dense_values: Tvalues"],
    attrs=[
        "Tvalues: type",
        "Tindices: {int32, int64}",
        SPLITS_TYPE,
        "PARAMS_RAGGED_RANK: int >= 1",
        "OUTPUT_RAGGED_RANK: int >= 0",
    ],
    shape_fn=_gather_shape,
    cost=index_cost,
)
def _gather(*inputs: Array, Tsplits: DType, OUTPUT_RAGGED_RANK: int) -> list[Array]:
    *nested, values, indices = inputs
    if indices.ndim + len(nested) != OUTPUT_RAGGED_RANK + 1:
        raise InvalidArgumentError("the rank of indices does not fit OUTPUT_RAGGED_RANK")
    levels = _nested_lengths(["ROW_SPLITS"] * len(nested), nested, values)
    picked, count = indices.ravel(), len(levels[0])
    if len(faults := picked[(picked < 0) | (picked >= count)]):
        raise InvalidArgumentError(f"index {faults[0]} is out of range for {count} rows")
    outputs = [
        splits_of(np.full(indices.shape[:axis], indices.shape[axis]).ravel(), Tsplits)
        for axis in range(1, indices.ndim)
    ]
    for splits, lengths in zip(nested, levels, strict=True):
        outputs.append(splits_of(lengths[picked], Tsplits))
        rows, columns = rows_and_columns(lengths[picked])
        picked = splits[picked][rows] + columns
    # A scalar index picks one row, which needs no splits of its own.
    return [*outputs[not indices.ndim :], values[picked]]
