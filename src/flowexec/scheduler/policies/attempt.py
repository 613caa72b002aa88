"""One call of a kernel, for a request. It plays the call's step, so can fail and stop alone."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from flowexec.core.errors import CancelledError, DeadlineExceededError, OpError
from flowexec.core.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.scheduler.calls.call import Call
from flowexec.scheduler.calls.coroutine import CoroutineCall
from flowexec.scheduler.calls.styles import ON_LOOP, LoopCall
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.policies.request import Outcome, Request, on_loop
from flowexec.scheduler.watching.kernel import WatchedKernel

if TYPE_CHECKING:
    from flowexec.core.workers import Job
    from flowexec.scheduler.step import Step

_TIMED_OUT = "the attempt timed out"
_STOPPED = CancelledError("the attempt has stopped")


class Attempter:
    """The last stage: it makes an attempt at `kernel` for each request."""

    def __init__(
        self, kernel: HostedKernel, timeout: float | None = None, has_budget: bool = False
    ) -> None:
        self.kernel, self._timeout = kernel, timeout
        # A call on the driver's thread could not be left behind.
        self._may_run_inline = kernel.style == "inline" and timeout is None and not has_budget

    def __call__(self, request: Request, on_gone: Callable[[], object] | None = None) -> None:
        request.get_ready()
        if self._timeout is not None:
            request.expire_in(self._timeout, _TIMED_OUT)
        Attempt(request, self.kernel, on_gone).start(self.uses_a_worker(request.step))

    def uses_a_worker(self, step: Step) -> bool:
        return self.kernel.style not in ON_LOOP and not (self._may_run_inline and step.has_driver)


class Attempt:
    """It is among its step's running calls until the kernel has really ended.

    That keeps the kernel open, and `on_gone` waits for it too. The request may end long before.
    """

    # The step names the node through its `PolicyCall`, for as long as the result is wanted.
    nodes: Sequence[Node] = ()

    def __init__(
        self, request: Request, kernel: HostedKernel, on_gone: Callable[[], object] | None
    ) -> None:
        self.request, self.unit, self.watch = request, request.unit, request.watch
        self._step = step = request.step
        self._on_gone, self.has_a_slot = on_gone, on_gone is not None
        self.id, self.context, self.deadline = step.id, step.context, request.deadline
        self.is_awaited, self.holds_a_loop = step.is_awaited, step.holds_a_loop
        self.runtime = step.runtime
        # Its own, since an attempt that is dropped must leave no size behind in the step.
        self.sizes = Sizes()
        self.failures: list[OpError] = []
        self.culprits: list[Call] = []
        self.told: set[Call] = set()
        self.cancel_callbacks: dict[Call, list[Callable[[], object]]] = {}
        self._errors: list[BaseException] = []
        self.job: Job | None = None
        # Whoever pops this starts the call, or sees to it that it never starts.
        self._unstarted = [True]
        if self.watch is not None:
            kernel = WatchedKernel(kernel)
        call = ON_LOOP.get(kernel.style, Call)(self, self, self.unit, kernel, request.inputs)
        self._call: Call | None = call  # None once it has ended

    def start(self, on_a_worker: bool) -> None:
        step, call = self._step, self._call
        job: Job | None = None
        if on_a_worker:
            job = self.job = step.as_job(self._run)
        step.running[self] = job
        self.request.when_over(self._stop)
        if self.failures:
            return
        if job is not None:
            step.submit(job)
        elif type(call) is Call:
            step.work_soon(self._run_inline)
        else:
            step.launch_soon(self._start_on_loop)

    # For the step

    def cancel(self) -> None:
        self.request.settle(CancelledError("the step has stopped"))

    def holds_caller(self) -> bool:
        return isinstance(self._call, CoroutineCall)

    # For the call

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._step.loop

    @property
    def enclosing_call(self) -> Call | None:
        return self._step.enclosing_call

    def has_stopped(self) -> bool:
        return bool(self.failures or self._step.failures) or self.request.is_overdue()

    def fail_call(self, call: Call, error: BaseException) -> None:
        self._errors.append(error)
        self.failures.append(_STOPPED)
        _note_failure(call, error)
        if isinstance(call, LoopCall):
            # It has most likely ended by then. One that goes on after `ctx.fail` is left behind.
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._settle, [])

    def end_call(self, call: Call) -> None:
        call.ended = True
        outputs, call.inputs, call.outputs = getattr(call, "outputs", []), [], []
        self._call = self.job = None
        self.told.clear()
        self.cancel_callbacks.clear()
        if self._on_gone is not None:
            self._on_gone()
        self._step.forget(self)
        self._settle(outputs)

    def _settle(self, outputs: Outcome) -> None:
        outcome = next(iter(self._errors.copy()), outputs)
        # The kernel may have seen `ctx.cancelled`, and cut its work short.
        if self.request.is_overdue() and isinstance(outcome, list | Exception):
            outcome = DeadlineExceededError(_TIMED_OUT)
        elif self._step.failures:
            outcome = CancelledError("the step has stopped")
        self.request.settle(outcome)
        self._errors.clear()  # Their tracebacks lead back here.

    def _claim(self) -> Call | None:
        """The call, for the one thread that may start it, if it is still to be made."""
        try:
            self._unstarted.pop()
        except IndexError:
            return None
        call = self._call
        assert call is not None
        if not self.has_stopped():
            return call
        self.end_call(call)
        return None

    def _start_on_loop(self) -> None:
        if call := self._claim():
            assert isinstance(call, LoopCall)
            self._step.start_all([call])

    def _run_inline(self) -> None:
        if call := self._claim():
            self.context.copy().run(call.run, True)

    def _run(self) -> None:
        if call := self._claim():
            call.run()

    def _stop(self) -> None:
        """The request has ended, so the call is of no more use."""
        if self._call is None:
            return
        self.failures.append(_STOPPED)
        self._claim()
        call, job = self._call, self.job
        if call is None:
            return
        if self.request.is_overdue():
            _note_failure(call, DeadlineExceededError(_TIMED_OUT))
        tell: Job = functools.partial(self.context.copy().run, call.cancel)
        if isinstance(call, LoopCall):
            on_loop(self.loop, tell)
        else:
            tell()
        if job is not None:
            self.runtime.workers.exempt(job)  # If it is stuck, later calls must not be.


def _note_failure(call: Call, error: BaseException) -> None:
    if isinstance(call.kernel, WatchedKernel):
        call.kernel.note_failure(call, error)
