"""Where a graph begins and ends. A GraphDef does not say, so its outputs are a guess."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import subgraphs
from flowexec.graph.tensor import Tensor

INPUT_OPS = "Placeholder", "PlaceholderWithDefault"
_STORED_OPS = "Const", "Variable", "VariableV2", "VarHandleOp"
_COPYING_OPS = "Identity", "ReadVariableOp"
# What goes into one of these was computed for it alone.
_EFFECT_OPS = re.compile(
    r"Assert|Assign\w*|(Resource)?(Sparse)?Apply\w+|Save(V2|Slices)?|Restore(V2|Slice)?"
    r"|MergeV2Checkpoints|(Initialize|Lookup)Table(Import|Insert|FromTextFile)?(V2)?"
    r"|MakeIterator|Queue(Enqueue|Close)\w*|PrintV2"
)
# These, and the nodes in these scopes, may read a result without making it any less of one.
_ONLOOKING_OPS = re.compile(r"NoOp|_Retval|\w*Summary\w*|IsVariableInitialized|VarIsInitializedOp")
_ONLOOKING_NAMES = re.compile(
    r"(^|/)(gradients|gradient_tape|save|Initializer|report_uninitialized_\w+)(_\d+)?/"
    r"|/(pred_id|switch_t|switch_f)$"
)


def inputs_of(graph: Graph) -> list[Tensor]:
    return [node.outputs[0] for node in graph.nodes if node.op in INPUT_OPS and node.outputs]


def likely_outputs(graph: Graph) -> list[Tensor]:
    """What the graph returns, if it was a function; else what it computes and does not use."""
    if returned := [x for node in graph.nodes if node.op == "_Retval" for x in node.inputs]:
        return list(dict.fromkeys(returned))
    working = [node for node in graph.nodes if not _is_onlooker(node)]
    used = {x.node for node in working for x in node.inputs}
    used.update(x for node in working for x in node.control_inputs)
    ends = [
        node
        for node in working
        if node not in used and node.op not in INPUT_OPS and not _EFFECT_OPS.fullmatch(node.op)
    ]
    # Stored values are results only in a graph that has no others.
    ends = [node for node in ends if not _is_stored(node)] or ends
    return [x for node in ends for x in _results(node)]


def _is_onlooker(node: Node) -> bool:
    if node.op == "fx.ToBytes" and node.inputs[0].node.op in INPUT_OPS:
        return node.name == f"{node.inputs[0].node.name}/bytes"  # The loader put it there.
    return bool(_ONLOOKING_OPS.fullmatch(node.op) or _ONLOOKING_NAMES.search(node.name))


def _is_stored(node: Node) -> bool:
    while node.op in _COPYING_OPS and node.inputs:
        node = node.inputs[0].node
    return node.op in _STORED_OPS


def _results(node: Node) -> Sequence[Tensor]:
    """The other outputs of a batch norm are for training."""
    return node.outputs[:1] if node.op.startswith("FusedBatchNorm") else node.outputs


def unsupported_in(nodes: Iterable[Node]) -> Iterator[Node]:
    """Among `nodes`, and in their subgraphs."""
    for node in nodes:
        if node._def.obstacle is not None:
            yield node
        for subgraph in subgraphs(node):
            yield from unsupported_in(subgraph.nodes)


def needed_for(outputs: Iterable[Tensor], stops: Iterable[Node] = ()) -> set[Node]:
    """The nodes that `outputs` depend on, looking no further than `stops`."""
    needed, ends, pending = set(), set(stops), [x.node for x in outputs]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            if node not in ends:
                pending += [*(x.node for x in node.inputs), *node.control_inputs]
    return needed


def feeds_past_unsupported(graph: Graph, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of the unsupported nodes that are nearest to `outputs`."""
    blocked = {node for node in graph.nodes if any(unsupported_in([node]))}
    read = {x for node in needed_for(outputs, blocked) - blocked for x in node.inputs}
    return [x for node in graph.nodes if node in blocked for x in node.outputs if x in read]
