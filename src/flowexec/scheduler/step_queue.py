"""`max_steps` and `max_queued`: which steps may run, first come first served.

A step keeps its place until its caller leaves. One that the running steps may be waiting for
skips the queue and takes no place, since holding it back would hang them all.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable

from flowexec.core.errors import DeadlineExceededError, OpError, ResourceExhaustedError, locate
from flowexec.core.forks import ForkAware
from flowexec.scheduler.deadlocks import Limit, LimitState, enclosing_scopes
from flowexec.scheduler.loops import blocked_threads, waiting_thread
from flowexec.scheduler.scope import Scope, SessionState, is_in_kernel_of
from flowexec.scheduler.stalls import end_stranded, look_for_parent
from flowexec.scheduler.watchdog import TICK_SECONDS


class StepQueue(ForkAware, Limit):
    def __init__(self, max_steps: int, max_queued: float) -> None:
        self._max_steps = max_steps
        self._max_queued = max_queued
        self._swept = 0.0  # when it last looked for stranded steps
        self._adoptions = 0
        super().__init__()

    def _reset_threads(self) -> None:
        # Reentrant, as a coroutine that is collected leaves from wherever that happens.
        self._lock = threading.RLock()
        self._running: set[Scope] = set()
        self._waiting: OrderedDict[Scope, None] = OrderedDict()
        self._nested: dict[Scope, None] = {}  # those that wait within another session's kernel
        self._watch_for_deadlocks()

    @property
    def length(self) -> int:
        return len(self._waiting)

    def enter(self, step: Scope) -> None:
        """Give the step a place, or queue it, or fail it."""
        if is_in_kernel_of(step.runtime, step.enclosing_call):
            return
        if len(self._running) >= self._max_steps:
            self._sweep(step.runtime)
            is_refused = len(self._waiting) >= self._max_queued
            if is_refused and look_for_parent(step) and self._is_waited_for(step):
                return
        with self._lock:
            if len(self._running) < self._max_steps:
                self._running.add(step)
                return
            if self._blocks_another(step):
                return
            if len(self._waiting) >= self._max_queued:
                reason = f"the session is full: {self._load()}"
                step.fail(locate(ResourceExhaustedError(reason), "compute"))
                return
            self._waiting[step] = None
            if step.enclosing_call is not None:
                self._nested[step] = None
        try:
            step.runtime.watch_for_stalls(self._check)
        except OpError as error:
            step.fail(locate(error, "compute"))

    def lets_go(self, step: Scope) -> bool:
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
            while may_admit and self._waiting and len(self._running) < self._max_steps:
                following, _ = self._waiting.popitem(last=False)
                self._running.add(following)
                following.waker.wake()

    def _sweep(self, state: SessionState) -> None:
        """Take back the places of stranded steps, but not so often as to slow a full session."""
        if (now := time.monotonic()) >= self._swept + TICK_SECONDS:
            self._swept = now
            end_stranded(state)

    def _check(self) -> bool:
        """Let through the steps that have turned out to be nested, and look for a deadlock."""
        with self._lock:
            waiting = list(self._waiting)
            if waiting and self._adoptions != (adoptions := waiting[0].runtime.adoptions):
                self._adoptions = adoptions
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
            holds[step] = {("place of", scope) for scope in outer}
            # An attempt has its slot in the name of its request.
            holds[step].update(getattr(scope, "request", scope) for scope in outer)
        if not holds:
            return None
        needs: dict[Scope, list[Hashable]] = {x: [("place of", x)] for x in list(self._running)}
        return LimitState(needs, holds, _describe, f"max_steps={self._max_steps}")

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

    def _load(self) -> str:
        return f"max_steps={self._max_steps} are running, and {self.length} are queued"


def _describe(step: Scope) -> str:
    call = step.enclosing_call
    return f"step {step.id}" + ("" if call is None else f" within node {call.node_name!r}")
