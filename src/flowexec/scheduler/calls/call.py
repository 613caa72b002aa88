"""One call of a kernel or a region, and the one way in which all of them end.

However a call goes, it reaches `end` exactly once, on any thread. A failure is handed to its scope
at once, and outputs are left on the call for the scope to pick up.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from flowexec.compiler.plan import Unit
from flowexec.core.collector import collections_since_full, collector_paused
from flowexec.core.context import running_call
from flowexec.core.dtypes import Array, DType
from flowexec.core.errors import InternalError, OpError
from flowexec.core.ownership import snapshot_kept
from flowexec.core.workers import Job
from flowexec.graph.node import Node
from flowexec.scheduler.frame import Bindings, Frame
from flowexec.scheduler.hosting.contract import Expected
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.loops import Loop, on_loop
from flowexec.scheduler.scope import Scope, claim

_BLOCKING_SECONDS = 0.1
_MANY = 64
_NO_INPUTS: Any = ()


class Call:
    """A call of a sync kernel, and the base of the others. It backs a `ComputeContext`."""

    __slots__ = (
        "_cancel_callbacks",
        "_is_uncancelled",
        "began",
        "begun",
        "cancel_notified",
        "counts",
        "ended",
        "expected",
        "frame",
        "inputs",
        "job",
        "kernel",
        "may_keep_outputs",
        "outputs",
        "scope",
        "unit",
    )

    runs_on_loop = False
    # The kernel sets these when it begins.
    expected: Sequence[Expected]
    outputs: list[Any]
    begun: Any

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
        self.job: Job | None = None
        self.ended = self.cancel_notified = False
        self._is_uncancelled = True  # See `claim`.
        self._cancel_callbacks: list[Callable[[], object]] = []
        self.may_keep_outputs = True  # until it is seen to have given its input back
        self.counts = counts = kernel.counts
        if counts is not None:
            counts.calls += 1

    # Running

    def run(self, on_callers_thread: bool = False) -> None:
        """Call a sync kernel, in a context that the call may change."""
        try:
            if not self.scope.failures:
                self._compute(holds_a_loop=on_callers_thread and self.scope.waker.is_awaited)
        except BaseException as error:
            self.fail(error)
            if on_callers_thread and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        finally:
            self.end()

    def offload(self) -> None:
        """Have a worker `run` it."""
        self.job = job = self.scope.new_job(self.run, self.refuse, self.node_name)
        self.scope.running[self] = None
        self.scope.submit(job)

    def is_expensive(self) -> bool:
        """Return whether a sync kernel that was launched is worth a thread."""
        return True

    def _compute(self, holds_a_loop: bool) -> None:
        running_call.set(self)
        if holds_a_loop:
            cure = "mark it expensive=True, or make it `async def`"
            self.collect(_unless_a_coroutine(self._begin_on_loop(cure, collections_since_full())))
        else:
            self.collect(_unless_a_coroutine(self.kernel.begin(self)))

    def _begin_on_loop(
        self, cure: str, young_collections: int, done: Callable[[], None] | None = None
    ) -> Any:
        """Begin the kernel, and warn once if it holds the event loop for long.

        `young_collections` is a recent reading of `collections_since_full`.
        """
        kernel, started = self.kernel, time.monotonic()
        result = kernel.begin(self, done)
        seconds = time.monotonic() - started
        # The count falls at a full garbage collection, which is not this kernel's fault.
        if seconds >= _BLOCKING_SECONDS and collections_since_full() >= young_collections:
            kernel.warn_once(f"held the event loop for {seconds:.2f} s; {cure}")
        return result

    # Ending

    def collect(self, result: object) -> None:
        """Check and keep what the kernel gave. Whoever calls this must not hold `result`."""
        if not self.scope.failures:
            self.outputs = self.kernel.collect(self, result)
            del result
            if self.may_keep_outputs:
                snapshot_kept(self.outputs, self.inputs)

    def fail(self, error: BaseException) -> None:
        self.scope.fail_call(self, error)

    def refuse(self, error: BaseException) -> None:
        """End a call that could not begin."""
        self.fail(error)
        self.end()

    def end(self) -> None:
        if (counts := self.counts) is not None:
            seconds = perf_counter() - self.began  # Read first, so that the addition has no call.
            counts.seconds += seconds
        self.ended, self.inputs, self.job = True, _NO_INPUTS, None
        if self._cancel_callbacks:
            self._cancel_callbacks.clear()
        self.scope.end_call(self)

    # Stopping

    def cancel(self) -> None:
        if claim(self, "_is_uncancelled"):
            self._notify()

    def _notify(self) -> None:
        try:
            self._run_cancel_callbacks()
        finally:
            self.cancel_notified = True
            self.scope.waker.wake()
            self.abandon_job()

    def abandon_job(self) -> None:
        """Give up its worker, if it has one. If it is stuck, later calls must not be."""
        if (job := self.job) is not None:
            self.scope.runtime.workers.abandon(job)

    def holds_caller(self) -> bool:
        # The call at fault is about to end, and the caller may then close its kernel.
        return not self.cancel_notified or self.scope.culprit is self

    def strand(self, is_left_behind: bool) -> None:
        pass

    def _run_cancel_callbacks(self) -> None:
        """Each callback is popped by one thread alone, so it runs once."""
        with contextlib.suppress(IndexError):
            while not self.ended:
                callback = self._cancel_callbacks.pop(0)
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
        """Return the key of the stream that a seeded random op draws from, among its seed's."""
        origins = [step.origin for step in self.scope.steps_served() if step.origin is not None]
        if not origins:
            return self.scope.runtime.lineage.path
        return origins[0].random_stream(self.node_name, origins)

    def zeros(self, index: int, shape: Sequence[int]) -> Array:
        return self.kernel.zeros(index, shape)

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self._cancel_callbacks.append(callback)
        if not hasattr(self, "_is_uncancelled"):
            self._run_cancel_callbacks()


def _unless_a_coroutine(result: object) -> object:
    if inspect.iscoroutine(result):
        result.close()
        raise InternalError("a sync kernel returned a coroutine; make it `async def`")
    return result


class LoopCall(Call):
    """A call that starts on its scope's event loop, and is cancelled there."""

    __slots__ = ()

    runs_on_loop = True

    def start(self, loop: Loop, young_collections: int) -> bool:
        """Start it, and return whether that took a task."""
        raise NotImplementedError

    def cancel(self) -> None:
        if not self.ended:
            on_loop(self.scope.loop, super().cancel)


def start_calls(calls: Sequence[LoopCall], loop: Loop) -> bool:
    """Start calls of one scope on the running loop. Return whether any has a task."""
    if len(calls) < _MANY:
        return _start_each(calls, loop)
    with collector_paused():  # Collections would find nothing, and age these brief objects.
        return _start_each(calls, loop)


def _start_each(calls: Sequence[LoopCall], loop: Loop) -> bool:
    scope, young_collections, has_tasks = calls[0].scope, collections_since_full(), False
    failures, session_loop = scope.failures, scope.runtime.loops.by_loop.get(loop)
    if session_loop is not None:
        session_loop.is_starting_calls = True
    try:
        for call in calls:
            if failures:
                call.end()
            else:
                call.kernel.ran_on_session_loop = session_loop is not None
                has_tasks |= call.start(loop, young_collections)
    finally:
        if session_loop is not None:
            session_loop.is_starting_calls = False
    return has_tasks


class RegionCall:
    """A region on a worker thread. It has no effects, so nothing waits for it to stop."""

    counts = None

    def __init__(self, scope: Scope, frame: Frame, unit: Unit, inputs: list[Array]) -> None:
        self.scope, self.frame, self.unit, self.inputs = scope, frame, unit, inputs
        self.outputs: list[Any] = []
        self.job: Job | None = None

    @property
    def nodes(self) -> Sequence[Node]:
        return self.unit.nodes

    def offload(self) -> None:
        self.job = job = self.scope.new_job(self._run, self._refuse, self.nodes[-1].name)
        self.scope.running[self] = None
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
        self._end()

    def _refuse(self, error: OpError) -> None:
        self.scope.fail_call(self, error)
        self._end()

    def _end(self) -> None:
        self.inputs, self.job = _NO_INPUTS, None
        self.scope.end_call(self)

    def cancel(self) -> None:
        if (job := self.job) is not None:
            self.scope.runtime.workers.abandon(job)

    def holds_caller(self) -> bool:
        return False

    def strand(self, is_left_behind: bool) -> None:
        pass
