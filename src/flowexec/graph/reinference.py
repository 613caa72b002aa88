"""Inference run again over nodes that exist, with other facts for some of their tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from flowexec.core.facts import Facts
from flowexec.core.op_def import Inferred
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor


class Reinference:
    """What follows for `nodes`, which are in order, if the tensors in `given` have those facts.

    It raises an `OpError` if a node refuses them.
    """

    def __init__(self, nodes: Iterable[Node], given: Mapping[Tensor, Facts]) -> None:
        self.changed = {x: facts for x, facts in given.items() if facts is not x._facts}
        self._inferred: dict[Node, Inferred] = {}
        for node in nodes:
            if any(x in self.changed for x in node.inputs):
                inferred = node._def.infer(node.name, self.facts_of(node.inputs), node._attrs, True)
                self._inferred[node] = inferred
                pairs = zip(node.outputs, inferred.outputs, strict=True)
                self.changed.update((x, facts) for x, facts in pairs if x not in given)

    def facts_of(self, tensors: Iterable[Tensor]) -> list[Facts]:
        return [self.changed.get(x, x._facts) for x in tensors]

    def apply(self) -> None:
        """Make these the tensors' own facts. Nothing else may have been built on them yet."""
        for tensor, facts in self.changed.items():
            tensor._facts = facts
            if tensor.node.op == "Placeholder":
                tensor.node._attrs["shape"] = facts.shape
        for node, inferred in self._inferred.items():
            _, node._asked_for_shapes, node._asked_for_values = inferred
