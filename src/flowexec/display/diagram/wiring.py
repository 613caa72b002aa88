"""A graph and its subgraphs as one web of nodes, less those that need no box of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from flowexec.core.op_def import flat_args
from flowexec.display import traits
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import subgraphs
from flowexec.graph.tensor import Tensor


class Wiring:
    """Constants fold into their consumers, and a captured tensor is wired straight to its users.

    A node that holds subgraphs gets their results as operands, and they get its inputs.
    """

    def __init__(self, graph: Graph, kept: Collection[Node] = ()) -> None:
        self.operands: dict[Node, list[Tensor]] = {}
        self.after: dict[Node, list[Node]] = {}
        self._captured: dict[Tensor, Tensor] = {}
        self._kept = kept
        self._add(graph)
        used = {x.node for operands in self.operands.values() for x in operands}
        self.folded: set[Node] = set()
        for node, operands in self.operands.items():
            is_constant = node.op == "Const" or (
                node.op == "Identity" and operands[0].node in self.folded
            )
            # To wait for a constant is to wait for nothing. Frozen models do so for each weight.
            self.after[node] = [other for other in self.after[node] if other not in self.folded]
            if is_constant and node in used and not self.after[node] and node not in kept:
                self.folded.add(node)
        # The rest, each after all that it depends on.
        self.nodes = [node for node in self.operands if node not in self.folded]
        # As an imported graph is. That line then tells nothing about a node.
        self.is_from_one_line = len({node.source for node in self.nodes}) == 1

    def sources(self, node: Node) -> Iterator[Tensor | Node]:
        """The tensors that `node` takes and the nodes that it waits for, if they have boxes."""
        yield from (x for x in self.operands[node] if x.node not in self.folded)
        yield from self.after[node]

    def constants(self, node: Node) -> list[tuple[str, Tensor]]:
        """Those folded into `node`, each with the name of the argument that it is."""
        if node._def.function_attrs or node.op == "Placeholder":
            roles = ["result" if node._def.function_attrs else "from"] * len(self.operands[node])
        else:
            roles = [arg.name for arg in flat_args(node._def.inputs, node._attrs)]
        pairs = zip(roles, self.operands[node], strict=True)
        return [(role, _original(x)) for role, x in pairs if x.node in self.folded]

    def _add(self, graph: Graph, starts: dict[Node, Tensor] | None = None) -> None:
        for node in graph.nodes:
            if node.outputs and node.outputs[0] in self._captured:
                continue
            operands, after = list(node.inputs), list(node.control_inputs)
            if starts and node in starts:
                operands = [starts[node]]
            if node._def.function_attrs:
                operands = self._add_subgraphs(node)
                after += [x for inner in subgraphs(node) for x in inner.targets]
            self.operands[node] = [self._captured.get(x, x) for x in operands]
            self.after[node] = [x for x in after if x in self.operands]

    def _add_subgraphs(self, holder: Node) -> list[Tensor]:
        """Gives the operands of `holder`: the results, and the inputs that nothing within takes."""
        passed_on, results = traits.passed_on(holder), []
        taken: set[Tensor] = set()
        for subgraph in subgraphs(holder):
            used = {x for node in subgraph.nodes for x in node.inputs}
            starts = {}
            pairs = zip(subgraph.inputs, traits.arguments(holder, subgraph), strict=False)
            for index, (parameter, argument) in enumerate(pairs):
                if index in passed_on and parameter.node not in self._kept:
                    self._captured[parameter] = self._captured.get(argument, argument)
                else:
                    starts[parameter.node] = argument
                if parameter in used or parameter.node in starts:
                    taken.add(argument)
            self._add(subgraph, starts)
            unchanged = (
                passed_on if holder.op == "While" and subgraph is holder._attrs["body"] else ()
            )
            results += [x for index, x in enumerate(subgraph.outputs) if index not in unchanged]
        return [*(x for x in holder.inputs if x not in taken), *results]


def maker(source: Tensor | Node) -> Node:
    return source.node if isinstance(source, Tensor) else source


def _original(tensor: Tensor) -> Tensor:
    while tensor.node.op == "Identity":
        tensor = tensor.node.inputs[0]
    return tensor
