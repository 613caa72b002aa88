"""The two ways to drive a step. They differ only in how they wait."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Mapping

from flowexec.compiler.plan import Plan
from flowexec.core.dtypes import Array
from flowexec.core.errors import CancelledError, UnimplementedError
from flowexec.core.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.scheduler.frame import Frame
from flowexec.scheduler.hosted import HostedKernel
from flowexec.scheduler.loops import mark_blocked_loop
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.step import Pause, Step

# How long a step that has stopped waits for its coroutines to unwind.
GRACE_SECONDS = 1.0


def run_blocking(
    runtime: Runtime,
    plan: Plan,
    kernels: Mapping[Node, HostedKernel],
    feeds: list[Array],
    sizes: Sizes,
    deadline: float | None,
) -> list[Array]:
    bell = _ThreadBell()
    step, frame = Step(runtime, kernels, sizes, deadline, bell.ring), Frame(plan, feeds)
    mark_blocked_loop(step.context)
    runtime.admit(step)
    try:
        while step.advance(frame) is not Pause.ENDED:
            bell.wait(deadline)
        if not step.failures:
            return frame.results()
        raise step.failures[0]
    except BaseException:
        del frame  # The error's traceback must not keep the step's values alive.
        grace_ends = _stop(step)
        while step.is_unwinding() and time.monotonic() < grace_ends:
            bell.wait(grace_ends)
        raise
    finally:
        step.finish()


async def run_awaited(
    runtime: Runtime,
    plan: Plan,
    kernels: Mapping[Node, HostedKernel],
    feeds: list[Array],
    sizes: Sizes,
    deadline: float | None,
) -> list[Array]:
    bell = _LoopBell()
    step, frame = Step(runtime, kernels, sizes, deadline, bell.ring, bell.loop), Frame(plan, feeds)
    runtime.admit(step)
    try:
        while (pause := step.advance(frame)) is not Pause.ENDED:
            await (
                asyncio.sleep(0) if pause is Pause.YIELDING else bell.wait(step.has_news, deadline)
            )
        if not step.failures:
            return frame.results()
        raise step.failures[0]
    except GeneratorExit:  # The coroutine is being closed, so cannot await.
        _stop(step)
        raise
    except BaseException:
        del frame
        await _unwind(step, bell)
        raise
    finally:
        step.finish()


def _stop(step: Step) -> float:
    """Stop the step, and say when its grace ends."""
    if not step.failures:
        step.fail(CancelledError("the caller left"))
    step.stop()
    return time.monotonic() + GRACE_SECONDS


async def _unwind(step: Step, bell: _LoopBell) -> None:
    """A cancellation that comes during the grace is held back until its end."""
    grace_ends, held = _stop(step), None
    while step.is_unwinding() and time.monotonic() < grace_ends:
        try:
            await bell.wait(lambda: not step.is_unwinding(), grace_ends)
        except asyncio.CancelledError as error:
            held = error
    if held is not None:
        raise held


class _ThreadBell:
    """Wakes a driver that blocks. A `SimpleQueue` may be used from a finalizer; an `Event`, not."""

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


class _LoopBell:
    """Wakes a driver that awaits."""

    def __init__(self) -> None:
        try:
            self.loop = asyncio.get_running_loop()
        except RuntimeError:
            raise UnimplementedError("run_async must be awaited on an asyncio event loop") from None
        self._thread = threading.get_ident()
        # At most one future. Popping it is atomic, so a late ring cannot take the next one's turn.
        self._waiters: list[asyncio.Future[None]] = []

    def ring(self) -> None:
        if not self._waiters:
            return
        try:
            waiter = self._waiters.pop()
        except IndexError:
            return
        if threading.get_ident() == self._thread:
            _resolve(waiter)
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and the driver with it.
                self.loop.call_soon_threadsafe(_resolve, waiter)

    async def wait(self, has_news: Callable[[], bool], until: float | None) -> None:
        waiter = self.loop.create_future()
        self._waiters[:] = [waiter]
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
