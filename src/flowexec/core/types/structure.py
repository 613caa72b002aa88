"""Flatten nested lists, tuples and dicts, and rebuild them with other leaves."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

Rebuild: TypeAlias = Callable[[Iterator[Any]], Any]


def flatten(value: Any, leaves: list[Any]) -> Rebuild:
    """Append the leaves of `value` to `leaves`, and return a function that rebuilds `value`.

    That function takes an iterator of new leaves, and returns them in the structure of `value`.
    """
    if isinstance(value, Mapping):
        entries = [(key, flatten(item, leaves)) for key, item in value.items()]
        mapping: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        return lambda new: mapping([(key, build(new)) for key, build in entries])
    if isinstance(value, list | tuple):
        items = [flatten(item, leaves) for item in value]
        sequence = getattr(value, "_make", list if isinstance(value, list) else tuple)
        return lambda new: sequence([build(new) for build in items])
    leaves.append(value)
    return next


def paired_leaves(first: Any, second: Any) -> list[Any] | None:
    """Return the leaves of `second`, in the order of the matching leaves of `first`.

    Return None if the structures differ. A list matches a tuple, and the order of a dict's keys is
    ignored.
    """
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        if first.keys() != second.keys():
            return None
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        parts = list(map(paired_leaves, first, second))
        if len(first) != len(second) or any(part is None for part in parts):
            return None
        return [leaf for part in parts for leaf in part or ()]
    is_leaf = not any(isinstance(x, Mapping | list | tuple) for x in (first, second))
    return [second] if is_leaf else None
