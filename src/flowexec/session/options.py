"""Checks of the numbers that configure a session or a stream."""

from __future__ import annotations

import numbers

from flowexec.core.dims import as_int
from flowexec.core.errors import InvalidArgumentError


def checked_count(name: str, value: object, least: int = 1) -> int:
    if (count := as_int(value)) is None or count < least:
        raise InvalidArgumentError(f"{name} is a whole number of at least {least}, not {value!r}")
    return count


def checked_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InvalidArgumentError(f"{name} is a number of seconds, 0 or more, not {value!r}")
    return float(value)
