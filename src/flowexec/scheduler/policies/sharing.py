"""A call that serves several steps runs in a step of its own, which belongs to none of them."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterable, Mapping

from flowexec.core.dtypes import Array
from flowexec.core.errors import CancelledError
from flowexec.graph.node import Node
from flowexec.scheduler.calls.call import Call
from flowexec.scheduler.frame import Frame
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.loops import lowest_free_level
from flowexec.scheduler.policies.attempt import Attempt
from flowexec.scheduler.policies.request import OnEnd, Outcome, Request
from flowexec.scheduler.step import Step

Lane = tuple[int, bool, Request | None]

_UNWANTED = CancelledError("no step waits for this call any more")


def lane_of(step: Step) -> Lane:
    """Steps share only within a lane: a nested one may hold a loop, a worker or a slot."""
    if (call := step.enclosing_call) is None:
        return step.level, False, None
    while call is not None:
        if isinstance(call.step, Attempt) and call.step.has_a_slot and not call.ended:
            return step.level, True, call.step.request
        call = call.step.enclosing_call
    return step.level, True, None


def shared_request(
    first: Request, callers: Collection[Request], inputs: list[Array], on_end: OnEnd
) -> Request:
    """A request in a new step, for `callers`, who may come and go. It has no deadline."""
    step = SharedStep(first.step, callers)
    request = Request(step, first.unit, None, inputs, None, on_end)
    request.when_over(step.leave)
    return request


def note_joined(shared: Request | None, caller: Request) -> None:
    """`caller` has been added to the callers of `shared`, if that has been made yet."""
    if shared is not None:
        assert isinstance(shared.step, SharedStep)
        for listener in list(shared.step.on_join.values()):
            listener(caller.step)


def settle_all(outcomes: Iterable[tuple[Request, Outcome]]) -> None:
    """Each event loop is woken once, however many of its steps there are."""
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Request, Outcome]]] = {}
    for request, outcome in outcomes:
        if request.step.is_awaited:
            by_loop.setdefault(request.step.loop, []).append((request, outcome))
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


class _Bell:
    is_awaited = False
    thread = None

    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []

    def ring(self) -> None:
        for listener in self.listeners.copy():
            listener()


class SharedStep(Step):
    """It has an id of its own, an empty context and one of the session's loops.

    It needs no driver for attempts, which go to that loop or to workers. `drive` makes the loop
    its driver, to run a whole plan.
    """

    def __init__(self, sponsor: Step, callers: Collection[Request]) -> None:
        self._rings = _Bell()
        super().__init__(sponsor.runtime, sponsor.kernels, None, self._rings)  # type: ignore[arg-type]
        self.context = contextvars.Context()
        self.context.run(lowest_free_level.set, sponsor.level)
        self.has_driver = False
        self.callers = callers
        # By the requests, of this step or within it, that wait for a slot.
        self.on_join: dict[Request, Callable[[Step], None]] = {}
        self._enclosing_call = sponsor.enclosing_call
        self.runtime.adopt(self)

    @property
    def enclosing_call(self) -> Call | None:
        return self._enclosing_call

    def drive(self, root: Frame, kernels: Mapping[Node, HostedKernel], request: Request) -> None:
        self.kernels, self.is_awaited, self.holds_a_loop = kernels, True, True
        self._rings.listeners.append(functools.partial(self._schedule_turn, root, request))
        self.has_driver = True
        self._rings.ring()

    def leave(self) -> None:
        """Its request has ended."""
        if self.is_over:
            return
        self.failures.append(_UNWANTED)
        if self.has_driver:
            self._rings.ring()
        else:
            self.finish()

    def _schedule_turn(self, root: Frame, request: Request) -> None:
        with contextlib.suppress(RuntimeError):  # The session has closed.
            self.loop.call_soon_threadsafe(
                self._take_turn, root, request, context=self.context.copy()
            )

    def _take_turn(self, root: Frame, request: Request) -> None:
        if not self._rings.listeners:
            return
        outcome: Outcome
        try:
            if not self.advance(root):
                if self.agenda.has_work():
                    self._rings.ring()
                return
            outcome = self.failures[0] if self.failures else root.end()
        except BaseException as error:
            outcome = error
            self.failures.append(_UNWANTED)
        self._rings.listeners.clear()
        if self.failures:
            self.stop()
        self.finish()
        request.settle(outcome)
