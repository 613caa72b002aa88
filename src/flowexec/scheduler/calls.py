"""One call of one unit, in each of the ways that a unit can run.

However a call goes, it reaches `end` exactly once, on any thread. A failure is handed to the step
at once, and outputs are left on the call for the step's driver to pick up.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import time
import types
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

from flowexec.compiler.plan import Unit
from flowexec.core.context import UNSET, running_call
from flowexec.core.dtypes import Array, DType
from flowexec.core.errors import CancelledError, FailedPreconditionError, InternalError, OpError
from flowexec.graph.node import node_error

if TYPE_CHECKING:
    from flowexec.scheduler.contract import Expected
    from flowexec.scheduler.hosted import HostedKernel
    from flowexec.scheduler.step import Step

_BLOCKING_SECONDS = 0.1


class RegionCall:
    """A region on a worker thread. It has no effects, so nothing waits for it to stop."""

    on_loop = holds_caller = False

    def __init__(self, step: Step, unit: Unit, inputs: list[Array]) -> None:
        self.step, self.unit, self.inputs = step, unit, inputs
        self.outputs: list[Any] = []

    def run(self) -> None:
        step, region = self.step, self.unit.region
        assert region is not None
        try:
            if not step.failures:
                self.outputs = region.run(self.inputs, step.sizes, step.failures)
        except OpError as error:
            step.fail(error)
        except BaseException as error:
            step.fail(node_error(self.unit.nodes[0], error, "compute"))
        step.call_ended(self)

    def cancel(self) -> None:
        pass


class Call:
    """A call of a sync kernel, and the base of the others. It backs a `ComputeContext`."""

    on_loop = False  # It starts, and is cancelled, on the step's event loop.
    holds_caller = False  # A step that has stopped waits, within its grace, while this is true.
    ended = False
    expected: Sequence[Expected] = ()
    _told = False
    _on_cancel: list[Callable[[], object]] | None = None

    def __init__(self, step: Step, unit: Unit, kernel: HostedKernel, inputs: list[Array]) -> None:
        self.step = step
        self.unit = unit
        self.kernel = kernel
        self.inputs: Sequence[Array] = inputs
        self.outputs: list[Any] = [UNSET] * len(unit.writes)

    @property
    def node_name(self) -> str:
        return self.kernel.node.name

    @property
    def output_dtypes(self) -> Sequence[DType]:
        return self.kernel.output_dtypes

    @property
    def step_id(self) -> int:
        return self.step.id

    @property
    def deadline(self) -> float | None:
        return self.step.deadline

    @property
    def cancelled(self) -> bool:
        return bool(self.step.failures) or self.step.is_overdue()

    def run(self, on_callers_thread: bool = False) -> None:
        """Call a sync kernel, in a context that the call may change."""
        try:
            if not self.step.failures:
                running_call.set(self)
                started = time.monotonic()
                result = self.kernel.begin(self)
                if inspect.iscoroutine(result):
                    result.close()
                    raise InternalError("a sync kernel returned a coroutine; make it `async def`")
                if on_callers_thread and self.step.is_awaited:
                    self._warn_if_slow(started, "mark it expensive=True, or make it `async def`")
                self._collect(result)
        except BaseException as error:
            self.fail(error)
            if on_callers_thread and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        finally:
            self.end()

    def fail(self, error: BaseException) -> None:
        if not self.step.failures:
            self.holds_caller = True  # The kernel is about to end, and the caller may close it.
            shapes = [array.shape for array in self.inputs]
            self.step.fail(node_error(self.kernel.node, error, "compute", shapes))

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self.__dict__.setdefault("_on_cancel", []).append(callback)
        if self._told:
            self._tell()

    def cancel(self) -> None:
        self._told = True
        self._tell()

    def end(self) -> None:
        self.ended = True
        self.inputs, self._on_cancel = (), None
        self.step.call_ended(self)

    def _tell(self) -> None:
        """Each callback is popped by one thread alone, so it runs once."""
        callbacks = self._on_cancel or []
        with contextlib.suppress(IndexError):
            while True:
                callback = callbacks.pop(0)
                try:
                    callback()
                except Exception:
                    message = "an on_cancel callback of node %r raised"
                    logging.getLogger("flowexec").exception(message, self.node_name)

    def _collect(self, result: object) -> None:
        if not self.step.failures:
            self.outputs = self.kernel.collect(self, result)

    def _warn_if_slow(self, started: float, cure: str) -> None:
        seconds = time.monotonic() - started
        if seconds >= _BLOCKING_SECONDS and not self.kernel.warned_of_blocking:
            self.kernel.warned_of_blocking = True
            node = self.kernel.node
            node.source.warn(
                f"node {node.name!r} (op {node.op}) held the event loop for {seconds:.2f} s; {cure}"
            )


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield


class CoroutineCall(Call):
    """An `async def` kernel, in a task of its own."""

    on_loop = holds_caller = True
    _task: asyncio.Task[None] | None = None

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self.kernel.ran_on_session_loop = not self.step.is_awaited
        coroutine = self._run()
        # Stepping into the `try` now means that the call ends even if the task is cancelled
        # before it first runs. A done callback would do too, at the cost of a turn of the loop.
        coroutine.send(None)
        self._task = asyncio.Task(coroutine, loop=loop, context=self.step.context.copy())

    async def _run(self) -> None:
        try:
            await _pause()
            if not self.step.failures:
                running_call.set(self)
                result = await self.kernel.begin(self)
                if not self.step.failures:
                    self.outputs = self.kernel.collect(self, result)
        except asyncio.CancelledError as error:
            cancelled = CancelledError("the kernel was cancelled from outside the step")
            cancelled.__cause__ = error
            self.fail(cancelled)
        except BaseException as error:
            self.fail(error)
            if isinstance(error, KeyboardInterrupt) and self.step.is_awaited:
                raise
        finally:
            self._task = None
            self.end()

    def cancel(self) -> None:
        super().cancel()
        if self._task is not None:
            self._task.cancel()


class CallbackCall(Call):
    """An `AsyncOpKernel`. The call ends when `compute_async` has returned and `done` has come."""

    on_loop = holds_caller = True
    _failed = False

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self.kernel.ran_on_session_loop = not self.step.is_awaited
        # Whichever of the two events pops the True came last. Popping is atomic.
        self._events = [True, False]
        self.step.context.copy().run(self._run)

    def _run(self) -> None:
        if self.step.failures:
            self.end()
            return
        done = _Done(self)
        try:
            running_call.set(self)
            started = time.monotonic()
            self.kernel.begin(self, done)
            self._warn_if_slow(started, "compute_async should only start the work, and return")
        except BaseException as error:
            self.fail(error)
            self.end()
            if isinstance(error, KeyboardInterrupt) and self.step.is_awaited:
                raise
        else:
            self._arrive()

    def finish(self) -> None:
        """`done` was called."""
        if self.ended:
            return  # compute_async raised.
        self.ended = True  # The context dies now, even if compute_async has yet to return.
        try:
            self._collect(None)
        except Exception as error:
            self.fail(error)
        self._arrive()

    def drop(self) -> None:
        """`done` was collected uncalled. That can be at any point of any thread, so do little."""
        if self.ended:
            return

        def report() -> None:
            self.fail(InternalError("the kernel dropped `done` without calling it"))
            self._arrive()

        try:
            self.step.loop.call_soon_threadsafe(report)
        except RuntimeError:  # The loop has closed.
            report()

    def _arrive(self) -> None:
        if self._events.pop():
            self.end()

    def fail(self, error: BaseException) -> None:
        self._failed = not self.step.failures or self._failed
        super().fail(error)

    def cancel(self) -> None:
        super().cancel()
        self.holds_caller = self._failed


class _Done:
    """The `done` that a kernel is given. Only the kernel holds it, so dropping it is noticed."""

    __slots__ = ("__weakref__", "_call", "_unused")

    def __init__(self, call: CallbackCall) -> None:
        self._call = call
        self._unused = [True]

    def __call__(self) -> None:
        try:
            self._unused.pop()
        except IndexError:
            name = self._call.node_name
            raise FailedPreconditionError(f"`done` of node {name!r} was called twice") from None
        self._call.finish()

    def __del__(self) -> None:
        if self._unused:
            self._call.drop()
