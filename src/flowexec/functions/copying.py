"""Copy a function's nodes into another graph, where their shapes are inferred again."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.types import dims as d
from flowexec.core.types.facts import MAX_FOLLOWED, Facts
from flowexec.core.types.shapes import Shape
from flowexec.devices import Unplaced
from flowexec.functions.renaming import Renaming
from flowexec.graph.building import current_graph
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.identity import ensure_shape, identity, placeholder_with_default
from flowexec.kernels.control.batching import add_batched, with_any_rows
from flowexec.kernels.control.branches import add_if
from flowexec.kernels.control.guarding import add_guarded
from flowexec.kernels.control.loops import add_while
from flowexec.kernels.control.mapping import add_map
from flowexec.kernels.state.variables import CELL

# This pairs a new node with the tensors that stand for the outputs of its original.
_Added = tuple[Node, Sequence[Tensor]]

_BATCH_SETTINGS = "max_size", "max_wait", "allow_mixing", "policies"


class Copier:
    """A copier of the nodes of one graph or subgraph into the graph that is being built.

    The copies are named under `prefix`, and `tensors` maps each original tensor to its copy.
    Weights and variables are copied into `outermost` instead, under `shared_prefix`, once for all
    calls.
    """

    def __init__(self, prefix: str, outermost: Graph, shared_prefix: str) -> None:
        self.sizes = Renaming(prefix)
        self.tensors: dict[Tensor, Tensor] = {}
        self._nodes: dict[Node, Node] = {}
        self._prefix = prefix
        self._outermost = outermost
        self._shared_prefix = shared_prefix

    def copies_of(self, nodes: Iterable[Node]) -> list[Node]:
        """Return the copies of `nodes`, to use as control inputs.

        Inputs and weights are left out, since there is no need to wait for them.
        """
        return [self._nodes[node] for node in nodes if node in self._nodes]

    def copy(self, node: Node, after: Sequence[Node] = ()) -> None:
        """Copy a node whose inputs have been copied, and make it wait for the nodes in `after`."""
        if node.op == "Placeholder":
            return
        scope = current_scope.get()
        own_waits = self.copies_of(node.control_inputs)
        waits = tuple(dict.fromkeys([*scope.control_inputs, *own_waits, *after]))
        device = scope.device if isinstance(node.device, Unplaced) else node.device
        name = current_graph()._names.free(self._prefix + node.name)
        outputs: Sequence[Tensor]
        with scope_with(prefix="", device=device, control_inputs=waits):
            if not _is_shared(node):
                outputs = self._copy_local(node, name)
            elif own_waits:
                outputs = [identity(self._shared(node), name=f"{name}/after")]
                self._nodes[node] = outputs[0].node
            else:
                outputs = [self._shared(node)]
        for old, new in zip(node.outputs, outputs, strict=False):
            # The copy of a function's input is the caller's argument, which must not be replaced.
            if self.tensors.setdefault(old, new) is new:
                self.sizes.learn_shape(old.shape, new.shape)

    def _copy_local(self, node: Node, name: str) -> Sequence[Tensor]:
        """Copy a node that calls do not share, and return the copies of its outputs."""
        inputs = [self.tensors[x] for x in node.inputs]
        try:
            try:
                new, outputs = self._add(node, inputs, name)
            except InvalidArgumentError:
                # A branch or a loop body may be meant for other sizes, and must fail only if it
                # runs. So the node is added again without the caller's sizes.
                if not isinstance(node.graph, Subgraph):
                    raise
                pairs = zip(node.inputs, inputs, strict=True)
                new, outputs = self._add(
                    node, [_without_callers_sizes(*x, f"{name}/input") for x in pairs], name
                )
        except OpError as error:
            if error.node_name == name:
                error._details = (*error._details[:-1], f"created at {node.source}")
            raise
        self._nodes[node] = _with_origin(new, node, self._prefix)
        return outputs

    def _add(self, node: Node, inputs: list[Tensor], name: str) -> _Added:
        if node._def.function_attrs:
            return _CONTROL_FLOW_COPIERS[node.op](self, node, inputs, name)
        attrs = {key: self.sizes.attr(value) for key, value in node._attrs.items()}
        groups = node._def.group_inputs(inputs, attrs)
        return _added(current_graph()._add(node._def, groups, attrs, name))

    def _shared(self, node: Node) -> Tensor:
        """Return the shared copy of a weight or a variable, captured into the current graph."""
        owner = self._outermost
        # The node may itself be a copy, if this function has inlined another.
        original = node.graph._originals.get(node, node)
        shared = original if original.graph is owner else owner._copies.get(original)
        if shared is None:
            inside = node.graph.prefix if isinstance(node.graph, Subgraph) else ""
            name = owner._names.free(self._shared_prefix + node.name.removeprefix(inside))
            with scope_with(graphs=(owner,), control_inputs=()):
                shared = owner._add(node._def, [], node._attrs, name)
            _with_origin(shared, node, self._shared_prefix)
            owner._copies[original], owner._originals[shared] = shared, original
        return current_graph()._capture(shared.outputs[0])

    def _subgraph(
        self, old: Subgraph, parameters: Sequence[Facts], sizes: Renaming | None = None
    ) -> Subgraph:
        """Return a copy of the subgraph `old`, whose parameters have the facts in `parameters`."""
        new, inner = Subgraph(current_graph(), self._prefix + old.prefix), copy.copy(self)
        inner.tensors, inner._nodes, inner.sizes = {}, {}, (sizes or self.sizes).nested()
        with new.building():
            for tensor, facts in zip(old.inputs, parameters, strict=True):
                parameter = new.parameter(facts, tensor.node.name.removeprefix(old.prefix))
                _with_origin(parameter.node, tensor.node, self._prefix)
                inner.tensors[tensor] = parameter
                inner.sizes.learn_shape(tensor.shape, parameter.shape)
            for node in old.needed_nodes():
                inner.copy(node)
        new.outputs = [inner.tensors[x] for x in old.outputs]
        new.targets = inner.copies_of(old.targets)
        return new

    def _if(self, node: Node, inputs: list[Tensor], name: str) -> _Added:
        condition, *arguments = inputs
        facts = [x._facts for x in arguments]
        then = self._subgraph(node._attrs["then_branch"], facts)
        otherwise = self._subgraph(node._attrs["else_branch"], facts)
        return _added(add_if(condition, arguments, then, otherwise, name))

    def _while(self, node: Node, inputs: list[Tensor], name: str) -> _Added:
        old: Subgraph = node._attrs["body"]
        variables = [
            new._facts
            if result is parameter and parameter.shape == initial.shape
            else Facts(dtype=new.dtype, shape=self.sizes.shape(parameter.shape))
            for parameter, result, initial, new in zip(
                old.inputs, old.outputs, node.inputs, inputs, strict=True
            )
        ]
        test = self._subgraph(node._attrs["cond"], variables)
        return _added(add_while(inputs, test, self._subgraph(old, variables), name))

    def _map_rows(self, node: Node, inputs: list[Tensor], name: str) -> _Added:
        count = len(node._attrs["Trows"])
        mapped, whole = inputs[:count], inputs[count:]
        rows = [Facts(dtype=x.dtype, shape=x.shape[1:]) for x in mapped]
        body = self._subgraph(node._attrs["body"], [*rows, *(x._facts for x in whole)])
        return _added(add_map(mapped, whole, body, node._attrs["limit"], name))

    def _guarded(self, node: Node, inputs: list[Tensor], name: str) -> _Added:
        attrs, count = node._attrs, len(node._attrs["Tin"])
        body = self._subgraph(attrs["body"], [x._facts for x in inputs])
        return _added(add_guarded(inputs[:count], inputs[count:], body, attrs["policies"], name))

    def _batched(self, node: Node, inputs: list[Tensor], name: str) -> _Added:
        attrs, count = node._attrs, len(node._attrs["Trows"])
        joined, whole = inputs[:count], inputs[count:]
        firsts = [x.shape[0] for x in node.inputs[:count] if x.shape.rank]
        row_names = [x.name for x in firsts if isinstance(x, d.Symbolic) and x.name]
        renamed = self._distinct_names(node, [*row_names, *attrs["pad_names"]], name)
        sizes = self.sizes.nested(renamed)
        if renamed:
            joined = [
                ensure_shape(new, sizes.shape(old.shape), name=free_name(f"{name}/input"))
                for old, new in zip(node.inputs, joined, strict=False)
            ]
        # The function may leave the number of rows unnamed, while the caller's name for it also
        # occurs in a tensor that is not batched. That tensor must not keep the name.
        changing = Shape([x.shape[0] for x in joined if x.shape.rank]).names
        whole = [
            _without_callers_sizes(old, new, f"{name}/input") if new.shape.names & changing else new
            for old, new in zip(node.inputs[count:], whole, strict=True)
        ]
        prefix = self._prefix + attrs["body"].prefix
        rows = [with_any_rows(x, prefix) for x in joined]
        # Inside the body, a name for the number of rows stands for the rows of the whole batch.
        inside = sizes.nested(dict.fromkeys(row_names, d.named(f"{prefix}rows")))
        body = self._subgraph(attrs["body"], [*rows, *(x._facts for x in whole)], inside)
        settings = {key: attrs[key] for key in _BATCH_SETTINGS}
        padded = [
            (size.name, filler)
            for own, filler in zip(attrs["pad_names"], attrs["pad_values"], strict=True)
            if isinstance(size := sizes.dim(d.named(own)), d.Symbolic)  # An int needs no padding.
        ]
        settings |= {"pad_names": [x for x, _ in padded], "pad_values": [x for _, x in padded]}
        new = add_batched(joined, whole, body, settings, name)
        if not renamed:
            return _added(new)
        return new, [
            ensure_shape(result, self.sizes.shape(old.shape), name=free_name(f"{name}/result"))
            for old, result in zip(node.outputs, new.outputs, strict=True)
        ]

    def _distinct_names(self, node: Node, changing: list[str], name: str) -> dict[str, d.Dim]:
        """Return new names for the sizes in `changing` that have no distinct name in the caller.

        Batching changes those sizes, so each needs a name of its own. The caller may have given an
        expression for one, or the same name as for another size.
        """
        sizes = {own: self.sizes.dim(d.named(own)) for x in node.inputs for own in x.shape.names}
        renamed: dict[str, d.Dim] = {}
        for own in changing:
            size = sizes[own]
            others = {x for key, dim in sizes.items() if key != own for x in Shape([dim]).names}
            if isinstance(size, d.Symbolic) and (size.name is None or size.name in others):
                renamed[own] = d.named(f"{name}.{own}")
        return renamed


_CONTROL_FLOW_COPIERS = {
    "Batched": Copier._batched,
    "fx.Guarded": Copier._guarded,
    "If": Copier._if,
    "MapRows": Copier._map_rows,
    "While": Copier._while,
}


def free_name(wanted: str) -> str:
    """Return a name that is free in the current scope. Repeating a name would cause a warning."""
    prefix = current_scope.get().prefix
    return current_graph()._names.free(prefix + wanted).removeprefix(prefix)


def _added(node: Node) -> _Added:
    return node, node.outputs


def _is_shared(node: Node) -> bool:
    """Return whether `node` is a variable or a weight, which all calls share.

    Scalars and small tensors of ints or bools are copied for each call instead, because the check
    of a batched body reads their values.
    """
    if node.op != "Const":
        return node.op == CELL
    value = node._attrs["value"]
    return bool(value.ndim) and (value.dtype.kind not in "biu" or value.size > MAX_FOLLOWED)


def _with_origin(new: Node, old: Node, prefix: str) -> Node:
    """Give a copy the source line, the origin and the kernel generation of its original."""
    new.source, new._generation, new._origin = old.source, old._generation, old._origin
    if old._origin is not None and old._origin.path:
        new._origin = old._origin._replace(path=prefix + old._origin.path)
    return new


def _without_callers_sizes(old: Tensor, new: Tensor, name: str) -> Tensor:
    """Return `new`, with its value and any sizes that `old` did not fix hidden from inference.

    If the value of `old` was known, return `new` as it is.
    """
    if old._facts.known_value is not None:
        return new
    return placeholder_with_default(
        new, old.shape.as_list() if old.shape else None, name=free_name(name)
    )
