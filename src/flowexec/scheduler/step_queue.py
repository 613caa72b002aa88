"""Enforce `max_steps` and `max_queued`, which decide when a step may run.

Policy. A step needs one of `max_steps` *permits*, and keeps it until its caller leaves. Permits go
to the queued steps in order of arrival. A step that the running steps may be waiting for, such as a
nested one, skips the queue and takes no permit, since holding it back would hang them all.

The items of `map` are already bounded by their window. They are therefore queued however long the
queue is, and do not count towards `max_queued` for other steps.

State. Any thread may enter or leave the queue, under its lock. The watchdog thread looks for queued
steps that have turned out to be nested, and for deadlocks.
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
    """A note to the queue that a task's step belongs to a stream. The stream's consumer makes it.

    Either the step is for an item of `map`, or it emits values, and so may wait for the consumer.
    """

    def __init__(self, is_item: bool) -> None:
        self.is_item = is_item
        self.consumer = weakref.ref(_current_caller())
        self.step: Scope | None = None  # The queue sets this when the step asks for a permit.


@contextlib.contextmanager
def holding_ticket(queue: StepQueue | None, ticket: StreamTicket) -> Iterator[None]:
    """Attach the ticket to the step that the current task awaits.

    Tickets are found by task. A context variable would be inherited by the step's nested runs.
    """
    tickets, task = {} if queue is None else queue.tickets, asyncio.current_task()
    tickets[task] = ticket
    try:
        yield
    finally:
        del tickets[task]


def _current_caller() -> object:
    """Return the running task, or the current thread if there is none."""
    if not is_on_asyncio() and (trio := sys.modules.get("trio")):
        with contextlib.suppress(RuntimeError):
            return trio.lowlevel.current_task()
    return (running_loop() and asyncio.current_task()) or threading.current_thread()


class StepQueue(ForkAware, Limit):
    """The permits of one session, and the steps that wait for one."""

    def __init__(self, max_steps: int, max_queued: float) -> None:
        self.max_steps = max_steps
        self._max_queued = max_queued
        # This is the time of the last search for stranded steps. Any entering thread may set it.
        self._swept = 0.0
        # The watchdog sets this to the session's `late_nestings` at each check.
        self._late_nestings = 0
        super().__init__()

    def _reset_threads(self) -> None:
        # The lock guards the next three fields, except that the watchdog drops a deadlock's victim
        # from `_nested` without it. It is reentrant, because the collector may close a step's
        # coroutine, which then leaves, at any point.
        self._lock = threading.RLock()
        self._running: set[Scope] = set()
        self._waiting: OrderedDict[Scope, None] = OrderedDict()
        # These queued steps are nested in a kernel of another session.
        self._nested: dict[Scope, None] = {}
        # Each task adds and removes its own ticket, without the lock.
        self.tickets: dict[object, StreamTicket] = {}
        self._watch_for_deadlocks()

    @property
    def length(self) -> int:
        return len(self._waiting)

    def enter(self, step: Scope) -> None:
        """Give the step a permit, exempt it, queue it, or fail it if the queue is full."""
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
        """Return whether the step has left the queue or failed. Fail it if it is overdue."""
        if step not in self._waiting:
            return True
        if step.is_overdue() and not step.failures:
            reason = f"the step timed out before it could start: {self._load()}"
            step.fail(locate(DeadlineExceededError(reason), "compute"))
        return bool(step.failures)

    def leave(self, step: Scope, may_admit: bool) -> None:
        """Remove the step, and if `may_admit`, pass any free permits to the oldest queued steps."""
        with self._lock:
            self._waiting.pop(step, None)
            self._nested.pop(step, None)
            self._running.discard(step)
            while may_admit and self._waiting and len(self._running) < self.max_steps:
                following, _ = self._waiting.popitem(last=False)
                self._running.add(following)
                following.waker.wake()

    def _is_full(self) -> bool:
        """Return whether `max_queued` steps are queued, not counting the items of `map`."""
        if len(self._waiting) < self._max_queued:
            return False
        tickets = list(self.tickets.values())
        items = sum(x.is_item and x.step in self._waiting for x in tickets)
        return len(self._waiting) - items >= self._max_queued

    def _sweep(self, state: SessionState) -> None:
        """Take back the permits of stranded steps, but not so often as to slow a full session."""
        if (now := time.monotonic()) >= self._swept + TICK_SECONDS:
            self._swept = now
            end_stranded(state)

    def _check(self) -> bool:
        """Release the steps that have turned out to be nested, and look for a deadlock.

        Return whether any step is still queued. The watchdog calls this.
        """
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
            # A limit knows the holder of a slot by the attempt's request.
            holds[step].update(getattr(scope, "request", scope) for scope in outer)
        if not holds:
            return None
        needs: dict[Scope, list[Hashable]] = {x: [("permit of", x)] for x in list(self._running)}
        return LimitState(needs, holds, _describe, f"max_steps={self.max_steps}")

    def _is_waited_for(self, step: Scope) -> bool:
        """Return whether one of the session's kernels or running steps waits for the step."""
        if is_in_kernel_of(step.runtime, step.enclosing_call):
            return True
        blocked = step.context.get(blocked_threads)
        return bool(blocked and any(x.waker.thread in blocked for x in list(self._running)))

    def _blocks_another(self, step: Scope) -> bool:
        """Return whether queueing the step would block the thread that drives an earlier step."""
        held = waiting_thread.get() if step.waker.is_awaited else step.waker.thread
        return held is not None and any(
            other.waker.thread == held for other in [*self._running, *self._waiting]
        )

    def _blocks_a_stream(self, ticket: StreamTicket | None) -> bool:
        """Return whether queueing the step would block the consumer of a running step's emits."""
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
