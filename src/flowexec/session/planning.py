"""Make a plan once, however many threads and tasks ask for it at the same time.

The first caller starts the work, and the others wait for it. Unless that caller may block, the work
has a thread of its own, so it goes on if the caller leaves. If it fails, the callers that were
waiting get its error, and the next caller starts again.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from flowexec.core.errors import OpError, ResourceExhaustedError
from flowexec.core.system.forks import ForkAware
from flowexec.core.system.threads import start_thread
from flowexec.scheduler.loops import forget_async_library
from flowexec.scheduler.offloading import WaitingStep, Work
from flowexec.scheduler.runtime import Runtime

T = TypeVar("T")


class Planning(ForkAware, Generic[T]):
    """A runner of one job at a time. A caller that finds a job running takes its result instead."""

    def _reset_threads(self) -> None:
        self.lock = threading.RLock()
        # A caller sets this under the lock, and the thread that does the job clears it.
        self._work: Work | None = None

    async def run(
        self,
        runtime: Runtime,
        job: Callable[[], T],
        deadline: float | None,
        is_awaited: bool,
        prefers_inline: bool = False,
    ) -> T:
        """Return the result of `job`, or of the job that is already running.

        A blocking caller with no deadline does the job on its own thread. With `prefers_inline`, so
        does one with a deadline, even though it may then overrun.
        """
        is_inline = not is_awaited and (prefers_inline or deadline is None)
        begin = functools.partial(self._begin, job, is_inline)
        result: T | None = None
        # The result is None if Ctrl-C stopped the caller that was doing the work.
        while result is None:
            result = await WaitingStep(runtime, begin, deadline, is_awaited).run()
        return result

    def _begin(self, job: Callable[[], T], is_inline: bool, step: WaitingStep) -> Work:
        def run_and_forget() -> T:
            try:
                return job()
            finally:
                self._work = None
                plannings.discard(own)

        plannings = step.runtime.plannings
        own = Work(run_and_forget, "construction", "it was being planned; call warm_up first")
        try:
            with self.lock:
                if (running := self._work) is not None and not running.has_ended:
                    return running
                self._work = own
            if is_inline:
                own.run(is_inline=True)
            else:
                _check_room(step.runtime)
                plannings.add(own)
                context = forget_async_library(step.context).copy()
                start_thread("flowexec-planner", context.run, own.run)
        except OpError as error:
            plannings.discard(own)
            own.refuse(error)
        except BaseException:
            own.end()  # The callers that have joined the work would otherwise wait for ever.
            raise
        return own


def _check_room(runtime: Runtime) -> None:
    """Raise if too many planner threads are still at work for callers that have left."""
    abandoned = sum(not work.wakers for work in runtime.plannings.copy())
    if abandoned >= runtime.workers.ceiling:
        raise ResourceExhaustedError(
            f"{abandoned} plans are still being made for steps that have timed out or been"
            " cancelled; a kernel's __init__ may be stuck"
        )
