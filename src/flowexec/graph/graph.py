"""A graph: nodes in the order they were added, each with its shapes inferred on the way in."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from flowexec.core.errors import InvalidArgumentError, NotFoundError, locate, suggestion
from flowexec.core.forks import ForkAware
from flowexec.core.op_def import OpDef
from flowexec.core.registry import REGISTRY
from flowexec.core.source import SourceLine, user_line
from flowexec.graph import upward
from flowexec.graph.names import NameTable
from flowexec.graph.node import Node, error_details
from flowexec.graph.operands import operand_arrays
from flowexec.graph.scopes import checked_name, current_scope, scope_with
from flowexec.graph.tensor import Tensor, TensorLike


class Graph(ForkAware):
    """A growing set of nodes. Inside `with graph:`, builders add to it."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._by_name: dict[str, Node] = {}
        self._names = NameTable(self._by_name)
        super().__init__()

    def reset_threads(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        scope = current_scope.get()
        current_scope.set(scope._replace(graphs=(*scope.graphs, self)))
        return self

    def __exit__(self, *exc_info: object) -> None:
        scope = current_scope.get()
        current_scope.set(scope._replace(graphs=scope.graphs[:-1]))

    def __repr__(self) -> str:
        return f"<Graph of {len(self._nodes)} nodes>"

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, each after all that it depends on."""
        return tuple(self._nodes)

    def node(self, name: str) -> Node:
        """The node of that name."""
        if not isinstance(name, str) or name not in self._by_name:
            hint = suggestion(str(name), self._by_name)
            raise NotFoundError(f"the graph has no node {name!r}{hint}")
        self._names.warn_if_repeated(name)
        return self._by_name[name]

    def tensor(self, name: str) -> Tensor:
        """The tensor named `node:index`. A node's bare name stands for its first output."""
        node_name, colon, index = str(name).rpartition(":")
        if not (colon and index.isdecimal()) or (
            name in self._by_name and node_name not in self._by_name
        ):
            node_name, index = name, "0"
        node = self.node(node_name)
        if int(index) >= len(node.outputs):
            raise NotFoundError(
                f"there is no tensor {name!r}: {node} has {len(node.outputs)} outputs"
            )
        return node.outputs[int(index)]

    def summary(self) -> object:
        """A table of nodes, ops, dtypes and shapes: HTML in a notebook, and text elsewhere."""
        return upward.summary(self)

    @contextlib.contextmanager
    def control_dependencies(self, inputs: Iterable[Node | Tensor] | None) -> Iterator[None]:
        """Make the nodes built in this block run after `inputs`. None lifts outer blocks."""
        if isinstance(inputs, Node | Tensor):
            inputs = [inputs]
        nodes = [x.node if isinstance(x, Tensor) else x for x in inputs or ()]
        for node in nodes:
            if not isinstance(node, Node) or node.graph is not self:
                raise InvalidArgumentError(f"{node!r} is not a node or tensor of this graph")
        outer = () if inputs is None else current_scope.get().control_inputs
        with self, scope_with(control_inputs=tuple(dict.fromkeys([*outer, *nodes]))):
            yield

    def create_node(
        self,
        op: str,
        flat_inputs: Iterable[TensorLike] = (),
        attrs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Node:
        """Add a node of any registered op. Attrs that the inputs imply may be left out."""
        op_def = REGISTRY.op(op)
        if isinstance(flat_inputs, Tensor):
            raise InvalidArgumentError(f"the inputs of op {op} must be a list, not one tensor")
        flat = list(flat_inputs)
        try:
            groups = op_def.group_inputs(flat, op_def.accept_attrs(attrs or {}))
        except InvalidArgumentError as error:
            raise locate(error, "build", name or op, op, error_details([], user_line())) from None
        with self:
            return self._add(op_def, groups, attrs or {}, name)

    def _add(
        self,
        op: OpDef,
        groups: Sequence[Sequence[Any]],
        given_attrs: Mapping[str, Any],
        name: str | None = None,
    ) -> Node:
        """Add a node, given a list of operands for each input argument; or fail and add nothing."""
        scope, source = current_scope.get(), user_line()
        wanted = scope.prefix + (op.name.rpartition(".")[2] if name is None else checked_name(name))
        with self._lock:
            mark = len(self._nodes)
            try:
                if scope.graphs and scope.graphs[-1] is not self:
                    raise InvalidArgumentError("its inputs are not from the graph being built")
                attrs = op.accept_attrs(given_attrs)
                groups = self._as_tensors(op, groups, attrs, source)
                op.complete_attrs(attrs, [[x._facts.dtype for x in group] for group in groups])
                inputs = tuple([x for group in groups for x in group])
                after = tuple([node for node in scope.control_inputs if node.graph is self])
                node = self._append(op, inputs, attrs, wanted, after, source)
            except Exception as error:
                details = error_details(_described(op, groups), source)
                self._roll_back(mark)
                failure = locate(error, "build", self._names.free(wanted), op.name, details)
                raise failure.with_traceback(None) from failure.__cause__
            if name is not None and node.name != wanted:
                self._names.note_repeat(wanted, node.name)
            return node

    def _as_tensors(
        self, op: OpDef, groups: Sequence[Sequence[Any]], attrs: dict[str, Any], source: SourceLine
    ) -> list[list[Tensor]]:
        def as_tensor(operand: Any) -> Tensor:
            if not isinstance(operand, Tensor):
                const = {"value": operand, "dtype": operand.dtype}
                name = current_scope.get().prefix + "Const"
                return self._append(REGISTRY.op("Const"), (), const, name, (), source).outputs[0]
            if operand.node.graph is not self:
                raise InvalidArgumentError(f"{operand!r} belongs to another graph")
            return operand

        return [list(map(as_tensor, group)) for group in operand_arrays(op, groups, attrs)]

    def _append(
        self,
        op: OpDef,
        inputs: tuple[Tensor, ...],
        attrs: dict[str, Any],
        wanted_name: str,
        after: tuple[Node, ...],
        source: SourceLine,
    ) -> Node:
        name = self._names.free(wanted_name)
        inferred = op.infer(name, [x._facts for x in inputs], attrs)
        device = current_scope.get().device
        node = Node(self, name, op, inputs, attrs, inferred, after, device, source)
        self._nodes.append(node)
        self._by_name[name] = node
        return node

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """For a builder that adds several nodes: if it fails, none of them stays."""
        with self._lock:
            mark = len(self._nodes)
            try:
                yield
            except BaseException:
                self._roll_back(mark)
                raise

    def _roll_back(self, mark: int) -> None:
        while len(self._nodes) > mark:
            name = self._nodes.pop().name
            del self._by_name[name]
            self._names.release(name)


def _described(op: OpDef, groups: Sequence[Sequence[Any]]) -> list[Any]:
    return [
        (arg.name, x.dtype, x.shape, x.node.name)
        for arg, group in zip(op.inputs, groups, strict=True)
        for x in group
        if isinstance(x, Tensor)
    ]
