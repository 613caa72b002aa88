"""Find the sizes that a loop does not change.

A body is built once, with only the sizes that its variables are sure to keep. Inference then runs
over it again, assuming that every other size stays as it starts, and drops the assumptions that the
body breaks.
"""

from __future__ import annotations

from collections.abc import Sequence

from flowexec.core.errors import OpError
from flowexec.core.ops.op_def import Inferred
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.facts import Facts, Tracker, common_facts, names_in
from flowexec.core.types.shapes import Shape, restricted_to_names
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, subgraphs
from flowexec.graph.tensor import Tensor

# Each round drops an assumption. A body that needs more rounds keeps the shapes it was built with.
_MAX_ROUNDS = 8
# Each loop multiplies the rounds of those within it, so deeper subgraphs stay as they were built.
_MAX_DEPTH = 3


def tighten(inputs: Sequence[Tensor], test: Subgraph, body: Subgraph) -> None:
    """Give the tensors of a loop's finished subgraphs the sizes that hold in every iteration."""
    _Edit().tighten(inputs, test, body, depth=0)


class _Edit:
    """An edit of the facts of the tensors in subgraphs, which can be undone."""

    def __init__(self) -> None:
        self._before: list[tuple[Node, Inferred]] = []

    def tighten(self, inputs: Sequence[Tensor], test: Subgraph, body: Subgraph, depth: int) -> None:
        built, starts = [x._facts for x in body.inputs], [x._facts for x in inputs]
        assumed = list(map(_assumption, starts, built))
        stable_names = names_in(starts)  # Each of these is one size in every iteration.
        mark = len(self._before)
        for _ in range(_MAX_ROUNDS):
            parameters = list(map(_parameter, assumed, built))
            try:
                self._infer(body, parameters, depth)
                kept = [
                    _surviving(facts, x._facts, stable_names)
                    for facts, x in zip(assumed, body.outputs, strict=True)
                ]
                if kept == assumed:
                    self._infer(test, parameters, depth)
                    return
            except OpError:  # The first iteration would fail, which the run will report.
                break
            self._undo(mark)
            assumed = kept
        self._undo(mark)

    def _infer(self, graph: Subgraph, parameters: Sequence[Facts], depth: int) -> None:
        """Give the parameters of `graph` new facts, and infer again the nodes they affect."""
        changed = set()
        for x, facts in zip(graph.inputs, parameters, strict=True):
            if facts is not x._facts:
                self._change(x.node, Inferred([facts], (), ()))
                changed.add(x)
        for node in graph.nodes if changed else ():
            if not changed.isdisjoint(node.inputs):
                inputs = [x._facts for x in node.inputs]
                # A stand-in for a loop that could not be imported has its op, but no subgraphs.
                if node._def.function_attrs and depth < _MAX_DEPTH:
                    self._infer_subgraphs(node, inputs, depth + 1)
                self._change(node, node._def.infer(node.name, inputs, node._attrs, True))
                changed.update(node.outputs)

    def _infer_subgraphs(self, node: Node, inputs: list[Facts], depth: int) -> None:
        if node.op == "While":
            self.tighten(node.inputs, node._attrs["cond"], node._attrs["body"], depth)
        elif node.op == "If":
            for branch in subgraphs(node):
                self._infer(branch, inputs[1:], depth)
        elif node.op == "fx.Guarded":
            self._infer(node._attrs["body"], inputs, depth)
        elif node.op == "MapRows":
            count = len(node._attrs["Trows"])
            rows = [Tracker().with_shape(x.dtype, x.shape[1:]) for x in inputs[:count]]
            self._infer(node._attrs["body"], rows + inputs[count:], depth)

    def _change(self, node: Node, inferred: Inferred) -> None:
        facts = [x._facts for x in node.outputs]
        self._before.append((node, Inferred(facts, node._asked_for_shapes, node._asked_for_values)))
        _set(node, inferred)

    def _undo(self, mark: int) -> None:
        while len(self._before) > mark:
            _set(*self._before.pop())


def _set(node: Node, inferred: Inferred) -> None:
    outputs, node._asked_for_shapes, node._asked_for_values = inferred
    for tensor, facts in zip(node.outputs, outputs, strict=True):
        tensor._facts = facts
    if node.op == "Placeholder":
        node._attrs["shape"] = outputs[0].shape


def _assumption(start: Facts, built: Facts) -> Facts | None:
    """Return a variable's starting facts, or None if the body was built with all of them."""
    if built is start or built.value is not None:
        return None
    return Facts(start.dtype, start.tracked_shape, None, start.items)


def _parameter(assumed: Facts | None, built: Facts) -> Facts:
    """Return a parameter's facts, with the assumed sizes in the place of its unknown ones."""
    if assumed is None:
        return built
    before = shape = built.tracked_shape
    if not shape:
        shape = assumed.shape
    elif assumed.shape.rank == shape.rank:
        shape = Shape(map(_filled, shape, assumed.shape))
    if shape == before and assumed.items == built.items:
        return built
    return Tracker().with_shape(built.dtype, shape, assumed.items)


def _filled(built: Dim, assumed: Dim) -> Dim:
    return assumed if assumed is not None and d.is_unknown(built) else built


def _surviving(assumed: Facts | None, result: Facts, stable_names: set[str]) -> Facts | None:
    """Return the part of the `assumed` facts that still holds of an iteration's `result`."""
    if assumed is None:
        return None
    kept = common_facts(assumed, result)
    if kept.items is None or not kept.items.held:
        return kept
    # A name that comes from within the body may have another size for each item.
    held = restricted_to_names(kept.items.held, stable_names)
    return kept._replace(items=kept.items._replace(held=held))
