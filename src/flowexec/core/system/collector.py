"""The garbage collector: holding it off, and telling whether it has run."""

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


def collections_since_full() -> int:
    """Return a count of the collector's runs that goes back to 0 at each full collection."""
    return gc.get_count()[2]
