"""Manage the helper threads that share large launches, and choose how many tasks a launch has.

A helper spins in machine code while it waits, so that even a launch of a few microseconds is worth
sharing. It returns to Python to sleep soon after the last call has ended.
"""

from __future__ import annotations

import functools
import threading
from array import array

from flowexec.backends.cpu import machine
from flowexec.backends.cpu.kernels import runtime
from flowexec.backends.cpu.records import MAX_THREADS
from flowexec.core.ops.lowering.integers import Int, ceiling, less, maximum, minimum, select, sqrt
from flowexec.core.system.cores import BUSY, limit_blas, pools_budget
from flowexec.core.system.forks import ForkAware
from flowexec.core.system.workers import Job, WorkerPool

THREADS = min(pools_budget(), MAX_THREADS)
limit_blas()

# Times are rough nanoseconds on one core. They decide who does the work, and never its result.
_WORTH_A_HELPER = 8_000
_SHORTEST_TASK = 3_000
_TASKS_PER_THREAD = 8


def helpers_for(time: Int) -> Int:
    """Return how many helper threads a launch of `time` nanoseconds should use."""
    return minimum(THREADS - 1, sqrt(time // _WORTH_A_HELPER))


def tasks_for(time: Int) -> Int:
    """Return a task count with several for each thread, so that a late thread matters little."""
    helpers = helpers_for(time)
    wanted = minimum(_TASKS_PER_THREAD * (helpers + 1), time // _SHORTEST_TASK)
    return select(less(0, helpers), maximum(wanted, 1), 1)


def share_of(count: Int, tasks: Int) -> Int:
    """Return how many of `count` items each task takes, to make about `tasks` tasks."""
    return maximum(ceiling(count, tasks), 1)


class _Helpers(ForkAware):
    """The process's helper threads, and the count of the cores that compiled calls are using."""

    def __init__(self) -> None:
        self._pool = WorkerPool("flowexec-compute", 1024, needs_os_thread=True)
        self._calls = 0
        super().__init__()

    def _reset_threads(self) -> None:
        if self._calls:
            runtime().reset_pool()
        # The keys are the numbers of the helpers that are awake. `setdefault` claims one
        # atomically.
        self._awake: dict[int, object] = {}
        # This maps the thread of each long call to how many threads it uses, itself included.
        self._callers: dict[int, int] = {}
        BUSY.compiled = 0

    def execute(self, frame: array[int]) -> int:
        """Run a long call up to its next stop, with helpers unless all the cores are in use.

        A helper with no core of its own would only make the call wait for it.
        """
        caller = threading.get_ident()
        try:
            self._callers[caller] = 1
            spare = max(THREADS - len(self._callers) - BUSY.plugins, 0)
            frame[machine.MAY_SHARE] = spare > 0
            helpers = min(frame[machine.HELPERS], spare)
            self._callers[caller] = 1 + helpers
            self._publish_count()
            self.wake(helpers)
            status: int = runtime().execute(frame.buffer_info()[0])
            return status
        finally:
            self._callers.pop(caller, None)
            self._publish_count()

    def _publish_count(self) -> None:
        # Another thread may write meanwhile, so each one checks again after its own write.
        while BUSY.compiled != (count := sum(self._callers.copy().values())):
            BUSY.compiled = count

    def wake(self, helpers: int) -> None:
        """Wake the first `helpers` threads if they are asleep, without waiting for them."""
        self._calls += helpers > 0
        for number in range(helpers):
            if self._awake.setdefault(number, claim := object()) is claim:
                # If no thread can be started, the call does without, and a later one tries again.
                give_up = functools.partial(self._awake.pop, number)
                self._pool.submit(Job(functools.partial(self._help, number), give_up))

    def _help(self, number: int) -> None:
        calls = -1
        # A new call may have found this helper awake while it waited for the GIL on its way out.
        while calls != self._calls:
            calls = self._calls
            runtime().serve(number + 1)
        self._awake.pop(number, None)


_helpers = _Helpers()
wake_helpers, execute_with_helpers = _helpers.wake, _helpers.execute
