"""Going through a graph and its subgraphs."""

from __future__ import annotations

from collections.abc import Iterator

from flowexec.graph.graph import Graph
from flowexec.graph.node import Node


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for attr in node._def.function_attrs:
            yield from all_nodes(node._attrs[attr])
