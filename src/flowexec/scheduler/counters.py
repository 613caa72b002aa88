"""What a session counts about its steps. Any thread may add to it."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import threading
from collections import Counter
from typing import NamedTuple, TypedDict, cast

from flowexec.core.errors import Code
from flowexec.core.system.forks import ForkAware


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


@dataclasses.dataclass(slots=True)
class NodeCounts:
    """Calls add to these with no lock, which a finalizer could not take.

    That is safe as the interpreter switches threads only at calls and jumps, and `+=` has neither.
    """

    calls: int = 0
    failures: int = 0
    retries: int = 0
    fallbacks: int = 0
    seconds: float = 0.0

    def add(self, other: NodeCounts, times: int = 1) -> None:
        self.calls += times * other.calls
        self.failures += times * other.failures
        self.retries += times * other.retries
        self.fallbacks += times * other.fallbacks
        self.seconds += times * other.seconds


class Counts(NamedTuple):
    """What a cluster's worker has counted between two of its reports."""

    events: Counter[str]
    batch_sizes: Counter[int]
    nodes: dict[str, NodeCounts]


class Counters(ForkAware):
    def __init__(self) -> None:
        # Every step moves these two on, since `next` is atomic and takes no lock.
        self.begun, self.ended = itertools.count(), itertools.count()
        self.failures: Counter[Code] = Counter()
        self.events: Counter[str] = Counter()
        self.batch_sizes: Counter[int] = Counter()
        self._nodes: dict[str, NodeCounts] = {}
        self._nodes_taken: dict[str, NodeCounts] = {}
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

    def add(self, event: str, count: int = 1) -> None:
        with self._lock:
            self.events[event] += count

    def add_batch(self, rows: int) -> None:
        with self._lock:
            self.batch_sizes[rows] += 1

    def of_node(self, name: str) -> NodeCounts:
        return self._nodes.get(name) or self._nodes.setdefault(name, NodeCounts())

    def take(self) -> Counts:
        """Return what policies and nodes have added since the last call, for `merge`."""
        with self._lock:
            added = {}
            for name, now in self._copy_of_nodes().items():
                if now != (before := self._nodes_taken.get(name, NodeCounts())):
                    self._nodes_taken[name], added[name] = now, copy.copy(now)
                    added[name].add(before, -1)
            counts = Counts(self.events, self.batch_sizes, added)
            self.events, self.batch_sizes = Counter(), Counter()
        return counts

    def merge(self, counts: Counts) -> None:
        """Add what a cluster's worker has counted."""
        with self._lock:
            self.events.update(counts.events)
            self.batch_sizes.update(counts.batch_sizes)
            for name, added in counts.nodes.items():
                self.of_node(name).add(added)

    def _copy_of_nodes(self) -> dict[str, NodeCounts]:
        return {name: copy.copy(counts) for name, counts in self._nodes.copy().items()}

    def stats(self, queued: int, stranded: int) -> Stats:
        with self._lock:
            nodes = self._copy_of_nodes()
            return Stats(
                steps=_reading(self.begun) + self.events["refusals"],
                running=max(self.in_flight() - queued - stranded, 0),
                queued=queued,
                failures=self.failures.total(),
                failures_by_code={code.name: n for code, n in sorted(self.failures.items())},
                retries=sum(counts.retries for counts in nodes.values()),
                fallbacks=sum(counts.fallbacks for counts in nodes.values()),
                cache_hits=self.events["cache_hits"],
                batch_sizes=dict(sorted(self.batch_sizes.items())),
                nodes={name: cast(NodeStats, dataclasses.asdict(x)) for name, x in nodes.items()},
            )


def _reading(count: itertools.count[int]) -> int:
    """Its text is the only way to read a count without moving it."""
    return int(repr(count).removeprefix("count(").removesuffix(")"))
