"""A call that serves several steps runs in a scope of its own, which belongs to none of them."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from flowexec.core.dtypes import Array
from flowexec.core.errors import CancelledError
from flowexec.scheduler.loops import Loop, lowest_free_level, with_value
from flowexec.scheduler.policies.attempt import Attempt
from flowexec.scheduler.policies.request import OnEnd, Outcome, Request
from flowexec.scheduler.scope import Scope, next_step_id
from flowexec.scheduler.wakers import Waker

Lane = tuple[int, bool, Request | None]

_UNWANTED = CancelledError("no step waits for this call any more")


def lane_of(scope: Scope) -> Lane:
    """Steps share only within a lane: a nested one may hold a loop, a worker or a slot."""
    if (call := scope.enclosing_call) is None:
        return scope.level, False, None
    while call is not None:
        if isinstance(call.scope, Attempt) and call.scope.has_a_slot and not call.ended:
            return scope.level, True, call.scope.request
        call = call.scope.enclosing_call
    return scope.level, True, None


def shared_request(
    first: Request, callers: Collection[Request], inputs: list[Array], on_end: OnEnd
) -> Request:
    """Return a request in a new scope, for `callers`, who may come and go. It has no deadline."""
    scope = SharedScope(first.scope, callers)
    request = Request(scope, first.unit, None, inputs, None, on_end)
    request.when_over(scope.leave)
    return request


def note_joined(shared: Request | None, caller: Request) -> None:
    """`caller` has been added to the callers of `shared`, if that has been made yet."""
    if shared is not None:
        assert isinstance(shared.scope, SharedScope)
        for listener in list(shared.scope.on_join.values()):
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


class SharedScope(Scope):
    """It has an id of its own and an empty context. Its calls go to a session loop or a worker."""

    def __init__(self, sponsor: Scope, callers: Collection[Request]) -> None:
        context = with_value(contextvars.Context(), lowest_free_level, sponsor.level)
        super().__init__(sponsor.runtime, next_step_id(), None, context, Waker())
        self.kernel_nodes = sponsor.kernel_nodes
        self._callers, self._enclosing_call = callers, sponsor.enclosing_call
        # By the requests, of this scope or within it, that wait for a slot.
        self.on_join: dict[Request, Callable[[Scope], None]] = {}
        self.runtime.scopes.add(self)  # It works for admitted steps, so goes on during a close.

    @property
    def enclosing_call(self) -> Any:
        return self._enclosing_call

    def clients(self) -> Sequence[Scope]:
        return [request.scope for request in list(self._callers)]

    def leave(self) -> None:
        """Its request has ended."""
        self.failures.append(_UNWANTED)
        self.is_over = True
        self.runtime.release(self)
