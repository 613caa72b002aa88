"""Tell whether values are so large that processing them would stall an event loop."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

# Converting, copying or hashing this many Python objects takes a few milliseconds at worst.
_MOST_OBJECTS = 10_000
_NUMBERS_PER_OBJECT = 16
_CHARACTERS_PER_OBJECT = 256
_NUMBERS = (int, float, complex, np.number)


def is_large(values: Iterable[Any]) -> bool:
    """Return whether these arrays, tables or nested containers are large in total.

    The search stops as soon as it passes the limit, so it is quick however large the values are.
    """
    pending, room = list(values), _MOST_OBJECTS
    while pending and room >= 0:
        inner: Any = ()
        if isinstance(item := pending.pop(), np.ndarray):
            has_objects = item.dtype.kind in "OSUT"
            room -= item.size if has_objects else item.size // _NUMBERS_PER_OBJECT
            inner = item.flat if item.dtype.kind == "O" else ()
        elif isinstance(item, str | bytes | bytearray):
            room -= len(item) // _CHARACTERS_PER_OBJECT
        elif isinstance(item, list | tuple):
            room -= len(item)
            is_numeric = item and isinstance(item[0], _NUMBERS) and isinstance(item[-1], _NUMBERS)
            inner = () if is_numeric else item
        elif isinstance(item, dict):
            room, inner = room - len(item), item.values()
        elif not isinstance(item, _NUMBERS):
            room -= _elements_of(item)
        if room >= 0:
            pending.extend(inner)
    return room < 0


def _elements_of(item: Any) -> int:
    """Return the number of elements in another library's array or table, or in any collection."""
    try:
        return math.prod(item.shape) if hasattr(item, "shape") else len(item)
    except Exception:  # The item has no size, or has a fault that its conversion will report.
        return 0
