"""A call of an `async def` kernel.

Each one gets a real `asyncio.Task`, since timeouts and cancel scopes act on the current task. It
starts eagerly: the kernel runs as that task, up to its first wait, before `start` returns. So a
request is on its way before any inline work begins, and a turn of the loop is saved.
"""

from __future__ import annotations

import asyncio
import types
from asyncio.tasks import Task, _enter_task, _leave_task
from collections.abc import Coroutine, Generator
from typing import Any

from flowexec.core.context import running_call
from flowexec.core.errors import CancelledError
from flowexec.core.ownership import snapshot_kept
from flowexec.scheduler.calls.call import Call

_send: Any = types.CoroutineType.send  # Unbound, it takes no object of its own for each call.


class CoroutineCall(Call):
    __slots__ = ("_task",)

    _task: asyncio.Task[None] | None  # Unset until the call starts.

    def start(self, loop: asyncio.AbstractEventLoop, young_collections: int) -> None:
        """The caller must have left its own task, if it has one."""
        coroutine, context = self._run(), self.step.context.copy()
        task = self._task = Task(coroutine, loop=loop, name=self.kernel.name, context=context)
        _enter_task(loop, task)
        try:
            context.run(_send, coroutine, None)
        finally:
            _leave_task(loop, task)

    async def _run(self) -> None:
        running_call.set(self)
        kernel, has_waited = self.kernel, False
        try:
            try:
                coroutine = kernel.begin(self)
                first_wait = coroutine.send(None)
            except StopIteration as returned:
                result = returned.value
            else:
                has_waited = True
                result = await _hand_to_task(coroutine, first_wait)
            if not self.step.failures:
                self.outputs = kernel.collect(self, result)
                del result
                if self.may_keep_outputs:
                    snapshot_kept(self.outputs, self.inputs)
        except asyncio.CancelledError as error:
            self.fail(_cancelled_by(error))
        except BaseException as error:
            self.fail(error)
            if isinstance(error, KeyboardInterrupt) and self.step.is_awaited:
                raise
        finally:
            self._task = None
            if has_waited:
                self.step.end_call(self)
            else:
                await self._end_as_task()

    async def _end_as_task(self) -> None:
        """The step waits for the task's first turn too, or unstarted tasks could pile up."""
        self.ended = True
        try:
            await asyncio.sleep(0)
        finally:
            self.step.end_call(self)

    def cancel(self) -> None:
        is_first = self not in self.step.told  # Cancelling twice would interrupt its unwinding.
        super().cancel()
        if is_first and (task := getattr(self, "_task", None)):
            task.cancel()

    def holds_caller(self) -> bool:
        return True


def _cancelled_by(cause: BaseException) -> CancelledError:
    error = CancelledError("the kernel was cancelled from outside the step")
    error.__cause__ = cause
    return error


@types.coroutine
def _hand_to_task(coroutine: Coroutine[Any, None, Any], wait: Any) -> Generator[Any, None, Any]:
    """Go on with a coroutine that has yielded `wait`: a future, or None for a turn of the loop."""
    error: BaseException | None = None
    # A future is marked while it passes from an `await` to a task; others may await it meanwhile.
    is_future = wait is not None and asyncio.isfuture(wait)
    if is_future:
        wait._asyncio_future_blocking = False
    try:
        yield  # This returns to `start`. The task's first step resumes here, a turn later.
    except BaseException as thrown:
        # A task that is cancelled this early cannot pass that on to what it waits for.
        if not (is_future and type(thrown) is asyncio.CancelledError and wait.cancel(*thrown.args)):
            error = thrown
    if is_future and error is None:
        wait._asyncio_future_blocking = True
    while wait is not None or error is not None:
        try:
            if error is None:
                yield wait
                break
        except BaseException as thrown:
            error = thrown
        try:
            wait, error = coroutine.throw(error), None
        except StopIteration as returned:
            return returned.value
    return (yield from coroutine)
