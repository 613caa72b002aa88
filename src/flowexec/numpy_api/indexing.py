"""This module has the rules for the functions that sort, search, or pick elements by position."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dims import as_int
from flowexec.core.types.dtypes import is_float
from flowexec.graph.building import add_node
from flowexec.graph.positions import counted_from_start, size_along
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array import splitting
from flowexec.kernels.builders import static_axis
from flowexec.numpy_api import reductions, shapes
from flowexec.numpy_api.dispatch import rule
from flowexec.numpy_api.operands import (
    Size,
    ask_numpy,
    axis_of,
    broadcast_along,
    flat,
    numbers,
    positions,
    promoted_arrays,
    size_argument,
    strong,
    tensor,
)
from flowexec.numpy_api.ufuncs import apply


def _along_axis(x: Tensor, axis: Any) -> tuple[Tensor, int]:
    return (flat(x), 0) if axis is None else (x, static_axis(axis))


@rule(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    ask_numpy(np.sort, [0], kind=kind, stable=stable)
    x, axis = _along_axis(numbers(a), axis)
    # Stability shows only in the order of 0.0 and -0.0, and an unstable sort is much quicker.
    return add_node("fx.Sort", x, axis=axis, stable=bool(stable) or kind not in (None, "quicksort"))


@rule(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    ask_numpy(np.argsort, [0], kind=kind, stable=stable)
    x = numbers(a)
    x, axis = _along_axis(flat(x) if x.shape.rank == 0 else x, axis)
    return add_node("fx.ArgSort", x, axis=axis)


@rule(np.searchsorted)
def searchsorted(a: Any, v: Any, side: Any = "left") -> Tensor:
    ask_numpy(np.searchsorted, [0], 0, side)
    edges, values = map(reductions.ordered, promoted_arrays([a, v]))
    if edges.ndim != 1:
        raise InvalidArgumentError(f"a must be a vector, but has shape {edges.shape}")
    if edges.dtype == bool:
        edges, values = tensor(edges, np.uint8), tensor(values, np.uint8)
    op = "LowerBound" if side == "left" else "UpperBound"
    row = reductions.without_nan(edges, np.inf)[None]
    found = add_node(op, row, flat(values)[None], out_type="int64")
    found = shapes.reshape(found, add_node("Shape", values, out_type="int64"))
    if not is_float(edges.dtype):
        return found
    # NumPy sorts NaN after all numbers, whereas the ops define no order for it.
    first_nan = reductions.sum(edges == edges)
    of_nan = first_nan if side == "left" else size_along(edges, 0)
    return add_node("SelectV2", values == values, apply(np.minimum, found, first_nan), of_nan)


@rule(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: None = None, mode: Any = "raise") -> Tensor:
    x = tensor(a)
    x, axis = _along_axis(flat(x) if x.shape.rank == 0 else x, axis)
    picks = strong(indices)
    if picks.dtype.kind not in "biu" and (isinstance(picks, Tensor) or picks.size):
        raise InvalidArgumentError(f"indices must be integers, not {picks.dtype}")
    picks = tensor(picks, np.int64) if isinstance(picks, Tensor) else picks.astype(np.int64)
    if mode == "raise":
        picks = counted_from_start(picks, x, axis)
    elif mode == "wrap":
        picks = apply(np.remainder, picks, size_along(x, axis))
    elif mode == "clip":
        picks = apply(np.maximum, apply(np.minimum, picks, size_along(x, axis) - 1), 0)
    else:
        raise InvalidArgumentError(f"mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    return add_node("GatherV2", x, picks, axis)


@rule(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    x, axis = _along_axis(tensor(arr), axis)
    picks = tensor(indices)
    if picks.dtype.kind not in "iu" or picks.ndim != x.ndim:
        raise InvalidArgumentError(
            f"indices must be integers of rank {x.ndim}, but are {picks.dtype}{picks.shape}"
        )
    last = x.ndim - 1
    x, picks = shapes.moveaxis(x, axis, last), shapes.moveaxis(picks, axis, last)
    picks = counted_from_start(picks, x, last)
    x, picks = broadcast_along([x, picks], [[other, other] for other in range(last)])
    return shapes.moveaxis(add_node("GatherV2", x, picks, last, batch_dims=last), last, axis)


@rule(np.argwhere)
def argwhere(a: Any) -> Tensor:
    return add_node("Where", numbers(a))


@rule(np.nonzero)
def nonzero(a: Any) -> tuple[Tensor, ...]:
    if (x := numbers(a)).ndim == 0:
        raise InvalidArgumentError("a scalar has no positions; use np.atleast_1d first")
    return tuple(splitting.unstack(argwhere(x), 1))


@rule(np.flatnonzero)
def flatnonzero(a: Any) -> Tensor:
    return nonzero(flat(numbers(a)))[0]


def _triangle(comparison: np.ufunc, m: Any, k: Any) -> Tensor:
    if (x := tensor(m)).ndim == 0:
        raise InvalidArgumentError("a scalar has no triangle")
    # As in NumPy, a vector stands for every row of a square.
    rows = positions(0, size_along(x, -1 if x.ndim == 1 else -2))
    columns = positions(0, size_along(x, -1))
    inside = apply(comparison, columns, rows[:, None] + size_argument(k))
    return add_node("SelectV2", inside, x, tensor(0, x.dtype))


@rule(np.triu)
def triu(m: Any, k: Any = 0) -> Tensor:
    return _triangle(np.greater_equal, m, k)


@rule(np.tril)
def tril(m: Any, k: Any = 0) -> Tensor:
    return _triangle(np.less_equal, m, k)


def _corner(offset: Any) -> tuple[Size, Size]:
    """Return the row and the column at which a diagonal starts."""
    if isinstance(k := size_argument(offset), Tensor):
        return apply(np.maximum, -k, 0), apply(np.maximum, k, 0)
    return max(-k, 0), max(k, 0)


@rule(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    x = tensor(a)
    matrices = shapes.moveaxis(x, [axis_of(x, axis1), axis_of(x, axis2)], [-2, -1])
    if as_int(offset) != 0:
        row, column = _corner(offset)
        matrices = matrices[..., row:, column:]
    return add_node("MatrixDiagPart", matrices)


@rule(np.diag)
def diag(v: Any, k: Any = 0) -> Tensor:
    if (x := tensor(v)).ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise InvalidArgumentError(f"v must be a vector or a matrix, but has shape {x.shape}")
    square = add_node("MatrixDiag", numbers(x))
    if as_int(k) == 0:
        return square
    row, column = _corner(k)
    return add_node("Pad", square, [[row, column], [column, row]])


@rule(np.trace)
def trace(
    a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: None = None
) -> Tensor:
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype)
