"""Grouping the children of a crowded scope, where the user's own scopes do not.

The first way that gives a readable picture wins: by the stem of their names (`block_3_*`), by
gathering those that stand side by side, or by cutting the flow where the fewest wires cross.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

import networkx as nx

from flowexec.core.registry import BUILTIN_PREFIX
from flowexec.display.diagram.groups import SMALL, Group, Part, nodes_in
from flowexec.display.diagram.wiring import Wiring, maker
from flowexec.display.layout.layers import knots, without_cycles
from flowexec.graph.node import Node

_BROADEST = 12  # boxes and wires, side by side
_SIDE_BY_SIDE = 5
_STRETCHES = 12, 6, 3
_STEM = re.compile(r"\D+\d+[_.]")


class Flow:
    """Some parts, in levels from their sources to their sinks."""

    def __init__(self, parts: Sequence[Part], wiring: Wiring) -> None:
        self.parts = list(parts)
        self.links = _links(parts, wiring)
        flow: nx.DiGraph[int] = nx.DiGraph()
        flow.add_nodes_from(range(len(parts)))
        flow.add_edges_from(without_cycles(self.links))
        generations = list(nx.topological_generations(flow))
        level = {index: depth for depth, found in enumerate(generations) for index in found}
        for index in generations[0] if parts else ():  # A source belongs next to its first use.
            level[index] = min((level[other] for other in flow[index]), default=1) - 1
        self.levels: list[list[Part]] = [[] for _ in generations]
        changes = [0] * len(generations)
        for index, part in enumerate(parts):
            self.levels[level[index]].append(part)
            changes[level[index]] += 1
            changes[max(map(level.__getitem__, flow[index]), default=level[index])] -= 1
        # For each level, how many parts in it or above it are used below it.
        self.cuts = list(itertools.accumulate(changes))

    def is_readable(self, most_parts: int) -> bool:
        breadth = max([*self.cuts, *map(len, self.levels)], default=0)
        is_sparse = len(self.links) <= 2 * len(self.parts) + 12
        return len(self.parts) <= most_parts and breadth <= _BROADEST and is_sparse


def bundled(group: Group, flow: Flow, wiring: Wiring) -> list[Part]:
    """The group's children, whose flow is given, as few enough parts to read."""
    if group.is_small or flow.is_readable(SMALL):
        return group.children
    if len(flow.levels) == 1:
        size = -(-len(group.children) // _SIDE_BY_SIDE)
        starts = range(0, len(group.children), size)
        return [_bundle(group, group.children[start : start + size]) for start in starts]
    for parts in _by_stem(group, wiring), _by_level(group, flow.levels):
        if 1 < len(parts) <= SMALL and Flow(parts, wiring).is_readable(SMALL):
            return parts
    for count in _STRETCHES:
        parts = _by_stretch(group, flow, count)
        if Flow(parts, wiring).is_readable(SMALL):
            break
    return parts


def _links(parts: Sequence[Part], wiring: Wiring) -> set[tuple[int, int]]:
    """The places in `parts` of each two that a wire joins."""
    number = {node: index for index, part in enumerate(parts) for node in nodes_in(part)}
    return {
        (start, end)
        for node, end in number.items()
        for source in wiring.sources(node)
        if (start := number.get(maker(source), end)) != end
    }


def _by_stem(group: Group, wiring: Wiring) -> list[Part]:
    stems: dict[str | Part, list[Part]] = defaultdict(list)
    for child in group.children:
        name = child.name.removeprefix(group.prefix)
        op = child.op.removeprefix(BUILTIN_PREFIX) if isinstance(child, Node) else None
        is_made_up = op is not None and name.startswith(f"{op}_")  # `AddV2_7`
        match = _STEM.match(name.partition("/")[0])
        stems[match[0] if match and not is_made_up else child].append(child)
    bundles = [_bundle(group, parts, f"{group.prefix}{stem}*") for stem, parts in stems.items()]
    # A bundle that the flow leaves and comes back to would show a cycle that is not there.
    tangled = {index for knot in knots(_links(bundles, wiring)) if len(knot) > 1 for index in knot}
    return [
        part
        for index, parts in enumerate(stems.values())
        for part in (parts if index in tangled else [bundles[index]])
    ]


def _by_level(group: Group, levels: list[list[Part]]) -> list[Part]:
    return [
        part
        for level in levels
        for part in (level if len(level) <= _SIDE_BY_SIDE else [_bundle(group, level)])
    ]


def _by_stretch(group: Group, flow: Flow, count: int) -> list[Part]:
    """The first and last levels stay in view, as they hold the inputs and the results."""
    inner = len(flow.levels) - 2
    count = min(count, inner)
    starts = [1]
    for index in range(1, count):
        ideal, leeway = 1 + index * inner // count, inner // (2 * count)
        near = range(max(ideal - leeway, starts[-1] + 1), ideal + leeway + 1)
        starts.append(min((flow.cuts[at - 1], abs(at - ideal), at) for at in near)[-1])
    stretches = [
        _bundle(group, [part for level in flow.levels[start:stop] for part in level])
        for start, stop in itertools.pairwise([*starts, inner + 1])
        if start < stop
    ]
    return [*_by_level(group, flow.levels[:1]), *stretches, *_by_level(group, flow.levels[-1:])]


def _bundle(group: Group, parts: list[Part], name: str | None = None) -> Part:
    if len(parts) == 1:
        return parts[0]
    name = name or f"{parts[0].name}..{parts[-1].name.removeprefix(group.prefix)}"
    return Group("bundle", name, group.prefix, parts)
