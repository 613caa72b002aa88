"""This module defines `Graph`, which keeps nodes in order and infers their shapes."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, SupportsIndex

from flowexec.core.errors import InvalidArgumentError, NotFoundError, locate
from flowexec.core.ops.op_def import Inferred, OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.forks import ForkAware
from flowexec.core.system.source import SourceLine, user_line
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import is_several
from flowexec.graph import upward
from flowexec.graph.names import NameTable, ScopeTable, find_node, nodes_called
from flowexec.graph.node import NOT_PICKLED, Node, builder_error, error_details
from flowexec.graph.operands import as_tensors
from flowexec.graph.scopes import checked_name, current_scope, scope_with
from flowexec.graph.tensor import Tensor, TensorLike

if TYPE_CHECKING:
    import networkx as nx


class Endpoints(NamedTuple):
    """The inputs and outputs of a loaded model under the model's own names, and its last node."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    last: Node


class Graph(ForkAware):
    """A growing set of nodes. Inside `with graph:`, builders add to it."""

    _outer: Graph | None = None  # While a subgraph is being built, this is the graph around it.
    _endpoints: Endpoints | None = None  # This is set for a loaded model, and is saved with it.
    # These are the operands of the builders that are running, from which symbolic sizes are read.
    # The lock guards them.
    _operands: Sequence[object] = ()

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._by_name: dict[str, Node] = {}
        self._names = NameTable(self._by_name)
        self._scopes = ScopeTable()
        # All the inlined calls of a function share one copy of its weights and variables. These map
        # each original node to its copy in this graph, and each copy back to its original.
        self._copies: dict[Node, Node] = {}
        self._originals: dict[Node, Node] = {}
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        scope = current_scope.get()
        current_scope.set(scope._replace(graphs=(*scope.graphs, self._innermost())))
        return self

    def __exit__(self, *exc_info: object) -> None:
        scope = current_scope.get()
        current_scope.set(scope._replace(graphs=scope.graphs[:-1]))

    def __repr__(self) -> str:
        return f"<Graph of {len(self._nodes)} nodes>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise TypeError(NOT_PICKLED)

    def __str__(self) -> str:
        return repr(self.show())

    def _repr_html_(self) -> str:
        return self.show()._repr_html_()

    @property
    def nodes(self) -> tuple[Node, ...]:
        """All the nodes, in an order in which each comes after the nodes that it depends on."""
        return tuple(self._nodes)

    def node(self, name: str) -> Node:
        """Return the node called `name`.

        Inside a function that is building a subgraph, such as a branch, that subgraph's nodes are
        found too, with or without its name prefix.
        """
        return find_node(self, name)

    def tensor(self, name: str) -> Tensor:
        """Return the tensor called `node:index`. A node's bare name stands for its first output."""
        node_name, colon, index = str(name).rpartition(":")
        if not (colon and index.isdecimal()) or (
            nodes_called(self, name) and not nodes_called(self, node_name)
        ):
            node_name, index = name, "0"
        node = self.node(node_name)
        if int(index) >= len(node.outputs):
            raise NotFoundError(
                f"there is no tensor {name!r}: {node} has {len(node.outputs)} outputs"
            )
        return node.outputs[int(index)]

    def show(
        self,
        /,
        around: Tensor | Node | str | None = None,
        *,
        depth: int = 2,
        expand: Iterable[Tensor | Node | str] = (),
        trace: upward.Recorder | None = None,
        **sizes: int,
    ) -> upward.Drawing:
        """Return a drawing of the layers and blocks, which is SVG in a notebook and text elsewhere.

        `expand` names the groups to open. `around` limits the drawing to one block, or to the nodes
        within `depth` edges of a node. A name may be a box's label, a path, the end of a path, or a
        glob. With a `trace`, each box shows its share of the time. Keywords such as `batch=32`
        replace symbolic sizes with numbers.
        """
        return upward.show(self, around, depth, expand, trace, sizes)

    def summary(
        self,
        /,
        *,
        expand: Iterable[Tensor | Node | str] = (),
        trace: upward.Recorder | None = None,
        **sizes: int,
    ) -> upward.Summary:
        """Return a table of the layers, with their kinds, output shapes and parameters.

        Keywords such as `batch=32` give values to symbolic sizes. The table then also shows bytes,
        operations and a step's estimated peak memory. `expand` and `trace` work as they do for
        `show`. The table is HTML in a notebook, and text elsewhere.
        """
        return upward.summary(self, expand, trace, sizes)

    def to_networkx(self) -> nx.MultiDiGraph[str]:
        """Return a NetworkX graph of the nodes' names, with an edge per input and control input."""
        return upward.to_networkx(self)

    def to_dot(self) -> str:
        """Return the graph in Graphviz's DOT language."""
        return upward.to_dot(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph to a GraphDef file that `fx.load` can read. The write is atomic."""
        upward.save(self, path)

    @contextlib.contextmanager
    def control_dependencies(self, inputs: Iterable[Node | Tensor] | None) -> Iterator[None]:
        """Make the nodes that are built in this block run after `inputs`.

        Nested blocks add up. Pass None to ignore the dependencies of the enclosing blocks.
        """
        alone = isinstance(inputs, Tensor) or not (inputs is None or isinstance(inputs, Iterable))
        given: Any = [inputs] if alone else () if inputs is None else inputs
        nodes = [x.node if isinstance(x, Tensor) else x for x in given]
        nodes = list(filter(None, map(self._innermost()._control_input_for, nodes)))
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
        try:
            if isinstance(flat_inputs, Tensor) or not is_several(flat_inputs):
                raise InvalidArgumentError(f"the inputs must be a list, not {flat_inputs!r}")
            if not isinstance(attrs, Mapping | None):
                raise InvalidArgumentError(f"the attrs must be a dict, not {attrs!r}")
            accepted = op_def.accept_attrs(attrs or {})
            groups = op_def.group_inputs(list(flat_inputs), accepted)
        except InvalidArgumentError as error:
            raise builder_error(error, op, name) from None
        with self:
            return self._add(op_def, groups, accepted, name)

    def _own_node(self, name: str) -> Node | None:
        return self._by_name.get(name)

    def _free_scope(self, wanted: str) -> str:
        """Return `wanted`, with a suffix if a node has that name or is named under it."""
        self._scopes.add(node.name for node in self._nodes[self._scopes.count :])
        return self._scopes.free(wanted)

    def _innermost(self) -> Graph:
        """Return the graph that new nodes belong in: the subgraph being built, or this graph."""
        graphs = current_scope.get().graphs
        graph: Graph | None = graphs[-1] if graphs else None
        while graph is not None and graph is not self:
            graph = graph._outer
        return self if graph is None else graphs[-1]

    def _capture(self, tensor: Tensor) -> Tensor:
        """Return the tensor that stands for `tensor` in this graph, or raise if none can."""
        if tensor.graph is not self:
            raise InvalidArgumentError(f"{tensor!r} {tensor.graph._why_unusable()}")
        return tensor

    def _control_input_for(self, node: Node) -> Node | None:
        """Return the control input that makes a node of this graph run after `node`.

        A subgraph returns None for a node outside it, since the node that holds the subgraph waits
        instead.
        """
        if not isinstance(node, Node) or node.graph is not self:
            raise InvalidArgumentError(f"{node!r} is not a node or tensor of this graph")
        return node

    def _why_unusable(self) -> str:
        """Return the end of the error message for using one of this graph's tensors elsewhere."""
        return "belongs to another graph"

    def _add(
        self,
        op: OpDef,
        groups: Sequence[Sequence[Any]],
        given_attrs: Mapping[str, Any],
        name: str | None = None,
    ) -> Node:
        """Add a node, given a list of operands for each input argument. On failure, add nothing."""
        scope, source = current_scope.get(), user_line()
        is_in_scope = bool(scope.graphs) and scope.graphs[-1] is self
        if not is_in_scope and (inner := self._innermost()) is not self:
            return inner._add(op, groups, given_attrs, name)
        wanted = scope.prefix + (op.name.rpartition(".")[2] if name is None else checked_name(name))
        with self._lock:
            mark = len(self._nodes)
            try:
                if not is_in_scope:
                    self._check_addable(bool(scope.graphs))
                attrs = op.accept_attrs(given_attrs) if given_attrs else {}
                groups = as_tensors(self, op, groups, attrs, source)
                inputs = tuple(itertools.chain.from_iterable(groups))
                op.complete_attrs(attrs, groups)
                free_name = self._names.free(wanted)
                inferred = op.infer(free_name, [x._facts for x in inputs], attrs, True)
            except Exception as error:
                details = error_details(_describe_inputs(op, groups, mark), source)
                self._roll_back(mark)
                failure = locate(error, "build", self._names.free(wanted), op.name, details)
                raise failure.with_traceback(None) from failure.__cause__
            if name is not None and free_name != wanted:
                self._names.note_repeat(wanted, free_name)
            after = scope.control_inputs and tuple(
                x for x in scope.control_inputs if x.graph is self
            )
            return self._append(
                Node(self, free_name, op, inputs, attrs, inferred, after, scope.device, source)
            )

    def _check_addable(self, is_another_in_scope: bool) -> None:
        """Raise an error if this graph cannot take a node while it is not the current graph."""
        if is_another_in_scope:
            raise InvalidArgumentError("its inputs are not from the graph being built")

    def _add_operand(self, array: Array, source: SourceLine) -> Tensor:
        """Add a Const node for a plain operand.

        This skips `_add`, since such nodes are very common and `array` has been checked already.
        """
        scope, op = current_scope.get(), REGISTRY.op("Const")
        name = self._names.free(scope.prefix + op.name)
        attrs = {"value": array, "dtype": array.dtype}
        inferred = Inferred([Facts.of(array)], (), ())
        node = Node(self, name, op, (), attrs, inferred, (), scope.device, source)
        return self._append(node).outputs[0]

    def _append(self, node: Node) -> Node:
        self._nodes.append(node)
        self._by_name[node.name] = node
        return node

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Remove the nodes that this block adds if it raises. The caller must hold the lock."""
        mark = len(self._nodes)
        try:
            yield
        except BaseException:
            self._roll_back(mark)
            raise

    def _keep_only(self, nodes: Sequence[Node]) -> None:
        """Remove all nodes but `nodes`, which must be in order and include their dependencies."""
        self._roll_back(0)
        for index, node in enumerate(nodes):
            self._append(node)._index = index

    def _roll_back(self, mark: int) -> None:
        """Remove all but the first `mark` nodes, and free their names."""
        if mark < self._scopes.count:
            self._scopes = ScopeTable()
        while len(self._nodes) > mark:
            node = self._nodes.pop()
            del self._by_name[node.name]
            self._names.release(node.name)
            if node in self._originals:
                del self._copies[self._originals.pop(node)]


def _describe_inputs(op: OpDef, groups: Sequence[Sequence[Any]], mark: int) -> list[Any]:
    """Describe the tensors among a failed node's operands, for `error_details`."""

    def origin(node: Node) -> str | None:
        # The constants added since `mark` are about to be removed, so their names are left out.
        return None if node.op == "Const" and node._index >= mark else node.name

    return [
        (arg.name, x.dtype, x.shape, origin(x.node))
        for arg, group in zip(op.inputs, groups, strict=True)
        for x in group
        if isinstance(x, Tensor)
    ]
