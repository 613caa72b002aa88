"""Waiting for clean-up: on a thread, on asyncio or on Trio, and in a task that is cancelled.

Closing polls, so that a step need not tell anyone when it ends.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.005


def running_trio() -> Any:
    """The module `trio` if the caller is one of its tasks, and otherwise None."""
    trio = sys.modules.get("trio")
    if trio is None or asyncio._get_running_loop() is not None:
        return None
    try:
        trio.lowlevel.current_task()
    except RuntimeError:
        return None
    return trio


async def wait_shielded(wait: Callable[[], Awaitable[object]], is_done: Callable[[], bool]) -> None:
    """Await `wait()` until `is_done()`. A cancellation that comes meanwhile is raised after."""
    held = None
    # A cancel scope cancels its task again at every wait, unless it is shielded.
    scopes = running_trio() or sys.modules.get("anyio")
    with scopes.CancelScope(shield=True) if scopes else contextlib.nullcontext():
        while not is_done():
            try:
                await wait()
            except asyncio.CancelledError as error:
                held = error
    if held is not None:
        raise held


def poll(is_done: Callable[[], bool], seconds: float) -> None:
    for pause in _pauses(is_done, seconds):
        time.sleep(pause)


async def poll_async(is_done: Callable[[], bool], seconds: float) -> None:
    for pause in _pauses(is_done, seconds):
        await (running_trio() or asyncio).sleep(pause)


async def poll_shielded(is_done: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    await wait_shielded(
        lambda: poll_async(is_done, end - time.monotonic()),
        lambda: is_done() or time.monotonic() >= end,
    )


def _pauses(is_done: Callable[[], bool], seconds: float) -> Iterator[float]:
    end, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while not is_done() and time.monotonic() < end:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)
