"""Which tensors cannot be fed, because a static shape was worked out from their value."""

from __future__ import annotations

from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor


def node_relying_on(tensor: Tensor) -> Node | None:
    """A node whose inferred shape would be wrong if `tensor` had another value."""
    if tensor._facts.value is None:
        return None
    carriers = {tensor}  # tensors whose known value derives from that of `tensor`
    for node in tensor.graph._nodes[tensor.node._index + 1 :]:
        if any(node.inputs[i] in carriers for i in node._asked_for_shapes):
            return node
        if any(node.inputs[i] in carriers for i in node._asked_for_values):
            carriers.update(out for out in node.outputs if out._facts.value is not None)
    return None
