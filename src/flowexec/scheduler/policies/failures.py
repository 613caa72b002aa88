"""Classify errors, to decide whether to retry, to halve a batch or to fall back."""

from __future__ import annotations

from flowexec.core.errors import DeadlineExceededError, UnavailableError, UnknownError


def causes(error: BaseException) -> list[BaseException]:
    """Return an error, followed by those that it wraps, as a nested run wraps its kernel's."""
    cause = error.__cause__ if isinstance(error, UnknownError) else None
    return [error] if cause is None else [error, *causes(cause)]


def is_among(outcome: object, types: tuple[type[Exception], ...]) -> bool:
    """Return whether an outcome is an error of one of `types`, or wraps such an error."""
    return isinstance(outcome, BaseException) and any(isinstance(x, types) for x in causes(outcome))


def is_outage(outcome: object) -> bool:
    """Return whether a call failed for a reason other than its rows, so fewer rows would too."""
    return is_among(outcome, (OSError, DeadlineExceededError, UnavailableError))


def shed(wanted_until: float) -> DeadlineExceededError:
    """Return the error for a request that is failed early, marked with its deadline."""
    error = DeadlineExceededError("the node is overloaded, and its batch would not end in time")
    error.__dict__["_wanted_until"] = wanted_until
    return error


def is_shed(outcome: object) -> bool:
    return hasattr(outcome, "_wanted_until")


def was_shed_too_soon(outcome: object, wanted_until: float) -> bool:
    """Return whether a call was shed for a deadline that is earlier than `wanted_until`."""
    return getattr(outcome, "_wanted_until", wanted_until) < wanted_until
