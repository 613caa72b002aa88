"""This module builds the tree of parts for a whole graph."""

from __future__ import annotations

from collections.abc import Collection

from flowexec.compiler.passes.pruning import reasons_by_op
from flowexec.display.structure.leaves import make_leaves
from flowexec.display.structure.parts import Part
from flowexec.display.structure.scopes import Nesting
from flowexec.display.structure.wiring import Wiring
from flowexec.graph.endpoints import Ends
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node


class Tree:
    """The tree of the nodes that `ends` need.

    A node in `kept` gets a leaf even if it would be folded.
    """

    def __init__(self, graph: Graph, ends: Ends, kept: Collection[Node] = ()) -> None:
        self.graph, self.ends = graph, ends
        wiring = Wiring(graph, ends, kept)
        self.leaves = make_leaves(wiring, ends)
        nesting = Nesting(self.leaves, graph)
        self.root, self.small = nesting.root, nesting.small
        for part in self.root.walk():
            for child in part.children:
                child.parent = part
        # This maps each needed node to the leaf that stands for it.
        self.leaf_of: dict[Node, Part] = {x: leaf for leaf in self.leaves for x in leaf.folded}
        self.leaf_of |= {x: leaf for leaf in self.leaves for x in leaf.nodes}
        self.needed = {*wiring.needed, *self.leaf_of, *(x.node for x in ends.inputs.values())}
        # One line of code makes a whole imported graph, so that line says nothing about a node.
        self.is_from_one_line = len({node.source for node in wiring.shown}) == 1

    def obstacles(self) -> list[str]:
        """Return lines that say why the graph cannot run, or none if it can."""
        nodes = [x for leaf in self.leaves for x in leaf.nodes if x._def.obstacle is not None]
        reasons = [f"  {line.strip()}" for line in reasons_by_op(nodes)]
        return ["It cannot run as it is:", *reasons] if reasons else []
