"""`max_steps` and `max_queued`: which steps may run, first come first served.

A step keeps its place until its caller leaves. One that the running steps may be waiting for
skips the queue and takes no place, since holding it back would hang them all.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict

from flowexec.core.errors import DeadlineExceededError, OpError, ResourceExhaustedError, locate
from flowexec.core.forks import ForkAware
from flowexec.scheduler.loops import blocked_threads, waiting_thread
from flowexec.scheduler.scope import Scope, SessionState, is_in_kernel_of
from flowexec.scheduler.stalls import end_stranded
from flowexec.scheduler.watchdog import TICK_SECONDS


class StepQueue(ForkAware):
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

    @property
    def length(self) -> int:
        return len(self._waiting)

    def enter(self, step: Scope) -> None:
        """Give the step a place, or queue it, or fail it."""
        if is_in_kernel_of(step.runtime, step.enclosing_call):
            return
        if len(self._running) >= self._max_steps:
            self._sweep(step.runtime)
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
        try:
            step.runtime.watch_for_stalls(self._let_nested_steps_skip)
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

    def _let_nested_steps_skip(self) -> bool:
        """Look again at the steps that wait, if any has turned out to be nested."""
        with self._lock:
            waiting = list(self._waiting)
            if waiting and self._adoptions != (adoptions := waiting[0].runtime.adoptions):
                self._adoptions = adoptions
                for step in filter(self._is_waited_for, waiting):
                    self._waiting.pop(step, None)
                    step.waker.wake()
            return bool(self._waiting)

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
