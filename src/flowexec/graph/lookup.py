"""Finding a node by name, and saying why there is none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from flowexec.core.errors import NotFoundError, suggestion
from flowexec.core.system.source import user_line, warn_at

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph
    from flowexec.graph.node import Node


def nodes_called(graph: Graph, name: str) -> list[Node]:
    """The graph's own node of that name, then those of its subgraphs that are being built."""
    found = [graph._own_node(name)]
    inner: Graph | None = graph._innermost()
    while inner is not None and inner is not graph:
        found.append(inner._own_node(name))
        inner = inner._outer
    return [node for node in found if node is not None]


def find_node(graph: Graph, name: str) -> Node:
    if not isinstance(name, str):
        raise NotFoundError(f"a node is found by its name, which is a string, not {name!r}")
    if not (found := nodes_called(graph, name)):
        raise NotFoundError(_why_missing(graph, name))
    node = found[0]
    node.graph._names.warn_if_repeated(node.name)
    if node.graph is graph and len(found) > 1:
        warn_at(
            user_line(),
            f"{name!r} means the node outside the function that is being built;"
            f" the one inside it is {found[1].name!r}",
        )
    return node


def _why_missing(graph: Graph, name: str) -> str:
    for holder in graph.nodes:
        for inner in _held_by(holder):
            if node := inner._own_node(name):
                return (
                    f"{node.name!r} is inside {holder.name!r} (op {holder.op}), where it cannot be"
                    " fetched, fed or used; take an output of that node"
                )
    return f"the graph has no node {name!r}{suggestion(name, graph._by_name)}"


def _held_by(holder: Node) -> Iterator[Graph]:
    for attr in holder._def.function_attrs:
        yield (inner := holder._attrs[attr])
        for node in inner.nodes:
            yield from _held_by(node)
