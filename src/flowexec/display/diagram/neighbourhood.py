"""The nodes near one."""

from __future__ import annotations

from collections import defaultdict

from flowexec.core.errors import InvalidArgumentError, NotFoundError, suggestion
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import all_nodes, subgraphs
from flowexec.graph.tensor import Tensor


def centre_of(graph: Graph, around: object) -> Node:
    """The node that a user gave as itself, as a tensor or by name. It may be in a subgraph."""
    graphs = dict.fromkeys([graph, *(node.graph for node in all_nodes(graph))])
    if isinstance(around, str):
        names = around, around.rpartition(":")[0]
        home = next((g for g in graphs if any(name in g._by_name for name in names)), None)
        if home is None:
            hint = suggestion(around, [name for g in graphs for name in g._by_name])
            raise NotFoundError(f"the graph has no tensor or node {around!r}{hint}")
        return home.node(around) if around in home._by_name else home.tensor(around).node
    if not isinstance(around, Tensor | Node):
        raise InvalidArgumentError(f"around must be a tensor, a node or a name, not {around!r}")
    if around.graph not in graphs:
        raise InvalidArgumentError(f"{around!r} belongs to another graph")
    return around.node if isinstance(around, Tensor) else around


def neighbourhood(centre: Node, depth: int) -> set[Node]:
    """What is at most `depth` edges upstream or downstream, with all that those nodes hold."""
    before: dict[Node, list[Node]] = {}
    after: dict[Node, list[Node]] = defaultdict(list)
    for node in centre.graph.nodes:
        before[node] = [*(x.node for x in node.inputs), *node.control_inputs]
        for other in before[node]:
            after[other].append(node)
    near = {centre}
    for neighbours in before, after:
        rim = {centre}
        for _ in range(min(depth, len(before))):
            rim = {other for node in rim for other in neighbours[node]} - near
            near |= rim
    held = [inner for node in near for inner in subgraphs(node)]
    return near.union(*map(all_nodes, held))
