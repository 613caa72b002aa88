"""This module provides the pool of daemon threads that runs blocking work.

`ThreadPoolExecutor` is not used, because it blocks the process's exit, hangs after `fork`, and
cannot replace a thread whose job is stuck.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable

from flowexec.core.errors import CancelledError, OpError, ResourceExhaustedError
from flowexec.core.system.forks import ForkAware
from flowexec.core.system.threads import Inbox, Thread, new_inbox, start_thread

# A pool that has made no progress for this long is considered stuck, rather than busy.
STALL_SECONDS = 1.0
_ABANDONED_PER_THREAD = 4
_IDLE_SECONDS = 30


class Job:
    """A piece of work. Its pool calls either `run` or `refuse`, once. Neither may raise."""

    __slots__ = ("name", "owner", "refuse", "run", "thread")

    def __init__(
        self,
        run: Callable[[], object],
        refuse: Callable[[OpError], object] = lambda error: None,
        name: str = "",
        owner: object = None,
    ) -> None:
        self.run, self.refuse, self.name, self.owner = run, refuse, name, owner
        self.thread: int | None = None


class WorkerPool(ForkAware):
    """A thread pool that starts jobs in order, and runs up to `limit` of them at once.

    Threads start on demand, and exit when they are idle. Two kinds of job do not count towards the
    limit: an *exempt* job, and an *abandoned* job, which is still running although nobody needs its
    result. While `ceiling` abandoned jobs are running, no new job starts.
    """

    def __init__(self, name: str, limit: int, needs_os_thread: bool = False) -> None:
        self._name, self.limit, self._needs_os_threads = name, limit, needs_os_thread
        self.ceiling = _ABANDONED_PER_THREAD * limit
        self._closed = False
        super().__init__()

    def _reset_threads(self) -> None:
        # No code blocks or calls a job while it holds this lock.
        self._lock = threading.RLock()
        # This maps each queued job to whether it is exempt.
        self._queue: OrderedDict[Job, bool] = OrderedDict()
        self._running: set[Job] = set()
        self._counted: set[Job] = set()
        # This maps each abandoned job to the time when it was abandoned, oldest first.
        self._abandoned: dict[Job, float] = {}
        self._last_started = 0.0  # This is when a counted job last started.
        # While a job that `exempt_one_if_stuck` started is running, this holds it and its start
        # time.
        self._unblocking: tuple[Job, float] | None = None
        self._idle: list[Inbox[Job | None]] = []  # This has the inbox of each idle thread.
        self._started: weakref.WeakSet[Thread] = weakref.WeakSet()

    @property
    def busy(self) -> int:
        return len(self._running)

    def submit(self, job: Job, is_exempt: bool = False) -> bool:
        """Start or queue `job`, and return whether it is still queued.

        While jobs are queued, the caller must call `check` from time to time.
        """
        with self._lock:
            self._queue[job] = is_exempt
            if is_exempt:
                self._queue.move_to_end(job, last=False)
        self._dispatch()
        if self._queue and len(self._abandoned) >= self.ceiling:
            self.check()
        return job in self._queue

    def exempt(self, job: Job) -> None:
        """Stop counting `job` towards the limit. If it is queued, move it to the front."""
        with self._lock:
            self._counted.discard(job)
            if job in self._queue:
                self._queue[job] = True
                self._queue.move_to_end(job, last=False)
        self._dispatch()

    def exempt_one(self, is_wanted: Callable[[Job], bool]) -> None:
        """Exempt the first queued job that `is_wanted`, unless such a job is already running."""
        with self._lock:
            running, queued = self._running - self._abandoned.keys(), list(self._queue)
        if not any(map(is_wanted, running)) and (job := next(filter(is_wanted, queued), None)):
            self.exempt(job)

    def refuse(self, job: Job, error: OpError) -> None:
        """Refuse `job` with `error`, unless it has started."""
        with self._lock:
            was_queued = self._queue.pop(job, None) is not None
        if was_queued:
            job.refuse(error)

    def abandon(self, job: Job) -> None:
        """Refuse `job` if it is queued. If it is running, let another job take its place."""
        self.refuse(job, CancelledError("the call was abandoned before it began"))
        with self._lock:
            if job in self._running and job.thread != threading.get_ident():
                self._counted.discard(job)
                self._abandoned.setdefault(job, time.monotonic())
        self._dispatch()

    def exempt_one_if_stuck(
        self, is_wanted: Callable[[Job], bool], is_blocked: Callable[[int], bool]
    ) -> None:
        """Exempt the first queued job that `is_wanted`, if the pool is stuck.

        The pool is stuck if it has made no progress for `STALL_SECONDS`, and `is_blocked` is true
        of the thread of every running job that is not abandoned.
        """
        with self._lock:
            running, queued = self._running - self._abandoned.keys(), list(self._queue)
            since = max(self._last_started, self._unblocking[1] if self._unblocking else 0)
        is_stuck = bool(queued) and time.monotonic() - since >= STALL_SECONDS
        is_stuck = is_stuck and all(is_blocked(job.thread or 0) for job in running)
        if is_stuck and (job := next(filter(is_wanted, queued), None)):
            self._unblocking = job, time.monotonic()
            self.exempt(job)

    def check(self) -> bool:
        """Refuse the queued jobs if too many abandoned jobs are stuck. Return whether any wait."""
        with self._lock:
            since = list(self._abandoned.values())[self.ceiling - 1 :]
            if not since or time.monotonic() - since[0] < STALL_SECONDS:
                return bool(self._queue)
            refused, self._queue = self._queue, OrderedDict()
            names = list(dict.fromkeys(repr(job.name) for job in self._abandoned))
        reason = (
            f"no worker is free: {self.ceiling} calls that timed out or were cancelled are stuck"
            f" in node {', '.join(names[:5])}. Have the kernel watch ctx.cancelled, or give its own"
            " waits a timeout"
        )
        for job in refused:
            job.refuse(ResourceExhaustedError(reason))
        return False

    def close(self) -> None:
        """Make each thread exit as soon as it has no job."""
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
        for inbox in idle:
            inbox.put(None)

    def live_threads(self) -> list[Thread]:
        with self._lock:
            return [thread for thread in self._started if thread.is_alive()]

    def _dispatch(self) -> None:
        """Start as many of the queued jobs as the limit allows."""
        while self._queue:
            with self._lock:
                if not self._queue or len(self._abandoned) >= self.ceiling:
                    return
                job, is_exempt = next(iter(self._queue.items()))
                if not is_exempt:
                    if len(self._counted) >= self.limit:
                        return
                    self._counted.add(job)
                    self._last_started = time.monotonic()
                del self._queue[job]
                self._running.add(job)
                inbox = self._idle.pop() if self._idle else None
            if inbox is not None:
                inbox.put(job)
            else:
                self._start_thread(job)

    def _start_thread(self, job: Job) -> None:
        inbox: Inbox[Job | None] = new_inbox()
        inbox.put(job)
        try:
            thread = start_thread(
                self._name, self._work, inbox, needs_os_thread=self._needs_os_threads
            )
        except OpError as error:
            self._forget(job)
            job.refuse(error.with_traceback(None))
        else:
            with self._lock:
                self._started.add(thread)

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._running.discard(job)
            self._counted.discard(job)
            self._abandoned.pop(job, None)
            if self._unblocking and self._unblocking[0] is job:
                self._unblocking = None

    def _work(self, inbox: Inbox[Job | None]) -> None:
        while job := self._next_job(inbox):
            job.thread = threading.get_ident()
            try:
                job.run()
            except BaseException:  # The pool must not lose count of its threads.
                logging.getLogger("flowexec").exception("a job of %s raised", self._name)
            with self._lock:
                self._forget(job)
                self._idle.append(inbox)
            del job  # An idle thread must not keep a step's arrays alive.
            self._dispatch()
            is_spare = self._closed or len(self._idle) + len(self._counted) > self.limit
            if is_spare and self._retire(inbox):
                return

    def _next_job(self, inbox: Inbox[Job | None]) -> Job | None:
        try:
            return inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return None if self._retire(inbox) else inbox.get()

    def _retire(self, inbox: Inbox[Job | None]) -> bool:
        """Remove a thread from the idle list. Return False if it has just been assigned a job."""
        with self._lock:
            if is_idle := inbox in self._idle:
                self._idle.remove(inbox)
            return is_idle
