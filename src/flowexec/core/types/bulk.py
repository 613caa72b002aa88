"""Telling whether values are so large that to go through them would stall an event loop."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

# In Python objects. To convert, copy or hash so many takes a few milliseconds at worst.
_MOST_OBJECTS = 10_000
_NUMBERS_PER_OBJECT = 16
_CHARACTERS_PER_OBJECT = 256
_NUMBERS = (int, float, complex, np.number)


def is_large(values: Iterable[Any]) -> bool:
    """Return whether arrays, tables or nested containers are large. It never looks through many."""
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
    """Count those of another library's array or table, or of any other collection."""
    try:
        return math.prod(item.shape) if hasattr(item, "shape") else len(item)
    except Exception:  # It has no size, or fails in a way that its conversion will report.
        return 0
