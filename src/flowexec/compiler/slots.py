"""Values at run time live in a list, and the plan knows each by its place there."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from flowexec.core.types.dtypes import Array

# Picks some values out of their slots, into a new list.
Reader = Callable[[list[Any]], list[Array]]


def reader(slots: list[int]) -> Reader:
    first = slots[0] if slots else 0
    if slots == list(range(first, first + len(slots))):  # The usual case runs no Python code.
        return operator.itemgetter(slice(first, first + len(slots)))
    if len(slots) == 2:  # A comprehension is a call of its own.
        second = slots[1]
        return lambda values: [values[first], values[second]]
    return lambda values: [values[slot] for slot in slots]
