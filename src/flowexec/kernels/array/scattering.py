"""Define the ops that write elements or slices by position."""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import NUMBERS, REALS, Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.array.gathering import BAD_INDICES_POLICY, check_range, in_range
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import ints, known_shape, require_axes, require_rank
from flowexec.kernels.math.accumulating import running_dtype
from flowexec.kernels.value_functions import rearranged


def combine_rows(xp: ModuleType, ufunc: str, table: Array, ids: Array, rows: Array) -> Any:
    """Return the matrix `table` with each of `rows` combined, by `ufunc`, into the row at its id.

    `table` may be overwritten.
    """
    terms = len(ids) if ufunc in ("add", "subtract") else 0
    dtype, width = running_dtype(table.dtype, terms), table.shape[1]
    # `at` is quick only on flat arrays of one dtype.
    flat, cells = table.astype(dtype, copy=False).ravel(), ids[:, None] * width + xp.arange(width)
    getattr(xp, ufunc).at(flat, cells.ravel(), rows.astype(dtype, copy=False).ravel())
    return flat.astype(table.dtype, copy=False).reshape(table.shape)


def _scattered_shape(target: Shape, indices: Shape, updates: Shape) -> Shape:
    """Return the shape `target`, and check that `updates` is what GatherNd would take from it."""
    require_axes(target, "the output")
    require_axes(indices, "indices")
    if not target or not isinstance(depth := indices[-1], int):
        return target
    if depth > len(target):
        raise InvalidArgumentError(f"{depth} indices are too many for shape {target}")
    wanted = Shape([*indices[:-1], *target[depth:]])
    if updates and (len(updates) != len(wanted) or any(map(d.provably_differ, updates, wanted))):
        raise InvalidArgumentError(f"updates must have shape {wanted}, not {updates}")
    return Shape([*target[:depth], *wanted.merge(updates)[len(indices) - 1 :]])


def _flat_positions(xp: ModuleType, points: Array, shape: tuple[int, ...]) -> Any:
    """Return the position in C order of each row of `points`, in an array of `shape`."""
    positions = xp.zeros(len(points), np.intp)
    for column, size in zip(points.T, shape, strict=True):
        check_range(column, size)
        positions = positions * size + column
    return positions


def _scatter(
    xp: ModuleType, ufunc: str | None, target: Array, indices: Array, updates: Array, policy: str
) -> Any:
    """Return `target`, which may be overwritten, with `updates` combined into it by `ufunc`.

    With no `ufunc`, an update replaces the element, and the last update of a position wins.
    """
    _scattered_shape(*[Shape(x.shape) for x in (target, indices, updates)])
    *leading, depth = indices.shape
    grid, width = target.shape[:depth], math.prod(target.shape[depth:])
    points = indices.astype(np.intp, copy=False).reshape(math.prod(leading), depth)
    rows = updates.reshape(len(points), width)
    if policy == "IGNORE":
        valid = in_range(xp, points, grid)
        points, rows = points[valid], rows[valid]
    table, ids = target.reshape(math.prod(grid), width), _flat_positions(xp, points, grid)
    if ufunc is None:
        table[ids] = rows
    else:
        table = combine_rows(xp, ufunc, table, ids, rows)
    return table.reshape(target.shape)


@builtin(
    "ScatterNd",
    inputs=["indices: Tindices", "updates: T", "shape: Tindices"],
    outputs=["output: T"],
    attrs=["T: type", "Tindices: {int16, int32, int64}", BAD_INDICES_POLICY],
    shape_fn=lambda c: c.set_output(
        0, _scattered_shape(known_shape(c, 2, "shape"), c.input(0), c.input(1))
    ),
    host_memory=["shape"],
    kernel_types=NUMBERS | {"bool"},
)
def _scatter_nd(
    indices: Array, updates: Array, shape: Array, *, xp: ModuleType, bad_indices_policy: str
) -> Any:
    zeros = xp.zeros(ints(shape, "shape", 1), updates.dtype)
    return _scatter(xp, "add", zeros, indices, updates, bad_indices_policy)


def _define_update(
    kind: str, ufunc: str | None, types: frozenset[str] | None, index_types: str = "int32, int64"
) -> None:
    def value(c: InferenceContext) -> Any:
        return rearranged(c, functools.partial(update, xp=np, bad_indices_policy="ERROR"), [0, 2])

    @builtin(
        f"TensorScatter{kind}",
        inputs=["tensor: T", "indices: Tindices", "updates: T"],
        outputs=["output: T"],
        attrs=["T: type", f"Tindices: {{{index_types}}}", BAD_INDICES_POLICY],
        shape_fn=lambda c: c.set_output(0, _scattered_shape(*map(c.input, range(3)))),
        value_fn=value if ufunc is None else None,
        kernel_types=types,
    )
    def update(
        x: Array, indices: Array, updates: Array, *, xp: ModuleType, bad_indices_policy: str
    ) -> Any:
        return _scatter(xp, ufunc, x.copy(), indices, updates, bad_indices_policy)


_define_update("Update", None, None, "int16, uint16, int32, int64")
_define_update("Add", "add", NUMBERS | {"bool"})
_define_update("Sub", "subtract", NUMBERS)
_define_update("Max", "maximum", REALS)
_define_update("Min", "minimum", REALS)


def _check_sparse(indices: Shape, shape: Shape, values: Shape, default: Shape) -> None:
    require_rank(indices, "sparse_indices", 0, 1, 2)
    require_rank(values, "sparse_values", 0, 1)
    require_rank(default, "default_value", 0)
    if not indices:
        return
    count, depth, *_ = *indices, 1, 1
    if d.provably_differ(depth, shape.size):
        raise InvalidArgumentError(f"each index has {depth} parts, but the rank is {shape.size}")
    if values.rank == 1 and d.provably_differ(values[0], count):
        raise InvalidArgumentError(f"there are {count} indices, but {values[0]} values")


def _sparse_shape(c: InferenceContext) -> None:
    c.set_output(0, known_shape(c, 1, "output_shape"))
    _check_sparse(*map(c.input, range(4)))


@builtin(
    "SparseToDense",
    inputs=[
        "sparse_indices: Tindices",
        "output_shape: Tindices",
        "sparse_values: T",
        "default_value: T",
    ],
    outputs=["dense: T"],
    attrs=["validate_indices: bool = true", "T: type", "Tindices: {int32, int64}"],
    shape_fn=_sparse_shape,
    host_memory=["output_shape"],
)
def _sparse_to_dense(*inputs: Array, xp: ModuleType, validate_indices: bool) -> Any:
    _check_sparse(*[Shape(x.shape) for x in inputs])
    indices, shape, values, default = inputs
    dense = xp.full(ints(shape, "output_shape", 1), default, default.dtype)
    points = indices.reshape((*indices.shape, 1, 1)[:2])
    positions = _flat_positions(xp, points, dense.shape)
    if validate_indices and (faults := xp.flatnonzero(xp.diff(positions) <= 0)).size:
        raise InvalidArgumentError(
            f"index {points[faults[0] + 1].tolist()} is repeated or out of order"
        )
    dense.ravel()[positions] = values
    return dense
