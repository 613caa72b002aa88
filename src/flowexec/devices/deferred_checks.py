"""Postpone reading a GPU's error flags until the host has to wait for that GPU anyway.

A kernel that meets a bad index writes zeros and sets a flag. Nothing but built-in ops may see those
zeros, so the flags are read before any copy to the host, and at the end of the region.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

# Each check keeps its segment's inputs alive, and a loop may add one in every iteration.
_MOST_PENDING = 32

_pending = contextvars.ContextVar[list[Callable[[], None]]]("flowexec_deferred_checks")


def with_deferred_checks(fn: Callable[..., Any], *arguments: Any) -> Any:
    """Call `fn`, and then the checks that it has deferred."""
    token = _pending.set([])
    try:
        result = fn(*arguments)
    except Exception:
        run_checks()  # A failed check came first, and its zeros may have caused this error.
        raise
    else:
        run_checks()
        return result
    finally:
        _pending.reset(token)


def defer(check: Callable[[], None]) -> None:
    """Schedule `check`, which raises on failure. Outside `with_deferred_checks` it runs at once."""
    if (checks := _pending.get(None)) is None:
        check()
        return
    checks.append(check)
    if len(checks) >= _MOST_PENDING:
        run_checks()


def run_checks() -> None:
    """Call the checks that have been deferred, in order."""
    if checks := _pending.get(None):
        due = checks.copy()
        checks.clear()
        for check in due:
            check()
