"""Wait in ways that are written once, as coroutines, for callers that block or await.

On a `ThreadWaker`, such a coroutine blocks where it would have suspended, so `complete` can run it
to its end with no event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from flowexec.scheduler.wakers import Waker, is_on_asyncio, new_waker

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.005


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as returned:
        return returned.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call awaited an event loop")


async def wait_until(waker: Waker, is_done: Callable[[], bool], until: float | None = None) -> None:
    """Wait until `is_done()` is true, or until the time `until` on `time.monotonic`'s clock.

    Whatever makes `is_done()` true must then wake `waker`.
    """
    while True:
        waker.is_woken = False
        if is_done() or (until is not None and time.monotonic() >= until):
            return
        await waker.wait(until)


async def poll(is_done: Callable[[], bool], seconds: float, is_awaited: bool) -> None:
    """Wait up to `seconds` for a state that nothing signals, by checking at growing intervals."""
    waker, end, pause = new_waker(is_awaited), time.monotonic() + seconds, _FIRST_PAUSE
    try:
        while not is_done() and time.monotonic() < end:
            await wait_until(waker, bool, time.monotonic() + pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
    finally:
        waker.close()


async def poll_shielded(is_done: Callable[[], bool], seconds: float, is_awaited: bool) -> None:
    """Poll as `poll` does, even in a task that has been cancelled."""
    end = time.monotonic() + seconds
    await shielded(lambda: poll(is_done, end - time.monotonic(), is_awaited), is_awaited)


async def shielded(wait: Callable[[], Coroutine[Any, Any, None]], is_awaited: bool) -> None:
    """Await `wait()` to its end, restarting it if it is cancelled. Then raise any cancellation."""
    held = None
    with _shield() if is_awaited else contextlib.nullcontext():
        while True:
            try:
                await wait()
                break
            except asyncio.CancelledError as error:
                held = error
    if held is not None:
        try:
            raise held
        finally:
            del held  # Its traceback holds this frame.


def _shield() -> contextlib.AbstractContextManager[object]:
    """Return a guard against cancel scopes, which would cancel their task again at every wait."""
    if is_on_asyncio() and not _anyio_sees_asyncio():
        return contextlib.nullcontext()  # The task cannot be in a cancel scope.
    import anyio

    return anyio.CancelScope(shield=True)


def _anyio_sees_asyncio() -> bool:
    """Return whether anyio is loaded, and would use its asyncio back end in this asyncio task.

    `anyio.run` names its library in a context variable, which anyio trusts over the running loop. A
    task that Trio's thread has handed to asyncio's loop inherits that name.
    """
    sniffio = sys.modules.get("sniffio")
    name = sniffio and sniffio.current_async_library_cvar.get()
    return "anyio" in sys.modules and name in (None, "asyncio")
