"""What a feed must keep true, because a static shape was worked out from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from flowexec.core.facts import Tracker
from flowexec.core.shapes import Shape
from flowexec.graph.node import Node
from flowexec.graph.subgraph import facts_given
from flowexec.graph.tensor import Tensor


def node_relying_on(tensor: Tensor) -> Node | None:
    """Return a node whose inferred shape would be wrong if `tensor` had another value."""
    facts = tensor._facts
    if facts.value is not None:
        carriers = {tensor}  # tensors whose known value derives from that of `tensor`
        for node in tensor.graph._nodes[tensor.node._index + 1 :]:
            if any(node.inputs[i] in carriers for i in node._asked_for_shapes):
                return node
            if any(node.inputs[i] in carriers for i in node._asked_for_values):
                carriers.update(out for out in node.outputs if out._facts.value is not None)
    has_hidden_value = facts.items or (facts.tracked and facts.tracked.value is not None)
    return _node_changed_by([tensor]) if has_hidden_value else None


def shapes_to_fit(fed: Sequence[Tensor]) -> list[Shape]:
    """Return the shapes that feeds are held to.

    Two tensors may share an unknown size. Their feeds must then agree only if a shape relies on it.
    """
    tracked = [(x._facts.tracked or x._facts).shape for x in fed]
    hidden = [shape.names - x.shape.names for x, shape in zip(fed, tracked, strict=True)]
    counts = Counter(name for names in hidden for name in names)
    sharing = [x for x, names in zip(fed, hidden, strict=True) if any(counts[n] > 1 for n in names)]
    return tracked if sharing and _node_changed_by(sharing) else [x.shape for x in fed]


def _node_changed_by(fed: Sequence[Tensor]) -> Node | None:
    """Return the first node that loses a size if no more than their shapes is known of `fed`."""
    nodes = fed[0].graph._nodes[min(x.node._index for x in fed) + 1 :]
    given = {x: Tracker().with_shape(x.dtype, x.shape) for x in fed}
    changed = facts_given(nodes, given)
    return next((x.node for x, facts in changed.items() if facts.shape != x.shape), None)
