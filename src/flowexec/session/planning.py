"""Planning a function once, however many threads and tasks call it first.

The first caller starts an attempt, and the others wait for it. The attempt has a thread of its own
unless its caller is blocking and has no deadline, so it goes on when any caller leaves. If it
fails, those who were waiting get its error, and the next caller starts another.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator

from flowexec.core.errors import DeadlineExceededError, OpError, copy_of, locate
from flowexec.core.forks import ForkAware
from flowexec.scheduler.bells import Bell, ThreadBell, awaited_bell
from flowexec.scheduler.loops import forget_async_library, mark_blocked_loop
from flowexec.scheduler.runtime import Runtime, cancelled_by_close, early_call_of

Job = Callable[[], None]


class _Attempt:
    def __init__(self, runtime: Runtime, job: Job) -> None:
        self.has_ended = False
        self._runtime = runtime
        self._job: Job | None = job
        self._error: OpError | None = None

    def run(self, is_inline: bool) -> None:
        try:
            assert self._job is not None
            self._job()
        except OpError as error:
            self._error = error
        except BaseException as error:
            if is_inline and not isinstance(error, Exception):
                raise  # Ctrl-C is for this caller alone, so another will try again.
            self._error = locate(error, "construction")
        finally:
            self.end()

    def start(self, context: contextvars.Context) -> None:
        forget_async_library(context)
        name = "flowexec-planner"
        threading.Thread(target=context.run, args=[self.run, False], name=name, daemon=True).start()

    def end(self) -> None:
        self._job = None  # It refers to the function, which a caller may now drop.
        self.has_ended = True
        for bell in list(self._runtime.awaiting_plans):
            bell.ring()

    def has_news(self) -> bool:
        return self.has_ended or bool(self._runtime.cancellation)

    def check(self, deadline: float | None) -> bool:
        """Return whether it has ended, or raise what a caller with this deadline must get."""
        if self._runtime.cancellation:
            raise cancelled_by_close()
        if self._error is not None:
            raise copy_of(self._error)  # Each caller's step numbers its own.
        if not self.has_ended and deadline is not None and time.monotonic() >= deadline:
            reason = "the step timed out while its function was being planned; call warm_up first"
            raise locate(DeadlineExceededError(reason), "construction")
        return self.has_ended


class Planning(ForkAware):
    """Runs one job at a time. A caller that finds one running waits for it, and runs none."""

    def _reset_threads(self) -> None:
        self.lock = threading.RLock()
        self._attempt: _Attempt | None = None

    def run_blocking(self, runtime: Runtime, job: Job, deadline: float | None) -> None:
        with _waiting(runtime, bell := ThreadBell()):
            attempt = self._join(runtime, job, is_inline=deadline is None, is_blocking=True)
            while not attempt.check(deadline):
                bell.wait(deadline)

    async def run_awaited(self, runtime: Runtime, job: Job, deadline: float | None) -> None:
        with _waiting(runtime, bell := awaited_bell()):
            attempt = self._join(runtime, job, is_inline=False, is_blocking=False)
            while not attempt.check(deadline):
                await bell.wait(attempt.has_news, deadline)

    def _join(self, runtime: Runtime, job: Job, is_inline: bool, is_blocking: bool) -> _Attempt:
        own = _Attempt(runtime, job)
        try:
            with self.lock:
                if (running := self._attempt) is not None and not running.has_ended:
                    return running
                self._attempt = own
            if is_inline:
                own.run(is_inline=True)
            else:
                context = contextvars.copy_context()
                if is_blocking:
                    mark_blocked_loop(context)
                own.start(context)
        except BaseException:
            own.end()  # Or those who have joined it would wait for ever.
            raise
        return own


@contextlib.contextmanager
def _waiting(runtime: Runtime, bell: Bell) -> Iterator[None]:
    runtime.awaiting_plans.add(bell)
    try:
        yield
    finally:
        runtime.awaiting_plans.discard(bell)


@contextlib.contextmanager
def early_call(runtime: Runtime) -> Iterator[None]:
    """Let a call that is counted as in flight be planned and run, even if `close` is draining."""
    token = early_call_of.set(runtime)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A dropped coroutine is closed in another context.
            early_call_of.reset(token)
