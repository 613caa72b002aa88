"""A pool of daemon threads.

`ThreadPoolExecutor` will not do: it blocks the process's exit, and hangs after `fork`.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable

from flowexec.core.forks import ForkAware

_IDLE_SECONDS = 30

Job = Callable[[], object]


class WorkerPool(ForkAware):
    """Runs jobs in order on up to `limit` threads, which start on demand and leave when idle."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._closed = False
        super().__init__()

    def _reset_threads(self) -> None:
        # Taken by itself: Ctrl-C can land inside a condition's `with`, and leave the lock held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[Job] = deque()
        self._unfinished: set[Job] = set()
        self._exempt: set[Job] = set()
        self._started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._threads = 0
        self._idle = 0

    def submit(self, job: Job, is_urgent: bool = False) -> None:
        """Queue `job`, which must not raise. An urgent one is exempt, and goes first."""
        with self._lock:
            self._unfinished.add(job)
            if is_urgent:
                self._exempt.add(job)
                self._queue.appendleft(job)
            else:
                self._queue.append(job)
            self._changed.notify()
            self._staff()

    def exempt(self, job: Job) -> None:
        """Allow one more thread until `job` has ended."""
        with self._lock:
            if job in self._unfinished:
                self._exempt.add(job)
                self._changed.notify()  # Ctrl-C may have cut `submit` short.
                self._staff()

    def close(self) -> None:
        """Let each thread go as soon as it has nothing to do."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def live_threads(self) -> list[threading.Thread]:
        with self._lock:
            return [thread for thread in self._started if thread.is_alive()]

    def _staff(self) -> None:
        if len(self._queue) > self._idle and self._threads < self._limit + len(self._exempt):
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._started.add(thread)
            self._threads += 1
            self._idle += 1

    def _work(self) -> None:
        while job := self._next_job():
            job()
            with self._lock:
                self._unfinished.discard(job)
                self._exempt.discard(job)
                if self._threads > self._limit + len(self._exempt):
                    self._threads -= 1
                    return
                self._idle += 1
            del job  # An idle thread must not keep a step's arrays alive.

    def _next_job(self) -> Job | None:
        with self._lock:
            self._changed.wait_for(lambda: self._queue or self._closed, _IDLE_SECONDS)
            self._idle -= 1
            if self._queue:
                return self._queue.popleft()
            self._threads -= 1
            return None
