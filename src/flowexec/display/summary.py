"""A graph as a table: a row for each output, or for a node that has none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from flowexec.core.shapes import Shape
from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.shapes.binding import bound_shapes
from flowexec.display.shapes.memory import Memory
from flowexec.display.table import Table
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import subgraphs
from flowexec.graph.tensor import Tensor

_MOST_INPUTS = 8


def summary(graph: Graph, sizes: Mapping[str, int], most_nodes: int | None = 500) -> Table:
    """It has bytes if `sizes` are given, or if no shape needs any."""
    shapes = bound_shapes(graph, sizes)
    is_static = bool(shapes) and all(shape.is_static for shape in shapes.values())
    memory = Memory(graph, shapes) if sizes or is_static else None
    header = ["node", "op", "dtype", "shape", *(["bytes"] if memory else []), "inputs"]
    nodes = list(_nested(graph, "", {}))
    listed = nodes[:most_nodes]
    rows = [
        [row.get(column, "") for column in header]
        for node, indent, argument in listed
        for row in _rows(node, indent, argument, shapes, memory)
    ]
    notes = [f"... and {len(nodes) - len(listed):,} more nodes"] if len(listed) < len(nodes) else []
    if memory:
        notes += _memory_notes(memory, shapes)
    return Table(header, rows, notes, flush_right=["bytes"])


def _nested(
    graph: Graph, indent: str, arguments: Mapping[Tensor, Tensor]
) -> Iterator[tuple[Node, str, Tensor | None]]:
    """Each node with its indent, and if it is a subgraph's parameter, with its argument."""
    for node in graph.nodes:
        yield node, indent, arguments.get(node.outputs[0]) if node.outputs else None
        for inner in subgraphs(node):
            given = dict(zip(inner.inputs, traits.arguments(node, inner), strict=True))
            yield from _nested(inner, f"{indent}  ", given)


def _rows(
    node: Node,
    indent: str,
    argument: Tensor | None,
    shapes: Mapping[Tensor, Shape],
    memory: Memory | None,
) -> Iterator[dict[str, str]]:
    op = node.op if argument is None else "parameter"
    op += " (cannot run)" * (node._def.obstacle is not None)
    inputs = list(map(w.short_name, node.inputs if argument is None else [argument]))
    inputs += [f"^{other.name}" for other in node.control_inputs]
    listing = ", ".join(w.first_few(inputs, _MOST_INPUTS))
    if not node.outputs:
        yield {"node": indent + node.name, "op": op, "inputs": listing}
    for x in node.outputs:
        yield {
            "node": indent + w.short_name(x),
            "op": op,
            "dtype": str(x.dtype),
            "shape": str(shapes[x]),
            "bytes": _bytes_cell(x, memory) if memory else "",
            "inputs": "" if x.index else listing,
        }


def _bytes_cell(tensor: Tensor, memory: Memory) -> str:
    size = memory.bytes_of(tensor)
    return "view of " * (tensor in memory.owners) + ("?" if size is None else f"{size:,}")


def _memory_notes(memory: Memory, shapes: Mapping[Tensor, Shape]) -> Iterator[str]:
    size, node = memory.peak
    where = "" if node is None else f", at {node.name!r}"
    yield f"estimated peak: {'at least ' * bool(memory.left_out)}{w.amount(size)}{where}"
    if memory.constants:
        yield f"constants, held for the life of the graph: {w.amount(memory.constants)} more"
    if memory.left_out:
        listed = [f"{w.short_name(x)} {x.dtype}{shapes[x]}" for x in memory.left_out]
        count = w.counted(len(listed), "tensor")
        yield f"left out, {count} of unknown size: {', '.join(w.first_few(listed, 3))}"
        if names := sorted({name for x in memory.left_out for name in shapes[x].names}):
            yield f"to count more, give a size to {', '.join(w.first_few(names, 8))}"
