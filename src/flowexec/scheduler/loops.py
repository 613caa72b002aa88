"""The event loops on which a session runs the coroutines of blocking steps.

Ordinarily there is one. A kernel on it that makes a blocking run of its own holds that loop, so
the nested step needs another. Loops therefore have levels, in all sessions alike: a step only
ever waits for a loop above those that are waiting for it, and no cycle can form.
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

lowest_free_level = contextvars.ContextVar("flowexec_lowest_free_level", default=0)
# Of a step that runs in the background: the thread that will block until it ends.
waiting_thread = contextvars.ContextVar[int | None]("flowexec_waiting_thread", default=None)
# Of a step on a plain thread: the threads that have been seen to wait for that one.
blocked_threads = contextvars.ContextVar[frozenset[int]](
    "flowexec_blocked_threads", default=frozenset()
)

# The level of each loop of any session, by its thread.
levels_by_thread: dict[int, int] = {}
_this_thread = threading.local()
# A forked child shares its parent's loops' descriptors, so it must never finalize them.
_inherited: list[object] = []


class SessionLoop:
    """An event loop and its thread."""

    def __init__(self, level: int) -> None:
        self.level = level
        self.started_under_gevent = is_patched_by_gevent()
        # Whether it is starting kernels, outside any task.
        self._is_starting_calls = False
        self.ident: int | None = None
        self._is_stop_requested = self._stopping = False
        made: Inbox[Loop | Exception] = new_inbox()
        self.thread = start_thread("flowexec-loop", self._run, made, needs_os_thread=True)
        if isinstance(loop := made.get(), Exception):
            raise ResourceExhaustedError(f"cannot make an event loop: {loop}")
        self.loop = loop

    def start_soon(self, start: Callable[[], object]) -> None:
        """Have it call `start`, which starts kernels."""
        self.loop.call_soon_threadsafe(self._start, start)

    def _start(self, start: Callable[[], object]) -> None:
        self._is_starting_calls = True
        try:
            start()
        finally:
            self._is_starting_calls = False

    def is_in_a_kernel(self) -> bool:
        """Return whether it may be running a kernel's code at this moment."""
        return self._is_starting_calls or asyncio.current_task(self.loop) is not None

    def stop(self) -> None:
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
            self.loop = asyncio.new_event_loop()  # Under gevent, its sockets belong to a thread.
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
                # What a kernel started may stop the loop, or exit; other steps still need it.
                while not self._stopping:
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):
                        self.loop.run_forever()
        finally:
            levels_by_thread.pop(ident, None)


def _keep_context_in_executors(loop: Loop) -> None:
    """Or a run made through `run_in_executor` would forget which loops are waiting for it."""
    plain = loop.run_in_executor

    def run_in_executor(executor: Executor | None, fn: Callable[..., Any], *args: Any) -> Any:
        if isinstance(executor, ThreadPoolExecutor | None):
            if executor is None and is_patched_by_gevent():
                executor = GreenletExecutor()
            return plain(executor, contextvars.copy_context().run, fn, *args)
        return plain(executor, fn, *args)

    loop.run_in_executor = run_in_executor  # type: ignore[method-assign, assignment]


class SessionLoops(ForkAware):
    def __init__(self) -> None:
        self.by_loop: dict[Loop, SessionLoop] = {}
        super().__init__()
        self.note_home()

    def _reset_threads(self) -> None:
        _inherited.extend(self.by_loop.values())
        for inherited in self.by_loop.values():
            levels_by_thread.pop(inherited.ident or 0, None)
        self.by_loop = {}
        self.by_level: dict[int, SessionLoop] = {}
        # The users' loops on which the session was made or entered.
        self.homes: weakref.WeakSet[Loop] = weakref.WeakSet()

    def note_home(self) -> None:
        """Have the running loop, if any, run the calls that the steps awaited on it share."""
        if (loop := running_loop()) is not None:
            self.homes.add(loop)

    def at_level(self, level: int) -> Loop:
        """Return the loop of a level. Raises an `OpError` if it is new, and cannot be started."""
        found = self.by_level.get(level)
        if found is not None and not found.started_under_gevent and is_patched_by_gevent():
            # It would never yield to the greenlets that its executor's threads have become.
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
    """Return the context for work that this thread will block on, with any loop that it runs."""
    context, level = contextvars.copy_context(), getattr(_this_thread, "level", None)
    return context if level is None else above_level(context, level)


def forget_async_library(context: contextvars.Context) -> contextvars.Context:
    """Return the context for another thread, without the library that `anyio.run` notes in it."""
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
    """Call `action` on `loop`: now if that is this thread's, and never if it has closed."""
    if running_loop() is loop:
        action()
    else:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(action)
