"""This module places points on a line, given least gaps between them and preferred offsets."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

import networkx as nx


class LineSolver:
    """A solver that minimises the weighted sum of the pulls' errors, subject to the gaps.

    That problem is the dual of a minimum-cost flow. The set of optimal solutions is the same
    whichever such flow is found, so the result does not depend on the version of networkx.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._gaps: dict[tuple[int, int], int] = {}
        self._pulls: list[tuple[int, int, int, int]] = []

    def keep_apart(self, before: Hashable, after: Hashable, gap: int) -> None:
        """Require `after` to be at least `gap` beyond `before`."""
        pair = self._number(before), self._number(after)
        self._gaps[pair] = max(gap, self._gaps.get(pair, gap))

    def pull(self, a: Hashable, b: Hashable, weight: int, offset: int = 0) -> None:
        """Ask for `b` to be at `a + offset`. Each unit of error costs `weight`."""
        self._pulls.append((self._number(a), self._number(b), offset, weight))

    def solve(self, origin: Hashable) -> dict[Hashable, tuple[int, int]]:
        """Return each point's least and greatest position in an optimal solution, from `origin`.

        The least positions together form an optimal solution, and so do the greatest.
        """
        arcs: nx.MultiDiGraph[int] = nx.MultiDiGraph()
        for u, v, offset, weight in self._pulls:
            arcs.add_edge(u, v, weight=offset, capacity=weight)
            arcs.add_edge(v, u, weight=-offset, capacity=weight)
        for (before, after), gap in self._gaps.items():
            arcs.add_edge(after, before, weight=-gap)
        _, flow = nx.network_simplex(arcs)
        slack: dict[tuple[int, int], int] = {}
        for u, v, key, arc in arcs.edges(keys=True, data=True):
            cost, carried = arc["weight"], flow[u][v][key]
            if carried != arc.get("capacity"):
                slack[u, v] = min(cost, slack.get((u, v), cost))
            if carried:
                slack[v, u] = min(-cost, slack.get((v, u), -cost))
        start = self._numbers[origin]
        ahead = _distances(start, ((u, v, cost) for (u, v), cost in slack.items()))
        behind = _distances(start, ((v, u, cost) for (u, v), cost in slack.items()))
        return {point: (-int(behind[n]), int(ahead[n])) for point, n in self._numbers.items()}

    def _number(self, point: Hashable) -> int:
        return self._numbers.setdefault(point, len(self._numbers))


def _distances(start: int, arcs: Iterable[tuple[int, int, int]]) -> Mapping[int, float]:
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_weighted_edges_from(arcs)
    return nx.single_source_bellman_ford_path_length(graph, start)
