"""Call a sync kernel or a region, and define what all kernel calls share.

Policy. However a call goes, it reaches `Scope.end_call`, on any thread. It reports a failure to its
scope at once, and leaves its outputs on itself for the scope to pick up.

State. Until a call has ended, only the thread that is running the kernel writes its results. After
that, they belong to the scope. Any thread may cancel a call.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flowexec.compiler.plan import Unit
from flowexec.core.errors import InternalError, OpError
from flowexec.core.ops.context import running_call
from flowexec.core.system.collector import collections_since_full, collector_paused
from flowexec.core.system.workers import Job
from flowexec.core.types.dtypes import Array, DType
from flowexec.graph.node import Node
from flowexec.scheduler.frame import Bindings
from flowexec.scheduler.hosting.contract import Expected
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.loops import Loop, on_loop
from flowexec.scheduler.scope import Scope, claim

# A kernel that blocks an event loop for this long gets a warning.
_BLOCKING_SECONDS = 0.1
# The garbage collector is paused while at least this many calls start together.
MANY_CALLS = 64


class Call:
    """A call of a sync kernel, and the base class of other calls. It backs a `ComputeContext`.

    Making a call adds it to its scope, so it must then be started or refused.
    """

    __slots__ = (
        "began",
        "counts",
        "ended",
        "expected",
        "frame",
        "inputs",
        "job",
        "kernel",
        "open_span",
        "outputs",
        "result",
        "scope",
        "unit",
    )

    runs_on_loop = False
    # These are set once the kernel has begun.
    expected: Sequence[Expected]
    result: Any
    outputs: list[Any]
    open_span: Any

    def __init__(
        self,
        scope: Scope,
        frame: Bindings,
        unit: Unit,
        kernel: HostedKernel,
        inputs: list[Array],
        began: float,
    ) -> None:
        self.scope, self.frame, self.unit = scope, frame, unit
        self.kernel, self.inputs, self.began = kernel, inputs, began
        # `offload` sets the job. The thread that ends the call clears it, and sets `ended`.
        self.job: Job | None = None
        self.ended = False
        self.counts = counts = kernel.counts
        if counts is not None:
            counts.calls += 1
        scope.running[self] = True

    # Running

    def run(self, on_callers_thread: bool = False) -> None:
        """Call a sync kernel and end the call, in a context that the kernel may change."""
        try:
            if not self.scope.failures:
                self._compute(blocks_a_loop=on_callers_thread and self.scope.waker.is_awaited)
        except BaseException as error:
            self.fail(error)
            if on_callers_thread and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        finally:
            self.scope.end_call(self)

    def offload(self) -> None:
        """Have a worker thread call `run`."""
        self.job = job = self.scope.new_job(self.run, self.refuse, self.node_name)
        self.scope.submit(job)

    def is_expensive(self) -> bool:
        """Return whether a launched sync kernel is worth a worker thread."""
        return True

    def _compute(self, blocks_a_loop: bool) -> None:
        running_call.set(self)
        self._begin("mark it expensive=True, or make it `async def`" if blocks_a_loop else None)
        if inspect.iscoroutine(self.result):
            self.result.close()
            raise InternalError("a sync kernel returned a coroutine; make it `async def`")
        if not self.scope.failures:
            self.outputs = self.kernel.collect(self)
        self.result = None

    def _begin(self, hint: str | None) -> None:
        """Run a sync kernel's code.

        If it is running on an event loop, `hint` is the advice to give should it block for too
        long.
        """
        if hint is None:
            self.result = self.kernel.begin(self)
            return
        young_collections, started = collections_since_full(), time.monotonic()
        self.result = self.kernel.begin(self)
        if (seconds := time.monotonic() - started) >= _BLOCKING_SECONDS:
            self.warn_of_blocking(seconds, young_collections, hint)

    def warn_of_blocking(self, seconds: float, young_collections: int, hint: str) -> None:
        """Warn that the kernel blocked its event loop, unless a full collection may be the cause.

        `young_collections` is the value of `collections_since_full` from before the call.
        """
        # The count falls at a full garbage collection, which is not this kernel's fault.
        if collections_since_full() >= young_collections:
            self.kernel.warn_once(f"held the event loop for {seconds:.2f} s; {hint}")

    # Ending

    def fail(self, error: BaseException) -> None:
        self.scope.fail_call(self, error)

    def refuse(self, error: BaseException) -> None:
        """End a call that could not begin."""
        self.fail(error)
        self.scope.end_call(self)

    # Stopping

    def cancel(self) -> None:
        if claim(self._cancellation(), "is_pending"):
            self._notify()

    def _notify(self) -> None:
        """Tell the kernel that it is cancelled. This happens once, on the first `cancel`."""
        try:
            self._run_cancel_callbacks()
        finally:
            self._cancellation().is_notified = True
            self.scope.waker.wake()
            self.abandon_job()

    def abandon_job(self) -> None:
        """Stop counting the call's worker, so that a stuck call blocks no later one."""
        if (job := self.job) is not None:
            self.scope.runtime.workers.abandon(job)

    def delays_caller(self) -> bool:
        # The call that failed is about to end. Waiting for it lets the caller close its kernel at
        # once.
        return not self._cancellation().is_notified or self.scope.failed_call is self

    def strand(self, is_left_behind: bool) -> None:
        pass

    def _cancellation(self) -> _Cancellation:
        """Return the call's cancellation state, which is made on first use."""
        cancellations = self.scope.cancellations
        state: _Cancellation = cancellations.setdefault(self, _Cancellation())
        # The call has just ended, and must leave no entry behind.
        if self not in self.scope.running:
            cancellations.pop(self, None)
        return state

    def _run_cancel_callbacks(self) -> None:
        """Run the `on_cancel` callbacks. Only one thread can pop each, so each runs once."""
        callbacks = self._cancellation().callbacks
        with contextlib.suppress(IndexError):
            while not self.ended:
                callback = callbacks.pop(0)
                try:
                    self.scope.context.copy().run(callback)
                except (Exception, asyncio.CancelledError):
                    message = "an on_cancel callback of node %r raised"
                    logging.getLogger("flowexec").exception(message, self.node_name)

    # For the kernel's context

    @property
    def nodes(self) -> Sequence[Node]:
        return [self.kernel.node]

    @property
    def node_name(self) -> str:
        return self.kernel.name

    @property
    def output_dtypes(self) -> Sequence[DType]:
        return self.kernel.output_dtypes

    @property
    def step_id(self) -> int:
        return self.scope.id

    @property
    def deadline(self) -> float | None:
        return self.scope.deadline

    @property
    def cancelled(self) -> bool:
        return self.scope.has_stopped()

    @property
    def resources(self) -> Mapping[str, Any]:
        return self.scope.runtime.resources

    def random_stream(self) -> tuple[int, ...]:
        """Return the key that picks one of its seed's streams for a random op."""
        origins = [step.origin for step in self.scope.steps_served() if step.origin is not None]
        if not origins:
            return self.scope.runtime.fork_identity.path
        return origins[0].random_stream(self.node_name, origins)

    def zeros(self, index: int, shape: Sequence[int]) -> Array:
        return self.kernel.zeros(index, shape)

    def on_cancel(self, callback: Callable[[], object]) -> None:
        (state := self._cancellation()).callbacks.append(callback)
        if not hasattr(state, "is_pending"):
            self._run_cancel_callbacks()


class _Cancellation:
    """The cancellation state of one call. Any thread may change it."""

    def __init__(self) -> None:
        self.is_pending = True  # The first thread to cancel the call claims this attribute.
        self.is_notified = False
        self.callbacks: list[Callable[[], object]] = []


class LoopCall(Call):
    """A call that starts on its scope's event loop, and is cancelled there."""

    __slots__ = ()

    runs_on_loop = True
    blocking_hint: str

    def start(self, loop: Loop) -> None:
        """Start the call on the running loop, from within a copy of the scope's context."""
        raise NotImplementedError

    def cancel(self) -> None:
        if not self.ended:
            on_loop(self.scope.loop, super().cancel)


def start_calls(calls: Sequence[LoopCall], loop: Loop) -> None:
    """Start calls of one scope on the running loop."""
    if len(calls) < MANY_CALLS:
        _start_each(calls, loop)
        return
    # A collection would find no garbage here, and would promote these short-lived objects.
    with collector_paused():
        _start_each(calls, loop)


def _start_each(calls: Sequence[LoopCall], loop: Loop) -> None:
    copy_context, clock = calls[0].scope.context.copy, time.monotonic
    young_collections, started = collections_since_full(), clock()
    unstarted = iter(calls)
    try:
        for call in unstarted:
            copy_context().run(call.start, loop)
            if (now := clock()) - started >= _BLOCKING_SECONDS:
                try:
                    call.warn_of_blocking(now - started, young_collections, call.blocking_hint)
                except Warning as error:  # Warnings have been made errors.
                    call.fail(error)
            started = now
    except BaseException as error:  # Ctrl-C has come, and the remaining calls must still end.
        for call in unstarted:
            call.refuse(error)
        raise


class RegionCall:
    """A run of a region on a worker thread. It has no effects, so a stopped step does not wait."""

    counts, began, ended = None, 0.0, False

    def __init__(self, scope: Scope, frame: Bindings, unit: Unit, inputs: list[Array]) -> None:
        self.scope, self.frame, self.unit, self.inputs = scope, frame, unit, inputs
        self.outputs: list[Any] = []
        self.job: Job | None = None

    @property
    def nodes(self) -> Sequence[Node]:
        return self.unit.nodes

    def offload(self) -> None:
        self.job = job = self.scope.new_job(self._run, self._refuse, self.nodes[-1].name)
        self.scope.running[self] = True
        self.scope.submit(job)

    def _run(self) -> None:
        scope = self.scope
        try:
            if not scope.failures:
                self.outputs = self.frame.run_region(self.unit, self.inputs, scope.failures)
        except OpError as error:
            scope.fail(error)
        except BaseException as error:
            scope.fail_call(self, error)
        scope.end_call(self)

    def _refuse(self, error: OpError) -> None:
        self.scope.fail_call(self, error)
        self.scope.end_call(self)

    def cancel(self) -> None:
        if (job := self.job) is not None:
            self.scope.runtime.workers.abandon(job)

    def delays_caller(self) -> bool:
        return False

    def strand(self, is_left_behind: bool) -> None:
        pass
