"""Indexing by integer arrays and masks, with NumPy's rules, out of TensorFlow's ops.

The slices, ints and new axes of a key apply first, and leave the axes that its arrays index whole.
The arrays broadcast together. Their shape takes the place of those axes if they stand side by side
in the key (ints count as arrays here), and otherwise comes first.
"""

from __future__ import annotations

import functools
import operator
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types import dims as d
from flowexec.core.types.array_likes import as_array
from flowexec.core.types.dims import as_int
from flowexec.core.types.shapes import Shape, broadcast
from flowexec.graph.building import add_node, build
from flowexec.graph.operands import holds_tensors
from flowexec.graph.positions import counted_from_start, int_tensor, size_along
from flowexec.graph.size_tensors import holds_sizes
from flowexec.graph.tensor import Tensor


def is_basic(item: object) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice) or _is_int(item)


def _is_int(item: object) -> bool:
    if isinstance(item, Tensor):
        return item.dtype.kind in "iu" and item.shape.rank == 0
    return isinstance(item, d.Symbolic) or as_int(item) is not None


class _Indexer(NamedTuple):
    """An array or a tensor in a key, and the axes that it indexes once the rest has applied."""

    value: Any
    axes: list[int]


class ArrayIndex:
    """A key with arrays in it, for a tensor of `shape`. `basic` is the rest, to apply first."""

    def __init__(self, items: Sequence[Any], shape: Shape) -> None:
        self.basic: list[Any] = []
        self._indexers: list[_Indexer] = []
        places = []
        for item in items:
            if is_basic(item):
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
        picks = [i for i, item in enumerate(items) if _is_int(item) or not is_basic(item)]
        self._side_by_side = picks[-1] - picks[0] < len(picks)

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
        """The axis that an item of `basic` leaves. After an ellipsis, it counts from the end."""
        before, after = self.basic[:position], self.basic[position:]
        if any(item is Ellipsis for item in before):
            return -sum(not _is_int(item) for item in after)
        return sum(not _is_int(item) for item in before)

    def gather(self, x: Tensor) -> Tensor:
        """What the arrays pick from `x`, to which `basic` has been applied."""
        axes = [axis for indexer in self._indexers for axis in indexer.axes]
        columns: list[Tensor] = []
        for value, own_axes in self._indexers:
            if value.dtype == bool:
                mask = value if _rank(value) else value[None]
                x = _checked_against(x, own_axes, mask)
                columns += _true_positions(mask)
            else:
                columns.append(counted_from_start(value, x, own_axes[0]))
        if len(axes) == 1 and self._side_by_side:
            return add_node("GatherV2", x, columns[0], axes[0])
        indices = add_node("Pack", _broadcast_together(columns), axis=-1)
        if axes == list(range(len(axes))):
            return add_node("GatherNd", x, indices)
        axes = [axis % len(x.shape) for axis in axes]
        others = [axis for axis in range(len(x.shape)) if axis not in axes]
        picked = add_node("GatherNd", add_node("Transpose", x, axes + others), indices)
        if not self._side_by_side or not axes[0]:
            return picked
        order, added = list(range(len(picked.shape))), len(indices.shape) - 1
        order[: added + axes[0]] = order[added : added + axes[0]] + order[:added]
        return add_node("Transpose", picked, order)


def _is_whole(item: object) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _rank(value: Any) -> int:
    return len(value.shape)


def _as_indexer(item: Any) -> Any:
    """A tensor or an array, of integers or bools."""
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
    """`x`, behind a check of each size of the mask that the static shapes do not settle."""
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
    """For each axis of `mask`, where along it the true elements are."""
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
    functools.reduce(broadcast, [column.shape for column in columns])  # A clash is told as ours.
    zeros = functools.reduce(operator.add, [add_node("ZerosLike", column) for column in columns])
    return [column + zeros for column in columns]
