"""This module defines `Node`, one use of an op in a graph, and formats errors about nodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, SupportsIndex

from flowexec.core.errors import OpError, Phase, locate
from flowexec.core.ops.attrs import get_attr
from flowexec.core.ops.op_def import Inferred, OpDef, flat_args
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.source import SourceLine, user_line
from flowexec.core.types.dtypes import DType
from flowexec.core.types.shapes import Shape
from flowexec.graph import upward
from flowexec.graph.scopes import current_scope
from flowexec.graph.tensor import Tensor

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph

NOT_PICKLED = (
    "a graph cannot be copied or pickled, and its nodes and tensors cannot be pickled; use g.save"
    " and fx.load, and find tensors by name"
)
_INPUTS_SHOWN = 8


class Origin(NamedTuple):
    """What a model's file says about a node that was read from it.

    Displays use it, and so does the guess at a graph's outputs. It never affects a node's result.

    One node of an ONNX file may become several nodes here. They share its `op`, and its `path`,
    which is its name under the modules that the model's author put it in. `classes` are the classes
    of the innermost modules. For a weight, `shape` is its shape in the file, since it may be stored
    here in another layout.

    All the fields are empty for a node from TensorFlow, and for a node that an inlined call adds to
    pass its arguments and results.
    """

    path: str = ""
    op: str = ""
    classes: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()


class Node:
    """One use of an op in a graph, which computes the tensors `outputs` from the tensors `inputs`.

    Builders and `Graph.create_node` make nodes. A node runs on `device`, after the nodes in
    `control_inputs`. `source` is the user's line that made it.
    """

    __slots__ = (
        "_asked_for_shapes",
        "_asked_for_values",
        "_attrs",
        "_def",
        "_generation",
        "_index",
        "_origin",
        "control_inputs",
        "device",
        "graph",
        "inputs",
        "name",
        "outputs",
        "source",
    )

    def __init__(
        self,
        graph: Graph,
        name: str,
        op: OpDef,
        inputs: tuple[Tensor, ...],
        attrs: dict[str, Any],
        inferred: Inferred,
        control_inputs: tuple[Node, ...],
        device: str,
        source: SourceLine,
    ) -> None:
        self.graph = graph
        self.name = name
        self.inputs = inputs
        self.control_inputs = control_inputs
        self.device = device
        self.source = source
        self.outputs = tuple([Tensor(self, i, facts) for i, facts in enumerate(inferred.outputs)])
        self._def = op
        self._attrs = attrs
        self._origin: Origin | None = None  # This is None unless the node is part of a model.
        _, self._asked_for_shapes, self._asked_for_values = inferred
        self._generation = REGISTRY.generation
        # A node comes after all that it depends on, so this is a topological order.
        self._index = len(graph._nodes)

    @property
    def op(self) -> str:
        """The name of the op."""
        return self._def.name

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The value of every attr of the op, whether given, inferred or left at its default."""
        return MappingProxyType({name: get_attr(self._attrs, name) for name in self._attrs})

    def __repr__(self) -> str:
        return f"<Node {self.name!r} op={self.op}>"

    def _repr_html_(self) -> str:
        return upward.node_html(self)

    # Nodes are compared by identity, so a real copy would be a node that is in no graph.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise TypeError(NOT_PICKLED)


def node_error(
    node: Node, error: BaseException, phase: Phase, shapes: Sequence[tuple[int, ...]] | None = None
) -> OpError:
    """Return `error` as a failure of `node`. `shapes` are the real shapes of its inputs."""
    labels = [arg.name for arg in flat_args(node._def.inputs, node._attrs)]
    known = [x.shape for x in node.inputs] if shapes is None else list(map(Shape, shapes))
    inputs = [
        (label, x.dtype, shape, x.node.name)
        for label, x, shape in zip(labels, node.inputs, known, strict=True)
    ]
    return locate(error, phase, node.name, node.op, error_details(inputs, node.source))


def builder_error(
    error: OpError, op: str, name: str | None, operands: Iterable[object] = ()
) -> OpError:
    """Return a builder's own `error` as a failure of the node that the builder would have added."""
    inputs = [("input", x.dtype, x.shape, x.node.name) for x in operands if isinstance(x, Tensor)]
    node_name = f"{current_scope.get().prefix}{name or op.rpartition('.')[2]}"
    return locate(error, "build", node_name, op, error_details(inputs, user_line()))


def error_details(
    inputs: Sequence[tuple[str, DType, Shape, str | None]], source: SourceLine
) -> list[str]:
    """Return the lines to print under an error: one for each input, and then the user's line.

    Each of `inputs` is the name of an argument, its dtype, its shape and the node that it comes
    from.
    """
    rows = [(f"{arg}: {dtype}{shape}", name) for arg, dtype, shape, name in inputs[:_INPUTS_SHOWN]]
    width = max((len(left) for left, _ in rows), default=0)
    lines = [
        f"{left:{width}} from {repr(name) if name else 'a plain value'}" for left, name in rows
    ]
    if len(inputs) > len(rows):
        lines.append(f"and {len(inputs) - len(rows)} more inputs")
    return [*lines, f"created at {source}"]


def node_names(nodes: Sequence[Node], most: int = 12) -> str:
    """Return the names of the first `most` nodes for a message, with a count of the rest."""
    names = ", ".join(repr(node.name) for node in nodes[:most]) or "no nodes"
    return names if len(nodes) <= most else f"{names} and {len(nodes) - most} more"
