"""Run the event loops on which a session runs the coroutines of blocking steps.

Policy. A session ordinarily has one loop. If a kernel on that loop makes a blocking run of its own,
it blocks the loop, so the nested step needs another. Loops therefore have *levels*, which are the
same in all sessions. A step only uses a loop whose level is above those of the loops that are
waiting for it, so no cycle can form.

State. A step's context variables say which levels it may use. Any thread may start a loop, and an
atomic `setdefault` decides which of two rivals is kept.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from flowexec.core.errors import ResourceExhaustedError, locate
from flowexec.core.system.forks import ForkAware
from flowexec.core.system.threads import (
    GreenletExecutor,
    Inbox,
    Thread,
    is_patched_by_gevent,
    new_inbox,
    start_thread,
)

Loop = asyncio.AbstractEventLoop

# This is the first level that a step may use. Its callers are blocking the lower ones.
lowest_free_level = contextvars.ContextVar("flowexec_lowest_free_level", default=0)
# For a step that runs in the background, this is the thread that will block until the step ends.
waiting_thread = contextvars.ContextVar[int | None]("flowexec_waiting_thread", default=None)
# For a step on a user's own thread, these are the threads that have been seen to wait for that one.
blocked_threads = contextvars.ContextVar[frozenset[int]](
    "flowexec_blocked_threads", default=frozenset()
)

# This has the level of every session's loops, by thread. Each loop's thread changes its own entry.
levels_by_thread: dict[int, int] = {}
_this_thread = threading.local()
# A forked child shares its parent's loops' descriptors, so it must never finalize them.
_inherited: list[object] = []


class SessionLoop:
    """An event loop and its thread."""

    def __init__(self, level: int) -> None:
        self.level = level
        self.started_under_gevent = is_patched_by_gevent()
        # The loop's thread sets this while it starts kernels, which it does outside any task.
        self._is_starting_calls = False
        self.ident: int | None = None
        # Any thread may set the first flag. The loop's thread sets the second when it gets the
        # request.
        self._is_stop_requested = self._stopping = False
        made: Inbox[Loop | Exception] = new_inbox()
        self.thread = start_thread("flowexec-loop", self._run, made, needs_os_thread=True)
        if isinstance(loop := made.get(), Exception):
            raise ResourceExhaustedError(f"cannot make an event loop: {loop}")
        self.loop = loop

    def start_soon(self, start: Callable[[], object]) -> None:
        """Have the loop call `start`, a function that starts kernels."""
        self.loop.call_soon_threadsafe(self._start, start)

    def _start(self, start: Callable[[], object]) -> None:
        self._is_starting_calls = True
        try:
            start()
        finally:
            self._is_starting_calls = False

    def is_in_a_kernel(self) -> bool:
        """Return whether the loop may be running a kernel's code at this moment."""
        return self._is_starting_calls or asyncio.current_task(self.loop) is not None

    def stop(self) -> None:
        """Ask the loop's thread to exit, without waiting for it."""

        def leave() -> None:
            self._stopping = True
            self.loop.stop()

        if not self._is_stop_requested:
            self._is_stop_requested = True
            with contextlib.suppress(RuntimeError):  # Another thread has stopped it meanwhile.
                self.loop.call_soon_threadsafe(leave)

    def is_exiting(self) -> bool:
        return self._is_stop_requested and self.thread.is_alive()

    def _run(self, made: Inbox[Loop | Exception]) -> None:
        try:
            # The loop is made on its own thread, since under gevent a socket belongs to one thread.
            self.loop = asyncio.new_event_loop()
        except Exception as error:
            made.put(error)
            return
        _keep_context_in_executors(self.loop)
        self.ident = ident = threading.get_ident()
        levels_by_thread[ident] = _this_thread.level = self.level
        made.put(self.loop)
        try:
            # On the way out, the runner cancels the tasks that kernels left behind.
            with asyncio.Runner(loop_factory=lambda: self.loop):
                # A kernel's task or callback may stop the loop or exit, but other steps still need
                # the loop.
                while not self._stopping:
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):
                        self.loop.run_forever()
        finally:
            levels_by_thread.pop(ident, None)


def _keep_context_in_executors(loop: Loop) -> None:
    """Make the loop's `run_in_executor` pass context variables on to its threads.

    A run made on such a thread would otherwise not know which loops are waiting for it.
    """
    plain = loop.run_in_executor

    def run_in_executor(executor: Executor | None, fn: Callable[..., Any], *args: Any) -> Any:
        if isinstance(executor, ThreadPoolExecutor | None):
            if executor is None and is_patched_by_gevent():
                executor = GreenletExecutor()
            return plain(executor, contextvars.copy_context().run, fn, *args)
        return plain(executor, fn, *args)

    loop.run_in_executor = run_in_executor  # type: ignore[method-assign, assignment]


class SessionLoops(ForkAware):
    """The event loops of one session, each of which starts when it is first needed."""

    def __init__(self) -> None:
        self.by_loop: dict[Loop, SessionLoop] = {}
        super().__init__()
        self.note_home()

    def _reset_threads(self) -> None:
        _inherited.extend(self.by_loop.values())
        for inherited in self.by_loop.values():
            levels_by_thread.pop(inherited.ident or 0, None)
        self.by_loop = {}
        # Any thread may add to `by_loop` and `by_level`. A loop leaves `by_level` when it is no
        # longer to be given new steps.
        self.by_level: dict[int, SessionLoop] = {}
        # A *home* loop is a user's loop on which the session was made or entered. Each adds itself.
        self.homes: weakref.WeakSet[Loop] = weakref.WeakSet()

    def note_home(self) -> None:
        """Make the running loop, if any, a home loop.

        A home loop runs the batched and cached calls that the steps awaited on it share.
        """
        if (loop := running_loop()) is not None:
            self.homes.add(loop)

    def at_level(self, level: int) -> Loop:
        """Return the loop of a level, starting it if need be. Raise an `OpError` if that fails."""
        found = self.by_level.get(level)
        if found is not None and not found.started_under_gevent and is_patched_by_gevent():
            # The old loop would never yield to the greenlets that its executor's threads have
            # become.
            self.by_level.pop(level, None)
            found = None
        if found is None:
            try:
                new = SessionLoop(level)
            except ResourceExhaustedError as error:
                raise locate(error, "compute") from None
            self.by_loop[new.loop] = new
            if (found := self.by_level.setdefault(level, new)) is not new:
                new.stop()  # Another thread was quicker.
        return found.loop

    def stop(self) -> None:
        self.by_level.clear()
        for loop in list(self.by_loop.values()):
            loop.stop()

    def exiting_threads(self) -> list[Thread]:
        return [x.thread for x in list(self.by_loop.values()) if x.is_exiting()]


def with_value(context: contextvars.Context, variable: Any, value: object) -> contextvars.Context:
    """Return a copy of `context` in which a variable has another value."""
    context = context.copy()
    context.run(variable.set, value)
    return context


def above_level(context: contextvars.Context, level: int) -> contextvars.Context:
    """Return the context for a step that the session loops of `level` are waiting for."""
    return with_value(context, lowest_free_level, max(level + 1, context.get(lowest_free_level, 0)))


def blocking_context() -> contextvars.Context:
    """Return the context for work that will block this thread, and any session loop on it."""
    context, level = contextvars.copy_context(), getattr(_this_thread, "level", None)
    return context if level is None else above_level(context, level)


def forget_async_library(context: contextvars.Context) -> contextvars.Context:
    """Return `context` without the library name that `anyio.run` puts there, for another thread."""
    sniffio = sys.modules.get("sniffio")
    if sniffio and context.get(sniffio.current_async_library_cvar):
        return with_value(context, sniffio.current_async_library_cvar, None)
    return context


def running_loop() -> Loop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def on_loop(loop: Loop, action: Callable[[], object]) -> None:
    """Call `action` on `loop`: at once if it is the running loop, and never if it has closed."""
    if running_loop() is loop:
        action()
    else:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(action)
