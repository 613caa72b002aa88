"""Show a line on the terminal that says what a long job is doing.

The line appears on stderr only if that is a terminal and the job has lasted a second. It is erased
when the job ends. A thread of its own redraws it, so its clock runs during one long call too.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from flowexec.core.errors import ResourceExhaustedError
from flowexec.core.system.threads import start_thread

DELAY_SECONDS = 1.0
_REDRAW_SECONDS = 0.2

# What the job of this thread or task has done so far, by unit, if that job is being shown.
_counts: ContextVar[dict[str, int] | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def shown(job: str) -> Iterator[None]:
    """Show `job` while the block runs. A job within another counts towards the outer one."""
    if _counts.get() is not None or not _stderr_is_a_terminal():
        yield
        return
    counts: dict[str, int] = {}
    has_ended, is_erased = threading.Event(), threading.Event()

    def draw_and_erase() -> None:
        try:
            _draw(job, counts, has_ended)
        finally:
            is_erased.set()

    try:
        start_thread("flowexec-progress", draw_and_erase)
    except ResourceExhaustedError:  # The job matters more than its line.
        is_erased.set()
    token = _counts.set(counts)
    try:
        yield
    finally:
        _counts.reset(token)
        has_ended.set()
        # The line should be gone before the caller prints, but a terminal can be paused.
        is_erased.wait(1)


def count(unit: str) -> None:
    """Note that the current job has done one more of `unit`, such as "nodes"."""
    if (counts := _counts.get()) is not None:
        counts[unit] = counts.get(unit, 0) + 1


def _stderr_is_a_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is None, a logger's adapter, or closed.
        return False


def _draw(job: str, counts: dict[str, int], has_ended: threading.Event) -> None:
    started = time.monotonic()
    if has_ended.wait(DELAY_SECONDS):
        return
    from tqdm import tqdm

    class Line(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # tqdm's own thread would outlive the job.

    with Line(desc=job, bar_format="{desc}", leave=False, dynamic_ncols=True) as line:
        while not has_ended.is_set():
            done = [f"{unit}: {number:,}" for unit, number in counts.copy().items()]
            seconds = f"{time.monotonic() - started:.0f} s"
            line.set_description_str(f"{job} ({', '.join([*done, seconds])})")
            has_ended.wait(_REDRAW_SECONDS)
