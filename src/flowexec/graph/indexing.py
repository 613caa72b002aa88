"""`tensor[key]`: a StridedSlice node, and then a gather if the key holds arrays or masks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dims import as_int
from flowexec.graph.array_indexing import ArrayIndex, is_basic
from flowexec.graph.building import add_node, all_or_nothing, as_int64, int_vector, size_as_tensor
from flowexec.graph.tensor import Tensor

_LIMIT = np.iinfo(np.int64).max


def subscript(tensor: Tensor, key: Any) -> Tensor:
    items = key if isinstance(key, tuple) else (key,)
    if all(map(is_basic, items)):
        return _sliced(tensor, items)
    with all_or_nothing("GatherV2", None, tensor):
        index = ArrayIndex(items, tensor.shape)
        return index.gather(_sliced(tensor, index.basic) if index.needs_slicing else tensor)


def _sliced(tensor: Tensor, items: Sequence[Any]) -> Tensor:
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
