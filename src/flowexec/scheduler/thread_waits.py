"""Find out from their stacks which threads are waiting for which.

A nested run normally knows its kernel from its context variables, but a plain thread does not
inherit those. Once a run on such a thread has had to wait, it is traced back through the standard
library's waits. These are the waits for a `ThreadPoolExecutor` (directly or through
`run_in_executor`), for a `multiprocessing` `ThreadPool`, and for a thread.
"""

from __future__ import annotations

import asyncio
import contextvars
import gc
import inspect
import itertools
import sys
import threading
from collections.abc import Iterator
from concurrent import futures
from types import FrameType
from typing import Any

from flowexec.core.ops.context import running_call

# These functions wait. Each has the name of the parameter that says what it waits for.
_WAITS = {
    ("concurrent.futures._base", "Future.result"): "self",
    ("concurrent.futures._base", "Future.exception"): "self",
    ("concurrent.futures._base", "wait"): "fs",
    ("concurrent.futures._base", "as_completed"): "fs",
    ("multiprocessing.pool", "ApplyResult.wait"): "self",
    ("multiprocessing.pool", "IMapIterator.next"): "self",
    ("threading", "Thread.join"): "self",
}
# Such a function is at most this far from the top of a blocked thread's stack.
_WAIT_DEPTH = 4


class ThreadWaits:
    """A snapshot of the stacks of all threads, and of what each is waiting for."""

    def __init__(self) -> None:
        self._frames = sys._current_frames()
        # The two innermost frames of this thread hold this very object, and would form a cycle.
        self._frames[threading.get_ident()] = sys._getframe(2)
        # This has the waiting thread for each future, pool job or thread ident.
        self._waiters: dict[object, int] = {}
        for ident, top in self._frames.items():
            for frame in itertools.islice(_stack(top), _WAIT_DEPTH):
                if name := _WAITS.get((_module(frame), frame.f_code.co_qualname)):
                    self._waiters.update(dict.fromkeys(_awaited(frame.f_locals.get(name)), ident))

    def trace(self, ident: int) -> tuple[list[int], Any]:
        """Return the chain of threads that wait for `ident`, and any kernel call at its end."""
        chain = [ident]
        while True:
            future = self._future_of(chain[-1])
            waiter = self._waiters.get(future) or self._waiters.get(chain[-1])
            if waiter is None or waiter in chain:
                return chain[1:], _call_that_awaits(future)
            chain.append(waiter)
            if (call := self._call_on(waiter)) is not None:
                return chain[1:], call

    def is_blocked(self, ident: int) -> bool:
        """Return whether a thread is waiting in `threading`, as it also does for a `queue`."""
        top = self._frames.get(ident)
        return top is not None and _module(top) == "threading"

    def _future_of(self, ident: int) -> object:
        """Return the future, or the key of the job, that a pool's thread is working on."""
        for frame in _stack(self._frames.get(ident)):
            if (_module(frame), frame.f_code.co_name) == ("multiprocessing.pool", "worker"):
                return "job", frame.f_locals.get("job")
        items = self._objects_on(ident, "concurrent.futures.thread")
        return next((item.future for item in items if hasattr(item, "future")), None)

    def _call_on(self, ident: int) -> object:
        """Return the innermost kernel call that a thread is running, or None."""
        objects = self._objects_on(ident, "flowexec.scheduler.calls.")
        return next((call for call in objects if hasattr(call, "kernel")), None)

    def _objects_on(self, ident: int, package: str) -> Iterator[Any]:
        """Yield `self` from each of a thread's stack frames in a package, innermost first."""
        for frame in _stack(self._frames.get(ident)):
            if _module(frame).startswith(package):
                yield frame.f_locals.get("self")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _awaited(thing: object) -> list[object]:
    """Return the keys in `ThreadWaits._waiters` for the argument of a waiting function."""
    if isinstance(thing, threading.Thread):
        return [thing.ident]
    if isinstance(thing, futures.Future):
        return [thing]
    return [*thing] if isinstance(thing, set) else [("job", getattr(thing, "_job", -1))]


def _call_that_awaits(future: object) -> object:
    """Return the kernel call that awaits an executor's future through `run_in_executor`, or None.

    The asyncio future that wraps it keeps the context of the awaiting task.
    """
    for callback in filter(inspect.isfunction, list(getattr(future, "_done_callbacks", ()))):
        captured = inspect.getclosurevars(callback).nonlocals
        for wrapper in filter(asyncio.isfuture, captured.values()):
            for held in gc.get_referents(wrapper):
                if isinstance(held, contextvars.Context) and (call := held.get(running_call)):
                    return call
    return None
