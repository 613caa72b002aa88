"""Check the options of an op, a session or a stream at the moment that the user passes them."""

from __future__ import annotations

import numbers
import reprlib
from typing import TypeGuard

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dims import as_int


def invalid_option(name: str, wanted: str, value: object) -> InvalidArgumentError:
    """Return the error that says that the option `name` must be `wanted`, and not `value`."""
    return InvalidArgumentError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def is_real(value: object) -> TypeGuard[float]:
    """Return whether `value` is a real number other than a bool."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def checked_count(name: str, value: object, least: int = 1) -> int:
    if (count := as_int(value)) is None or count < least:
        raise invalid_option(name, f"a whole number, {least} or more", value)
    return count


def checked_seconds(name: str, value: object) -> float:
    if not (is_real(value) and value >= 0):
        raise invalid_option(name, "a number of seconds, 0 or more", value)
    return float(value)


def check_positive_seconds(name: str, value: object) -> None:
    if not (is_real(value) and value > 0):
        raise invalid_option(name, "a positive number of seconds", value)
