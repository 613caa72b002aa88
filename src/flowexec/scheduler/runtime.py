"""Keep what a session needs between steps: its kernels, its threads, and its live steps.

Policy. A step is alive until its caller has left and its last call has ended. Once the runtime is
closed, each kernel is closed by the first thread to find it unused, and the session's threads exit
after the last kernel.

State. Any thread may call these methods. A thread claims the closing of a kernel with an atomic
`setdefault`, so each kernel is closed exactly once, with no lock on which a finalizer could
deadlock.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flowexec.core.errors import CancelledError, FailedPreconditionError, OpError, locate
from flowexec.core.ops.context import running_call
from flowexec.graph.node import Node
from flowexec.scheduler import stalls
from flowexec.scheduler.closing import Closing, begin_closing, log_failure, wait_for
from flowexec.scheduler.counters import Stats
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.loops import Loop, blocking_context, lowest_free_level
from flowexec.scheduler.scope import Scope, SessionState, is_in_kernel_of
from flowexec.scheduler.step_queue import StepQueue
from flowexec.scheduler.watchdog import Check

# Expensive kernels often block rather than compute, so this is well above the number of cores.
DEFAULT_THREADS = 64

# A call sets this if it began while its runtime was open, but has work to do before it is a step.
_admitted_by = contextvars.ContextVar["Runtime | None"]("flowexec_early_call_of", default=None)


class Runtime(SessionState):
    """A session's state, together with its kernels and the means to close them."""

    def __init__(self, threads: int, resources: Mapping[str, Any], queue: StepQueue | None) -> None:
        self.queue = queue
        # Only `shutdown` changes `closed` and `is_draining`, on the thread that closes the session.
        self.closed = False
        # While `close` is waiting for steps, no kernel is closed, and nested runs are still
        # admitted.
        self.is_draining = False
        # Any thread may add a kernel, while it holds that node's lock in `_constructing`.
        self._kernels: dict[Node, HostedKernel] = {}
        # The thread that adds a node here is the one that closes its kernel.
        self._closings: dict[Node, Closing] = {}
        super().__init__(threads, resources)

    def _reset_threads(self) -> None:
        super()._reset_threads()
        # These steps ended because their loops closed, so their callers never counted them as
        # ended. The thread that finds such a step adds it.
        self.stranded: weakref.WeakSet[Scope] = weakref.WeakSet()
        # Any thread may change this, through `retain_threads` and `release_threads`.
        self._retainers: set[object] = set()
        # This has the `Work` of each planner thread. The caller adds it, and the planner removes
        # it.
        self.plannings: set[Any] = set()
        self._constructing: dict[Node, threading.RLock] = {}

    def check_open(self) -> None:
        """Raise if the session is closed, unless it is draining work that this is part of."""
        if self.closed and not (
            self.is_draining
            and not self.cancellation
            and (_admitted_by.get() is self or self.is_in_kernel())
        ):
            raise FailedPreconditionError("the session is closed")

    @contextlib.contextmanager
    def admitted_call(self) -> Iterator[None]:
        """Let a call that is already counted as in flight start its steps, even during a drain."""
        token = _admitted_by.set(self)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # A dropped coroutine closes in another context.
                _admitted_by.reset(token)

    def is_in_kernel(self) -> bool:
        """Return whether this code runs within one of the session's kernels, at any depth."""
        return is_in_kernel_of(self, running_call.get())

    def kernel(self, node: Node, construct: Callable[[], HostedKernel]) -> HostedKernel:
        """Return the node's kernel, constructing it if need be. A failure is not remembered."""
        with self._constructing.setdefault(node, threading.RLock()):
            kernel = self._kernels.get(node)
            if kernel is None:
                self.check_open()
                kernel = self._kernels[node] = construct()
        if self.closed:
            self.close_unused_and_log()
        return kernel

    def constructed(self, node: Node) -> HostedKernel | None:
        """Return the node's kernel, or None if it has yet to be constructed."""
        return self._kernels.get(node)

    def release(self, scope: Scope) -> None:
        if self.queue is not None:
            # If `close` is cancelling steps, it cancels the queued ones too, so they must not
            # start.
            self.queue.leave(scope, may_admit=not self.cancellation)
        if not scope.running:
            self.scopes.discard(scope)
        if self.closed:
            self.close_unused_and_log()

    def watch_for_stalls(self, check: Check) -> None:
        self.watchdog.watch(self._resolve_stalls, check)

    def _resolve_stalls(self) -> None:
        stalls.resolve_stalls(self)

    def stats(self) -> Stats:
        stalls.end_stranded(self)
        return self.counters.stats(self.queue.length if self.queue else 0, len(self.stranded))

    async def close_kernels_after(self, step: Scope) -> None:
        """Close the kernels that an awaited step kept open past `close`, and wait for them.

        The step's own loop is still running, so it can serve their async `close` methods.
        """
        step.is_over = True
        await wait_for(self.close_unused_and_log(step.waker.loop), is_awaited=True)

    def retain_threads(self, retainer: object) -> None:
        """Keep the loops running, and `close` draining, for a step that has yet to start.

        Call `release_threads` with the same object afterwards.
        """
        self._retainers.add(retainer)

    def release_threads(self, retainer: object) -> None:
        self._retainers.discard(retainer)
        if self.closed and not self.is_draining:
            self._stop_threads_if_unused()

    def is_idle(self) -> bool:
        """Return whether no caller is waiting for a step."""
        return not self._retainers and self.counters.in_flight() <= len(self.stranded)

    def cancel_steps(self) -> None:
        """Fail every step that is in flight, because the session is closing."""
        self.cancellation[:] = [True]
        for scope in list(self.scopes):
            scope.stop_lingering()
        for step in self.unfinished_steps():
            if not step.failures:
                step.fail(cancelled_by_close())
                # A signal handler runs on the loop's own thread, but must still interrupt the
                # loop's sleep.
                if (loop := step.waker.loop) is not None:
                    with contextlib.suppress(RuntimeError):
                        loop.call_soon_threadsafe(step.waker.wake)

    def has_closed_kernels(self) -> bool:
        if len(self._closings) < len(self._kernels):
            return False
        # The last closing to begin is the likeliest to be unfinished.
        return all(closing.done() for closing in reversed(list(self._closings.values())))

    def has_exiting_threads(self) -> bool:
        """Return whether any other thread has been asked to exit, and has yet to do so."""
        scopes, this = list(self.scopes), {threading.current_thread()}
        jobs = {x.job for scope in scopes for x in scope.running.copy()}
        jobs |= {scope.job for scope in scopes if not scope.has_caller}
        return (
            bool(set(self.loops.exiting_threads()) - this)
            or len(set(self.workers.live_threads()) - this) > len(jobs - {None})
            or len(set(self.helpers.live_threads()) - this) > self.helpers.busy
            or (not scopes and self.watchdog.tick_now())
        )

    def close_unused_and_log(self, callers_loop: Loop | None = None) -> list[Closing]:
        """Begin to close the unused kernels, and log any failures.

        This is for a caller other than `Session.close`, who should not get those errors.
        """
        closings = [] if self.is_draining else self.close_unused(callers_loop)
        for closing in closings:
            closing.add_done_callback(log_failure)
        return closings

    def close_unused(self, callers_loop: Loop | None) -> list[Closing]:
        """Begin to close the kernels that no step can call, newest first.

        Give `callers_loop` only if the caller will await the closings on it. Otherwise that loop
        might end before an async `close` does.
        """

        def loop_for(kernel: HostedKernel) -> Loop:
            if callers_loop is not None and kernel.last_loop not in self.loops.by_loop:
                return callers_loop
            context = blocking_context() if callers_loop is None else contextvars.copy_context()
            return self.loops.at_level(context.get(lowest_free_level, 0))

        in_use: set[Node] = set()
        seen: set[Scope] = set()
        # A step that has just left may have started a shared call, so look until no new scope
        # appears.
        while steps := self.scopes - seen:
            seen |= steps
            for step in steps:
                running = [node for call in list(step.running) for node in call.unit.nodes]
                in_use.update(running if step.is_over else step.kernel_nodes)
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
        self.helpers.close()
        if not self.scopes and not self._retainers and self.has_closed_kernels():
            self.loops.stop()


def cancelled_by_close() -> OpError:
    return locate(CancelledError("the session was closed before the step could finish"), "compute")
