"""The threads that share the large steps of native calls.

A helper waits in native code, spinning, so that a step of a few microseconds is still worth
sharing. It comes back here to sleep soon after the last call has ended.
"""

from __future__ import annotations

import functools

from flowexec.compiler.native.backend import driver
from flowexec.core.forks import ForkAware
from flowexec.core.workers import WorkerPool, thread_budget

THREADS = thread_budget()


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
