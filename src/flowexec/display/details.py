"""This module describes a part in full, as the lines of its hover text and of the side panel."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Iterator

from flowexec.display import wording as w
from flowexec.display.node_lines import (
    MOST_LINES,
    attr_lines,
    node_details,
    tensor_lines,
    weight_lines,
)
from flowexec.display.structure.ops import main_node
from flowexec.display.structure.parts import Part
from flowexec.display.values import count_parameters
from flowexec.display.view import View


def part_details(part: Part, view: View) -> list[str]:
    """Return the lines that describe a part.

    The first is the name that `expand` and `around` take.
    """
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
        # This shows the code and not its location, since a cell's file name changes between runs.
        is_informative = node._origin is None and not view.tree.is_from_one_line
        if is_informative and (code := linecache.getline(*node.source).strip()):
            lines.append(f"made by: {code}")
    return [part.name, *lines]


def _file_node_lines(leaf: Part, view: View) -> Iterator[str]:
    """Describe an input, an output, or a node of a model's file that became several."""
    if leaf.nodes:
        ops = ", ".join(dict.fromkeys(map(w.short_op, leaf.nodes)))
        yield f"op {leaf.op_name}, built from {w.counted(len(leaf.nodes), 'node')}: {ops}"
    yield from _flow_lines(leaf, view)
    yield from weight_lines(leaf.weights)
    if leaf.nodes:
        yield from attr_lines(main_node(leaf.nodes))


def _group_lines(group: Part, view: View) -> Iterator[str]:
    """Describe a group: its ops, the tensors that enter and leave it, and its weights."""
    words = Counter(leaf.op_name for leaf in group.leaves).most_common()
    listed = w.first_few([f"{count:,} {word}" for word, count in words], MOST_LINES)
    yield f"{w.counted(len(group.leaves), 'op')}: {', '.join(listed)}"
    yield from _flow_lines(group, view)
    if weights := group.all_weights():
        yield w.counted(count_parameters(weights), "parameter")
        yield from weight_lines(weights) if len(weights) <= MOST_LINES else ()


def _flow_lines(part: Part, view: View) -> list[str]:
    """Return a line for each tensor that enters or leaves a part."""
    inside = set(part.leaves)
    links = [x for leaf in part.leaves for x in leaf.sources if x.source not in inside]
    taken = tuple(dict.fromkeys(x.tensor for x in links if x.tensor is not None))
    given = () if part.leaves[0].kind == "output" else tuple(part.results())
    return tensor_lines("in", taken, view.type_of) + tensor_lines("out", given, view.type_of)
