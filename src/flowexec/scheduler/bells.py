"""Waking a step's driver from any thread. Ringing is of use only while there are `listeners`."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from flowexec.core.errors import UnimplementedError


class ThreadBell:
    """Wakes a driver that blocks. A `SimpleQueue` may be used from a finalizer; an `Event`, not."""

    listeners = True

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, until: float | None) -> None:
        seconds = (
            None if until is None else min(max(until - time.monotonic(), 0), threading.TIMEOUT_MAX)
        )
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=seconds)


class LoopBell:
    """Wakes a driver that awaits."""

    def __init__(self) -> None:
        try:
            self.loop = asyncio.get_running_loop()
        except RuntimeError:
            raise UnimplementedError("run_async must be awaited on an asyncio event loop") from None
        self._thread = threading.get_ident()
        # At most one future. Popping it is atomic, so a late ring cannot take the next one's turn.
        self.listeners: list[asyncio.Future[None]] = []

    def ring(self) -> None:
        if not self.listeners:
            return
        try:
            waiter = self.listeners.pop()
        except IndexError:
            return
        if threading.get_ident() == self._thread:
            _resolve(waiter)
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and the driver with it.
                self.loop.call_soon_threadsafe(_resolve, waiter)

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


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


Bell: TypeAlias = ThreadBell | LoopBell
