"""The threads that share the large steps of native calls.

A helper waits in native code, spinning, so that a step of a few microseconds is still worth
sharing. It comes back here to sleep soon after the last call has ended.
"""

from __future__ import annotations

import functools
import os

from flowexec.compiler.native.backend import driver
from flowexec.core.forks import ForkAware
from flowexec.core.workers import WorkerPool


def _thread_budget() -> int:
    """The cores that the process may use, or fewer if BLAS has been told to use fewer."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    # It may be a list, with a number for each level of nesting.
    told = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(told) or cores) if told.isdecimal() else cores


THREADS = _thread_budget()


class _Team(ForkAware):
    def __init__(self) -> None:
        self._pool = WorkerPool("flowexec-native-helper", 1024)
        self._calls = 0
        super().__init__()

    def _reset_threads(self) -> None:
        if self._calls:
            driver().clear_board()
        # The numbers of the helpers that are awake. Claiming one is an atomic `setdefault`.
        self._awake: dict[int, object] = {}

    def summon(self, helpers: int) -> None:
        """Wake that many, if they are asleep. A call never waits for them to come."""
        self._calls += bool(helpers)
        for number in range(helpers):
            if self._awake.setdefault(number, claim := object()) is claim:
                try:
                    self._pool.submit(functools.partial(self._help, number))
                except RuntimeError:  # No more threads can be started.
                    return

    def _help(self, number: int) -> None:
        calls = -1
        # A call may have counted on this helper while it was waiting for the GIL, to leave.
        while calls != self._calls:
            calls = self._calls
            driver().serve()
        self._awake.pop(number, None)


summon = _Team().summon
