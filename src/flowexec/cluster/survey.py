"""What a step would do, as far as a cluster must know before it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from flowexec.graph.node import Node
from flowexec.graph.subgraph import nodes_needed_by, subgraphs
from flowexec.graph.tensor import Tensor


def needed_nodes(fetches: Sequence[Tensor | Node], feeds: Sequence[Tensor]) -> Iterator[Node]:
    """Those within subgraphs too."""
    tensors = [fetch for fetch in fetches if isinstance(fetch, Tensor)]
    targets = [fetch for fetch in fetches if isinstance(fetch, Node)]
    for node in nodes_needed_by(tensors, targets, set(feeds)):
        yield node
        for inner in subgraphs(node):
            yield from needed_nodes([*inner.outputs, *inner.targets], inner.inputs)
