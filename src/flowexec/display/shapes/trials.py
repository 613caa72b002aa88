"""This module infers shapes again with some replaced, so that advice is tested before it is
given.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from flowexec.core.types import dims as d
from flowexec.core.types.facts import Facts, Tracker, common_facts
from flowexec.core.types.shapes import Shape, common_shape
from flowexec.display import traits
from flowexec.display.shapes.slots import Slot
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, subgraphs
from flowexec.graph.tensor import Tensor

# A loop whose shapes have not converged after this many rounds keeps its original shapes.
_MOST_ROUNDS = 5


class Trial:
    """What inference would know of `nodes` if some tensors had other `shapes`.

    The nodes must be in topological order.
    """

    def __init__(self, nodes: Iterable[Node], shapes: Mapping[Tensor, Shape]) -> None:
        self._shapes = shapes
        self._reaches_inside = any(isinstance(x.graph, Subgraph) for x in shapes)
        self._changed: dict[Tensor, Facts] = {}
        self.fits = True  # This becomes false if a node refuses the shapes.
        try:
            self._infer(nodes)
        except Exception:  # A user's shape function may refuse made-up sizes in any way.
            self.fits = False

    def knows(self, slot: Slot) -> bool:
        """Return whether the size would be known."""
        return self.fits and slot.read(self._facts(slot.tensor)) is not None

    def _facts(self, tensor: Tensor) -> Facts:
        return self._changed.get(tensor, tensor._facts)

    def _set(self, tensors: Sequence[Tensor], facts: Sequence[Facts]) -> None:
        for tensor, known in zip(tensors, facts, strict=True):
            shape = self._shapes.get(tensor)
            self._changed[tensor] = known if shape is None else Facts(tensor.dtype, shape)

    def _infer(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            inputs = [self._facts(x) for x in node.inputs]
            is_changed = any(x in self._changed for x in node.inputs)
            if node._def.function_attrs and (is_changed or self._reaches_inside):
                self._set(node.outputs, self._subgraph_outputs(node))
            elif is_changed and _names_an_argument(node, inputs[0].shape):
                self._set(node.outputs, inputs)
            elif is_changed:
                self._set(
                    node.outputs, node._def.infer(node.name, inputs, node._attrs, True).outputs
                )
            elif any(x in self._shapes for x in node.outputs):
                self._set(node.outputs, [x._facts for x in node.outputs])

    def _subgraph_outputs(self, node: Node) -> list[Facts]:
        """Return the facts of a holder's outputs, by inferring its subgraphs again."""
        if node.op == "While":
            return self._loop_outputs(node)
        results, whole = [], traits.passed_on(node)
        for graph in subgraphs(node):
            given = [self._facts(x) for x in traits.arguments(node, graph)]
            if node.op == "MapRows":
                given = [x if i in whole else _row(x) for i, x in enumerate(given)]
            results.append(self._run(graph, given))
        outputs = [functools.reduce(_either, each) for each in zip(*results, strict=True)]
        if node.op != "MapRows":
            return outputs
        rows = self._facts(node.inputs[0]).shape
        return [_stacked(rows[0] if rows else None, x) for x in outputs]

    def _loop_outputs(self, node: Node) -> list[Facts]:
        """Generalise the loop variables from their initial shapes until the body preserves them."""
        body, fixed = node._attrs["body"], traits.passed_on(node)
        variables = [
            self._facts(x) if index in fixed else _start(self._facts(x), x, body.inputs[index])
            for index, x in enumerate(node.inputs)
        ]
        for _ in range(_MOST_ROUNDS):
            pairs = enumerate(zip(variables, self._run(body, variables), strict=True))
            before, variables = (
                variables,
                [a if i in fixed else _either(a, b) for i, (a, b) in pairs],
            )
            if [(x.shape, x.items) for x in before] == [(x.shape, x.items) for x in variables]:
                return [self._facts(x) for x in body.inputs]
        return [x._facts for x in node.outputs]

    def _run(self, graph: Subgraph, given: Sequence[Facts]) -> list[Facts]:
        """Infer a subgraph from the `given` facts of its parameters, and return those of its
        outputs.
        """
        self._set(graph.inputs, given)
        try:
            self._infer(node for node in graph.nodes if node.op != "Placeholder")
        except Exception:  # A branch or a body may be meant for other sizes.
            return [x._facts for x in graph.outputs]
        return [self._facts(x) for x in graph.outputs]


def _names_an_argument(node: Node, shape: Shape) -> bool:
    """Return whether `node` is an EnsureShape by which a call named the sizes of its argument.

    Such a node is skipped once `shape` is known, since the caller then gives those sizes.
    """
    if node.op != "EnsureShape" or traits.is_partly_unknown(shape):
        return False
    names = node._attrs["shape"].names
    return shape.rank == node.outputs[0].shape.rank and any("/" in name for name in names)


def _start(facts: Facts, initial: Tensor, variable: Tensor) -> Facts:
    """Return the initial facts of a loop variable. A user's shape invariant is kept as it is."""
    shape = facts.shape
    if (
        variable.node._origin is None
        and common_shape(initial.shape, variable.shape) != initial.shape
    ):
        shape = variable.shape
    return Facts(facts.dtype, shape, None, facts.items)


def _either(a: Facts, b: Facts) -> Facts:
    """Return what is known of a value that may have the facts of `a` or of `b`."""
    both = common_facts(a, b)
    return Tracker().with_shape(both.dtype, both.shape, both.items)


def _row(facts: Facts) -> Facts:
    return Facts(facts.dtype, facts.shape[1:])


def _stacked(count: d.Dim, row: Facts) -> Facts:
    return Facts(row.dtype, Shape(None if row.shape.dims is None else [count, *row.shape]))
