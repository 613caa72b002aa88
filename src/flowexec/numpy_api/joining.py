"""This module has the rules for the functions that join, split or repeat tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.graph.building import add_node, int_vector, is_list
from flowexec.graph.positions import size_along
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array import joining, repeating, splitting
from flowexec.kernels.builders import static_axis
from flowexec.numpy_api import shapes
from flowexec.numpy_api.dispatch import RULES, rule
from flowexec.numpy_api.operands import (
    ask_numpy,
    axis_of,
    checked,
    flat,
    items_of,
    positions,
    promoted,
    promoted_arrays,
    size_argument,
    sizes_of,
    strong,
    tensor,
    with_size,
)
from flowexec.numpy_api.ufuncs import apply


@rule(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, out: None = None, *, dtype: Any = None) -> Tensor:
    if axis is not None:
        return joining.concat(promoted_arrays(arrays, dtype), static_axis(axis))
    parts = promoted(*arrays) if dtype is None else promoted_arrays(arrays, dtype)
    return joining.concat(list(map(flat, parts)))


@rule(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Tensor:
    return concatenate([strong(arr), strong(values)], axis)


@rule(np.stack)
def stack(arrays: Any, axis: Any = 0, out: None = None, *, dtype: Any = None) -> Tensor:
    return joining.stack(promoted_arrays(arrays, dtype), static_axis(axis))


@rule(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Tensor:
    parts = [shapes.at_least(1, x) for x in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@rule(np.vstack)
def vstack(tup: Any, *, dtype: Any = None) -> Tensor:
    return concatenate([shapes.at_least(2, x) for x in tup], 0, dtype=dtype)


@rule(np.dstack)
def dstack(tup: Any) -> Tensor:
    return concatenate([shapes.at_least(3, x) for x in tup], 2)


@rule(np.column_stack)
def column_stack(tup: Any) -> Tensor:
    parts = [shapes.at_least(1, x) for x in tup]
    return concatenate([x[:, None] if x.ndim == 1 else x for x in parts], 1)


def _cuts(indices_or_sections: Any) -> int | list[Any]:
    """Read the second argument of a split: a number of parts, or the positions between them."""
    given = indices_or_sections
    if is_list(given) or (isinstance(given, Tensor) and given.shape.rank == 1):
        return list(map(size_argument, given))
    if not isinstance(count := size_argument(given), int) or count < 1:
        raise InvalidArgumentError(
            f"the number of parts must be a plain int above 0, not {given!r}"
        )
    return count


@rule(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    return splitting.split(tensor(ary), _cuts(indices_or_sections), axis)


@rule(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    x, cuts = tensor(ary), _cuts(indices_or_sections)
    if isinstance(cuts, int):
        each, spare = divmod(size_along(x, axis_of(x, axis)), cuts)
        cuts = [
            i * each + (min(i, spare) if isinstance(spare, int) else apply(np.minimum, i, spare))
            for i in range(1, cuts)
        ]
    return splitting.split(x, cuts, axis)


@rule(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    x = tensor(ary)
    return split(x, indices_or_sections, 1 if x.ndim > 1 else 0)


@rule(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    if (x := tensor(ary)).ndim < 2:
        raise InvalidArgumentError("it takes two axes or more; use np.split for a vector")
    return split(x, indices_or_sections, 0)


@rule(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    return split(ary, indices_or_sections, 2)


def unstack(x: Any, *, axis: Any = 0) -> tuple[Tensor, ...]:
    return tuple(splitting.unstack(x, axis))


if hasattr(np, "unstack"):  # NumPy 2.1 added it.
    RULES[np.unstack] = unstack


@rule(np.tile)
def tile(A: Any, reps: Any) -> Tensor:
    x = tensor(A)
    counts = items_of(reps)
    x = shapes.expand_dims(x, range(len(counts) - x.ndim))
    return repeating.tile(x, [1] * (x.ndim - len(counts)) + counts)


@rule(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    x = tensor(a)
    if axis is None or x.ndim == 0:
        x = flat(x)
    axis = axis_of(x, 0 if axis is None else axis)
    if isinstance(repeats, Tensor) and repeats.ndim and repeats.shape != [1]:
        if isinstance(length := repeats.shape[0], int):
            x = with_size(x, axis, length)
        return add_node("GatherV2", x, _repeated_positions(size_along(x, axis), repeats), axis)
    counts = items_of(repeats)
    if len(counts) == 1:
        return _repeat_evenly(x, size_argument(counts[0]), axis)
    if isinstance(vector := int_vector(counts), Tensor):
        return repeat(x, vector, axis)
    picks = ask_numpy(np.repeat, np.arange(len(counts)), np.array(vector, np.int64))
    return add_node("GatherV2", with_size(x, axis, len(counts)), picks, axis)


def _repeat_evenly(x: Tensor, count: Any, axis: int) -> Tensor:
    multiples = [count if other == axis + 1 else 1 for other in range(x.ndim + 1)]
    copies = repeating.tile(shapes.expand_dims(x, axis + 1), multiples)
    # The count is read back from the copies, where inference knows that it is not negative.
    sizes = sizes_of(copies)
    sizes[axis : axis + 2] = [sizes[axis] * sizes[axis + 1]]
    return shapes.reshape(copies, sizes)


def _repeated_positions(length: Any, repeats: Tensor) -> Tensor:
    """Return each position below `length` as many times as `repeats` says."""
    if repeats.dtype.kind not in "biu":
        raise InvalidArgumentError(f"expected integers, got {repeats!r}")
    counts = shapes.broadcast_to(tensor(repeats, np.int64), [length])
    counts = checked(counts, counts >= 0, "a count of repeats is negative")
    ends, slots = add_node("Cumsum", counts, 0), positions(0, add_node("Sum", counts, 0))
    return add_node("UpperBound", ends[None], slots[None], out_type="int64")[0]
