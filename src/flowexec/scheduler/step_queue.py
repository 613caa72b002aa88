"""`max_steps` and `max_queued`: which steps may run, first come first served.

A step keeps its place until its caller leaves. One that the running steps may be waiting for
skips the queue and takes no place, since holding it back would hang them all.

The items of `map` are bounded by their window. So they wait however long the queue is, and do not
count towards `max_queued` when another step asks for a place.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator

from flowexec.core.errors import DeadlineExceededError, OpError, ResourceExhaustedError, locate
from flowexec.core.system.forks import ForkAware
from flowexec.scheduler.deadlocks import Limit, LimitState, enclosing_scopes
from flowexec.scheduler.loops import blocked_threads, running_loop, waiting_thread
from flowexec.scheduler.scope import Scope, SessionState, is_in_kernel_of
from flowexec.scheduler.stalls import end_stranded, find_waiting_parent
from flowexec.scheduler.wakers import is_on_asyncio
from flowexec.scheduler.watchdog import TICK_SECONDS


class StreamTicket:
    """Tells the queue that the step of a task belongs to a stream. The stream's consumer makes it.

    The step is for an item of `map`, or else it emits, and so may wait for that consumer.
    """

    def __init__(self, is_item: bool) -> None:
        self.is_item = is_item
        self.consumer = weakref.ref(_current_caller())
        self.step: Scope | None = None  # once it has asked for a place


@contextlib.contextmanager
def holding_ticket(queue: StepQueue | None, ticket: StreamTicket) -> Iterator[None]:
    """Give the ticket to the step that this task awaits.

    It goes by the task and not by a context variable, which runs within kernels would inherit.
    """
    tickets, task = {} if queue is None else queue.tickets, asyncio.current_task()
    tickets[task] = ticket
    try:
        yield
    finally:
        del tickets[task]


def _current_caller() -> object:
    """Return the running task, or outside any, the thread."""
    if not is_on_asyncio() and (trio := sys.modules.get("trio")):
        with contextlib.suppress(RuntimeError):
            return trio.lowlevel.current_task()
    return (running_loop() and asyncio.current_task()) or threading.current_thread()


class StepQueue(ForkAware, Limit):
    def __init__(self, max_steps: int, max_queued: float) -> None:
        self.max_steps = max_steps
        self._max_queued = max_queued
        self._swept = 0.0  # when it last looked for stranded steps
        self._late_nestings = 0
        super().__init__()

    def _reset_threads(self) -> None:
        # Reentrant, as a coroutine that is collected leaves from wherever that happens.
        self._lock = threading.RLock()
        self._running: set[Scope] = set()
        self._waiting: OrderedDict[Scope, None] = OrderedDict()
        self._nested: dict[Scope, None] = {}  # those that wait within another session's kernel
        self.tickets: dict[object, StreamTicket] = {}  # by the task that holds each
        self._watch_for_deadlocks()

    @property
    def length(self) -> int:
        return len(self._waiting)

    def enter(self, step: Scope) -> None:
        """Give the step a place, or queue it, or fail it."""
        if is_in_kernel_of(step.runtime, step.enclosing_call):
            return
        ticket = None
        if self.tickets and step.waker.loop and (ticket := self.tickets.get(_current_caller())):
            ticket.step = step
        is_item = ticket is not None and ticket.is_item
        if len(self._running) >= self.max_steps:
            self._sweep(step.runtime)
            is_refused = not is_item and self._is_full()
            if is_refused and find_waiting_parent(step) and self._is_waited_for(step):
                return
        with self._lock:
            if len(self._running) < self.max_steps:
                self._running.add(step)
                return
            if self._blocks_another(step):
                return
            if not is_item and self._is_full():
                reason = f"the session is full: {self._load()}"
                step.fail(locate(ResourceExhaustedError(reason), "compute"))
                return
            if self._blocks_a_stream(ticket):
                return
            self._waiting[step] = None
            if step.enclosing_call is not None:
                self._nested[step] = None
        try:
            step.runtime.watch_for_stalls(self._check)
        except OpError as error:
            step.fail(locate(error, "compute"))

    def is_wait_over(self, step: Scope) -> bool:
        """Return whether the step's wait is over. If its deadline has passed, this fails it."""
        if step not in self._waiting:
            return True
        if step.is_overdue() and not step.failures:
            reason = f"the step timed out before it could start: {self._load()}"
            step.fail(locate(DeadlineExceededError(reason), "compute"))
        return bool(step.failures)

    def leave(self, step: Scope, may_admit: bool) -> None:
        with self._lock:
            self._waiting.pop(step, None)
            self._nested.pop(step, None)
            self._running.discard(step)
            while may_admit and self._waiting and len(self._running) < self.max_steps:
                following, _ = self._waiting.popitem(last=False)
                self._running.add(following)
                following.waker.wake()

    def _is_full(self) -> bool:
        """Return whether `max_queued` steps wait, apart from the items of streams."""
        if len(self._waiting) < self._max_queued:
            return False
        tickets = list(self.tickets.values())
        items = sum(x.is_item and x.step in self._waiting for x in tickets)
        return len(self._waiting) - items >= self._max_queued

    def _sweep(self, state: SessionState) -> None:
        """Take back the places of stranded steps, but not so often as to slow a full session."""
        if (now := time.monotonic()) >= self._swept + TICK_SECONDS:
            self._swept = now
            end_stranded(state)

    def _check(self) -> bool:
        """Let through the steps that have turned out to be nested, and look for a deadlock."""
        with self._lock:
            waiting = list(self._waiting)
            if waiting and self._late_nestings != (
                late_nestings := waiting[0].runtime.late_nestings
            ):
                self._late_nestings = late_nestings
                for step in waiting:
                    if self._is_waited_for(step):
                        self._waiting.pop(step, None)
                        step.waker.wake()
                    elif step.enclosing_call is not None:
                        self._nested[step] = None
        if deadlock := self._find_deadlock():
            victim, error = deadlock
            self._nested.pop(victim, None)
            victim.fail(locate(error, "compute"))
        return bool(self._waiting)

    def _state(self) -> LimitState | None:
        holds: dict[Scope, set[Hashable]] = {}
        for step in filter(self._waiting.__contains__, list(self._nested)):
            outer = list(enclosing_scopes(step))
            holds[step] = {("permit of", scope) for scope in outer}
            # An attempt has its slot in the name of its request.
            holds[step].update(getattr(scope, "request", scope) for scope in outer)
        if not holds:
            return None
        needs: dict[Scope, list[Hashable]] = {x: [("permit of", x)] for x in list(self._running)}
        return LimitState(needs, holds, _describe, f"max_steps={self.max_steps}")

    def _is_waited_for(self, step: Scope) -> bool:
        if is_in_kernel_of(step.runtime, step.enclosing_call):
            return True
        blocked = step.context.get(blocked_threads)
        return bool(blocked and any(x.waker.thread in blocked for x in list(self._running)))

    def _blocks_another(self, step: Scope) -> bool:
        """Return whether its wait would hold the thread that drives a step ahead of it."""
        held = waiting_thread.get() if step.waker.is_awaited else step.waker.thread
        return held is not None and any(
            other.waker.thread == held for other in [*self._running, *self._waiting]
        )

    def _blocks_a_stream(self, ticket: StreamTicket | None) -> bool:
        """Return whether the caller's wait would hold up a running step that emits to it."""
        if not self.tickets:
            return False
        caller = _current_caller() if ticket is None else ticket.consumer()
        return caller is not None and any(
            not x.is_item and x.consumer() is caller and x.step in self._running
            for x in list(self.tickets.values())
        )

    def _load(self) -> str:
        return f"max_steps={self.max_steps} are running, and {self.length} are queued"


def _describe(step: Scope) -> str:
    call = step.enclosing_call
    return f"step {step.id}" + ("" if call is None else f" within node {call.node_name!r}")
