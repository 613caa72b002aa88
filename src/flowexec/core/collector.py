"""Holding off the garbage collector, for work that makes many objects and no garbage."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if was_enabled := gc.isenabled():  # Or two threads could leave it off between them.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
