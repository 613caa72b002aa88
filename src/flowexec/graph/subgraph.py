"""This module defines the graphs that nodes hold as attrs, such as branches and loop bodies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.attrs import Function
from flowexec.core.ops.op_def import Inferred, OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.source import user_line
from flowexec.core.types.facts import Facts, Tracker
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, Origin
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.tensor import Tensor


class Subgraph(Graph, Function):
    """A graph that a control-flow node, its *holder*, runs.

    Each run feeds the parameters in `inputs`, computes `outputs`, and runs `targets`. While the
    subgraph is being built, it may use a tensor of an enclosing graph. That tensor is *captured*,
    which makes it a further parameter. The names of the nodes start with `prefix`, so that they
    differ from those in other graphs.
    """

    def __init__(self, outer: Graph, prefix: str) -> None:
        super().__init__()
        self._outer = outer
        self.prefix = prefix
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.targets: list[Node] = []
        # This maps each captured tensor of `outer` to the parameter that stands for it here.
        self.captures: dict[Tensor, Tensor] = {}
        # These are the nodes of `outer` that nodes here must run after, as an ordered set.
        self.waits_for: dict[Node, None] = {}

    def __repr__(self) -> str:
        return f"<Subgraph {self.prefix!r} of {len(self._nodes)} nodes>"

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Make builders add their nodes to this subgraph for the length of a block."""
        graphs = (*current_scope.get().graphs, self)
        with scope_with(graphs=graphs, prefix=self.prefix, control_inputs=()):
            yield

    def parameter(self, facts: Facts, name: str = "input") -> Tensor:
        """Append a new parameter to `inputs`, and return it."""
        if facts.value is None and facts.tracked is None:
            facts = Tracker().with_shape(facts.dtype, facts.shape, facts.items)
        self.inputs.append(self._placeholder(facts, name))
        return self.inputs[-1]

    def finish(self, captured: Sequence[Tensor]) -> None:
        """End the building, and append a parameter to `inputs` for each tensor in `captured`.

        `captured` must include every tensor that this subgraph has captured.
        """
        self.inputs += map(self._capture, captured)
        self._outer = None

    def arguments_in(self, holder: Node) -> dict[Tensor, Tensor]:
        """Map each parameter to the input of `holder` that supplies its value.

        The two lists are paired from the end, because an If takes its condition first and does
        not pass it to its branches.
        """
        return dict(zip(reversed(self.inputs), reversed(holder.inputs), strict=False))

    def needed_nodes(self) -> list[Node]:
        """Return the nodes that one run of the subgraph computes, in topological order."""
        return nodes_needed_by(self.outputs, self.targets, set(self.inputs))

    def outputs_given(self, inputs: Sequence[Facts]) -> list[Facts]:
        """Infer the subgraph again with these facts for its inputs, and return its outputs'."""
        known = dict(zip(self.inputs, inputs, strict=True))
        for node in self._nodes:
            if any(x in known for x in node.inputs):
                given = [known.get(x, x._facts) for x in node.inputs]
                outputs = node._def.infer(node.name, given, node._attrs).outputs
                known.update(zip(node.outputs, outputs, strict=True))
        return [known.get(x, x._facts) for x in self.outputs]

    def _own_node(self, name: str) -> Node | None:
        """Return the node called `name`, with or without the subgraph's prefix.

        The user's function does not know the prefix. It did not name the parameters either, so
        those are found only by their full names.
        """
        if (node := self._by_name.get(self.prefix + name)) and node.op != "Placeholder":
            return node
        return super()._own_node(name)

    def _add(
        self,
        op: OpDef,
        groups: Sequence[Sequence[Any]],
        given_attrs: Mapping[str, Any],
        name: str | None = None,
    ) -> Node:
        if op.name == "Placeholder":
            raise InvalidArgumentError("no step could feed a placeholder here; make it outside")
        return super()._add(op, groups, given_attrs, name)

    def _placeholder(self, facts: Facts, name: str) -> Tensor:
        op, attrs = REGISTRY.op("Placeholder"), {"dtype": facts.dtype, "shape": facts.shape}
        name, device = self._names.free(self.prefix + name), current_scope.get().device
        node = Node(self, name, op, (), attrs, Inferred([facts], (), ()), (), device, user_line())
        return self._append(node).outputs[0]

    def _capture(self, tensor: Tensor) -> Tensor:
        if tensor.graph is self or self._outer is None:
            return super()._capture(tensor)
        if (outer := self._outer._capture(tensor)) not in self.captures:
            self.captures[outer] = self._placeholder(outer._facts, outer.node.name.split("/")[-1])
        return self.captures[outer]

    def _control_input_for(self, node: Node) -> Node | None:
        if node.graph is self or self._outer is None:
            return super()._control_input_for(node)
        if outer := self._outer._control_input_for(node):
            self.waits_for[outer] = None
        return None

    def _check_addable(self, is_another_in_scope: bool) -> None:
        raise InvalidArgumentError(f"one of its inputs {self._why_unusable()}")

    def _why_unusable(self) -> str:
        return f"can be used only inside {self.prefix.rstrip('/')!r}; return it from there"

    def __enter__(self) -> Self:
        if self._outer is None:
            raise InvalidArgumentError(f"this tensor {self._why_unusable()}")
        return super().__enter__()

    def _roll_back(self, mark: int) -> None:
        super()._roll_back(mark)
        self.captures = {outer: x for outer, x in self.captures.items() if x.node._index < mark}


def is_parameter(node: Node) -> bool:
    """Return whether a node is an input of a subgraph, which exists before anything in it runs."""
    return node.op == "Placeholder" and isinstance(node.graph, Subgraph)


def subgraphs(node: Node) -> list[Subgraph]:
    return [node._attrs[attr] for attr in node._def.function_attrs]


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Yield each node of `graph`, followed by the nodes of its subgraphs."""
    for node in graph.nodes:
        yield node
        for subgraph in subgraphs(node):
            yield from all_nodes(subgraph)


def set_origin(nodes: Iterable[Node], origin: Origin, replaces: bool = False) -> None:
    """Give `origin` to each node that has none, among `nodes` and in their subgraphs.

    With `replaces`, existing origins are overwritten too, except those that record a weight's
    shape.
    """
    for node in nodes:
        if node._origin is None or (replaces and not node._origin.shape):
            node._origin = origin
            for subgraph in subgraphs(node):
                set_origin(subgraph._nodes, origin, replaces)


def nodes_needed_by(
    fetches: Sequence[Tensor], targets: Sequence[Node], fed: set[Tensor]
) -> list[Node]:
    """Return the nodes that `fetches` and `targets` need if `fed` is fed, in topological order."""
    needed: set[Node] = set()
    pending = [*targets, *(tensor.node for tensor in fetches if tensor not in fed)]
    while pending:
        node = pending.pop()
        if node not in needed:
            needed.add(node)
            pending += [tensor.node for tensor in node.inputs if tensor not in fed]
            if node.op != "Placeholder":
                pending += node.control_inputs
    return sorted(needed, key=lambda node: node._index)


def all_captures(*subgraphs: Subgraph) -> list[Tensor]:
    """Return the tensors that any of `subgraphs` has captured, each once."""
    return list(dict.fromkeys(outer for subgraph in subgraphs for outer in subgraph.captures))
