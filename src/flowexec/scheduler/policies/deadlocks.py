"""Finding the limits whose slots will never be given up, as each waits for another.

A request that waits for a slot *holds* some things, and a call with a slot *needs* some; see
`limits`. A limit is stuck if each of its calls needs a thing that is held by a request which waits
for a stuck limit.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from flowexec.core.errors import AbortedError
from flowexec.scheduler.policies.request import Request


class LimitState(NamedTuple):
    needs: dict[Request, list[Hashable]]  # by each request that has a slot
    holds: dict[Request, set[Hashable]]  # by each request that waits for one, the newest last


def stuck_limits(limits: Iterable[LimitState]) -> list[LimitState]:
    stuck = [limit for limit in limits if limit.holds and limit.needs]
    while True:
        held = {thing for limit in stuck for things in limit.holds.values() for thing in things}
        still = [x for x in stuck if not any(map(held.isdisjoint, x.needs.values()))]
        if len(still) == len(stuck):
            return stuck
        stuck = still


def blockers(limit: LimitState, stuck: Sequence[LimitState]) -> list[Request]:
    """Return the requests that wait for `limit`, and hold up a call of a stuck limit."""
    needed = {thing for x in stuck for things in x.needs.values() for thing in things}
    return [request for request, things in limit.holds.items() if not needed.isdisjoint(things)]


def deadlock_error(stuck: Sequence[LimitState]) -> AbortedError:
    waits = [
        f"{_names(blockers(limit, stuck))} waits for the limit that {_names(limit.needs)} has"
        for limit in stuck
        if blockers(limit, stuck)
    ]
    return AbortedError(
        f"limits are deadlocked: {', and '.join(waits)}. Have nested runs take them in one order"
    )


def _names(requests: Iterable[Request]) -> str:
    return "node " + ", ".join(dict.fromkeys(repr(x.unit.nodes[0].name) for x in requests))
