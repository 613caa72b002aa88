"""What a session keeps between steps: its kernels, its threads, and the steps still alive.

A step is alive until its caller has left and its last call has ended. Once the runtime is closed,
each kernel is closed by whoever finds it unused first. Claiming one is an atomic `setdefault`,
so that happens exactly once, and needs no lock that a finalizer could deadlock on.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Mapping
from typing import Any

from flowexec.core.context import running_call
from flowexec.core.errors import CancelledError, FailedPreconditionError, OpError, locate
from flowexec.core.forks import ForkAware, Lineage
from flowexec.core.kernel import KernelDef
from flowexec.core.workers import WorkerPool
from flowexec.graph.node import Node
from flowexec.scheduler.bells import Bell
from flowexec.scheduler.calls.call import Call
from flowexec.scheduler.closing import Closing, Loop, begin_closing, log_failure, wait_for
from flowexec.scheduler.counters import Counters
from flowexec.scheduler.hosting.kernels import HostedKernel, construct
from flowexec.scheduler.loops import SessionLoops, mark_blocked_loop
from flowexec.scheduler.policies.stages import PolicyState
from flowexec.scheduler.step import Step

# Expensive kernels often block rather than compute, so this is well above the number of cores.
DEFAULT_THREADS = 64

# Set by a call that began while its runtime was open, but has to be planned before it is a step.
early_call_of = contextvars.ContextVar["Runtime | None"]("flowexec_early_call_of", default=None)


class Runtime(ForkAware):
    def __init__(self, threads: int = DEFAULT_THREADS) -> None:
        self.closed = False
        # While `close` waits for steps, no kernel is closed, and their nested runs are let in.
        self.is_draining = False
        # Not empty once steps have been cancelled. A plan that runs with no `Step` watches it.
        self.cancellation: list[object] = []
        self.step_type: type[Step] = Step  # A cluster's workers have their own.
        lineage = Lineage()  # Each forked copy of a session draws other numbers from a seed.
        self.random_stream: Callable[[Call], tuple[int, ...]] = lambda call: lineage.path
        self.counters = Counters()
        self.policies = PolicyState()
        self.resources: Mapping[str, Any] = {}
        self.loops = SessionLoops()
        self.workers = WorkerPool("flowexec-worker", threads)
        self._kernels: dict[Node, HostedKernel] = {}
        self._closings: dict[Node, Closing] = {}
        super().__init__()

    def _reset_threads(self) -> None:
        self._steps: set[Step] = set()
        self._holders: set[object] = set()
        self.awaiting_plans: set[Bell] = set()  # A bell for each such call.
        self._constructing: dict[Node, threading.RLock] = {}

    def check_open(self) -> None:
        if self.closed and not (
            self.is_draining
            and not self.cancellation
            and (early_call_of.get() is self or self.is_in_kernel())
        ):
            raise FailedPreconditionError("the session is closed")

    def is_in_kernel(self) -> bool:
        """Whether a call of one of its kernels has led here, if only through other sessions."""
        call: Any = running_call.get()
        while call is not None and not call.ended:
            if call.step.runtime is self:
                return True
            call = call.step.enclosing_call
        return False

    def kernel(self, node: Node, definition: KernelDef) -> HostedKernel:
        """The node's kernel, constructed on first request. A failed construction is tried again."""
        with self._constructing.setdefault(node, threading.RLock()):
            kernel = self._kernels.get(node)
            if kernel is None:
                self.check_open()
                kernel = self._kernels[node] = construct(node, definition, self)
        if self.closed:
            self.close_in_passing()
        return kernel

    def constructed(self, node: Node) -> HostedKernel | None:
        return self._kernels.get(node)

    def admit(self, step: Step) -> None:
        self._steps.add(step)
        if self.closed:
            self.check_open()

    def adopt(self, step: Step) -> None:
        """Keep the kernels of a step that works for admitted ones, even while closing."""
        self._steps.add(step)

    def release(self, step: Step) -> None:
        """Called when a step's caller leaves, and again for each call that ends after that."""
        if not step.running:
            self._steps.discard(step)
        if self.closed:
            self.close_in_passing()

    async def close_behind(self, step: Step) -> None:
        """For an awaited step that has outlived `close`: its loop serves the kernels it frees."""
        step.is_over = True
        await wait_for(self.close_in_passing(asyncio._get_running_loop()))

    def hold_threads(self, holder: object) -> None:
        """Keep the loops running, until `release_threads`, for a step that has yet to start."""
        self._holders.add(holder)

    def release_threads(self, holder: object) -> None:
        self._holders.discard(holder)
        if self.closed and not self.is_draining:
            self._stop_threads_if_unused()

    def is_idle(self) -> bool:
        """Whether no caller waits for a step."""
        return not self._holders and not self.counters.in_flight()

    def unfinished_steps(self) -> list[Step]:
        """Those whose callers wait. A shared step has none, and ends with those that it serves."""
        steps = list(self._steps)
        return [step for step in steps if not step.is_over and step.bell.thread is not None]

    def cancel_steps(self) -> None:
        self.cancellation[:] = [True]
        for bell in list(self.awaiting_plans):
            bell.ring()
        for step in self.unfinished_steps():
            if not step.failures:
                step.fail(cancelled_by_close())
                if step.is_awaited:  # A signal's handler is on the loop's thread, yet must wake it.
                    with contextlib.suppress(RuntimeError):
                        step.loop.call_soon_threadsafe(step.bell.ring)

    def has_closed_kernels(self) -> bool:
        if len(self._closings) < len(self._kernels):
            return False
        # The last to begin is the likeliest to be unfinished.
        return all(closing.done() for closing in reversed(list(self._closings.values())))

    def has_leaving_threads(self) -> bool:
        """Whether any thread, but this one, has been told to end and has yet to."""
        jobs = [job for step in list(self._steps) for job in list(step.running.values()) if job]
        this = {threading.current_thread()}
        loops, workers = set(self.loops.leaving_threads()), set(self.workers.live_threads())
        return bool(loops - this) or len(workers - this) > len(jobs)

    def close_in_passing(self, callers_loop: Loop | None = None) -> list[Closing]:
        """Close the unused kernels for someone who did not ask to. Failures are logged."""
        closings = [] if self.is_draining else self.close_unused(callers_loop)
        for closing in closings:
            closing.add_done_callback(log_failure)
        return closings

    def close_unused(self, callers_loop: Loop | None) -> list[Closing]:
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
        self.workers.close()  # A step that is still alive can start more.
        if not self._steps and not self._holders and self.has_closed_kernels():
            self.loops.stop()


def cancelled_by_close() -> OpError:
    return locate(CancelledError("the session was closed before the step could finish"), "compute")
