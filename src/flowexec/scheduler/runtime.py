"""What a session keeps between steps: its kernels, its threads, and the steps still alive.

A step is alive until its caller has left and its last call has ended. Once the runtime is closed,
each kernel is closed by whoever finds it unused first. Claiming one is an atomic `setdefault`,
so that happens exactly once, and needs no lock that a finalizer could deadlock on.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING

from flowexec.core.errors import CancelledError, FailedPreconditionError, OpError
from flowexec.core.forks import ForkAware
from flowexec.core.kernel import KernelDef
from flowexec.core.workers import WorkerPool
from flowexec.graph.node import Node, node_error
from flowexec.scheduler.hosted import HostedKernel, construct
from flowexec.scheduler.loops import SessionLoops, mark_blocked_loop
from flowexec.scheduler.shielding import wait_shielded

if TYPE_CHECKING:
    from flowexec.scheduler.step import Step

# Expensive kernels often block rather than compute, so this is well above the number of cores.
_MAX_WORKERS = 64
# How long an async `close` may hold up a cancelled caller, or the process's exit.
_CLOSING_GRACE_SECONDS = 1.0

_Closing = Future[OpError | None]
_LoopChoice = Callable[[HostedKernel], asyncio.AbstractEventLoop]


class Runtime(ForkAware):
    def __init__(self) -> None:
        self.closed = False
        self.loops = SessionLoops()
        self.workers = WorkerPool("flowexec-worker", _MAX_WORKERS)
        self._pid = os.getpid()
        self._kernels: dict[Node, HostedKernel] = {}
        self._closings: dict[Node, _Closing] = {}
        super().__init__()

    def reset_threads(self) -> None:
        self._steps: set[Step] = set()
        self._constructing: dict[Node, threading.RLock] = {}

    def check_open(self) -> None:
        if self.closed:
            raise FailedPreconditionError("the session is closed")

    def kernel(self, node: Node, definition: KernelDef) -> HostedKernel:
        """The node's kernel, constructed on first request. A failed construction is tried again."""
        with self._constructing.setdefault(node, threading.RLock()):
            kernel = self._kernels.get(node)
            if kernel is None:
                self.check_open()
                kernel = self._kernels[node] = construct(node, definition)
        if self.closed:
            self._close_in_passing()
        return kernel

    def admit(self, step: Step) -> None:
        self._steps.add(step)
        if self.closed:
            step.finish()
            self.check_open()

    def release(self, step: Step) -> None:
        """Called when a step's caller leaves, and again for each call that ends after that."""
        if not step.running:
            self._steps.discard(step)
        if self.closed:
            self._close_in_passing()

    def close(self) -> None:
        """Close the unused kernels, wait for that, and raise the first failure."""
        self.closed = True
        # Any loop but our own may be waiting for this thread.
        closings = self._close_unused(lambda kernel: self._own_loop())
        futures.wait(closings)
        self._stop_threads_if_unused(wait=True)
        _raise_first_failure(closings)

    async def aclose(self) -> None:
        """As `close`. If it is cancelled, async closes still get a grace in which to finish."""
        self.closed, here = True, asyncio.get_running_loop()
        closings = self._close_unused(lambda kernel: _last_loop(kernel) or here)
        waits = [asyncio.wrap_future(closing) for closing in closings if not closing.done()]
        try:
            if waits:
                await asyncio.wait(waits)
        except asyncio.CancelledError:
            grace = asyncio.ensure_future(asyncio.wait(waits, timeout=_CLOSING_GRACE_SECONDS))
            await wait_shielded(lambda: asyncio.shield(grace), grace.done)
            raise
        finally:
            self._stop_threads_if_unused(wait=False)
        _raise_first_failure(closings)

    def abandon(self) -> None:
        """The session was collected unclosed, or the process is exiting."""
        if not self.closed and os.getpid() == self._pid:
            self.closed = True
            closings = self._close_in_passing()
            if not threading.main_thread().is_alive():
                futures.wait(closings, _CLOSING_GRACE_SECONDS)

    def _close_in_passing(self) -> list[_Closing]:
        """Close the unused kernels for a caller who cannot wait. Failures are logged."""

        def report(closing: _Closing) -> None:
            self._stop_threads_if_unused(wait=False)
            if failure := closing.result():
                logging.getLogger("flowexec").error("a kernel failed to close", exc_info=failure)

        closings = self._close_unused(lambda kernel: _last_loop(kernel) or self._own_loop())
        for closing in closings:
            closing.add_done_callback(report)
        self._stop_threads_if_unused(wait=False)
        return closings

    def _close_unused(self, loop_for: _LoopChoice) -> list[_Closing]:
        """Begin to close the kernels that no step can call, newest first."""
        in_use: set[Node] = set()
        for step in list(self._steps):
            running = [node for call in list(step.running) for node in call.unit.nodes]
            in_use.update(running if step.is_over else step.kernels)
        closings = []
        for node, kernel in reversed(self._kernels.copy().items()):
            closing = _Closing()
            if node not in in_use and self._closings.setdefault(node, closing) is closing:
                _begin_closing(kernel, closing, loop_for)
                closings.append(closing)
        return closings

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        mark_blocked_loop(context := contextvars.copy_context())
        return self.loops.for_blocking_step(context)

    def _stop_threads_if_unused(self, wait: bool) -> None:
        closed = [node for node, closing in self._closings.copy().items() if closing.done()]
        if not self._steps and len(closed) == len(self._kernels):
            self.workers.close()
            self.loops.stop(wait)


def _last_loop(kernel: HostedKernel) -> asyncio.AbstractEventLoop | None:
    return kernel.loop if kernel.loop is not None and kernel.loop.is_running() else None


def _begin_closing(kernel: HostedKernel, closing: _Closing, loop_for: _LoopChoice) -> None:
    def settle(error: BaseException | None) -> None:
        failure = None if error is None else node_error(kernel.node, error, "construction")
        if failure:
            failure.args = (f"close() failed: {Exception.__str__(failure)}",)
        closing.set_result(failure)

    async def await_close(pending: Awaitable[object]) -> None:
        await pending

    try:
        if inspect.isawaitable(pending := kernel.close()):
            task = asyncio.run_coroutine_threadsafe(await_close(pending), loop_for(kernel))
            task.add_done_callback(
                lambda task: settle(
                    CancelledError("its loop ended") if task.cancelled() else task.exception()
                )
            )
        else:
            settle(None)
    except Exception as error:
        settle(error)


def _raise_first_failure(closings: list[_Closing]) -> None:
    for closing in closings:
        if failure := closing.result():
            raise failure
