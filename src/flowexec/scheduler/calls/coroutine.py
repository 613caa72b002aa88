"""Call an `async def` kernel.

Policy. Each call is an ordinary task, made by the loop's task factory if it has one. Timeouts,
cancel scopes and tools that follow tasks therefore treat a kernel as they would any coroutine.

State. Only the call's event loop changes its fields, unless that loop has closed.
"""

from __future__ import annotations

import asyncio
import contextlib

from flowexec.core.errors import CancelledError
from flowexec.core.ops.context import running_call
from flowexec.scheduler.calls.call import LoopCall
from flowexec.scheduler.loops import Loop

_CANCELLED = "the kernel was cancelled from outside the step"


class CoroutineCall(LoopCall):
    """A call of an `async def` kernel, in a task of its own."""

    __slots__ = ("_is_guarded", "_task", "has_begun")

    blocking_hint = "await its long work, as with asyncio.to_thread"
    _task: asyncio.Task[None] | None

    def start(self, loop: Loop) -> None:
        self.make_task(loop)
        self.guard()

    def make_task(self, loop: Loop) -> None:
        """Start the task in a copy of the current context.

        The driver must call `guard` before it sleeps until the call's end.
        """
        kernel, self._task = self.kernel, None
        self.has_begun = self._is_guarded = False
        kernel.last_loop = loop
        if loop.get_task_factory() is None:
            self._task = asyncio.Task(self._run(), loop=loop, name=kernel.name)
            return
        try:
            task = loop.create_task(coroutine := self._run(), name=kernel.name)
        except Exception as error:
            coroutine.close()
            self.refuse(error)
            return
        if not self.ended:  # An eager factory has run the kernel up to its first wait.
            self._task = task
            if self.has_begun and self._cancellation().is_notified:
                task.cancel()

    def guard(self) -> None:
        """Make sure that the call ends even if its task is cancelled before `_run` begins.

        This takes a done callback, which a driver that only polls can do without.
        """
        if self._task is not None and not (self.has_begun or self._is_guarded):
            self._is_guarded = True
            self._task.add_done_callback(self._end_unbegun)

    async def _run(self) -> None:
        self.has_begun, scope, kernel = True, self.scope, self.kernel
        if self._is_guarded and self._task is not None:
            self._task.remove_done_callback(self._end_unbegun)
        try:
            if not scope.failures:
                running_call.set(self)
                self.result = await kernel.begin(self)
                if not scope.failures:
                    self.outputs = kernel.collect(self)
                self.result = None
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
            # If it has ended, it was stranded, and its coroutine is now being collected.
            if not self.ended:
                self._task = None
                scope.end_call(self)

    def _end_unbegun(self, task: asyncio.Task[None]) -> None:
        """End a call whose task was cancelled, or failed in its factory, before `_run` began."""
        self._task = None
        self.refuse((not task.cancelled() and task.exception()) or CancelledError(_CANCELLED))

    def _notify(self) -> None:
        super()._notify()
        if task := getattr(self, "_task", None):
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                # A task that has yet to begin will see for itself that its scope has stopped.
                task.cancel() if self.has_begun else self.guard()

    def delays_caller(self) -> bool:
        return True

    def strand(self, is_left_behind: bool) -> None:
        if not self.ended:
            self._run_cancel_callbacks()
            self.scope.end_call(self)
            self._task = None
