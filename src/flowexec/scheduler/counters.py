"""What a session counts about its steps. Any thread may add to it."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from typing import Any, NamedTuple, TypedDict

from flowexec.core.errors import Code
from flowexec.core.forks import ForkAware


class NodeStats(TypedDict):
    """What `Session.stats` gives for one node."""

    calls: int
    failures: int
    retries: int
    fallbacks: int
    seconds: float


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
    nodes: dict[str, NodeStats]


_NO_CALLS = NodeStats(calls=0, failures=0, retries=0, fallbacks=0, seconds=0.0)


class Counts(NamedTuple):
    """What a cluster's worker has counted between two of its reports."""

    events: Counter[str]
    batch_sizes: Counter[int]
    nodes: dict[str, dict[str, float]]


class Counters(ForkAware):
    def __init__(self) -> None:
        # Every step moves these two on, since `next` is atomic and takes no lock.
        self.begun, self.ended = itertools.count(), itertools.count()
        self.failures: Counter[Code] = Counter()
        self.events: Counter[str] = Counter()
        self.batch_sizes: Counter[int] = Counter()
        # Calls add to these with no lock, which a finalizer could not take. The interpreter
        # switches threads only at calls and jumps, and `counts[key] += amount` has neither.
        self.nodes: dict[str, NodeStats] = {}
        self._nodes_taken: dict[str, NodeStats] = {}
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

    def of_node(self, name: str) -> NodeStats:
        if (counts := self.nodes.get(name)) is None:
            counts = self.nodes.setdefault(name, _NO_CALLS.copy())
        return counts

    def take(self) -> Counts:
        """Return what policies and nodes have added since the last call, for `merge`."""
        with self._lock:
            now, before = self._copy_of_nodes(), self._nodes_taken
            changed = {name: x for name, x in now.items() if x != before.get(name)}
            nodes = {name: _minus(x, before.get(name, _NO_CALLS)) for name, x in changed.items()}
            counts = Counts(self.events, self.batch_sizes, nodes)
            self.events, self.batch_sizes, self._nodes_taken = Counter(), Counter(), now
        return counts

    def merge(self, counts: Counts) -> None:
        """Add what a cluster's worker has counted."""
        with self._lock:
            self.events.update(counts.events)
            self.batch_sizes.update(counts.batch_sizes)
            for name, added in counts.nodes.items():
                own: Any = self.of_node(name)
                for key, amount in added.items():
                    own[key] += amount

    def _copy_of_nodes(self) -> dict[str, NodeStats]:
        return {name: counts.copy() for name, counts in self.nodes.copy().items()}

    def stats(self, queued: int) -> Stats:
        with self._lock:
            nodes = self._copy_of_nodes()
            return Stats(
                steps=_reading(self.begun) + self.events["refusals"],
                running=max(self.in_flight() - queued, 0),
                queued=queued,
                failures=self.failures.total(),
                failures_by_code={code.name: n for code, n in sorted(self.failures.items())},
                retries=sum(counts["retries"] for counts in nodes.values()),
                fallbacks=sum(counts["fallbacks"] for counts in nodes.values()),
                cache_hits=self.events["cache_hits"],
                batch_sizes=dict(sorted(self.batch_sizes.items())),
                nodes=nodes,
            )


def _minus(now: Any, before: Any) -> dict[str, float]:
    return {key: now[key] - before[key] for key in now}


def _reading(count: itertools.count[int]) -> int:
    """Its text is the only way to read a count without moving it."""
    return int(repr(count).removeprefix("count(").removesuffix(")"))
