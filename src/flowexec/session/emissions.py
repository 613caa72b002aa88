"""The way of an emitted value from its node to the consumer: a kernel, and a small buffer.

The step's side runs on its event loop or on a helper, and the consumer's on any thread. They share
only deques, whose changes are atomic, so a finalizer may cancel either.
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
        self._values: deque[Any] = deque()
        # What ends the emit that is waiting. A step's emits are in order, so there is one at most.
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
        # Room is judged after the emit is picked, so that its own value has been counted.
        for done in self._waiting.copy():
            if self._has_stopped or len(self._values) < CAPACITY:
                try:
                    self._waiting.remove(done)
                except ValueError:
                    return  # The other side has resumed it.
                done()


# Only the plans of streamed steps read it, and each such step sets its own. So a run that is nested
# in a kernel never reaches the buffer that it has inherited.
current_buffer = contextvars.ContextVar[Buffer]("flowexec_current_buffer")


class EmitKernel(AsyncOpKernel):
    """Takes the place of Emit's own kernel in a streamed step."""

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
