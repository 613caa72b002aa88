"""A call of a region on a worker, or of a sync kernel. Async calls build on the second.

However a call goes, it reaches `Step.end_call` exactly once, on any thread. A failure is handed
to the step at once, and outputs are left on the call for the step's driver to pick up.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flowexec.compiler.plan import Unit
from flowexec.core.collector import collections_since_full
from flowexec.core.context import running_call
from flowexec.core.dtypes import Array, DType
from flowexec.core.errors import InternalError, OpError
from flowexec.core.ownership import snapshot_kept
from flowexec.graph.node import Node, node_error

if TYPE_CHECKING:
    from flowexec.scheduler.frame import Frame
    from flowexec.scheduler.hosting.contract import Expected
    from flowexec.scheduler.hosting.kernels import HostedKernel
    from flowexec.scheduler.policies.attempt import Attempt
    from flowexec.scheduler.step import Step

_BLOCKING_SECONDS = 0.1


class RegionCall:
    """A region on a worker thread. It has no effects, so nothing waits for it to stop."""

    counts, began = None, 0.0

    def __init__(self, step: Step, frame: Frame, unit: Unit, inputs: list[Array]) -> None:
        self.step, self.frame, self.unit, self.ended = step, frame, unit, False
        self.inputs = inputs
        self.outputs: list[Any] = []

    @property
    def nodes(self) -> Sequence[Node]:
        return self.unit.nodes

    def run(self) -> None:
        step = self.step
        try:
            if not step.failures:
                self.outputs = self.frame.run_region(self.unit, self.inputs, step.failures)
        except OpError as error:
            step.fail(error)
        except BaseException as error:
            step.fail(node_error(self.unit.nodes[0], error, "compute"))
        step.end_call(self)

    def cancel(self) -> None:
        pass

    def holds_caller(self) -> bool:
        return False


class Call:
    """A call of a sync kernel, and the base of the others. It backs a `ComputeContext`.

    If the kernel has policies, an attempt stands in for both the step and the frame.
    """

    __slots__ = (
        "began",
        "counts",
        "ended",
        "expected",
        "frame",
        "inputs",
        "kernel",
        "may_keep_outputs",
        "outputs",
        "step",
        "unit",
    )

    expected: Sequence[Expected]  # Set, like `outputs`, when the kernel begins.
    outputs: list[Any]
    began: float  # Set by the step that launches it.

    def __init__(
        self,
        step: Step | Attempt,
        frame: Frame | Attempt,
        unit: Unit,
        kernel: HostedKernel,
        inputs: list[Array],
    ) -> None:
        self.step = step
        self.frame = frame
        self.unit = unit
        self.kernel = kernel
        self.inputs = inputs
        self.ended = False
        self.may_keep_outputs = True  # until it is seen to have given its input back
        self.counts = counts = kernel.counts
        if counts is not None:
            counts.calls += 1

    @property
    def nodes(self) -> Sequence[Node]:
        """Those that may be running."""
        return [self.kernel.node]

    @property
    def node_name(self) -> str:
        return self.kernel.name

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
        return self.step.has_stopped()

    @property
    def resources(self) -> Mapping[str, Any]:
        return self.step.runtime.resources

    def run(self, on_callers_thread: bool = False) -> None:
        """Call a sync kernel, in a context that the call may change."""
        try:
            if not self.step.failures:
                self._compute(on_loop=on_callers_thread and self.step.holds_a_loop)
        except BaseException as error:
            self.fail(error)
            if on_callers_thread and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        finally:
            self.step.end_call(self)

    def is_expensive(self) -> bool:
        """Whether a sync kernel that was launched is worth a thread."""
        return True

    def _compute(self, on_loop: bool) -> None:
        running_call.set(self)
        if on_loop:
            cure = "mark it expensive=True, or make it `async def`"
            result = self._begin_on_loop(cure, collections_since_full())
        else:
            result = self.kernel.begin(self)
        if inspect.iscoroutine(result):
            result.close()
            raise InternalError("a sync kernel returned a coroutine; make it `async def`")
        if not self.step.failures:
            self.outputs = self.kernel.collect(self, result)
            del result
            if self.may_keep_outputs:
                snapshot_kept(self.outputs, self.inputs)

    def random_stream(self) -> tuple[int, ...]:
        """Return the key of the stream that a seeded random op draws from, among its seed's."""
        return self.step.runtime.random_stream(self)

    def zeros(self, index: int, shape: Sequence[int]) -> Array:
        return self.kernel.zeros(index, shape)

    def fail(self, error: BaseException) -> None:
        self.step.fail_call(self, error)

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self.step.cancel_callbacks.setdefault(self, []).append(callback)
        if self in self.step.told:
            self._run_cancel_callbacks()

    def cancel(self) -> None:
        self.step.told.add(self)
        self._run_cancel_callbacks()

    def holds_caller(self) -> bool:
        """Whether a step that has stopped should wait for this call, within its grace."""
        return self in self.step.culprits  # It is about to end, and the caller may then close it.

    def _run_cancel_callbacks(self) -> None:
        """Each callback is popped by one thread alone, so it runs once."""
        callbacks = self.step.cancel_callbacks.get(self, [])
        with contextlib.suppress(IndexError):
            while not self.ended:
                callback = callbacks.pop(0)
                try:
                    callback()
                except (Exception, asyncio.CancelledError):
                    message = "an on_cancel callback of node %r raised"
                    logging.getLogger("flowexec").exception(message, self.node_name)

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
