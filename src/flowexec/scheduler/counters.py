"""What a session counts about its steps. Any thread may add to it."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from typing import TypedDict

from flowexec.core.errors import Code
from flowexec.core.forks import ForkAware


class Stats(TypedDict):
    """What `Session.stats` gives. Later releases may add keys."""

    steps: int
    running: int
    queued: int
    failures: int
    failures_by_code: dict[str, int]
    retries: int
    fallbacks: int
    cache_hits: int
    batch_sizes: dict[int, int]


class Counters(ForkAware):
    def __init__(self) -> None:
        # Every step moves these two on, since `next` is atomic and takes no lock.
        self.begun, self.ended = itertools.count(), itertools.count()
        self.failures: Counter[Code] = Counter()
        self.events: Counter[str] = Counter()
        self.batch_sizes: Counter[int] = Counter()
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        # Those that were in flight at a fork, and will never end in the child.
        self._lost = _reading(self.begun) - _reading(self.ended)

    def in_flight(self) -> int:
        """It may count a step that has just ended, but misses none."""
        ended = _reading(self.ended)
        return max(_reading(self.begun) - ended - self._lost, 0)

    def add_failure(self, code: Code) -> None:
        with self._lock:
            self.failures[code] += 1

    def add(self, event: str) -> None:
        with self._lock:
            self.events[event] += 1

    def add_batch(self, rows: int) -> None:
        with self._lock:
            self.batch_sizes[rows] += 1

    def stats(self, queued: int) -> Stats:
        with self._lock:
            return Stats(
                steps=_reading(self.begun) + self.events["refusals"],
                running=max(self.in_flight() - queued, 0),
                queued=queued,
                failures=self.failures.total(),
                failures_by_code={code.name: n for code, n in sorted(self.failures.items())},
                retries=self.events["retries"],
                fallbacks=self.events["fallbacks"],
                cache_hits=self.events["cache_hits"],
                batch_sizes=dict(sorted(self.batch_sizes.items())),
            )


def _reading(count: itertools.count[int]) -> int:
    """Its text is the only way to read a count without moving it."""
    return int(repr(count).removeprefix("count(").removesuffix(")"))
