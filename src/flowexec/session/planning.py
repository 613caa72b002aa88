"""Making a plan once, however many threads and tasks need it first.

The first caller starts the work, and the others wait for it. The work has a thread of its own
unless its caller may do it inline, so it goes on when any caller leaves. If it
fails, those who were waiting get its error, and the next caller starts again.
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
    """Runs one job at a time. A caller that finds one running takes its result, and runs none."""

    def _reset_threads(self) -> None:
        self.lock = threading.RLock()
        self._work: Work | None = None

    async def run(
        self,
        runtime: Runtime,
        job: Callable[[], T],
        deadline: float | None,
        is_awaited: bool,
        prefers_inline: bool = False,
    ) -> T:
        """Return the job's result. If it `prefers_inline`, a blocking caller does it even if late."""
        is_inline = not is_awaited and (prefers_inline or deadline is None)
        begin = functools.partial(self._begin, job, is_inline)
        result: T | None = None
        while result is None:  # Ctrl-C has stopped the caller who was doing the work.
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
            own.end()  # Or those who have joined it would wait for ever.
            raise
        return own


def _check_room(runtime: Runtime) -> None:
    """Hold the planners that no one waits for to the same ceiling as abandoned calls."""
    abandoned = sum(not work.wakers for work in runtime.plannings.copy())
    if abandoned >= runtime.workers.ceiling:
        raise ResourceExhaustedError(
            f"{abandoned} plans are still being made for steps that have timed out or been"
            " cancelled; a kernel's __init__ may be stuck"
        )
