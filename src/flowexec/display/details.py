"""All that there is to say of a node or a part, a line at a time: for hovering, and for cells."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Callable, Iterator

from flowexec.display import wording as w
from flowexec.display.structure import describing
from flowexec.display.structure.ops import chief_node
from flowexec.display.structure.parts import Part
from flowexec.display.view import View
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor, type_of

_MOST_LINES = 8  # of one kind


def part_details(part: Part, view: View) -> list[str]:
    """The first line is the name that `expand` and `around` know it by."""
    leaf = part.children[-1] if part.kind == "holder" else part
    if leaf.children:
        lines = list(_group_lines(part, view))
    elif len(leaf.nodes) != 1:
        lines = list(_file_node_lines(leaf, view))
    else:
        node = leaf.nodes[0]
        lines = [f"node {node.name}"] * (node.name != part.name)
        lines += node_details(node, view.type_of)
        direct = set(node.inputs)
        lines += weight_lines([x for x in leaf.weights if x not in direct and x.node is not node])
        # The text of the line and not its place: a cell's file name changes from run to run.
        is_telling = node._origin is None and not view.tree.is_from_one_line
        if is_telling and (code := linecache.getline(*node.source).strip()):
            lines.append(f"made by: {code}")
    return [part.name, *lines]


def node_details(node: Node, typed: Callable[[Tensor], str] = type_of) -> list[str]:
    """Return lines with a node's op, inputs, outputs and attrs."""
    lines = [f"op {node.op}, on {node.device}"]
    for word, tensors in ("in", node.inputs), ("out", node.outputs):
        lines += _some(word, tensors, typed)
    lines += w.first_few([f"after: {other.name}" for other in node.control_inputs], _MOST_LINES)
    if node._def.obstacle is not None:
        return [*lines, f"cannot run: {node._def.obstacle}"]
    return lines + _attr_lines(node)


def weight_lines(weights: list[Tensor]) -> list[str]:
    """Return each weight's name and type, and under them its range and first values."""
    lines = []
    for x in weights[:_MOST_LINES]:
        array, stored = describing.held_array(x.node), describing.stored_shape(x)
        layout = f", held as {x.shape}" * (x.node.op == "Const" and stored != x.shape)
        lines.append(f"weight: {x.node.name}  {array.dtype}{stored}{layout}")
        lines.append(f"  {describing.values_of(array)}")
    return lines + [f"and {len(weights) - _MOST_LINES:,} more"] * (len(weights) > _MOST_LINES)


def _some(word: str, tensors: tuple[Tensor, ...], typed: Callable[[Tensor], str]) -> list[str]:
    lines = []
    for x in tensors[:_MOST_LINES]:
        lines.append(f"{word}: {w.short_name(x)}  {typed(x)}")
        if x.node.op == "Const" and x.node._def.obstacle is None:
            if (short := w.constant_text(x)) != type_of(x):
                lines[-1] += f" = {short}"
            else:
                lines.append(f"  {describing.values_of(describing.held_array(x.node))}")
    return lines + [f"and {len(tensors) - _MOST_LINES:,} more"] * (len(tensors) > _MOST_LINES)


def _attr_lines(node: Node) -> list[str]:
    implied = {attr for arg in node._def.inputs for attr in (arg.type_attr, arg.length_attr)}
    implied |= {"value", "dtype"} if node.op == "Const" else set()
    return [f"{k} = {w.attr_text(v)}" for k, v in node._attrs.items() if k not in implied]


def _file_node_lines(leaf: Part, view: View) -> Iterator[str]:
    """Describe an input, an output, or a node of a model's file that became several."""
    if leaf.nodes:
        ops = ", ".join(dict.fromkeys(map(w.short_op, leaf.nodes)))
        yield f"op {leaf.word}, built from {w.counted(len(leaf.nodes), 'node')}: {ops}"
    yield from _flow_lines(leaf, view)
    yield from weight_lines(leaf.weights)
    if leaf.nodes:
        yield from _attr_lines(chief_node(leaf.nodes))


def _group_lines(group: Part, view: View) -> Iterator[str]:
    words = Counter(leaf.word for leaf in group.leaves).most_common()
    listed = w.first_few([f"{count:,} {word}" for word, count in words], _MOST_LINES)
    yield f"{w.counted(len(group.leaves), 'op')}: {', '.join(listed)}"
    yield from _flow_lines(group, view)
    if weights := group.all_weights():
        yield w.counted(describing.count_parameters(weights), "parameter")
        yield from weight_lines(weights) if len(weights) <= _MOST_LINES else ()


def _flow_lines(part: Part, view: View) -> list[str]:
    inside = set(part.leaves)
    links = [x for leaf in part.leaves for x in leaf.sources if x.source not in inside]
    taken = tuple(dict.fromkeys(x.tensor for x in links if x.tensor is not None))
    given = () if part.leaves[0].kind == "output" else tuple(part.results())
    return _some("in", taken, view.type_of) + _some("out", given, view.type_of)
