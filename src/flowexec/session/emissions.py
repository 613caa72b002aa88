"""Carry the values of `fx.emit` from a step to its consumer, through a small buffer.

The step's side runs on its event loop or on a helper thread, and the consumer's side on any thread.
They make only atomic changes to the buffer and take no lock, so a finalizer may cancel either.
"""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import Callable
from typing import Any

from flowexec.core.ops.context import ComputeContext, ConstructionContext, running_call
from flowexec.core.ops.kernel import AsyncOpKernel
from flowexec.core.types.bulk import is_large
from flowexec.core.types.ownership import deep_copy
from flowexec.kernels.control.emitting import rebuilder

# A step waits once its consumer is this many values behind.
CAPACITY = 8


class Buffer:
    """The values that a step has emitted, and that its consumer has yet to take."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None  # The consumer sets it before each wait.
        # The step appends values, and the consumer pops them.
        self._values: deque[Any] = deque()
        # This holds the `done` of the emit that waits for room, and either side may remove it. A
        # step's emits run in order, so there is one at most.
        self._waiting: deque[Callable[[], None]] = deque()
        self._has_stopped = False

    def has_values(self) -> bool:
        return bool(self._values)

    def put(self, value: Any, done: Callable[[], None]) -> None:
        """Add a value, and call `done` once there is room for the next.

        The value goes in before the wait, so a failure during the wait does not lose it.
        """
        self._values.append(value)
        self._waiting.append(done)
        self._resume_if_free()
        self.wake()

    def take(self) -> Any:
        value = self._values.popleft()
        self._resume_if_free()
        return value

    def stop(self) -> None:
        """Let no emit wait any more, since the step has stopped."""
        self._has_stopped = True
        self._resume_if_free()

    def clear(self) -> None:
        self._values.clear()

    def _resume_if_free(self) -> None:
        # Room is checked after the emit has been seen, so that the emit's own value is counted.
        for done in self._waiting.copy():
            if self._has_stopped or len(self._values) < CAPACITY:
                try:
                    self._waiting.remove(done)
                except ValueError:
                    return  # The other side has resumed it.
                done()


# Only the plans of streamed steps read this, and each such step sets its own buffer. A nested run
# therefore never emits to the buffer that it inherited.
current_buffer = contextvars.ContextVar[Buffer]("flowexec_current_buffer")


class EmitKernel(AsyncOpKernel):
    """The kernel that replaces Emit's own in a streamed step, and puts each value in the buffer."""

    def __init__(self, ctx: ConstructionContext) -> None:
        self._rebuild = rebuilder(ctx.get_attr("structure"), len(ctx.get_attr("T")))

    def compute_async(self, ctx: ComputeContext, done: Callable[[], None]) -> None:
        buffer, arrays = current_buffer.get(), list(map(ctx.input, range(ctx.num_inputs)))
        for index, array in enumerate(arrays):
            ctx.set_output(index, array)
        ctx.on_cancel(buffer.stop)

        def fail(error: BaseException) -> None:
            ctx.fail(error)
            done()

        def send() -> None:
            try:
                value = self._rebuild(deep_copy(array).copy() for array in arrays)
            except Exception as error:
                fail(error)
            else:
                buffer.put(value, done)

        if is_large(arrays):
            call: Any = running_call.get()
            scope = call.scope
            scope.submit(scope.new_job(send, fail, ctx.node_name), scope.runtime.helpers)
        else:
            send()
