"""Define the ops that find equal elements or equal rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, overload

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array, DType, accumulator
from flowexec.core.types.facts import MAX_FOLLOWED
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import add_outputs, as_tensor
from flowexec.kernels.define import INDEX_TYPE, builtin
from flowexec.kernels.inputs import new_dim, require_axes, require_rank
from flowexec.kernels.math.elementwise import widened

# This is the cost of sorting or hashing one element, in elementwise operations.
_COST_OF_A_KEY = 32


def _cost_of_keys(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return _COST_OF_A_KEY * sum(map(math.prod, inputs))


def _unique_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "x", 1)
    size = c.input(0)[0]
    count = size if size in (0, 1) else new_dim(c, "n")
    for output, length in enumerate([count, size, count][: c.num_outputs]):
        c.set_output(output, [length])


def _unique_op(name: str, *outputs: str) -> Callable[[Any], Any]:
    return builtin(
        name,
        inputs=["x: T"],
        outputs=["y: T", "idx: out_idx", *outputs],
        attrs=["T: type", f"out_idx: {INDEX_TYPE}"],
        shape_fn=_unique_shape,
        cost=_cost_of_keys,
    )


@_unique_op("Unique")
def _unique(x: Array, *, xp: ModuleType, out_idx: DType) -> tuple[Array, Array]:
    require_rank(x.shape, "x", 1)
    first_seen = _first_seen(xp, x)
    is_first = first_seen == xp.arange(len(x))
    return x[is_first], (is_first.cumsum(dtype=out_idx) - 1)[first_seen]


@_unique_op("UniqueWithCounts", "count: out_idx")
def _unique_with_counts(x: Array, *, xp: ModuleType, out_idx: DType) -> list[Array]:
    values, positions = _unique(x, xp=xp, out_idx=out_idx)
    return [values, positions, xp.bincount(positions).astype(out_idx)]


def _first_seen(xp: ModuleType, x: Array) -> Any:
    """Return, for each element, the position of the first element that equals it.

    `np.unique` needs a stable sort to find these, which takes several times as long.
    """
    if x.dtype.hasobject:
        return _first_seen_objects(x)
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
@overload
def unique(
    x: TensorLike, *, return_inverse: bool, name: str | None = None
) -> Tensor | tuple[Tensor, Tensor]: ...


def unique(
    x: TensorLike, *, return_inverse: bool = False, name: str | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the distinct elements of `x`, in the order in which they first appear.

    Each NaN counts as distinct. With `return_inverse`, the result is `(values, inverse)`, where
    `inverse` holds the int32 positions for which `values[inverse]` is `x`.
    """
    with all_or_nothing("Unique", name, x):
        x = as_tensor(x)
        flat = x if x.shape.rank == 1 else add_node("Reshape", x, [-1])
        values, inverse = add_outputs("Unique", flat, name=name)
        if return_inverse and flat is not x:
            inverse = add_node("Reshape", inverse, add_node("Shape", x, out_type="int64"))
        return (values, inverse) if return_inverse else values


def _list_diff_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "x", 1)
    require_rank(c.input(1), "y", 1)
    known = _list_diff_value(c)
    for output in range(2):
        c.set_output(output, [new_dim(c, "n") if known is None else len(known[0])])


def _list_diff_value(c: InferenceContext) -> tuple[Array, Array] | None:
    """Return the outputs for small known inputs. Exported graphs use this op on lists of axes."""
    if c.get_attr("T").kind != "i":
        return None
    x, y = c.input_value(0), c.input_value(1)
    if x is None or y is None or x.size + y.size > MAX_FOLLOWED:
        return None
    known: tuple[Array, Array] = _list_diff(x, y, xp=np, out_idx=c.get_attr("out_idx"))
    return known


@builtin(
    "ListDiff",
    inputs=["x: T", "y: T"],
    outputs=["out: T", "idx: out_idx"],
    attrs=["T: type", f"out_idx: {INDEX_TYPE}"],
    shape_fn=_list_diff_shape,
    value_fn=_list_diff_value,
    cost=_cost_of_keys,
)
def _list_diff(x: Array, y: Array, *, xp: ModuleType, out_idx: DType) -> tuple[Array, Array]:
    require_rank(x.shape, "x", 1)
    require_rank(y.shape, "y", 1)
    kept = xp.flatnonzero(_first_seen(xp, xp.concatenate([y, x]))[len(y) :] >= len(y))
    return x[kept], kept.astype(out_idx)


def _unique_rows_shape(c: InferenceContext) -> None:
    require_axes(c.input(0), "x")
    count = new_dim(c, "n")
    for output, length in enumerate([count, c.input(0)[0], count]):
        c.set_output(output, [length])


@builtin(
    "fx.UniqueRows",
    inputs=["x: T"],
    outputs=["firsts: int64", "inverse: int64", "counts: int64"],
    attrs=["T: type", "sorted: bool = true"],
    shape_fn=_unique_rows_shape,
    cost=lambda inputs, output: 128 * math.prod(inputs[0]),
)
def _unique_rows(x: Array, *, sorted: bool) -> list[Array]:
    """Return the first position of each distinct row, the inverse indices, and the counts."""
    require_axes(x.shape, "x")
    # NumPy can order rows of numbers only, so each element is replaced by its rank.
    ranks = np.unique(widened(x).ravel(), return_inverse=True)[1]
    rows = ranks if x.ndim == 1 else ranks.reshape(len(x), math.prod(x.shape[1:]))
    _, firsts, inverse, counts = np.unique(rows, True, True, True, None if x.ndim == 1 else 0)
    if not sorted:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return [array.ravel().astype(np.int64, copy=False) for array in (firsts, inverse, counts)]
