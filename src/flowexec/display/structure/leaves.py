"""This module makes the tree's leaves, one for each input, output and shown node, and links
them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from flowexec.core.types.dtypes import is_float
from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.structure.ops import (
    Importance,
    importance_of,
    is_weight,
    main_node,
    op_name_of,
    settings_of,
)
from flowexec.display.structure.parts import Kind, Link, Part
from flowexec.display.structure.wiring import Wiring, is_shown_open
from flowexec.display.values import held_array
from flowexec.graph.endpoints import INPUT_OPS, Ends
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, is_parameter
from flowexec.graph.tensor import Tensor

_AXES = {"axis", "dim", "dimension", "perm", "reduction_indices", "split_dim", "paddings"}
_IGNORED_ATTRS = {"seed", "seed2", "value", "initial"}


def make_leaves(wiring: Wiring, ends: Ends) -> list[Part]:
    """Return the leaves in topological order. `scopes` gives the ops their final names later."""
    inputs = [_end("input", name, x) for name, x in ends.inputs.items()]
    ops = [_op(nodes, wiring) for nodes in _by_file_node(wiring.shown)]
    outputs = [_end("output", name, x) for name, x in ends.outputs.items()]
    leaf_of = {node: leaf for leaf in ops for node in leaf.nodes}
    maker = {x: leaf for leaf in ops for node in leaf.nodes for x in node.outputs}
    maker |= {leaf.outputs[0]: leaf for leaf in inputs}
    for leaf in ops:
        for node in leaf.nodes:
            for x in wiring.sources(node):
                _link(maker[x], leaf, x)
            for other in wiring.waits_for(node):
                _link(leaf_of[other], leaf, None)
    for leaf, x in zip(outputs, wiring.outputs.values(), strict=True):
        _link(maker[x], leaf, x)
    taken = {node.name for node in leaf_of}
    for leaf in (x for x in outputs if x.name in taken or x.name in ends.inputs):
        leaf.name += " (output)"
    for node, host in wiring.hosts.items():
        if node is not host and not any(x in maker for x in node.outputs):
            leaf_of[host].folded.append(node)
    firsts: dict[Hashable, Tensor] = {}
    for leaf in ops:
        _add_contents(leaf, wiring)
        leaf.weights = list(dict.fromkeys(firsts.setdefault(_identity(x), x) for x in leaf.weights))
        leaf.prepares_mask = _prepares_mask(leaf)
    leaves, numbers = [*inputs, *ops, *outputs], dict[Hashable, int]()
    for leaf in leaves:
        leaf.fingerprint = numbers.setdefault(_fingerprint(leaf), len(numbers))
    return leaves


def _by_file_node(nodes: list[Node]) -> list[list[Node]]:
    """Group the nodes that came from one node of a model's file, unless it has subgraphs to
    show.
    """
    apart = {node._origin for node in nodes if is_shown_open(node)}
    together: dict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        origin = node._origin
        is_piece = origin is not None and origin.op and origin not in apart
        key = (node.graph, origin) if is_piece and node.op != "Placeholder" else node
        together[key].append(node)
    return list(together.values())


def _end(kind: Kind, name: str, tensor: Tensor) -> Part:
    leaf = Part(kind, name, name)
    leaf.outputs, leaf.op_name = [tensor], kind
    if kind == "input" and tensor.node.op in INPUT_OPS:
        leaf.nodes = [tensor.node]
    return leaf


def _op(nodes: list[Node], wiring: Wiring) -> Part:
    last = nodes[-1]
    has_default = last.op == "PlaceholderWithDefault" and not wiring.sources(last)
    is_input = (last.op == "Placeholder" or has_default) and len(nodes) == 1
    leaf = Part("input" if is_input else "op", last.name, last.name)
    leaf.nodes, leaf.is_user_made = nodes, last._origin is None or is_input
    leaf.op_name, leaf.async_nodes = op_name_of(last), sum(map(traits.is_async, nodes))
    leaf.settings = settings_of(main_node(nodes))
    if is_parameter(last):
        leaf.op_name = "parameter"
    elif is_input and last._origin is not None:
        leaf.op_name = "input"
    return leaf


def _link(source: Part, target: Part, tensor: Tensor | None) -> None:
    if source is not target:
        link = Link(source, target, tensor)
        target.sources.append(link)
        source.consumers.append(link)


def _add_contents(leaf: Part, wiring: Wiring) -> None:
    """Fill in a leaf's constants, weights, importance and outputs."""
    last = leaf.nodes[-1]
    for node in leaf.nodes:
        for role, x in wiring.constants(node):
            leaf.constants.setdefault(x, role)
    held = [x.outputs[0] for x in leaf.nodes if x.op in ("Const", "VariableCell") and x.outputs]
    if any(x._def.function_attrs and not is_shown_open(x) for x in leaf.nodes):
        held += [x.outputs[0] for x in leaf.folded if x.op == "Const" and x.graph is not last.graph]
    leaf.weights = [x for x in dict.fromkeys([*leaf.constants, *held]) if _has_weights(x)]
    has_table = any(x.shape.rank == 2 for x in leaf.weights)
    leaf.importance = max(importance_of(node, has_table) for node in leaf.nodes)
    unchanged = traits.passed_on(last) if last.op == "While" else ()
    taken = [x.tensor for x in leaf.consumers if x.tensor is not None]
    own = [x for x in last.outputs if x.index not in unchanged]
    leaf.outputs = list(dict.fromkeys([*own, *taken]))
    leaf.unused = [] if taken or (last._origin and last._def.has_effects) else own


def _identity(weight: Tensor) -> Hashable:
    """Return a key that is equal for the constants that came from one weight of a file.

    A weight of an ONNX file may become several constants: one in each subgraph, or in two layouts.
    """
    origin = weight.node._origin
    return origin if origin and origin.shape else weight.node


def _fingerprint(leaf: Part) -> Hashable:
    """Return a key for what a leaf does, ignoring the values of its weights and other numbers."""
    nodes = tuple((node.op, node.device, _attrs_of(node)) for node in leaf.nodes)
    axes = tuple(w.constant_text(x) for x, role in leaf.constants.items() if role in _AXES)
    types = tuple((x.dtype, x.shape) for x in (*leaf.weights, *leaf.outputs[:1]))
    return leaf.op_name, nodes, axes, types, tuple(leaf.settings)


def _attrs_of(node: Node) -> Hashable:
    """Return a node's attrs as part of a fingerprint."""
    attrs = [(key, node._attrs[key]) for key in sorted(node._attrs)]
    if node._def.module is None:
        kept = (x for key, x in attrs if key not in _IGNORED_ATTRS)
        return tuple(w.attr_text(x) for x in kept if not isinstance(x, np.dtype | Subgraph))
    # A user's attr may be any object, so such objects are compared by identity.
    plain = str, bytes, int, float, list, tuple, dict
    return tuple(repr(x) if isinstance(x, plain) else id(x) for _, x in attrs)


def _prepares_mask(leaf: Part) -> bool:
    """Return whether a leaf only moves or compares bools, integers and masks."""
    if leaf.kind != "op" or leaf.importance > Importance.MOVE or leaf.weights:
        return False
    return not any(x.carries_data for x in leaf.sources)


def _has_weights(constant: Tensor) -> bool:
    node = constant.node
    if node._def.obstacle is not None:
        return False
    return is_float(held_array(node).dtype) if node.op == "VariableCell" else is_weight(constant)
