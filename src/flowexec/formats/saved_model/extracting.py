"""Extract the nodes that some tensors need, so that no other node can make a load fail."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from flowexec.core.errors import DataLossError
from flowexec.formats.graph_def.schema import message
from flowexec.formats.importing.outline import Namer, Ref
from flowexec.formats.importing.outlining import graph_ref

_INPUT_OPS = "Placeholder", "PlaceholderV2", "PlaceholderWithDefault"


class Extract(NamedTuple):
    """A part of a graph, with the fields of a GraphDef. It copies no node that holds weights."""

    node: list[Any]
    library: Any
    versions: Any
    version: int
    # The name of the Placeholder in `node` that replaces each fed tensor.
    feeds: dict[Ref, str]

    def ref(self, tensor: Ref) -> Ref:
        """Return the tensor of this part that corresponds to a tensor of the whole graph."""
        return Ref(self.feeds[tensor]) if tensor in self.feeds else tensor


def nodes_by_name(graph_def: Any) -> dict[str, Any]:
    nodes = {node.name: node for node in graph_def.node}
    if len(nodes) < len(graph_def.node):
        raise DataLossError("it is damaged: two of its nodes have one name")
    return nodes


def extract(graph_def: Any, wanted: Iterable[Ref], fed: Iterable[Ref]) -> Extract:
    """Return the part of a graph that computes `wanted`, with a Placeholder for each tensor in
    `fed`.
    """
    nodes = nodes_by_name(graph_def)
    namer, feeds = Namer(nodes), {}
    for ref in fed:
        _require(ref.node, nodes)
        is_input = nodes[ref.node].op in _INPUT_OPS and not ref.slot
        feeds[ref] = name = ref.node if is_input else namer.fresh(f"{ref.node}/fed")
        nodes[name] = message("Node", name=name, op="Placeholder")
    needed, pending = set(), [*feeds.values(), *(feeds.get(ref, ref.node) for ref in wanted)]
    while pending:
        if (name := pending.pop()) not in needed:
            _require(name, nodes)
            needed.add(name)
            inputs = [feeds.get(graph_ref(text), text) for text in nodes[name].input]
            if inputs != list(nodes[name].input):
                (changed := message("Node")).CopyFrom(nodes[name])
                changed.input[:], nodes[name] = inputs, changed
            pending += [x[1:] if x.startswith("^") else graph_ref(x).node for x in inputs]
    kept = [node for name, node in nodes.items() if name in needed]
    return Extract(kept, graph_def.library, graph_def.versions, graph_def.version, feeds)


def _require(name: str, nodes: dict[str, Any]) -> None:
    if name not in nodes:
        raise DataLossError(f"it is damaged: it needs the node {name[:200]!r}, which it lacks")
