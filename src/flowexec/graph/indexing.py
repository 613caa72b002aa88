"""Build `tensor[key]` by NumPy's rules, as a StridedSlice and then a gather.

The *basic* items of a key are its slices, ints, ellipsis and new axes. They apply first, and leave
whole the axes that the key's arrays and masks index. The arrays are then broadcast together. Their
shape replaces those axes if the arrays are adjacent in the key (ints count as arrays here), and
otherwise comes first.
"""

from __future__ import annotations

import functools
import operator
import reprlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types import dims as d
from flowexec.core.types.array_likes import as_array
from flowexec.core.types.dims import as_int
from flowexec.core.types.shapes import Shape, broadcast
from flowexec.graph.building import (
    add_node,
    all_or_nothing,
    as_int64,
    build,
    int_vector,
    size_as_tensor,
)
from flowexec.graph.operands import holds_tensors
from flowexec.graph.positions import counted_from_start, int_tensor, size_along
from flowexec.graph.size_tensors import holds_sizes
from flowexec.graph.tensor import Tensor

_LIMIT = np.iinfo(np.int64).max


def subscript(tensor: Tensor, key: Any) -> Tensor:
    """Add the nodes that compute `tensor[key]`, and return the result."""
    items = key if isinstance(key, tuple) else (key,)
    if all(map(_is_basic, items)):
        return _sliced(tensor, items)
    with all_or_nothing("GatherV2", None, tensor):
        index = _ArrayIndex(items, tensor.shape)
        return index.gather(_sliced(tensor, index.basic) if index.needs_slicing else tensor)


def _sliced(tensor: Tensor, items: Sequence[Any]) -> Tensor:
    """Add the StridedSlice node for a key that has only basic items."""
    with all_or_nothing("StridedSlice", None, tensor):
        masks: Counter[str] = Counter()
        rows: list[tuple[Any, Any, Any]] = []
        for position, item in enumerate(items):
            bit = 1 << position
            if item is None or item is Ellipsis:
                masks["new_axis_mask" if item is None else "ellipsis_mask"] |= bit
                rows.append((0, 0, 1))
            elif isinstance(item, slice):
                masks["begin_mask"] |= bit * (item.start is None)
                masks["end_mask"] |= bit * (item.stop is None)
                rows.append((_index(item.start), _index(item.stop), _index(item.step, 1)))
            else:
                masks["shrink_axis_mask"] |= bit
                start = _index(item)
                rows.append((start, start + 1, 1))
        vectors = [int_vector([row[column] for row in rows]) for column in range(3)]
        return add_node("StridedSlice", tensor, *vectors, name=None, Index="int64", **masks)


def _index(item: Any, default: int = 0) -> Any:
    """Return an index or a bound of a slice as an int or an int64 scalar, or `default` for None."""
    if item is None:
        return default
    if isinstance(item := size_as_tensor(item), Tensor):
        if item.dtype.kind in "iu" and item.shape.rank in (0, None):
            return as_int64(item)
    elif (position := as_int(item)) is not None:
        return max(-_LIMIT, min(position, _LIMIT - 1))
    raise InvalidArgumentError(
        f"cannot slice a tensor with {item!r}; use ints, scalar integer tensors or None"
    )


def _is_basic(item: object) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice) or _is_int(item)


def _is_int(item: object) -> bool:
    if isinstance(item, Tensor):
        return item.dtype.kind in "iu" and item.shape.rank == 0
    return isinstance(item, d.Symbolic) or as_int(item) is not None


class _Indexer(NamedTuple):
    """An array or a tensor in a key, with the axes that it indexes after the basic items apply."""

    value: Any
    axes: list[int]


class _ArrayIndex:
    """A key that has arrays or masks in it, for a tensor of `shape`.

    `basic` is the key to apply first. It has whole slices in place of the arrays.
    """

    def __init__(self, items: Sequence[Any], shape: Shape) -> None:
        self.basic: list[Any] = []
        self._indexers: list[_Indexer] = []
        places = []
        for item in items:
            if _is_basic(item):
                self.basic.append(item)
                continue
            value = _as_indexer(item)
            count = _rank(value) if value.dtype == bool else 1
            places.append((value, len(self.basic), count or 1))
            # A scalar mask indexes a new axis.
            self.basic += [slice(None)] * count or [None]
        self._check_length(shape)
        for value, start, count in places:
            self._indexers.append(_Indexer(value, [*map(self._axis, range(start, start + count))]))
        picks = [i for i, item in enumerate(items) if _is_int(item) or not _is_basic(item)]
        self._are_adjacent = picks[-1] - picks[0] < len(picks)

    @property
    def needs_slicing(self) -> bool:
        return not all(item is Ellipsis or _is_whole(item) for item in self.basic)

    def _check_length(self, shape: Shape) -> None:
        if sum(item is Ellipsis for item in self.basic) > 1:
            raise InvalidArgumentError("only one ellipsis is allowed")
        count = sum(item is not None and item is not Ellipsis for item in self.basic)
        if shape and count > len(shape):
            raise InvalidArgumentError(f"{count} indices are too many for shape {shape}")

    def _axis(self, position: int) -> int:
        """Return the axis of the sliced tensor that `basic[position]` produces.

        After an ellipsis the axis is negative, since the rank may be unknown.
        """
        before, after = self.basic[:position], self.basic[position:]
        if any(item is Ellipsis for item in before):
            return -sum(not _is_int(item) for item in after)
        return sum(not _is_int(item) for item in before)

    def gather(self, x: Tensor) -> Tensor:
        """Return the elements that the arrays select from `x`, which `basic` has sliced."""
        axes = [axis for indexer in self._indexers for axis in indexer.axes]
        columns: list[Tensor] = []
        for value, own_axes in self._indexers:
            if value.dtype == bool:
                mask = value if _rank(value) else value[None]
                x = _checked_against(x, own_axes, mask)
                columns += _true_positions(mask)
            else:
                columns.append(counted_from_start(value, x, own_axes[0]))
        if len(axes) == 1 and self._are_adjacent:
            return add_node("GatherV2", x, columns[0], axes[0])
        indices = add_node("Pack", _broadcast_together(columns), axis=-1)
        if axes == list(range(len(axes))):
            return add_node("GatherNd", x, indices)
        axes = [axis % len(x.shape) for axis in axes]
        others = [axis for axis in range(len(x.shape)) if axis not in axes]
        picked = add_node("GatherNd", add_node("Transpose", x, axes + others), indices)
        if not self._are_adjacent or not axes[0]:
            return picked
        order, added = list(range(len(picked.shape))), len(indices.shape) - 1
        order[: added + axes[0]] = order[added : added + axes[0]] + order[:added]
        return add_node("Transpose", picked, order)


def _is_whole(item: object) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _rank(value: Any) -> int:
    return len(value.shape)


def _as_indexer(item: Any) -> Any:
    """Return an item of a key as a tensor or an array of integers or bools."""
    if isinstance(item, Tensor):
        value: Any = item
    elif holds_tensors(item) or holds_sizes(item):
        value = int_tensor(item)
    elif (value := as_array(item)).size == 0 and not isinstance(item, np.ndarray):
        value = value.astype(np.int64)
    if value.dtype.kind not in "biu":
        shown = repr(item) if isinstance(item, Tensor) else reprlib.repr(item)
        raise InvalidArgumentError(
            f"cannot index a tensor with {shown}; use integers, masks, slices, ... or None"
        )
    return value


def _checked_against(x: Tensor, axes: Sequence[int], mask: Any) -> Tensor:
    """Return `x`, after a run-time check of each size of `mask` that is not known to match it."""
    checks = []
    for mask_axis, (axis, size) in enumerate(zip(axes, mask.shape, strict=True)):
        if d.provably_differ(size, x.shape[axis]):
            raise InvalidArgumentError(
                f"a mask of size {size} cannot index a dimension of {x.shape[axis]}"
            )
        if size is None or size != x.shape[axis]:
            given = size if isinstance(size, int) else size_along(mask, mask_axis)
            wanted = size_along(x, axis)
            words = ["a mask of size", given, "cannot index a dimension of", wanted]
            checks.append(build(REGISTRY.op("Assert"), [given == wanted, words], {}, None))
    if not checks:
        return x
    with x.graph.control_dependencies(checks):
        return add_node("Identity", x)


def _true_positions(mask: Any) -> list[Tensor]:
    """Return the indices of the true elements of `mask`, as one vector for each axis."""
    if not isinstance(mask, Tensor):
        return list(map(int_tensor, mask.nonzero()))
    attrs = {"num": _rank(mask), "axis": 1}
    return list(build(REGISTRY.op("Unpack"), [add_node("Where", mask)], attrs, None).outputs)


def _broadcast_together(columns: list[Tensor]) -> list[Tensor]:
    shape = columns[0].shape
    if len(columns) == 1 or (
        shape and None not in shape and all(x.shape == shape for x in columns)
    ):
        return columns
    # This raises for a mismatch, so that the error is about the index and not about an addition.
    functools.reduce(broadcast, [column.shape for column in columns])
    zeros = functools.reduce(operator.add, [add_node("ZerosLike", column) for column in columns])
    return [column + zeros for column in columns]
