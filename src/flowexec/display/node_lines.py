"""This module describes a node, its tensors and its weights as lines of text.

A notebook's cell shows these lines for a single node, so this module does not import the tree.
"""

from __future__ import annotations

from collections.abc import Callable

from flowexec.display import wording as w
from flowexec.display.values import held_array, stored_shape, values_of
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor, short_name, type_of

MOST_LINES = 8  # This limits each list of inputs, outputs, control inputs or weights.


def node_details(node: Node, typed: Callable[[Tensor], str] = type_of) -> list[str]:
    """Return lines with a node's op, inputs, outputs and attrs."""
    lines = [f"op {node.op}, on {node.device}"]
    for word, tensors in ("in", node.inputs), ("out", node.outputs):
        lines += tensor_lines(word, tensors, typed)
    lines += w.first_few([f"after: {other.name}" for other in node.control_inputs], MOST_LINES)
    if node._def.obstacle is not None:
        return [*lines, f"cannot run: {node._def.obstacle}"]
    return lines + attr_lines(node)


def weight_lines(weights: list[Tensor]) -> list[str]:
    """Return each weight's name and type, and under them its range and first values."""
    lines = []
    for x in weights[:MOST_LINES]:
        array, stored = held_array(x.node), stored_shape(x)
        layout = f", held as {x.shape}" * (x.node.op == "Const" and stored != x.shape)
        lines.append(f"weight: {x.node.name}  {array.dtype}{stored}{layout}")
        lines.append(f"  {values_of(array)}")
    return lines + [f"and {len(weights) - MOST_LINES:,} more"] * (len(weights) > MOST_LINES)


def tensor_lines(
    word: str, tensors: tuple[Tensor, ...], typed: Callable[[Tensor], str]
) -> list[str]:
    """Return each tensor's name and type after `word`, and a constant's values."""
    lines = []
    for x in tensors[:MOST_LINES]:
        lines.append(f"{word}: {short_name(x)}  {typed(x)}")
        if x.node.op == "Const" and x.node._def.obstacle is None:
            if (short := w.constant_text(x)) != type_of(x):
                lines[-1] += f" = {short}"
            else:
                lines.append(f"  {values_of(held_array(x.node))}")
    return lines + [f"and {len(tensors) - MOST_LINES:,} more"] * (len(tensors) > MOST_LINES)


def attr_lines(node: Node) -> list[str]:
    """Return the attrs that a node's inputs and outputs do not already imply."""
    implied = {attr for arg in node._def.inputs for attr in (arg.type_attr, arg.length_attr)}
    implied |= {"value", "dtype"} if node.op == "Const" else set()
    return [f"{k} = {w.attr_text(v)}" for k, v in node._attrs.items() if k not in implied]
