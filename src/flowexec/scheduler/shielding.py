"""Waiting for clean-up in a task that may already be cancelled."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable


async def wait_shielded(wait: Callable[[], Awaitable[object]], is_done: Callable[[], bool]) -> None:
    """Await `wait()` until `is_done()`. A cancellation that comes meanwhile is raised after."""
    held = None
    # An anyio scope cancels its task again on every turn of the loop, unless it is shielded.
    anyio = sys.modules.get("anyio")
    with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
        while not is_done():
            try:
                await wait()
            except asyncio.CancelledError as error:
                held = error
    if held is not None:
        raise held
