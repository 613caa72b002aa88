"""Find out whether feeding a tensor could make an inferred shape wrong.

Inference may use a tensor's value, or a relation between its unknown sizes. A feed replaces the
tensor, so it must not break anything that a later shape was inferred from.
"""

from __future__ import annotations

from collections.abc import Sequence

from flowexec.core.types.dims import Symbolic, is_unknown
from flowexec.core.types.facts import Facts, Tracker
from flowexec.core.types.shapes import Shape
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, subgraphs
from flowexec.graph.tensor import Tensor


def node_relying_on(tensor: Tensor) -> Node | None:
    """Return a node whose inferred shape would be wrong if `tensor` had another value."""
    facts = tensor._facts
    if facts.value is not None:
        # These are the tensors whose known values derive from that of `tensor`.
        derived = {tensor}
        for node in tensor.graph._nodes[tensor.node._index + 1 :]:
            if any(node.inputs[i] in derived for i in node._asked_for_shapes):
                return node
            if any(node.inputs[i] in derived for i in node._asked_for_values):
                derived.update(out for out in node.outputs if out._facts.value is not None)
    has_hidden_value = facts.items or (facts.tracked and facts.tracked.value is not None)
    return _node_changed_by_feeding([tensor]) if has_hidden_value else None


def shapes_to_fit(fed: Sequence[Tensor]) -> list[Shape]:
    """Return the shape that the feed for each tensor in `fed` must match.

    Inference may relate sizes that all print as `?`, as in `[k, k]` or `[2*k]` for a hidden name
    `k`. Feeds must keep such a relation only if a later shape relies on it.
    """
    tracked = [x._facts.tracked_shape for x in fed]
    sizes = [size for shape in tracked for size in shape.dims or () if isinstance(size, Symbolic)]
    hidden = [size.name for size in sizes if is_unknown(size)]
    are_related = None in hidden or len(set(hidden)) < len(hidden)
    if are_related and _node_changed_by_feeding([x for x in fed if x._facts.tracked]):
        return tracked
    return [x.shape for x in fed]


def _node_changed_by_feeding(fed: Sequence[Tensor]) -> Node | None:
    """Return the first node whose shape changes if only the visible shapes of `fed` are known."""
    nodes = fed[0].graph._nodes[min(x.node._index for x in fed) + 1 :]
    return _first_changed(nodes, {x: _shape_only(x) for x in fed})


def _first_changed(nodes: Sequence[Node], known: dict[Tensor, Facts]) -> Node | None:
    """Infer `nodes` again with the facts in `known`, and return the first whose shape changes."""
    for node in nodes:
        if not any(x in known for x in node.inputs):
            continue
        if held := subgraphs(node):
            if any(_first_changed(x._nodes, _parameters(x, node, known)) for x in held):
                return node
            outputs = list(map(_shape_only, node.outputs))
        else:
            inputs = [known.get(x, x._facts) for x in node.inputs]
            outputs = node._def.infer(node.name, inputs, node._attrs, True).outputs
        for tensor, facts in zip(node.outputs, outputs, strict=True):
            if facts.shape != tensor.shape:
                return node
            _, _, value, items, tracked = tensor._facts
            # Otherwise only the shape was known, and that has not changed.
            if value is not None or items or tracked:
                known.setdefault(tensor, facts)
    return None


def _parameters(
    subgraph: Subgraph, holder: Node, known: dict[Tensor, Facts]
) -> dict[Tensor, Facts]:
    """Return the facts of the parameters that take a tensor in `known`."""
    return {
        x: known[outer] if x._facts is outer._facts else _shape_only(x)
        for x, outer in subgraph.arguments_in(holder).items()
        if outer in known
    }


def _shape_only(tensor: Tensor) -> Facts:
    return Tracker().with_shape(tensor.dtype, tensor.shape)
