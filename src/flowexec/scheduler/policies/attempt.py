"""Make one call of a kernel for a request.

Policy. The call has a scope of its own, so that it can fail or time out without stopping its step.
Its request ends as soon as the outcome is known, even if the kernel runs on.

State. An attempt takes no lock. Starting it and stopping it may race on any threads, and `claim`
decides between them.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

from flowexec.core.errors import CancelledError, DeadlineExceededError, OpError
from flowexec.core.system.workers import Job
from flowexec.core.types.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.scheduler.calls.call import Call, LoopCall, start_calls
from flowexec.scheduler.calls.callback import CallbackCall
from flowexec.scheduler.calls.coroutine import CoroutineCall
from flowexec.scheduler.frame import Bindings
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.hosting.watched import WatchedKernel
from flowexec.scheduler.loops import Loop
from flowexec.scheduler.policies.request import Outcome, Request
from flowexec.scheduler.scope import NodeCall, Scope, claim

_TIMED_OUT = "the attempt timed out"
_STOPPED = CancelledError("the attempt has stopped")
_ON_LOOP: dict[str, type[Call]] = {"coroutine": CoroutineCall, "callback": CallbackCall}


def call_class(kernel: HostedKernel) -> type[Call]:
    """Return the class of the calls of a kernel, which depends on its style."""
    return _ON_LOOP.get(kernel.style, Call)


class Attempter:
    """The last stage, which makes an attempt at `kernel` for each request."""

    def __init__(
        self, kernel: HostedKernel, timeout: float | None = None, may_abandon: bool = False
    ) -> None:
        self.kernel, self._timeout = kernel, timeout
        self.uses_a_loop = kernel.style in _ON_LOOP
        # A call that may have to be given up cannot run on the driver, which could not leave it
        # behind.
        self._may_run_inline = kernel.style == "inline" and not may_abandon

    def __call__(self, request: Request, release_slot: Callable[[], object] | None = None) -> None:
        """Make an attempt for the request.

        `release_slot` is called once the kernel has stopped running, or is sure never to begin.
        """
        request.when_ready(functools.partial(self._attempt, request, release_slot))

    def _attempt(self, request: Request, release_slot: Callable[[], object] | None) -> None:
        if self._timeout is not None and request.shorten_deadline(self._timeout):
            request.expire_at_deadline(_TIMED_OUT)
        Attempt(request, self.kernel, release_slot).start(self.uses_a_worker(request.scope))

    def uses_a_worker(self, scope: Scope) -> bool:
        is_inline = self._may_run_inline and scope.calls_inline
        return not self.uses_a_loop and not is_inline


class Attempt(Scope):
    """The scope of one call of a kernel.

    It stays a child of the request's scope until the kernel has stopped running, which keeps the
    kernel open and its slot taken. The request may end long before that.
    """

    # An attempt names no node in a timeout, since the step's `PolicyCall` does that.
    nodes: Sequence[Node] = ()

    def __init__(
        self, request: Request, kernel: HostedKernel, release_slot: Callable[[], object] | None
    ) -> None:
        self._parent = parent = request.scope
        self.request, self.unit = request, request.unit
        super().__init__(parent.runtime, parent.id, request.deadline, self._context(), parent.waker)
        self._release_slot, self.has_a_slot = release_slot, release_slot is not None
        # The call appends its errors here as the kernel raised them, and settling clears them.
        self._errors: list[BaseException] = []
        # The thread that claims this attribute either starts the call or ends it unstarted.
        self._is_unstarted = True
        # The call binds its own symbolic sizes, since a discarded attempt must leave none in the
        # step.
        bindings = Bindings(Sizes(), request.watch)
        kernel = kernel if request.watch is None else WatchedKernel(kernel)
        call = call_class(kernel)(self, bindings, self.unit, kernel, request.inputs, 0.0)
        self._call: Call | None = call  # The thread that ends the call sets this to None.

    def start(self, on_a_worker: bool) -> None:
        parent, call = self._parent, self._call
        assert call is not None
        parent.running[self] = True
        self.request.when_over(self._stop)
        if on_a_worker:
            if self._claim():
                call.offload()
                # The call may have been cancelled before it had a job to abandon.
                if self.failures:
                    call.abandon_job()
        elif not call.runs_on_loop:
            parent.work_soon(self._run_inline)
        elif not self.failures:
            try:
                parent.launch_soon(self._start_on_loop)
            except OpError as error:
                self.request.settle(error)

    def take_slot(self) -> Callable[[], object] | None:
        """Take over the duty to release the attempt's slot, and return the function that does so.

        This is for a subgraph, whose own calls may outlast the attempt.
        """
        release_slot, self._release_slot = self._release_slot, None
        return release_slot

    def _context(self) -> contextvars.Context:
        """Return the parent's context, with the request's span current if there is telemetry."""
        context, telemetry = self._parent.context, self._parent.runtime.telemetry
        span = self.request.span
        return context if telemetry is None or span is None else telemetry.within(span, context)

    # As a child

    @property
    def job(self) -> Job | None:  # type: ignore[override]
        return call.job if (call := self._call) else None

    def cancel(self) -> None:
        self.request.settle(CancelledError("the step has stopped"))

    def delays_caller(self) -> bool:
        return (call := self._call) is not None and call.delays_caller()

    def strand(self, is_left_behind: bool) -> None:
        self.cancel()
        if call := self._call:
            call.strand(is_left_behind)

    # As a scope

    @property
    def loop(self) -> Loop:
        return self._parent.loop

    @property
    def enclosing_call(self) -> Any:
        return self._parent.enclosing_call

    def clients(self) -> Sequence[Scope]:
        return [self._parent]

    def has_stopped(self) -> bool:
        return bool(self.failures or self._parent.failures) or self.request.is_overdue()

    def fail_call(self, call: NodeCall, error: BaseException) -> None:
        self._errors.append(error)
        self.failures.append(_STOPPED)
        _note_failure(call, error)
        if isinstance(call, LoopCall):
            # The call has most likely ended by the loop's next turn. If it goes on after
            # `ctx.fail`, it is left behind.
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._settle, [])

    def end_call(self, call: NodeCall) -> bool:
        if not super().end_call(call):
            return False
        outputs, call.outputs = getattr(call, "outputs", []), []
        self._call = None
        if self._release_slot is not None:
            self._release_slot()
        self._parent.forget(self)
        self._settle(outputs)
        return True

    def _settle(self, outputs: Outcome) -> None:
        outcome = next(iter(self._errors.copy()), outputs)
        # The kernel may have seen `ctx.cancelled`, and cut its work short.
        if self.request.is_overdue() and isinstance(outcome, list | Exception):
            outcome = DeadlineExceededError(_TIMED_OUT)
        elif self._parent.failures:
            outcome = CancelledError("the step has stopped")
        self.request.settle(outcome)
        self._errors.clear()  # Their tracebacks lead back here.

    def _claim(self) -> Call | None:
        """Return the call to the one thread that may start it, if it is still to be made."""
        if not claim(self, "_is_unstarted"):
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
            # The parent's context may have changed when its loop was chosen.
            self.context = self._context()
            start_calls([call], self.loop)

    def _run_inline(self) -> None:
        if call := self._claim():
            self.context.copy().run(call.run, True)

    def _stop(self) -> None:
        """Cancel the call, because its request has ended."""
        if self._call is None:
            return
        self.failures.append(_STOPPED)
        self._claim()
        if (call := self._call) is not None:
            if self.request.is_overdue():
                _note_failure(call, DeadlineExceededError(_TIMED_OUT))
            call.cancel()


def _note_failure(call: Any, error: BaseException) -> None:
    if isinstance(call.kernel, WatchedKernel):
        call.kernel.note_failure(call, error)
