"""Run a call that serves several steps, as a batched or cached call does.

Policy. A shared call has a scope of its own, so that no one caller's deadline, cancellation or
context variables affect the others. Steps share a call only if they have the same `SharingKey`,
which keeps a nested step from waiting for a call that it blocks.

State. The batcher or cache that made a shared call changes its callers, under its own lock. Other
threads read a copy.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from flowexec.core.errors import CancelledError
from flowexec.core.types.dtypes import Array
from flowexec.scheduler.loops import Loop, lowest_free_level, with_value
from flowexec.scheduler.policies.attempt import Attempt
from flowexec.scheduler.policies.request import OnEnd, Outcome, Request
from flowexec.scheduler.scope import Scope, SessionState, next_step_id
from flowexec.scheduler.wakers import Waker

_UNWANTED = CancelledError("no step waits for this call any more")
_LOOP_CLOSED = "the event loop of the call has closed"


class SharingKey(NamedTuple):
    """The facts that must be equal for two steps to share a call."""

    session: SessionState
    # This is the user's loop that runs the call, if it does not run on the session's threads.
    home: Loop | None
    # A nested step may be blocking a session loop, a worker, a slot, or the batch that is running.
    # The last three fields keep it apart from the steps that need those.
    level: int
    depth: int
    slot_holder: Request | None


def sharing_key_of(scope: Scope, uses_a_loop: bool) -> SharingKey:
    """Return a scope's sharing key, for a call that does or does not run on an event loop."""
    runtime, loop = scope.runtime, scope.waker.loop
    home = loop if uses_a_loop and loop is not None and loop in runtime.loops.homes else None
    call, depth, holder = scope.enclosing_call, 0, None
    while call is not None:
        if holder is None and isinstance(call.scope, Attempt):
            holder = call.scope.request if call.scope.has_a_slot and not call.ended else None
        call, depth = call.scope.enclosing_call, depth + 1
    return SharingKey(runtime, home, scope.level, depth, holder)


def shared_request(
    first: Request,
    sharing_key: SharingKey,
    callers: Collection[Request],
    inputs: list[Array],
    on_end: OnEnd,
) -> Request:
    """Return a request with no deadline, in a new scope, for `callers`, who may come and go."""
    scope = SharedScope(first.scope, sharing_key, callers)
    scope.request = request = Request(scope, first.unit, None, inputs, None, on_end)
    request.when_over(scope.leave)
    return request


def scope_of(shared: Request) -> SharedScope:
    assert isinstance(shared.scope, SharedScope)
    return shared.scope


def wanted_until(request: Request) -> float:
    """Return the time after which no one will have any use for the request's outputs."""
    return _scope_wanted_until(request.scope) if request.deadline is None else request.deadline


def _scope_wanted_until(scope: Scope) -> float:
    if isinstance(scope, SharedScope):
        return max([scope.lingers_until, *map(wanted_until, list(scope.callers))])
    if scope.deadline is not None:
        return scope.deadline
    return max(map(_scope_wanted_until, scope.clients()), default=math.inf)


def note_fallback(scope: Scope) -> None:
    """Mark the shared calls that a scope works for, so that no cache stores their results."""
    if isinstance(scope, SharedScope):
        scope.has_fallen_back = True
    for client in scope.clients():
        note_fallback(client)


def note_joined(shared: Request | None, caller: Request) -> None:
    """Tell the requests that wait for a slot within a shared call that it has a new caller."""
    if shared is not None:
        for listener in list(scope_of(shared).on_join.values()):
            listener(caller.scope)


def settle_all(outcomes: Iterable[tuple[Request, Outcome]]) -> None:
    """Settle many requests, waking each event loop only once however many steps it has."""
    by_loop: dict[Loop, list[tuple[Request, Outcome]]] = {}
    for request, outcome in outcomes:
        if (loop := request.scope.waker.loop) is not None:
            by_loop.setdefault(loop, []).append((request, outcome))
        else:
            request.settle(outcome)
    for loop, its_own in by_loop.items():
        try:
            loop.call_soon_threadsafe(_settle_each, its_own)
        except RuntimeError:  # The loop has closed.
            _settle_each(its_own)


def _settle_each(outcomes: list[tuple[Request, Outcome]]) -> None:
    for request, outcome in outcomes:
        request.settle(outcome)


class _NoDriver(Waker):
    """A waker that only names the loop and the thread of a shared call's coroutines."""

    __slots__ = ("loop",)

    def __init__(self, loop: Loop | None, thread: int | None) -> None:
        self.is_woken, self.loop, self.thread = False, loop, None if loop is None else thread


class SharedScope(Scope):
    """The scope of a shared call, which has its own id and inherits no context variables.

    Its calls run on the home loop of its sharing key, or else on a session loop or a worker.
    """

    def __init__(
        self, first_caller: Scope, sharing_key: SharingKey, callers: Collection[Request]
    ) -> None:
        context = with_value(contextvars.Context(), lowest_free_level, sharing_key.level)
        waker = _NoDriver(sharing_key.home, first_caller.waker.thread)
        super().__init__(first_caller.runtime, next_step_id(), None, context, waker)
        self.kernel_nodes = first_caller.kernel_nodes
        self.callers, self._enclosing_call = callers, first_caller.enclosing_call
        self.request: Request | None = None  # The thread that ends the request clears this.
        # Until this time, the call goes on even with no callers. Its cache sets it, and either the
        # cache or `close` resets it.
        self.lingers_until = 0.0
        # Any thread may set this, when a node within the call uses its fallback.
        self.has_fallen_back = False
        # Each request within this scope that waits for a slot adds and removes its own listener
        # here.
        self.on_join: dict[Request, Callable[[Scope], None]] = {}
        # It works for steps that were already admitted, so it may start while the session drains.
        self.runtime.scopes.add(self)

    @property
    def enclosing_call(self) -> Any:
        return self._enclosing_call

    def clients(self) -> Sequence[Scope]:
        return [request.scope for request in list(self.callers)]

    def launch_soon(self, start: Callable[[], object]) -> None:
        if (home := self.waker.loop) is None:
            super().launch_soon(start)
            return
        try:
            home.call_soon_threadsafe(start)
        except RuntimeError:
            raise CancelledError(_LOOP_CLOSED) from None

    def stop_lingering(self) -> None:
        was_lingering, self.lingers_until = self.lingers_until, 0.0
        if was_lingering and not self.callers and (request := self.request) is not None:
            request.settle(_UNWANTED)

    def strand(self, is_left_behind: bool) -> None:
        if (request := self.request) is not None:
            request.settle(CancelledError(_LOOP_CLOSED))
        super().strand(is_left_behind)

    def leave(self) -> None:
        """Stop the scope and release it, because its request has ended."""
        self.failures.append(_UNWANTED)
        self.is_over, self.request = True, None
        self.runtime.release(self)
