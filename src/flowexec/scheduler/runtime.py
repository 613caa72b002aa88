"""What a session keeps between steps: its kernels, its threads, and the steps still alive.

A step is alive until its caller has left and its last call has ended. Once the runtime is closed,
each kernel is closed by whoever finds it unused first. Claiming one is an atomic `dict.pop`, so
that happens exactly once, and needs no lock that a finalizer could deadlock on.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import logging
import os
import threading
from collections.abc import Awaitable, Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING

from flowexec.core.errors import FailedPreconditionError, OpError
from flowexec.core.forks import ForkAware
from flowexec.core.kernel import KernelDef
from flowexec.core.workers import WorkerPool
from flowexec.graph.node import Node, node_error
from flowexec.scheduler.hosted import HostedKernel, construct
from flowexec.scheduler.loops import SessionLoops, mark_blocked_loop

if TYPE_CHECKING:
    from flowexec.scheduler.step import Step

# Expensive kernels often block rather than compute, so this is well above the number of cores.
_MAX_WORKERS = 64
# How long an exiting process waits for the async `close` of a session that was left open.
_EXIT_SECONDS = 1.0


class Runtime(ForkAware):
    def __init__(self) -> None:
        self.closed = False
        self.loops = SessionLoops()
        self.workers = WorkerPool("flowexec-worker", _MAX_WORKERS)
        self._pid = os.getpid()
        self._kernels: dict[Node, HostedKernel] = {}
        super().__init__()

    def reset_threads(self) -> None:
        self._steps: set[Step] = set()
        self._constructing: dict[Node, threading.RLock] = {}
        self._closing: set[object] = set()  # a token for each close that is under way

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
        with self._closing_unused() as kernels:
            closings = [self._close_one(kernel) for kernel in kernels]
            failures = [closing.result() for closing in closings]
        self._stop_threads_if_unused(wait=True)
        _raise_first(failures)

    async def aclose(self) -> None:
        """As `close`, with each async `close` on the loop where its kernel last ran."""
        self.closed = True
        failures = []
        try:
            with self._closing_unused() as kernels:
                for kernel in kernels:
                    if kernel.ran_on_session_loop:
                        failures.append(await asyncio.wrap_future(self._close_one(kernel)))
                    else:
                        failures.append(await _close(kernel))
        finally:
            self._close_in_passing()
        _raise_first(failures)

    def abandon(self) -> None:
        """The session was collected unclosed, or the process is exiting."""
        if not self.closed and os.getpid() == self._pid:
            self.closed = True
            closings = self._close_in_passing()
            if not threading.main_thread().is_alive():
                futures.wait(closings, _EXIT_SECONDS)

    def _close_in_passing(self) -> list[Future[OpError | None]]:
        """Close the unused kernels for a caller who cannot wait. Failures are logged."""
        with self._closing_unused() as kernels:
            closings = [self._close_one(kernel) for kernel in kernels]
            self._closing.update(closings)
        for closing in closings:
            closing.add_done_callback(self._closed_in_passing)
        self._stop_threads_if_unused(wait=False)
        return closings

    def _closed_in_passing(self, closing: Future[OpError | None]) -> None:
        self._closing.discard(closing)
        self._stop_threads_if_unused(wait=False)
        if not closing.cancelled() and (failure := closing.result()):
            logging.getLogger("flowexec").error("a kernel failed to close", exc_info=failure)

    @contextlib.contextmanager
    def _closing_unused(self) -> Iterator[Iterator[HostedKernel]]:
        """Claims the kernels that no step can call, newest first, one at a time."""
        in_use: set[Node] = set()
        for step in list(self._steps):
            running = [node for call in list(step.running) for node in call.unit.nodes]
            in_use.update(running if step.is_over else step.kernels)
        unused = [node for node in reversed(list(self._kernels)) if node not in in_use]
        self._closing.add(token := object())
        try:
            yield filter(None, (self._kernels.pop(node, None) for node in unused))
        finally:
            self._closing.discard(token)

    def _close_one(self, kernel: HostedKernel) -> Future[OpError | None]:
        """Close here and now, or if `close` is async, on the session's loop."""
        closed: Future[OpError | None] = Future()
        try:
            if inspect.isawaitable(result := kernel.close()):
                mark_blocked_loop(context := contextvars.copy_context())
                loop = self.loops.for_blocking_step(context)
                return asyncio.run_coroutine_threadsafe(_close(kernel, result), loop)
            closed.set_result(None)
        except Exception as error:
            closed.set_result(_close_failure(kernel, error))
        return closed

    def _stop_threads_if_unused(self, wait: bool) -> None:
        if not (self._kernels or self._steps or self._closing):
            self.workers.close()
            self.loops.stop(wait)


async def _close(kernel: HostedKernel, begun: Awaitable[object] | None = None) -> OpError | None:
    try:
        if inspect.isawaitable(result := begun or kernel.close()):
            await result
    except Exception as error:
        return _close_failure(kernel, error)
    return None


def _close_failure(kernel: HostedKernel, error: Exception) -> OpError:
    failure = node_error(kernel.node, error, "construction")
    failure.args = (f"close() failed: {Exception.__str__(failure)}",)
    return failure


def _raise_first(failures: list[OpError | None]) -> None:
    for failure in filter(None, failures):
        raise failure
