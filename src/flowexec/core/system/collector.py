"""Pause the garbage collector, and tell whether it has run."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the cyclic garbage collector off for the length of a block."""
    # Only a thread that found the collector on turns it off. Otherwise a thread could turn it off
    # just after another had turned it back on, and it would stay off.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collections_since_full() -> int:
    """Return a count of the collector's runs that goes back to 0 at each full collection."""
    return gc.get_count()[2]
