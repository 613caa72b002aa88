"""A call that serves several steps runs in a scope of its own, which belongs to none of them."""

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
    """Steps share a call only if they are in one lane."""

    session: SessionState
    home: Loop | None  # the user's loop that runs the call, if any
    # A nested step may hold a session's loop, a worker, a slot, or the batch that is computing.
    level: int
    depth: int
    slot_holder: Request | None


def sharing_key_of(scope: Scope, uses_a_loop: bool) -> SharingKey:
    """Return the lane of a step, for a call that does or does not run on an event loop."""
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
    """Return a request in a new scope, for `callers`, who may come and go. It has no deadline."""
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
    """Mark the shared calls that a scope works for, so that no cache keeps what they give."""
    if isinstance(scope, SharedScope):
        scope.has_fallen_back = True
    for client in scope.clients():
        note_fallback(client)


def note_joined(shared: Request | None, caller: Request) -> None:
    """`caller` has been added to the callers of `shared`, if that has been made yet."""
    if shared is not None:
        for listener in list(scope_of(shared).on_join.values()):
            listener(caller.scope)


def settle_all(outcomes: Iterable[tuple[Request, Outcome]]) -> None:
    """Each event loop is woken once, however many of its steps there are."""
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
    """It wakes no one, and only says which loop and thread a shared call's coroutines are on."""

    __slots__ = ("loop",)

    def __init__(self, loop: Loop | None, thread: int | None) -> None:
        self.is_woken, self.loop, self.thread = False, loop, None if loop is None else thread


class SharedScope(Scope):
    """It has an id of its own and an empty context.

    Its calls go to the home loop of its lane, or else to a session loop or a worker.
    """

    def __init__(
        self, first_caller: Scope, sharing_key: SharingKey, callers: Collection[Request]
    ) -> None:
        context = with_value(contextvars.Context(), lowest_free_level, sharing_key.level)
        waker = _NoDriver(sharing_key.home, first_caller.waker.thread)
        super().__init__(first_caller.runtime, next_step_id(), None, context, waker)
        self.kernel_nodes = first_caller.kernel_nodes
        self.callers, self._enclosing_call = callers, first_caller.enclosing_call
        self.request: Request | None = None  # until it has ended
        self.lingers_until = 0.0  # Before then, it goes on even with no callers.
        self.has_fallen_back = False
        # By the requests, of this scope or within it, that wait for a slot.
        self.on_join: dict[Request, Callable[[Scope], None]] = {}
        self.runtime.scopes.add(self)  # It works for admitted steps, so goes on during a close.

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
        """Its request has ended."""
        self.failures.append(_UNWANTED)
        self.is_over, self.request = True, None
        self.runtime.release(self)
