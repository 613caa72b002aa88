"""`max_steps` and `max_queued`: which steps may run, first come first served.

A step keeps its place until its caller leaves. One that the running steps may be waiting for
skips the queue and takes no place, since holding it back would hang them all.
"""

from __future__ import annotations

import threading
from collections import OrderedDict

from flowexec.core.errors import DeadlineExceededError, ResourceExhaustedError, locate
from flowexec.core.forks import ForkAware
from flowexec.scheduler.loops import waiting_thread
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.step import Step


class StepQueue(ForkAware):
    def __init__(self, runtime: Runtime, max_steps: int, max_queued: float) -> None:
        self._runtime = runtime
        self._max_steps = max_steps
        self._max_queued = max_queued
        super().__init__()

    def _reset_threads(self) -> None:
        # Reentrant, as a coroutine that is collected leaves from wherever that happens.
        self._lock = threading.RLock()
        self._running: set[Step] = set()
        self._waiting: OrderedDict[Step, None] = OrderedDict()

    @property
    def length(self) -> int:
        return len(self._waiting)

    def enter(self, step: Step) -> None:
        """Give the step a place, or queue it, or fail it."""
        if self._runtime.is_in_kernel():
            return
        with self._lock:
            if len(self._running) < self._max_steps:
                self._running.add(step)
            elif self._blocks_another(step):
                return
            elif len(self._waiting) < self._max_queued:
                self._waiting[step] = None
            else:
                reason = f"the session is full: {self._load()}"
                step.fail(locate(ResourceExhaustedError(reason), "compute"))

    def holds_back(self, step: Step) -> bool:
        """Whether the step must go on waiting. If its deadline has passed, this fails it."""
        if step not in self._waiting:
            return False
        if step.is_overdue() and not step.failures:
            reason = f"the step timed out before it could start: {self._load()}"
            step.fail(locate(DeadlineExceededError(reason), "compute"))
        return not step.failures

    def leave(self, step: Step) -> None:
        with self._lock:
            self._waiting.pop(step, None)
            self._running.discard(step)
            if self._runtime.cancellation:
                return  # Those that wait are being cancelled too, and must not start meanwhile.
            while self._waiting and len(self._running) < self._max_steps:
                following, _ = self._waiting.popitem(last=False)
                self._running.add(following)
                following.bell.ring()

    def _blocks_another(self, step: Step) -> bool:
        """Whether its wait would hold the thread that drives a step ahead of it."""
        held = waiting_thread.get() if step.bell.is_awaited else step.bell.thread
        return held is not None and any(
            other.bell.thread == held for other in [*self._running, *self._waiting]
        )

    def _load(self) -> str:
        return f"max_steps={self._max_steps} are running, and {self.length} are queued"
