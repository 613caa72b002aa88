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
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from flowexec.core.forks import ForkAware

lowest_free_level = contextvars.ContextVar("flowexec_lowest_free_level", default=0)
# Of a step that runs in the background: the thread that will block until it ends.
waiting_thread = contextvars.ContextVar[int | None]("flowexec_waiting_thread", default=None)

# A forked child shares its parent's loops' descriptors, so it must never finalize them.
_inherited: list[object] = []


class _LoopThread(threading.Thread):
    def __init__(self, level: int) -> None:
        super().__init__(name="flowexec-loop", daemon=True)
        self.level = level
        self.loop = asyncio.new_event_loop()
        _keep_context_in_executors(self.loop)
        self._stopping = False
        self.start()

    def run(self) -> None:
        # On the way out, the runner cancels the tasks that kernels left behind.
        with asyncio.Runner(loop_factory=lambda: self.loop):
            # Something that a kernel started may stop the loop, or exit; other steps still need it.
            while not self._stopping:
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_forever()

    def stop(self) -> None:
        def leave() -> None:
            self._stopping = True
            self.loop.stop()

        self.loop.call_soon_threadsafe(leave)


def _keep_context_in_executors(loop: asyncio.AbstractEventLoop) -> None:
    """Or a run made through `run_in_executor` would forget which loops are waiting for it."""
    plain = loop.run_in_executor

    def run_in_executor(executor: Executor | None, fn: Callable[..., Any], *args: Any) -> Any:
        if isinstance(executor, ThreadPoolExecutor | None):
            return plain(executor, contextvars.copy_context().run, fn, *args)
        return plain(executor, fn, *args)

    loop.run_in_executor = run_in_executor  # type: ignore[method-assign, assignment]


def mark_blocked_loop(context: contextvars.Context) -> None:
    """Note in a blocking step's context that it holds the loop of this thread, if that is ours."""
    thread = threading.current_thread()
    if isinstance(thread, _LoopThread):
        context.run(lowest_free_level.set, max(thread.level + 1, lowest_free_level.get()))


def forget_async_library(context: contextvars.Context) -> None:
    """`anyio.run` notes its library in the context, which is untrue of any other thread."""
    sniffio = sys.modules.get("sniffio")
    if sniffio and context.get(sniffio.current_async_library_cvar):
        context.run(sniffio.current_async_library_cvar.set, None)


class SessionLoops(ForkAware):
    def __init__(self) -> None:
        self._threads: dict[int, _LoopThread] = {}
        super().__init__()

    def _reset_threads(self) -> None:
        _inherited.extend(self._threads.values())
        self._threads = {}
        self.owned: set[asyncio.AbstractEventLoop] = set()
        self._stopped: list[_LoopThread] = []
        self._lock = threading.Lock()

    def for_blocking_step(self, context: contextvars.Context) -> asyncio.AbstractEventLoop:
        """The loop for the coroutines that will run in `context`, which must not be entered."""
        forget_async_library(context)
        level = context.get(lowest_free_level, 0)
        with self._lock:
            if level not in self._threads:
                self._threads[level] = _LoopThread(level)
                self.owned.add(self._threads[level].loop)
            return self._threads[level].loop

    def stop(self) -> None:
        for level in list(self._threads):
            if thread := self._threads.pop(level, None):
                self._stopped.append(thread)
                thread.stop()

    def leaving_threads(self) -> list[threading.Thread]:
        return [thread for thread in self._stopped if thread.is_alive()]
