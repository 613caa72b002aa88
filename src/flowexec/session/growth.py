"""Warn of a graph that grows on every run, which leaks memory and makes a new plan each time."""

from __future__ import annotations

from collections import Counter

from flowexec.core.system.source import SourceLine, warn_at
from flowexec.graph.graph import Graph

_SUSPICIOUS_RUNS = 20


class GrowthWatch:
    """A count of the runs that came after new nodes, for each source line that added the last one.

    It counts by line because a notebook's cells also add nodes between runs.
    """

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph._nodes
        self._seen = len(self._nodes)
        self._runs_after: Counter[SourceLine] | None = Counter()

    def note_run(self) -> None:
        if len(self._nodes) == self._seen or self._runs_after is None:
            return
        self._seen, line = len(self._nodes), self._nodes[-1].source
        self._runs_after[line] += 1
        if self._runs_after[line] >= _SUSPICIOUS_RUNS:
            self._runs_after = None
            warn_at(
                line,
                f"the graph grows on every run, at {line}\n"
                "Build the nodes once, before the loop, and feed what changes.",
            )
