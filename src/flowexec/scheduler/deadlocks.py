"""Find the limits that will never have room, because each is waiting for another.

A *limit* here is either the slots of an `fx.Limit` or the permits of a session's `max_steps`. Each
holder of a slot or permit *needs* some resources in order to finish, such as a thread or an event
loop. Each waiter *holds* some resources while it waits, such as the kernel call that it is nested
in. A limit is *stuck* if each of its holders needs a resource that is held by a waiter for a stuck
limit.

Policy. When a cycle has lasted `DEADLOCK_SECONDS`, its newest waiter fails with `AbortedError`.

State. The search runs on a session's watchdog thread, and works on snapshots of the limits.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from flowexec.core.errors import AbortedError
from flowexec.scheduler.scope import Scope

# A kernel may start a nested run and not wait for it, so a cycle counts only once it has lasted.
DEADLOCK_SECONDS = 2.0


class LimitState(NamedTuple):
    """A snapshot of one limit's holders and waiters."""

    # These are the resources that each holder needs.
    needs: dict[Any, list[Hashable]]
    # These are the resources that each waiter holds, with the newest waiter last.
    holds: dict[Any, set[Hashable]]
    # This names a holder or a waiter for the error message.
    describe: Callable[[Any], str]
    kind: str


# These are the limits of all sessions, and any thread may add one. A WeakSet will not do, because
# it cannot be listed while another thread adds to it.
_limits: set[weakref.ref[Limit]] = set()


class Limit:
    """The base class of `StepQueue` and `Slots`, which lets them take part in the search."""

    def _watch_for_deadlocks(self) -> None:
        # This says when each waiter was first seen in a cycle. Only the watchdog changes it.
        self._in_cycle_since: dict[object, float] = {}
        _limits.add(weakref.ref(self, _limits.discard))

    def _state(self) -> LimitState | None:
        """Return a snapshot of the limit, or None if no waiter holds a resource."""
        raise NotImplementedError

    def _find_deadlock(self) -> tuple[Any, AbortedError] | None:
        """Return the newest waiter that has been in a cycle for too long, and the error for it."""
        in_cycle, stuck = [], []
        if own := self._state():
            others = [x._state() for ref in _limits.copy() if (x := ref()) and x is not self]
            stuck = _stuck([own, *filter(None, others)])
            in_cycle = _blockers(own, stuck) if stuck and stuck[0] is own else []
        now = time.monotonic()
        self._in_cycle_since = since = {x: self._in_cycle_since.get(x, now) for x in in_cycle}
        confirmed = [waiter for waiter in since if now - since[waiter] >= DEADLOCK_SECONDS]
        return (confirmed[-1], _error(stuck)) if confirmed else None


def enclosing_scopes(scope: Scope) -> Iterator[Scope]:
    """Yield the scopes of the kernel calls that `scope` is nested in, and their clients."""
    call = scope.enclosing_call if scope.has_caller else None
    outer = scope.clients() if call is None or call.ended else [call.scope]
    for other in outer:
        yield other
        yield from enclosing_scopes(other)


def _stuck(limits: list[LimitState]) -> list[LimitState]:
    """Return the stuck limits, by dropping those with a holder that can finish until none drops."""
    stuck = [limit for limit in limits if limit.needs]
    while True:
        held = set[Hashable]().union(*(x for limit in stuck for x in limit.holds.values()))
        still = [x for x in stuck if not any(map(held.isdisjoint, x.needs.values()))]
        if len(still) == len(stuck):
            return stuck
        stuck = still


def _blockers(limit: LimitState, stuck: Sequence[LimitState]) -> list[Any]:
    """Return the waiters for `limit` that block a holder of a stuck limit."""
    needed = {resource for x in stuck for resources in x.needs.values() for resource in resources}
    return [waiter for waiter, resources in limit.holds.items() if not needed.isdisjoint(resources)]


def _error(stuck: Sequence[LimitState]) -> AbortedError:
    def names(limit: LimitState, parties: Any) -> str:
        return ", ".join(list(dict.fromkeys(map(limit.describe, parties)))[:5])

    waits = [
        f"{names(limit, waiters)} waits for the {limit.kind} that {names(limit, limit.needs)} has"
        for limit in stuck
        if (waiters := _blockers(limit, stuck))
    ]
    return AbortedError(
        f"limits are deadlocked: {', and '.join(waits)}. Have nested runs take them in one order"
    )
