"""Count a session's steps, failures and kernel calls, for `Session.stats`.

Any thread may add to the counts. Those that every step or call changes take no lock.
"""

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
    """The statistics of one node, within the result of `Session.stats`."""

    calls: int
    failures: int
    retries: int
    fallbacks: int
    seconds: float


class Stats(TypedDict):
    """The result of `Session.stats`. Later releases may add keys."""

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
    """The running totals of one node.

    Any thread adds to them without a lock, because a call may end in a finalizer. That is safe
    since the interpreter switches threads only at calls and jumps, and `+=` on a field has neither.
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
    """The counts that a cluster's worker has added between two of its reports."""

    events: Counter[str]
    batch_sizes: Counter[int]
    nodes: dict[str, NodeCounts]


class Counters(ForkAware):
    """The running totals of one session."""

    def __init__(self) -> None:
        # Each step advances `begun` on its way in and `ended` on its way out, on any thread. `next`
        # is atomic, so they need no lock.
        self.begun, self.ended = itertools.count(), itertools.count()
        # Any thread may change these three while it holds the lock.
        self.failures: Counter[Code] = Counter()
        self.events: Counter[str] = Counter()
        self.batch_sizes: Counter[int] = Counter()
        # Any thread may add a node, with an atomic `setdefault`.
        self._nodes: dict[str, NodeCounts] = {}
        # These are the totals at the last `take`, which changes them under the lock.
        self._nodes_taken: dict[str, NodeCounts] = {}
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        # Steps that were in flight at a fork will never end in the child.
        self._lost = _reading(self.begun) - _reading(self.ended)

    def in_flight(self) -> int:
        """Return the number of steps in flight, which may include one that has just ended.

        It never misses a step, because `ended` is read first.
        """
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
        """Return the counts that policies and nodes have added since the last call, for `merge`."""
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
        """Add the counts that a cluster's worker has reported."""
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
    """Return the value of a count without advancing it, which only its `repr` allows."""
    return int(repr(count).removeprefix("count(").removesuffix(")"))
