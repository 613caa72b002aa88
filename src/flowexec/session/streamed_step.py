"""Run the one step behind `CompiledFunction.stream`, and offer its values to the iterator.

Only the stream's consumer changes a `StreamedStep`. The step reaches it through the buffer.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from flowexec.core.errors import FailedPreconditionError
from flowexec.core.types.dtypes import Array
from flowexec.scheduler.background import BackgroundStep
from flowexec.scheduler.step_queue import StreamTicket, holding_ticket
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session.emissions import Buffer, current_buffer
from flowexec.session.executable import deadline_after
from flowexec.session.preparation import Preparation
from flowexec.session.reporting import note_failure, refuse_if_closed


class StreamedStep:
    """A `Producer` whose step starts when the first value is asked for."""

    def __init__(
        self,
        preparation: Preparation,
        repack: Callable[[list[Array]], Any],
        values: Sequence[Array],
        timeout: float | None,
        trace: Recorder | None,
        is_awaited: bool,
    ) -> None:
        self._runtime, self._is_awaited = preparation.session._runtime, is_awaited
        self._buffer = Buffer()
        # This is None once the step has started or the stream is closed.
        self._run: Callable[..., Any] | None = functools.partial(
            _run, preparation, repack, self._buffer, values, timeout, trace
        )
        # This is set from the step's start until its end is taken or it is cancelled.
        self._step: BackgroundStep | None = None
        self._returned: list[Any] = []
        self._process = os.getpid()

    def wake_with(self, wake: Callable[[], None]) -> None:
        self._buffer.wake = wake

    def check_process(self) -> None:
        if self._step is not None and self._process != os.getpid():
            raise FailedPreconditionError("this stream's step is in the process that forked")

    def start_steps(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        if self._runtime.closed:
            refuse_if_closed(self._runtime)
        buffer, self._process = self._buffer, os.getpid()
        run = functools.partial(run, StreamTicket(is_item=False))
        self._step = BackgroundStep(self._runtime, run, self._is_awaited)
        self._step.outcome.add_done_callback(lambda _: buffer.wake())

    def is_ready(self) -> bool:
        step = self._step
        return step is None or step.outcome.done() or self._buffer.has_values()

    def take(self, end: type[Exception]) -> Any:
        if (step := self._step) is None:
            raise end
        if self._buffer.has_values():
            return self._buffer.take()
        self._step = None
        self._returned.append(step.outcome.result())
        raise end

    def cancel(self) -> list[Future[Any]]:
        step, self._step, self._run = self._step, None, None
        if step is not None:
            step.cancel()
        self._buffer.clear()
        self._buffer.wake()
        return [] if step is None else [step.outcome]

    def result(self) -> Any:
        if self._returned:
            return self._returned[0]
        if self._run is None and self._step is None:
            raise FailedPreconditionError(
                "the stream has no result: it failed, or was closed early"
            )
        raise FailedPreconditionError("the stream has no result yet; iterate to its end first")


async def _run(
    preparation: Preparation,
    repack: Callable[[list[Array]], Any],
    buffer: Buffer,
    values: Sequence[Array],
    timeout: float | None,
    trace: Recorder | None,
    ticket: StreamTicket,
) -> Any:
    """Run the step, and count it.

    This is the whole of its task, so the buffer that it sets in the context reaches no other step.
    """
    runtime = preparation.session._runtime
    counters = runtime.counters
    current_buffer.set(buffer)
    try:
        next(counters.begun)
        deadline = None if timeout is None else deadline_after(timeout)
        with preparation.reported(), runtime.admitted_call(), holding_ticket(runtime.queue, ticket):
            executable = await preparation.planned_for_streams(deadline)
            return repack(await executable.run(values, deadline, trace, True))
    except BaseException as error:
        note_failure(counters, error)
        raise
    finally:
        next(counters.ended)
