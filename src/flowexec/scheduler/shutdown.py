"""End a session, whether it is closed, collected, or still open when the process exits.

Policy. `close` does these in order:

1. refuse new steps;
2. *drain*, which is to wait for the steps in flight;
3. cancel the steps that remain, and let them unwind;
4. close the kernels;
5. wait for the session's threads to exit.

State. Only this module sets a runtime's `closed` and `is_draining`. It polls for the ends of steps,
so that a step need not signal its end.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref

from flowexec.core.errors import OpError
from flowexec.core.system.threads import start_thread
from flowexec.scheduler.closing import CLOSING_GRACE_SECONDS, raise_first_failure, wait_for
from flowexec.scheduler.lifecycle import GRACE_SECONDS
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.stalls import end_stranded
from flowexec.scheduler.waiting import complete, poll, poll_shielded
from flowexec.scheduler.wakers import new_waker

DRAIN_SECONDS = 5.0

# Each runtime has the id of the process that made it, since a forked child must leave its parent's
# kernels alone.
_runtimes: weakref.WeakKeyDictionary[Runtime, int] = weakref.WeakKeyDictionary()


async def close(runtime: Runtime, drain: float, is_awaited: bool) -> None:
    """Close the runtime, and raise the first failure of a kernel's `close`."""
    end_stranded(runtime)
    drivers = [] if is_awaited else [step.waker.thread for step in runtime.unfinished_steps()]
    try:
        if threading.get_ident() in drivers or runtime.is_in_kernel():
            # A step is waiting for this very caller, so the caller cannot wait for the step.
            _drain_in_background(runtime, drain)
        else:
            _refuse_steps(runtime)
            try:
                await poll(runtime.is_idle, drain, is_awaited)
            finally:
                runtime.cancel_steps()
                await poll_shielded(runtime.is_idle, GRACE_SECONDS, is_awaited)
    finally:
        runtime.is_draining = False
        await wait_for(closings := runtime.close_unused(new_waker(is_awaited).loop), is_awaited)
    await poll_shielded(lambda: not runtime.has_exiting_threads(), GRACE_SECONDS, is_awaited)
    raise_first_failure(closings)


def drain_after(error: BaseException | None) -> float:
    """Return how many seconds to drain for, when a `with` block is left with `error`."""
    return 0 if isinstance(error, KeyboardInterrupt) else DRAIN_SECONDS


def close_when_abandoned(session: object, runtime: Runtime) -> None:
    """Arrange to close the runtime when `session` is collected, or when the process exits."""
    _runtimes[runtime] = os.getpid()
    weakref.finalize(session, _abandon, runtime).atexit = False


def _refuse_steps(runtime: Runtime) -> None:
    if not runtime.closed:  # After an earlier `close`, some kernels may be closed already.
        runtime.is_draining = True
        runtime.closed = True


def _drain_in_background(runtime: Runtime, drain: float) -> None:
    """Close without waiting. A thread times the drain, and steps close kernels as they leave."""

    def cancel_late_steps() -> None:
        complete(poll(runtime.is_idle, drain, is_awaited=False))
        runtime.cancel_steps()

    runtime.closed = True
    if drain:
        with contextlib.suppress(OpError):  # With no thread to keep the time, there is no drain.
            start_thread("flowexec-drain", cancel_late_steps)
            return
    runtime.cancel_steps()


def _abandon(runtime: Runtime) -> None:
    if not runtime.closed and _runtimes.get(runtime) == os.getpid():
        runtime.closed = True
        runtime.close_unused_and_log()


@atexit.register
def _close_all() -> None:
    """Close every runtime at exit. All the busy kernels share one grace period in which to end."""
    runtimes = [runtime for runtime, pid in list(_runtimes.items()) if pid == os.getpid()]
    for runtime in runtimes:
        end_stranded(runtime)
        runtime.closed, runtime.is_draining = True, False
        runtime.cancel_steps()
        runtime.close_unused_and_log()

    def have_closed() -> bool:
        return all(runtime.has_closed_kernels() for runtime in runtimes)

    complete(poll(have_closed, CLOSING_GRACE_SECONDS, is_awaited=False))
