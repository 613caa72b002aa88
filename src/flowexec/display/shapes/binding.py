"""This module infers a graph's shapes again, with numbers given for its symbolic sizes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from flowexec.core.errors import InvalidArgumentError, NotFoundError, OpError, suggestion
from flowexec.core.types import dims as d
from flowexec.core.types.facts import Facts, followed_value
from flowexec.core.types.shapes import Shape
from flowexec.display import traits
from flowexec.display.wording import first_few
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, node_error
from flowexec.graph.subgraph import all_nodes, subgraphs
from flowexec.graph.tensor import Tensor


def bound_shapes(
    graph: Graph, sizes: Mapping[str, object], needed: Collection[Node]
) -> dict[Tensor, Shape]:
    """Return every tensor's shape, and raise if a `needed` node cannot take the given sizes.

    Substitution is not enough, since inference learns more from numbers: `[n] + [m]` is `[?]`.
    """
    if not sizes:
        return {x: x.shape for node in all_nodes(graph) for x in node.outputs}
    binder = _Binder(_checked(graph, sizes), needed)
    binder.infer(graph, is_sure_to_run=True)
    return {tensor: facts.shape for tensor, facts in binder.known.items()}


def _checked(graph: Graph, sizes: Mapping[str, object]) -> dict[str, d.Dim]:
    """Return `sizes` as ints, and raise for a name that the graph lacks or a value that is no
    size.
    """
    tensors = [x for node in all_nodes(graph) for x in node.outputs]
    names = sorted({name for x in tensors for name in x.shape.names})
    checked: dict[str, d.Dim] = {}
    for name, given in sizes.items():
        if name not in names:
            hint = suggestion(name, names) or (
                f"; it has {', '.join(first_few(names, 8))}"
                if names
                else "; name one in a placeholder's shape, or open a file with fx.load_model"
            )
            raise NotFoundError(f"the graph has no dimension named {name!r}{hint}")
        if (size := d.as_int(given)) is None or size < 0:
            raise InvalidArgumentError(f"{name} must be an int, 0 or more, not {given!r}")
        checked[name] = size
    return checked


class _Binder:
    """One pass of inference with given sizes, which collects each tensor's facts in `known`."""

    def __init__(self, sizes: Mapping[str, d.Dim], needed: Collection[Node]) -> None:
        self._needed = needed
        self._given = ", ".join(f"{name}={size}" for name, size in sizes.items())
        self._sizes = dict(sizes)
        self.known: dict[Tensor, Facts] = {}

    def infer(self, graph: Graph, is_sure_to_run: bool) -> None:
        """Infer the nodes of a graph and its subgraphs.

        Errors count only if it `is_sure_to_run`.
        """
        # What `ensure_shape` says of its result holds of its input too.
        pins = {x.inputs[0]: x.outputs[0].shape for x in graph.nodes if x.op == "EnsureShape"}
        for node in graph.nodes:
            if node.outputs and node.outputs[0] in self.known:
                continue  # This is a parameter, which has its facts from the holder.
            try:
                self._infer_node(node, pins)
            except OpError as error:
                if is_sure_to_run and node in self._needed:
                    reason = InvalidArgumentError(f"with {self._given}, {error}")
                    raise node_error(node, reason, "build") from None
                self.known.update((x, x._facts) for x in node.outputs)
            if is_sure_to_run:  # In a subgraph, a name may have another size in each iteration.
                self._learn_names(node)
            for subgraph in subgraphs(node):
                arguments = traits.arguments(node, subgraph)
                # A step that runs alone makes a batch of just its own rows.
                is_batch = node.op == "Batched"
                for index in range(len(arguments)) if is_batch else traits.passed_on(node):
                    self.known[subgraph.inputs[index]] = self.known[arguments[index]]
                self.infer(subgraph, is_sure_to_run=False)

    def _infer_node(self, node: Node, pins: Mapping[Tensor, Shape]) -> None:
        inputs = [self.known[x] for x in node.inputs]
        outputs = node._def.infer(node.name, inputs, node._attrs).outputs
        for tensor, (dtype, shape, value, items, _) in zip(node.outputs, outputs, strict=True):
            shape = self._bound(shape).merge(self._bound(tensor.shape))
            if tensor in pins:
                shape = shape.merge(self._bound(pins[tensor]))
            if value is not None and value.dtype != dtype:
                elements = [d.substitute(x, self._sizes) for x in np.ravel(value)]
                value = followed_value(elements, dtype, shape)
            self.known[tensor] = Facts(dtype, shape, value, items)

    def _learn_names(self, node: Node) -> None:
        """Record the sizes of any further names that follow from the given sizes."""
        for x in node.outputs:
            for dim, size in zip(x.shape.dims or (), self.known[x].shape.dims or (), strict=False):
                if isinstance(size, int) and str(dim) in x.shape.names:
                    self._sizes.setdefault(str(dim), size)

    def _bound(self, shape: Shape) -> Shape:
        if shape.dims is None or not shape.names:
            return shape
        return Shape([d.substitute(dim, self._sizes) for dim in shape.dims])
