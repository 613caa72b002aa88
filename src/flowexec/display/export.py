"""This module exports a graph to networkx and Graphviz.

Every node is kept, constants included. A node that holds subgraphs is exported as a single node.
"""

from __future__ import annotations

import networkx as nx

from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.graph.graph import Graph
from flowexec.graph.tensor import type_of


def to_networkx(graph: Graph) -> nx.MultiDiGraph[str]:
    """Return the graph as a networkx multigraph.

    Every attribute is text, a bool or an int, so that networkx can write it to a file.
    """
    result: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    for node in graph.nodes:
        outputs = ", ".join(map(type_of, node.outputs))
        result.add_node(
            node.name,
            op=node.op,
            device=str(node.device),
            is_async=traits.is_async(node),
            outputs=outputs,
        )
        for index, x in enumerate(node.inputs):
            types = {"dtype": str(x.dtype), "shape": str(x.shape)}
            result.add_edge(
                x.node.name, node.name, control=False, output=x.index, input=index, **types
            )
        for other in node.control_inputs:
            result.add_edge(other.name, node.name, control=True)
    return result


def to_dot(graph: Graph) -> str:
    """Return the graph in Graphviz's DOT language."""
    lines = ["digraph {", "  node [shape=box]"]
    for node in graph.nodes:
        end = f"n{node._index}"
        look = " style=rounded" * traits.is_async(node)
        lines.append(f"  {end} [label={_label(node.name, node.op)}{look}]")
        lines += [f"  n{x.node._index} -> {end} [label={_label(type_of(x))}]" for x in node.inputs]
        lines += [f"  n{other._index} -> {end} [style=dotted]" for other in node.control_inputs]
    return "\n".join([*lines, "}", ""])


def _label(*lines: str) -> str:
    """Return a quoted DOT label.

    Graphviz reads backslashes and HTML entities even within quotes.
    """
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(w.printable(line).translate(escapes) for line in lines) + '"'
