"""What a session keeps between steps: its kernels, its threads, and the steps still alive.

A step is alive until its caller has left and its last call has ended. Once the runtime is closed,
each kernel is closed by whoever finds it unused first. Claiming one is an atomic `setdefault`,
so that happens exactly once, and needs no lock that a finalizer could deadlock on.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import threading
from collections.abc import Mapping
from concurrent import futures
from typing import TYPE_CHECKING, Any

from flowexec.core.errors import FailedPreconditionError
from flowexec.core.forks import ForkAware
from flowexec.core.kernel import KernelDef
from flowexec.core.workers import WorkerPool
from flowexec.graph.node import Node
from flowexec.scheduler.closing import (
    CLOSING_GRACE_SECONDS,
    Closing,
    Loop,
    begin_closing,
    log_failure,
    raise_first_failure,
    wait_for,
)
from flowexec.scheduler.counters import Counters
from flowexec.scheduler.hosted import HostedKernel, construct
from flowexec.scheduler.loops import SessionLoops, mark_blocked_loop
from flowexec.scheduler.policies.stages import PolicyState

if TYPE_CHECKING:
    from flowexec.scheduler.step import Step

# Expensive kernels often block rather than compute, so this is well above the number of cores.
_MAX_WORKERS = 64


class Runtime(ForkAware):
    def __init__(self) -> None:
        self.closed = False
        self.counters = Counters()
        self.policies = PolicyState()
        self.resources: Mapping[str, Any] = {}
        self.loops = SessionLoops()
        self.workers = WorkerPool("flowexec-worker", _MAX_WORKERS)
        self._pid = os.getpid()
        self._kernels: dict[Node, HostedKernel] = {}
        self._closings: dict[Node, Closing] = {}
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
                kernel = self._kernels[node] = construct(node, definition, self)
        if self.closed:
            self._close_in_passing()
        return kernel

    def admit(self, step: Step) -> None:
        self._steps.add(step)
        if self.closed:
            step.finish()
            self.check_open()

    def adopt(self, step: Step) -> None:
        """Keep the kernels of a step that works for admitted ones, even while closing."""
        self._steps.add(step)

    def release(self, step: Step) -> None:
        """Called when a step's caller leaves, and again for each call that ends after that."""
        if not step.running:
            self._steps.discard(step)
        if self.closed:
            self._close_in_passing()

    async def close_behind(self, step: Step) -> None:
        """For an awaited step that has outlived `close`: its loop serves the kernels it frees."""
        step.is_over = True
        await wait_for(self._close_in_passing(asyncio.get_running_loop()))

    def close(self) -> None:
        """Close the unused kernels, wait for that, and raise the first failure."""
        self.closed = True
        futures.wait(closings := self._close_unused(None))
        self._stop_threads_if_unused()
        self.loops.join_stopped()
        raise_first_failure(closings)

    async def aclose(self) -> None:
        """As `close`, awaited."""
        self.closed = True
        await wait_for(closings := self._close_unused(asyncio.get_running_loop()))
        raise_first_failure(closings)

    def abandon(self) -> None:
        """The session was collected unclosed, or the process is exiting."""
        if not self.closed and os.getpid() == self._pid:
            self.closed = True
            closings = self._close_in_passing()
            if not threading.main_thread().is_alive():
                futures.wait(closings, CLOSING_GRACE_SECONDS)

    def _close_in_passing(self, callers_loop: Loop | None = None) -> list[Closing]:
        """Close the unused kernels for someone who did not ask to. Failures are logged."""
        closings = self._close_unused(callers_loop)
        for closing in closings:
            closing.add_done_callback(log_failure)
        return closings

    def _close_unused(self, callers_loop: Loop | None) -> list[Closing]:
        """Begin to close the kernels that no step can call, newest first.

        Give `callers_loop` only if waiting on it for the result: any loop but ours may otherwise
        end before an async `close` has.
        """

        def loop_for(kernel: HostedKernel) -> Loop:
            if callers_loop is not None and not kernel.ran_on_session_loop:
                return callers_loop
            context = contextvars.copy_context()
            if callers_loop is None:
                mark_blocked_loop(context)
            return self.loops.for_blocking_step(context)

        in_use: set[Node] = set()
        seen: set[Step] = set()
        while steps := self._steps - seen:  # One that has just left may have started a shared one.
            seen |= steps
            for step in steps:
                running = [node for call in list(step.running) for node in call.unit.nodes]
                in_use.update(running if step.is_over else step.kernels)
        closings = []
        for node, kernel in reversed(self._kernels.copy().items()):
            closing = Closing()
            if node not in in_use and self._closings.setdefault(node, closing) is closing:
                begin_closing(kernel, closing, loop_for)
                closings.append(closing)
        for closing in closings:
            if not closing.done():
                closing.add_done_callback(lambda _: self._stop_threads_if_unused())
        self._stop_threads_if_unused()
        return closings

    def _stop_threads_if_unused(self) -> None:
        if self._steps or len(self._closings) < len(self._kernels):
            return
        # The last to begin is the likeliest to be unfinished.
        if all(closing.done() for closing in reversed(list(self._closings.values()))):
            self.workers.close()
            self.loops.stop()
