"""Run a step as a task of its own, so that the code that started it can go on.

Streams use this. The task belongs to its event loop. Other threads only read `outcome`, and post a
cancellation to that loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from flowexec.core.errors import CancelledError, locate
from flowexec.scheduler.loops import (
    blocking_context,
    forget_async_library,
    lowest_free_level,
    waiting_thread,
    with_value,
)
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.stalls import avoid_blocked_loop
from flowexec.scheduler.wakers import new_waker


class BackgroundStep:
    """A step that starts in a new task as soon as this object is made.

    The task runs on the caller's loop if the caller is a task on asyncio, and otherwise on a loop
    of the session. `outcome` is done only once the step has ended and its coroutines have unwound.
    """

    def __init__(
        self,
        runtime: Runtime,
        run: Callable[[], Coroutine[Any, Any, Any]],
        is_awaited: bool,
    ) -> None:
        self.outcome: Future[Any] = Future()
        self._runtime = runtime
        # Only the task's event loop changes this field.
        self._task: asyncio.Task[Any] | None = None
        if is_awaited and (loop := new_waker(True).loop):
            runtime.check_open()
            self._loop = loop
            self._begin(run)
            return
        context = forget_async_library(blocking_context())
        if not is_awaited:
            context = avoid_blocked_loop(runtime.loops, context, None)
            context = with_value(context, waiting_thread, threading.get_ident())
        try:
            # This comes before the check, so that `close` cannot miss the step.
            runtime.retain_threads(self)
            runtime.check_open()
            self._loop = runtime.loops.at_level(context.get(lowest_free_level, 0))
            self._loop.call_soon_threadsafe(self._begin, run, context=context)
        except BaseException:
            runtime.release_threads(self)
            raise

    def cancel(self) -> None:
        """Ask the step to stop, without waiting. Any thread or finalizer may call this."""
        with contextlib.suppress(RuntimeError):  # The loop has closed, and ended the task.
            self._loop.call_soon_threadsafe(self._cancel_task)

    def _begin(self, run: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._task = self._loop.create_task(run())
        self._task.add_done_callback(self._end)

    def _cancel_task(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _end(self, task: asyncio.Task[Any]) -> None:
        self._task = None
        self._runtime.release_threads(self)
        if task.cancelled():
            self.outcome.set_exception(locate(CancelledError("the step was cancelled"), "compute"))
        elif (error := task.exception()) is not None:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(task.result())
