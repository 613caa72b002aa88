"""This module decides which nodes are shown, what flows between them, and where the rest are
folded.

Three kinds of node are folded away. *Plumbing* passes its inputs on unchanged, so its consumers are
wired to those inputs. A *static* node is computed from constants and sizes alone, and its consumers
get the weights that went into it. A model's *checks* are needed only as control inputs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from flowexec.core.ops.op_def import flat_args
from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.structure.ops import (
    ONNX_CONTROL_FLOW,
    Importance,
    importance_of,
    importance_of_op,
    is_weight,
)
from flowexec.graph.endpoints import Ends
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import all_nodes, nodes_needed_by, subgraphs
from flowexec.graph.tensor import Tensor

_PLUMBING = {
    *["Identity", "IdentityN", "NoOp", "Snapshot", "StopGradient", "PreventGradient"],
    *["EnsureShape", "CheckNumerics", "fx.ToBytes", "fx.ToText", "fx.TensorListStrict"],
}
_READING_SIZES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "TensorListLength"}


class Wiring:
    """A graph and its subgraphs as one flow, in which the nodes of `kept` are never folded.

    A holder's inputs feed the parameters of its subgraphs, and their results feed the holder.
    `hosts` maps each node to the shown node that stands for it.
    """

    def __init__(self, graph: Graph, ends: Ends, kept: Collection[Node] = ()) -> None:
        self._holders = {x: node for node in all_nodes(graph) for x in subgraphs(node)}
        self._kept = {x for node in kept for x in self._with_holders(node)}
        self._fed = set(ends.inputs.values())
        # This maps an output of plumbing, or a captured tensor, to its real source.
        self._same: dict[Tensor, Tensor] = {}
        # These are the operands of each needed node except plumbing, in topological order.
        self._operands: dict[Node, list[Tensor]] = {}
        self.needed: list[Node] = []
        self._add(graph, [*ends.outputs.values()], ends.targets, {})
        self.outputs = {name: self._source(x) for name, x in ends.outputs.items()}
        lasts = self._last_nodes(ends)
        # This maps each static node to the weights that it is computed from.
        self._static: dict[Node, tuple[Tensor, ...]] = {}
        self._fold_static_nodes(lasts)
        shown = self._reached([*lasts, *self._kept, *filter(_must_be_seen, self._operands)])
        self.shown = [node for node in self._operands if node in shown and node not in self._static]
        self.hosts = self._find_hosts()
        self._measured = self._find_measured()

    def sources(self, node: Node) -> list[Tensor]:
        """Return the graph inputs and the outputs of shown nodes that feed `node`."""
        return self._data_of(node) + self._measured.get(node, [])

    def waits_for(self, node: Node) -> list[Node]:
        """Return the control inputs of `node` that are shown.

        Control inputs within a model only order its checks, so they are left out.
        """
        others = [*node.control_inputs, *(x for inner in subgraphs(node) for x in inner.targets)]
        others += [y for x in node.inputs if x.node.op == "Const" for y in x.node.control_inputs]
        own = [x for x in dict.fromkeys(others) if x._origin is None and x in self._operands]
        return [x for x in own if x not in self._static]

    def constants(self, node: Node) -> Iterator[tuple[str, Tensor]]:
        """Yield each constant that is folded into `node`, after the name of the argument that it
        is.
        """
        operands = self._operands[node]
        if is_shown_open(node) or node.op == "Placeholder":
            roles = ["from" if node.op == "Placeholder" else "result"] * len(operands)
        else:
            roles = [arg.name for arg in flat_args(node._def.inputs, node._attrs)]
        for role, x in zip(roles, operands, strict=False):
            if self._is_static(x):
                held = [x] if x.node.op == "Const" else self._static[x.node]
                yield from ((role, constant) for constant in held)

    def _with_holders(self, node: Node) -> Iterator[Node]:
        yield node
        while node.graph in self._holders:
            yield (node := self._holders[node.graph])

    def _source(self, tensor: Tensor) -> Tensor:
        return self._same.get(tensor, tensor)

    def _data_of(self, node: Node) -> list[Tensor]:
        return [x for x in self._operands[node] if not self._is_static(x)]

    def _is_static(self, tensor: Tensor) -> bool:
        return tensor.node in self._static and tensor not in self._fed

    def _add(
        self,
        graph: Graph,
        results: Sequence[Tensor],
        targets: Sequence[Node],
        arguments: dict[Node, Tensor],
    ) -> None:
        """Record the operands of the nodes that `results` and `targets` need.

        `arguments` maps each parameter of a subgraph to the tensor that it starts from.
        """
        kept = [node for node in self._kept if node.graph is graph]
        for node in nodes_needed_by(results, [*targets, *kept], self._fed):
            if node.outputs and all(x in self._fed for x in node.outputs):
                continue
            operands = [arguments[node]] if node in arguments else list(node.inputs)
            if is_shown_open(node):
                operands = self._add_subgraphs(node)
            self.needed.append(node)
            if self._is_plumbing(node):
                pairs = zip(node.outputs, operands, strict=False)
                self._same.update((x, self._source(y)) for x, y in pairs if x not in self._fed)
            elif not (node.outputs and node.outputs[0] in self._same):
                self._operands[node] = list(map(self._source, operands))
                for index in traits.passed_on(node) if node.op == "While" else ():
                    self._same[node.outputs[index]] = self._source(node.inputs[index])

    def _add_subgraphs(self, holder: Node) -> list[Tensor]:
        """Add a holder's subgraphs, and return its operands.

        Those are the inputs that no subgraph uses, and the subgraphs' results.
        """
        passed_on, results = traits.passed_on(holder), []
        taken: set[Tensor] = set()
        for subgraph in subgraphs(holder):
            starts = {}
            pairs = list(zip(subgraph.inputs, traits.arguments(holder, subgraph), strict=False))
            for index, (parameter, argument) in enumerate(pairs):
                if index in passed_on and parameter.node not in self._kept:
                    self._same[parameter] = self._source(argument)
                else:
                    starts[parameter.node] = argument
            own = [node for node in subgraph.nodes if node._origin is None]
            mark = len(self.needed)
            self._add(subgraph, subgraph.outputs, [*subgraph.targets, *own], starts)
            used = {x for node in self.needed[mark:] for x in node.inputs}
            taken.update(y for x, y in pairs if x in used or x.node in self._operands)
            is_body = holder.op == "While" and subgraph is holder._attrs["body"]
            results += [
                x for i, x in enumerate(subgraph.outputs) if not (is_body and i in passed_on)
            ]
        return [*(x for x in holder.inputs if x not in taken), *results]

    def _is_plumbing(self, node: Node) -> bool:
        is_builtin = node._def.module is None and node._def.obstacle is None
        is_candidate = is_builtin and node._origin is not None and node not in self._kept
        return is_candidate and node.op in _PLUMBING

    def _last_nodes(self, ends: Ends) -> list[Node]:
        """Return the nodes that make the outputs, and the targets and user's nodes that feed
        nothing.
        """
        used = {x.node for node in self.needed for x in node.inputs}
        used.update(x.node for operands in self._operands.values() for x in operands)
        wanted = {*ends.targets, *(node for node in self._operands if node._origin is None)}
        unused = [node for node in self._operands if node in wanted and node not in used]
        return [x.node for x in self.outputs.values() if x not in self._fed] + unused

    def _fold_static_nodes(self, lasts: list[Node]) -> None:
        """Find the static nodes, except those that a shown node needs in order to have a source."""
        self._find_static()
        own = (x for x in self._operands if x._origin is None and x not in self._static)
        without_data = [x for x in own if x.op != "Placeholder" and not self._data_of(x)]
        if unfolded := self._static_behind([*lasts, *self._kept], without_data):
            self._kept |= unfolded
            self._find_static()  # Nodes that are computed from those are no longer static either.

    def _find_static(self) -> None:
        self._static = {}
        for node, operands in self._operands.items():
            if node.op == "VariableCell" and node._origin and node not in self._kept:
                self._static[node] = node.outputs  # A model's variable belongs to its layer.
            if node in self._kept or node._def.module is not None or not node._def.pure:
                continue
            if node.op == "Const":
                self._static[node] = node.outputs if is_weight(node.outputs[0]) else ()
            elif node._def.function_attrs or self.waits_for(node) or not _may_be_static(node):
                continue
            elif node.op in _READING_SIZES:
                self._static[node] = ()
            elif operands and node.op != "Placeholder" and all(map(self._is_static, operands)):
                weights = tuple(dict.fromkeys(x for y in operands for x in self._static[y.node]))
                # An embedding of positions is a layer, though no data goes into it.
                is_table = any(x.shape.rank == 2 for x in weights) and "Gather" in node.op
                if not weights or importance_of(node, is_table) < Importance.PRODUCT:
                    self._static[node] = weights

    def _static_behind(self, nodes: Iterable[Node], users: Iterable[Node]) -> set[Node]:
        """Return the static or kept `nodes`, and the static nodes that feed them or `users`.

        Constants are not counted among the nodes that feed them.
        """
        found = {x for x in nodes if x in self._static or x in self._kept}
        pending = [*found, *users]
        while pending:
            for x in self._operands.get(pending.pop(), ()):
                if self._is_static(x) and x.node.op != "Const" and x.node not in found:
                    found.add(x.node)
                    pending.append(x.node)
        return found

    def _reached(self, lasts: list[Node]) -> set[Node]:
        """Return `lasts` and every node that they need. This empties the list `lasts`."""
        reached: set[Node] = set()
        while lasts:
            if (node := lasts.pop()) not in reached and node in self._operands:
                reached.add(node)
                # Keras runs a recurrent cell once more, only to make zeros like its result.
                if not (node._origin and node.op == "ZerosLike" and node in self._static):
                    lasts += [x.node for x in self._operands[node] if x not in self._fed]
                lasts += [*self.waits_for(node), *self._with_holders(node)]
        return reached

    def _find_hosts(self) -> dict[Node, Node]:
        """Map each node to the shown node that stands for it: itself, or else its first
        consumer.
        """
        shown = set(self.shown)
        hosts = {node: node for node in shown}
        for node in reversed(self.needed):
            if (host := hosts.get(node)) is None:
                continue
            before = [x.node for x in (*node.inputs, *self._operands.get(node, ()))]
            for subgraph in subgraphs(node):
                before += subgraph.nodes if is_shown_open(node) else all_nodes(subgraph)
            hosts.update((x, host) for x in (*before, *node.control_inputs) if x not in shown)
        for node in self.needed:  # The remaining nodes only pass a result on to the outputs.
            if node not in hosts and node.inputs and node.inputs[0].node in hosts:
                hosts[node] = hosts[node.inputs[0].node]
        return hosts

    def _find_measured(self) -> dict[Node, list[Tensor]]:
        """Map each shown node to the tensors whose shapes it reads, and that nothing else uses."""
        measured: dict[Node, list[Tensor]] = {}
        taken = {x.node for node in self.shown for x in self._operands[node]}
        taken.update(x.node for x in self.outputs.values())
        for node in self._static:
            for x in self._operands[node] if node in self.hosts else ():
                is_there = x in self._fed or self.hosts.get(x.node) is x.node
                if is_there and x.node not in taken:
                    measured.setdefault(self.hosts[node], []).append(x)
                    taken.add(x.node)
        return measured


def is_shown_open(node: Node) -> bool:
    """Return whether a node has subgraphs to show. A loop that stands for an LSTM has none."""
    if not node._def.function_attrs:
        return False
    return node._origin is None or node._origin.op in ("", *ONNX_CONTROL_FLOW)


def _may_be_static(node: Node) -> bool:
    """Return whether a node may be folded if it is static.

    The user's own nodes are folded only if they have a default name, and move data or give sizes.
    """
    if node._origin is not None or node.op == "Identity":
        return True
    gives_sizes = all(x._facts.value is not None and x.dtype.kind == "i" for x in node.outputs)
    is_minor = gives_sizes or importance_of_op(node.op) is Importance.MOVE
    return is_minor and w.is_named_after_op(node)


def _must_be_seen(node: Node) -> bool:
    """Return whether a node is shown even if no output reads it."""
    return node._origin is None or node._def.obstacle is not None or node._def.has_effects
