"""The ways that a session ends: closed, collected, or left open when the process exits.

Closing refuses new steps, waits for those in flight, cancels the rest and lets them unwind, closes
the kernels, and sees the threads out.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
import weakref
from concurrent import futures

from flowexec.scheduler.closing import CLOSING_GRACE_SECONDS, raise_first_failure, wait_for
from flowexec.scheduler.drivers import GRACE_SECONDS
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.waiting import poll, poll_async, poll_shielded

DRAIN_SECONDS = 5.0

# Each with the process that made it. A forked child leaves its parent's kernels alone.
_runtimes: weakref.WeakKeyDictionary[Runtime, int] = weakref.WeakKeyDictionary()


def close(runtime: Runtime, drain: float) -> None:
    """Raises the first failure of a kernel's `close`."""
    this_thread = threading.get_ident()
    drivers = [step.bell.thread for step in runtime.unfinished_steps()]
    drivers += [bell.thread for bell in list(runtime.awaiting_plans)]
    try:
        if this_thread in drivers or runtime.is_in_kernel():
            _drain_in_background(runtime, drain)  # A step is waiting for this very caller.
        else:
            _refuse_steps(runtime)
            try:
                poll(runtime.is_idle, drain)
            finally:
                runtime.cancel_steps()
                poll(runtime.is_idle, GRACE_SECONDS)
    finally:
        runtime.is_draining = False
        futures.wait(closings := runtime.close_unused(None))
    poll(lambda: not runtime.has_leaving_threads(), GRACE_SECONDS)
    raise_first_failure(closings)


async def aclose(runtime: Runtime, drain: float) -> None:
    """As `close`, awaited."""
    try:
        if runtime.is_in_kernel():
            _drain_in_background(runtime, drain)
        else:
            _refuse_steps(runtime)
            try:
                await poll_async(runtime.is_idle, drain)
            finally:
                runtime.cancel_steps()
                await poll_shielded(runtime.is_idle, GRACE_SECONDS)
    finally:
        runtime.is_draining = False
        await wait_for(closings := runtime.close_unused(asyncio._get_running_loop()))
    await poll_shielded(lambda: not runtime.has_leaving_threads(), GRACE_SECONDS)
    raise_first_failure(closings)


def drain_after(error: BaseException | None) -> float:
    """Return the seconds that steps get when a `with` block is left with `error`."""
    return 0 if isinstance(error, KeyboardInterrupt) else DRAIN_SECONDS


def close_when_abandoned(session: object, runtime: Runtime) -> None:
    _runtimes[runtime] = os.getpid()
    weakref.finalize(session, _abandon, runtime).atexit = False


def _refuse_steps(runtime: Runtime) -> None:
    if not runtime.closed:  # Or kernels may have been closed already.
        runtime.is_draining = True
        runtime.closed = True


def _drain_in_background(runtime: Runtime, drain: float) -> None:
    """The steps close the kernels behind them."""

    def cancel_late_steps() -> None:
        poll(runtime.is_idle, drain)
        runtime.cancel_steps()

    runtime.closed = True
    if drain:
        threading.Thread(target=cancel_late_steps, name="flowexec-drain", daemon=True).start()
    else:
        runtime.cancel_steps()


def _abandon(runtime: Runtime) -> None:
    if not runtime.closed and _runtimes.get(runtime) == os.getpid():
        runtime.closed = True
        runtime.close_in_passing()


@atexit.register
def _close_all() -> None:
    """Busy kernels share one grace in which to end and be closed."""
    runtimes = [runtime for runtime, pid in list(_runtimes.items()) if pid == os.getpid()]
    for runtime in runtimes:
        runtime.closed, runtime.is_draining = True, False
        runtime.cancel_steps()
        runtime.close_in_passing()
    poll(lambda: all(runtime.has_closed_kernels() for runtime in runtimes), CLOSING_GRACE_SECONDS)
