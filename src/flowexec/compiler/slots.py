"""Read values from slots. At run time values live in a list, and a slot is an index into it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from flowexec.core.types.dtypes import Array

# A reader copies the values of some slots into a new list.
Reader = Callable[[list[Any]], list[Array]]


def reader(slots: list[int]) -> Reader:
    """Return the fastest function that reads these slots."""
    first = slots[0] if slots else 0
    if slots == list(range(first, first + len(slots))):  # The usual case runs no Python code.
        return operator.itemgetter(slice(first, first + len(slots)))
    if len(slots) == 2:  # This avoids the function call that a comprehension costs.
        second = slots[1]
        return lambda values: [values[first], values[second]]
    return lambda values: [values[slot] for slot in slots]
