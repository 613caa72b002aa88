"""Let a driver sleep, and let any thread wake it.

Policy. A driver clears `is_woken`, looks for work, and then awaits `wait`. A thread that makes work
calls `wake` afterwards, so no wake-up is lost. A wait may end early, so the driver must always look
again.

State. Any thread may set `is_woken`, and only the driver clears it. Only the driver calls `wait`
and `close`, unless its event loop has closed.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import sys
import threading
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from flowexec.core.errors import UnimplementedError
from flowexec.core.system.threads import Inbox, new_inbox

if TYPE_CHECKING:
    from anyio.lowlevel import EventLoopToken

# Where Ctrl-C does not break a wait (Windows, `interrupt_main`), it is seen when the wait ends.
_MAIN_THREAD_SECONDS = 0.1


class Waker:
    """The base class of wakers. By itself it wakes no one, which suits a scope with no driver."""

    __slots__ = ("is_woken", "thread")

    # This says whether the driver is a task, whose event loop must be kept free.
    is_awaited = False
    # This is the driver's event loop if it is asyncio's, and otherwise None.
    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self) -> None:
        self.is_woken = False
        self.thread: int | None = None

    def wake(self) -> None:
        """Wake the driver. Any thread or finalizer may call this."""
        self.is_woken = True

    def wait(self, until: float | None) -> Awaitable[object]:
        """Wait for `wake`, or until a time. A task that is already woken still yields once."""
        raise NotImplementedError

    def close(self) -> None:
        """Release any timer that the waits have used."""


class ThreadWaker(Waker):
    """A waker whose `wait` blocks the thread, and never suspends the coroutine that awaits it."""

    __slots__ = ("_signals",)

    def __init__(self) -> None:
        self.is_woken, self.thread = False, threading.get_ident()
        # An `Event` takes a lock, on which a finalizer could deadlock.
        self._signals: Inbox[None] = new_inbox()

    def wake(self) -> None:
        self.is_woken = True
        if self._signals.empty():
            self._signals.put(None)

    async def wait(self, until: float | None) -> None:
        if self.is_woken:
            return
        is_main = self.thread == threading.main_thread().ident
        seconds = _MAIN_THREAD_SECONDS if is_main else threading.TIMEOUT_MAX
        if until is not None:
            seconds = min(max(until - time.monotonic(), 0), seconds)
        with contextlib.suppress(queue.Empty):
            self._signals.get(timeout=seconds)


class AsyncioWaker(Waker):
    """A waker for a task on asyncio.

    It waits on a bare future, which costs a fraction of anyio's event and cancel scope.
    """

    __slots__ = ("_timer", "_until", "_waiters", "loop")

    is_awaited = True
    loop: asyncio.AbstractEventLoop

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_woken, self.thread, self.loop = False, threading.get_ident(), loop
        # The driver puts one future here, and any thread may pop it. Popping is atomic, so the
        # future is resolved once.
        self._waiters: list[asyncio.Future[None]] = []
        # Only the driver's loop changes the timer and its time.
        self._until: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        self.is_woken = True
        if self._waiters:
            try:
                if threading.get_ident() == self.thread:
                    self._waiters.pop().set_result(None)
                else:
                    self.loop.call_soon_threadsafe(_resolve, self._waiters.pop())
            except (IndexError, asyncio.InvalidStateError, RuntimeError):
                pass  # Another thread woke it, or its task was cancelled, or its loop has closed.

    def wait(self, until: float | None) -> Awaitable[object]:
        if self.is_woken:
            return asyncio.sleep(0)
        if until != self._until:  # One timer serves all the waits of a step.
            self.close()
            if until is not None:
                self._timer = self.loop.call_later(until - time.monotonic(), self._expire)
            self._until = until
        waiter: asyncio.Future[None] = asyncio.Future(loop=self.loop)
        self._waiters = [waiter]
        if self.is_woken:  # Another thread called `wake` before there was a future to resolve.
            self.wake()
        return waiter

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = self._until = None

    def _expire(self) -> None:
        self._timer = self._until = None
        self.wake()


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class AnyioWaker(Waker):
    """A waker for a task of any other library that anyio supports, which today is only Trio."""

    __slots__ = ("_event", "_token")

    is_awaited = True

    def __init__(self, token: EventLoopToken) -> None:
        import anyio

        # Starting out woken makes a step begin with a wait, as Trio expects every await to be a
        # checkpoint.
        self.is_woken, self.thread = True, threading.get_ident()
        # The driver replaces the event for each wait. Other threads have its loop set the event.
        self._token, self._event = token, anyio.Event()

    def wake(self) -> None:
        if not self.is_woken:
            self.is_woken = True
            with contextlib.suppress(RuntimeError):  # The run has finished.
                self._token.try_run_sync_soon(self._event.set)

    async def wait(self, until: float | None) -> None:
        import anyio

        self._event = anyio.Event()
        if self.is_woken:
            self._event.set()
        with anyio.move_on_after(None if until is None else until - time.monotonic()):
            await self._event.wait()


def new_waker(is_awaited: bool) -> Waker:
    """Return a waker for the running task, or for this thread if it will block."""
    if not is_awaited:
        return ThreadWaker()
    try:
        if is_on_asyncio():
            return AsyncioWaker(asyncio.get_running_loop())
        import anyio.lowlevel

        return AnyioWaker(anyio.lowlevel.current_token())
    except RuntimeError:
        raise UnimplementedError("this must be awaited on asyncio or Trio") from None


def is_on_asyncio() -> bool:
    """Return False if a task of another library is running, even as a guest of asyncio's loop.

    Such a library names itself in sniffio's thread-local, which anyio also reads first. Asking
    anyio would add a fifth to the cost of a small step.
    """
    sniffio = sys.modules.get("sniffio")
    return sniffio is None or sniffio.thread_local.name in (None, "asyncio")
