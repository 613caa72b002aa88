"""The edges between the boxes of a drawing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from flowexec.display import traits
from flowexec.display.diagram.groups import Part, nodes_in
from flowexec.display.diagram.wiring import Wiring
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

# More edges than this from one box would make a row of labels too wide to read.
_MOST_APART = 3


class Edge(NamedTuple):
    """It carries `tensors`, or with none, is a control input. A result has no `targets`."""

    source: Part
    tensors: tuple[Tensor, ...]
    targets: list[Part]


def find_edges(wiring: Wiring, box_of: Mapping[Node, Part]) -> list[Edge]:
    carried: dict[tuple[Part, Part | None], dict[Tensor, None]] = defaultdict(dict)
    waits: dict[Part, dict[Part, None]] = defaultdict(dict)
    used: set[Node] = set()
    for node, box in box_of.items():
        for source in wiring.sources(node):
            if isinstance(source, Tensor):
                used.add(source.node)
                if (start := box_of.get(source.node, box)) is not box:
                    carried[start, box][source] = None
            elif (start := box_of.get(source, box)) is not box:
                waits[start][box] = None
    for node, box in box_of.items():
        is_hidden_within = node is not box and node.graph is not _outermost_graph(box)
        if node not in used and not is_hidden_within:
            # In a closed box, an unused size is a by-product, as in `batch, _ = fx.shape(x)`.
            results = [x for x in _results(node) if node is box or x._facts.value is None]
            carried[box, None].update(dict.fromkeys(results))
    leaving: dict[Part, list[Edge]] = defaultdict(list)
    for (start, end), tensors in carried.items():
        leaving[start].append(Edge(start, tuple(tensors), [] if end is None else [end]))
    edges = [edge for some in leaving.values() for edge in _few(some) if edge.tensors]
    return edges + [Edge(start, (), list(ends)) for start, ends in waits.items()]


def _outermost_graph(part: Part) -> object:
    """A holder comes after the nodes that it holds."""
    return nodes_in(part)[-1].graph


def _results(node: Node) -> Iterable[Tensor]:
    """Less what a loop only captured."""
    unchanged = traits.passed_on(node) if node.op == "While" else ()
    return (x for x in node.outputs if x.index not in unchanged)


def _few(edges: list[Edge]) -> list[Edge]:
    """Edges of the same tensors share a trunk; if that leaves many, of the same types; or all."""
    edges = _joined(edges, lambda edge: frozenset(edge.tensors))
    if len(edges) > _MOST_APART:
        edges = _joined(edges, lambda edge: frozenset((x.dtype, x.shape) for x in edge.tensors))
    return _joined(edges, lambda edge: None) if len(edges) > _MOST_APART + 1 else edges


def _joined(edges: list[Edge], key: Callable[[Edge], Hashable]) -> list[Edge]:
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
