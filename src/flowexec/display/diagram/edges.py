"""This module finds the edges between the boxes of a drawing, and bundles them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

from flowexec.display.structure.parts import Part
from flowexec.graph.tensor import Tensor

# More edges than this from one box would make a row of labels too wide to read.
_MOST_SEPARATE_EDGES = 3


class Edge(NamedTuple):
    """An edge from one box to any number of others.

    A control edge has no `tensors`, and an unused result has no `targets`.
    """

    source: Part
    tensors: tuple[Tensor, ...]
    targets: list[Part]


def find_edges(box_of: Mapping[Part, Part], context: Collection[Part]) -> list[Edge]:
    """Return the edges between the boxes. `box_of` maps each leaf that is drawn to its box.

    The boxes in `context` are shown only as neighbours, so no edge joins two of them.
    """
    carried: dict[tuple[Part, Part | None], dict[Tensor, None]] = defaultdict(dict)
    waits: dict[Part, dict[Part, None]] = defaultdict(dict)
    for leaf, box in box_of.items():
        for source, _, tensor in leaf.sources:
            start = box_of.get(source, box)
            if start is box or (start in context and box in context):
                continue
            if tensor is None:
                waits[start][box] = None
            else:
                carried[start, box][tensor] = None
    for leaf, box in box_of.items():
        if leaf.unused and box not in context:
            carried[box, None].update(dict.fromkeys(box.unused_of(leaf)))
    leaving: dict[Part, list[Edge]] = defaultdict(list)
    for (start, end), tensors in carried.items():
        leaving[start].append(Edge(start, tuple(tensors), [] if end is None else [end]))
    edges = [edge for some in leaving.values() for edge in _bundled(some) if edge.tensors]
    return edges + [Edge(start, (), list(ends)) for start, ends in waits.items()]


def _bundled(edges: list[Edge]) -> list[Edge]:
    """Merge the edges that leave one box until they are few enough to read.

    Edges that carry the same tensors are always merged. If too many remain, so are those of the
    same types, and then all of them.
    """
    edges = _joined(edges, lambda edge: frozenset(edge.tensors))
    if len(edges) > _MOST_SEPARATE_EDGES:
        edges = _joined(edges, lambda edge: frozenset((x.dtype, x.shape) for x in edge.tensors))
    return _joined(edges, lambda edge: None) if len(edges) > _MOST_SEPARATE_EDGES + 1 else edges


def _joined(edges: list[Edge], key: Callable[[Edge], Hashable]) -> list[Edge]:
    """Merge the edges that have equal keys. An unused result is never merged with a used one."""
    alike: dict[Hashable, list[Edge]] = defaultdict(list)
    for edge in edges:
        alike[key(edge), bool(edge.targets)].append(edge)
    return [
        Edge(
            some[0].source,
            tuple(dict.fromkeys(x for edge in some for x in edge.tensors)),
            list(dict.fromkeys(box for edge in some for box in edge.targets)),
        )
        for some in alike.values()
    ]
