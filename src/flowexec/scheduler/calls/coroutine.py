"""A call of an `async def` kernel.

Each one is an ordinary task, made by the loop's task factory if it has one. So timeouts, cancel
scopes and tools that follow tasks treat a kernel as they would any coroutine.
"""

from __future__ import annotations

import asyncio
import contextlib

from flowexec.core.context import running_call
from flowexec.core.errors import CancelledError
from flowexec.scheduler.calls.call import LoopCall
from flowexec.scheduler.loops import Loop

_CANCELLED = "the kernel was cancelled from outside the step"


class CoroutineCall(LoopCall):
    __slots__ = ("_has_begun", "_task")

    _task: asyncio.Task[None] | None

    def start(self, loop: Loop, young_collections: int) -> bool:
        self._has_begun, self._task = False, None
        coroutine, context, name = self._run(), self.scope.context.copy(), self.kernel.name
        if loop.get_task_factory() is None:
            task = asyncio.Task(coroutine, loop=loop, name=name, context=context)
        else:
            try:
                task = context.run(loop.create_task, coroutine, name=name)
            except Exception as error:
                coroutine.close()
                self.refuse(error)
                return False
        if not self.ended:  # An eager factory has run the kernel up to its first wait.
            self._task = task
        if not self._has_begun:
            task.add_done_callback(self._end_unbegun, context=context)
        elif self.cancel_notified:
            task.cancel()
        return True

    async def _run(self) -> None:
        self._has_begun = True
        if self._task is not None:
            self._task.remove_done_callback(self._end_unbegun)  # It would cost a turn of the loop.
        try:
            if not self.scope.failures:
                running_call.set(self)
                self.collect(await self.kernel.begin(self))
        except asyncio.CancelledError as cause:
            error = CancelledError(_CANCELLED)
            error.__cause__ = cause
            self.fail(error)
            del error  # Its cause's traceback holds this frame.
        except BaseException as error:
            if not self.ended:
                self.fail(error)
            if isinstance(error, KeyboardInterrupt) and self.scope.waker.loop is not None:
                raise
        finally:
            if not self.ended:  # Or it was stranded, and is now being collected.
                self._task = None
                self.end()

    def _end_unbegun(self, task: asyncio.Task[None]) -> None:
        """End a call whose task was cancelled, or failed in its factory, before `_run` began."""
        self._task = None
        self.refuse((not task.cancelled() and task.exception()) or CancelledError(_CANCELLED))

    def _notify(self) -> None:
        super()._notify()
        # A task that has yet to begin will see that its scope has stopped.
        if (task := getattr(self, "_task", None)) and self._has_begun:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                task.cancel()

    def holds_caller(self) -> bool:
        return True

    def strand(self, is_left_behind: bool) -> None:
        if not self.ended:
            self._run_cancel_callbacks()
            self.end()
            self._task = None
