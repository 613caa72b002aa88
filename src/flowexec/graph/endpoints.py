"""Find the inputs and the outputs of a graph.

A GraphDef does not declare its outputs, so they are guessed from the nodes that nothing reads, and
from TensorFlow's conventions for names.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import subgraphs
from flowexec.graph.tensor import Tensor, short_name

INPUT_OPS = "Placeholder", "PlaceholderWithDefault"
_STORED_OPS = "Const", "Variable", "VariableV2", "VarHandleOp"
_COPYING_OPS = "Identity", "ReadVariableOp"
# These ops run for their effects. Their inputs were computed only for them, so are not outputs.
_EFFECT_OPS = re.compile(
    r"Assert|Assign\w*|(Resource)?(Sparse)?Apply\w+|Save(V2|Slices)?|Restore(V2|Slice)?"
    r"|MergeV2Checkpoints|(Initialize|Lookup)Table(Import|Insert|FromTextFile)?(V2)?"
    r"|MakeIterator|Queue(Enqueue|Close)\w*|PrintV2"
)
# An *observer* is a node of one of these ops, or in one of these name scopes. A tensor that only
# observers read may still be an output.
_OBSERVER_OPS = re.compile(r"_Retval|\w*Summary\w*|IsVariableInitialized|VarIsInitializedOp")
_OBSERVER_NAMES = re.compile(
    r"(^|/)(gradients|gradient_tape|save|Initializer|report_uninitialized_\w+)(_\d+)?/"
    r"|/(pred_id|switch_t|switch_f)$"
)
# These names mark unused nodes that are not outputs. TensorFlow numbers the nodes that it adds as
# it inlines calls, loops and branches, as in `while/exit/_39`. It also leaves behind shapes that it
# did not need, and the updates of metrics.
_LEFTOVER_NAMES = re.compile(r"/(_\d+|([Ss]hape|update_op)(_\d+)?)$")
# A function that TensorFlow 2 traced returns each of its results through one of these.
_RETURN_NAME = re.compile(r"Identity(_\d+)?")
_EXIT_NAME = re.compile(r".*/Exit(_\d+)?")
_MERGE_NAME = re.compile(r".*/Merge(_\d+)?")


def inputs_of(graph: Graph) -> list[Tensor]:
    """Return the placeholders of `graph`, including those that have defaults."""
    return [node.outputs[0] for node in graph.nodes if node.op in INPUT_OPS and node.outputs]


def likely_outputs(graph: Graph) -> list[Tensor]:
    """Return the outputs that a model declares, or else the tensors that are computed but not used.

    If the user has added nodes to a model, their results replace the outputs that they read.
    """
    nodes = graph.nodes
    if (declared := graph._endpoints) is not None:
        own = list(nodes[declared.last._index + 1 :])
        outputs = list(declared.outputs.values())
    else:
        own = [node for node in nodes if not _is_from_tensorflow(node)]
        outputs = _outputs_of_file([node for node in nodes if _is_from_tensorflow(node)])
    read = {x for node in own for x in node.inputs}
    outputs = [x for x in outputs if x not in read]
    ends = _sinks(own, [node for node in nodes if not _is_observer(node)])
    # Constants and variables count as outputs only in a graph that has no others.
    computed = [node for node in ends if not _is_stored(node)]
    outputs += [x for node in (computed if computed or outputs else ends) for x in _results(node)]
    return list(dict.fromkeys(outputs))


def _outputs_of_file(nodes: list[Node]) -> list[Tensor]:
    """Guess the outputs among imported nodes, by TensorFlow's conventions."""
    if returned := [x for node in nodes if node.op == "_Retval" for x in node.inputs]:
        return returned
    ends = _sinks(nodes, [node for node in nodes if not _is_observer(node)])
    leftover = _leftover_exits(nodes, set(ends))
    ends = [x for x in ends if x not in leftover and not _LEFTOVER_NAMES.search(x.name)] or ends
    if not all(map(_is_stored, ends)):
        ends = [x for x in ends if not _is_stored(x) or _RETURN_NAME.fullmatch(x.name)]
    return [x for node in ends for x in _results(node)]


def _sinks(nodes: Sequence[Node], readers: Sequence[Node]) -> list[Node]:
    """Return those of `nodes` that may be results, and that none of `readers` needs."""
    used: set[Node] = set()
    pending = list(readers)
    while pending:
        node = pending.pop()
        for source in (*(x.node for x in node.inputs), *node.control_inputs):
            if source not in used and _forwards_use(source):
                pending.append(source)
            used.add(source)
    return [
        node
        for node in nodes
        if node not in used
        and node.op not in INPUT_OPS
        and not (_is_observer(node) or _is_effect(node))
    ]


def _leftover_exits(nodes: list[Node], ends: set[Node]) -> set[Node]:
    """Return the exits of each TensorFlow 1 loop whose unused exits are not outputs.

    Freezing a graph keeps only the exits that were asked for, so an unused counter shows that the
    graph was not frozen. If some other exit of that loop is used, the unused ones are left over.
    """
    exits: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op == "Identity" and _EXIT_NAME.fullmatch(node.name) and node.inputs:
            exits[node.inputs[0].node].append(node)
    return {
        node
        for group in exits.values()
        if any(x in ends and x.name.endswith("/Exit") and _is_count(x) for x in group)
        and not ends.issuperset(group)
        for node in group
    }


def _is_count(node: Node) -> bool:
    return all(x.dtype.kind == "i" and x.shape.rank == 0 for x in node.outputs)


def _is_from_tensorflow(node: Node) -> bool:
    """Return whether TensorFlow's naming conventions apply to `node`, unlike a user's or ONNX's."""
    if node._origin is not None:
        return not node._origin.op
    patterns = _OBSERVER_OPS, _EFFECT_OPS
    return node._def.obstacle is not None and any(x.fullmatch(node.op) for x in patterns)


def _is_observer(node: Node) -> bool:
    """Return whether `node` is an observer, whose inputs may still be outputs of the graph."""
    if node.op == "fx.ToBytes" and node.inputs[0].node.op in INPUT_OPS:
        return node.name == f"{node.inputs[0].node.name}/bytes"  # The loader added this node.
    matches = _OBSERVER_OPS.fullmatch(node.op) or _OBSERVER_NAMES.search(node.name)
    return node.op == "NoOp" or (matches is not None and _is_from_tensorflow(node))


def _forwards_use(node: Node) -> bool:
    """Return whether `node` is an observer whose inputs count as used if it is used itself."""
    return (node.op == "NoOp" or node.name.endswith("/pred_id")) and _is_from_tensorflow(node)


def _is_effect(node: Node) -> bool:
    return _is_from_tensorflow(node) and _EFFECT_OPS.fullmatch(node.op) is not None


def _is_stored(node: Node) -> bool:
    """Return whether `node` is a constant or a variable, or only passes one on."""
    while node.op in _COPYING_OPS and node.inputs:
        node = node.inputs[0].node
    return node.op in _STORED_OPS


def _results(node: Node) -> Sequence[Tensor]:
    """Return a node's outputs, without a batch norm's training outputs or a Merge's index."""
    is_merge = _is_from_tensorflow(node) and _MERGE_NAME.fullmatch(node.name)
    has_extras = node.op.startswith("FusedBatchNorm") or (is_merge and node.op == "IdentityN")
    return node.outputs[:1] if has_extras else node.outputs


def unsupported_in(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield the stand-ins for nodes that could not be imported, in `nodes` and their subgraphs."""
    for node in nodes:
        if node._def.obstacle is not None:
            yield node
        for subgraph in subgraphs(node):
            yield from unsupported_in(subgraph.nodes)


def needed_for(outputs: Iterable[Tensor], stops: Iterable[Node] = ()) -> set[Node]:
    """Return the nodes that `outputs` depend on, without searching past the nodes in `stops`."""
    needed, ends, pending = set(), set(stops), [x.node for x in outputs]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            if node not in ends:
                pending += [*(x.node for x in node.inputs), *node.control_inputs]
    return needed


def feeds_past_unsupported(graph: Graph, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors to feed so that computing `outputs` needs no unsupported node.

    They are the outputs of the unsupported nodes that are nearest to `outputs`.
    """
    blocked = {node for node in graph.nodes if any(unsupported_in([node]))}
    read = {x for node in needed_for(outputs, blocked) - blocked for x in node.inputs}
    return [x for node in graph.nodes if node in blocked for x in node.outputs if x in read]


class Ends(NamedTuple):
    """The bounds of the part of a graph that a display shows.

    That part is whatever `outputs` and `targets` need, back as far as `inputs` or placeholders.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    targets: Sequence[Node]


def ends_of(graph: Graph) -> Ends:
    """Return the bounds for displaying a whole graph. Each of the user's own nodes is a target."""
    own = [node for node in graph.nodes if node._origin is None]
    if (known := graph._endpoints) is not None:
        return Ends(known.inputs, known.outputs, own)
    if len(own) == len(graph.nodes):
        return Ends({}, {}, own)
    likely = [x for x in likely_outputs(graph) if x.node._origin is not None]
    guesses = {short_name(x): x for x in likely}
    return Ends({}, guesses, own if guesses or own else graph.nodes)
