"""Waking a step's driver from any thread. Ringing is of use only while there are `listeners`."""

from __future__ import annotations

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from flowexec.core.errors import UnimplementedError
from flowexec.scheduler.waiting import running_trio

# Where Ctrl-C does not break a wait (Windows, `interrupt_main`), it is seen when the wait ends.
_MAIN_THREAD_SECONDS = 0.1


class ThreadBell:
    """Wakes a driver that blocks. A `SimpleQueue` may be used from a finalizer; an `Event`, not."""

    is_awaited = False
    listeners = True

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, until: float | None) -> None:
        """It may end early."""
        is_main = self.thread == threading.main_thread().ident
        seconds = _MAIN_THREAD_SECONDS if is_main else threading.TIMEOUT_MAX
        if until is not None:
            seconds = min(max(until - time.monotonic(), 0), seconds)
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=seconds)


class LoopBell:
    """Wakes a driver that awaits on asyncio."""

    is_awaited = True

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.thread = threading.get_ident()
        # At most one future. Popping it is atomic, so a late ring cannot take the next one's turn.
        self.listeners: list[asyncio.Future[None]] = []

    def ring(self) -> None:
        if not self.listeners:
            return
        try:
            waiter = self.listeners.pop()
        except IndexError:
            return
        try:
            if threading.get_ident() == self.thread:
                _resolve(waiter)
            else:
                self.loop.call_soon_threadsafe(_resolve, waiter)
        except RuntimeError:
            pass  # The loop has closed, and the driver with it.

    async def wait(self, has_news: Callable[[], bool], until: float | None) -> None:
        waiter = self.loop.create_future()
        self.listeners[:] = [waiter]
        # Asked only now, since news that came before there was a waiter rang nothing.
        if has_news():
            return
        if until is None:
            await waiter
            return
        timer = self.loop.call_later(until - time.monotonic(), _resolve, waiter)
        try:
            await waiter
        finally:
            timer.cancel()

    def give_way(self) -> Awaitable[None]:
        return asyncio.sleep(0)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class TrioBell:
    """Wakes a driver that awaits on Trio."""

    is_awaited = True
    listeners = True
    loop = None

    def __init__(self) -> None:
        if (trio := running_trio()) is None:
            raise UnimplementedError("this must be awaited on asyncio or Trio")
        self.thread = threading.get_ident()
        self._trio = trio
        self._token = trio.lowlevel.current_trio_token()
        self._rung = trio.Event()

    def ring(self) -> None:
        with contextlib.suppress(self._trio.RunFinishedError):
            self._token.run_sync_soon(self._rung.set, idempotent=True)

    async def wait(self, has_news: Callable[[], bool], until: float | None) -> None:
        self._rung = self._trio.Event()
        if not has_news():
            seconds = math.inf if until is None else max(until - time.monotonic(), 0)
            with self._trio.move_on_after(seconds):
                await self._rung.wait()

    async def give_way(self) -> None:
        await self._trio.lowlevel.checkpoint()


AwaitedBell: TypeAlias = LoopBell | TrioBell
Bell: TypeAlias = ThreadBell | AwaitedBell


def awaited_bell() -> AwaitedBell:
    """A bell for the running task."""
    loop = asyncio._get_running_loop()
    return TrioBell() if loop is None else LoopBell(loop)
