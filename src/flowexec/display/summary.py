"""A graph as a table of nodes, ops, dtypes and shapes."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping

from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.shapes.binding import bound_shapes
from flowexec.display.shapes.memory import Memory
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor

_MOST_INPUTS = 8
_INDENT = "\N{NO-BREAK SPACE}" * 2


class Summary:
    """Shows as HTML in a notebook, and as aligned text anywhere else.

    It has bytes if `sizes` are given, or if no shape needs any.
    """

    def __init__(self, graph: Graph, sizes: Mapping[str, int], most_rows: int | None = 500) -> None:
        self._shapes = bound_shapes(graph, sizes)
        is_static = self._shapes and all(shape.is_static for shape in self._shapes.values())
        self._memory = Memory(graph, self._shapes) if sizes or is_static else None
        self._folded = _implicit_constants(graph)
        self._header = ["node", "op", "dtype", "shape", *["bytes"] * bool(self._memory), "inputs"]
        listed = list(self._listed(graph, 0))
        self._rows = [row for entry in listed[:most_rows] for row in self._rows_of(*entry)]
        hidden = len(listed) - len(listed[:most_rows])
        self._footer = [f"... and {hidden:,} more nodes"] * bool(hidden)
        if self._memory:
            self._footer += map(w.printable, self._memory_notes(self._memory))

    def __repr__(self) -> str:
        table = w.aligned([self._header, *self._rows], right=self._bytes_column())
        return "\n".join([*table, *self._footer]).replace(_INDENT, "  ")

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            sides = ["right" if at == self._bytes_column() else "left" for at in range(len(cells))]
            marked = [
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            ]
            return f"<tr>{''.join(marked)}</tr>"

        body = "\n".join(line("td", row) for row in self._rows)
        footer = "".join(f"<p>{html.escape(note)}</p>" for note in self._footer)
        return (
            f'<div class="{w.NOT_MATHS}"><table><thead>{line("th", self._header)}</thead>'
            f"<tbody>\n{body}\n</tbody></table>{footer}</div>"
        )

    def _bytes_column(self) -> int | None:
        return self._header.index("bytes") if self._memory else None

    def _listed(
        self, graph: Graph, depth: int, holder: Node | None = None
    ) -> Iterator[tuple[Node, int, Tensor | None]]:
        """Each node that gets rows, with its depth in subgraphs; a parameter, with its argument."""
        starts = {}
        if holder is not None and isinstance(graph, Subgraph):
            arguments = traits.arguments(holder, graph)
            starts = {x.node: start for x, start in zip(graph.inputs, arguments, strict=True)}
        for node in graph.nodes:
            if node not in self._folded:
                yield node, depth, starts.get(node)
            for subgraph in traits.subgraphs(node):
                yield from self._listed(subgraph, depth + 1, node)

    def _rows_of(self, node: Node, depth: int, argument: Tensor | None) -> Iterator[list[str]]:
        op = node.op if argument is None else "parameter"
        op += " (cannot run)" * (node._def.obstacle is not None)
        inputs = [
            w.constant_text(x) if x.node in self._folded else w.short_name(x)
            for x in (node.inputs if argument is None else [argument])
        ]
        inputs += [f"^{other.name}" for other in node.control_inputs]
        listing = w.printable(", ".join(w.first_few(inputs, _MOST_INPUTS)))
        indent, op = _INDENT * depth, w.printable(op)
        if not node.outputs:
            blanks = [""] * (len(self._header) - 3)
            yield [indent + w.printable(node.name), op, *blanks, listing]
        for x in node.outputs:
            name, shape = w.printable(w.short_name(x)), w.printable(str(self._shapes[x]))
            size = [_bytes_cell(x, self._memory)] if self._memory else []
            yield [indent + name, op, str(x.dtype), shape, *size, "" if x.index else listing]

    def _memory_notes(self, memory: Memory) -> Iterator[str]:
        size, node = memory.peak
        where = "" if node is None else f", at {node.name!r}"
        yield f"estimated peak: {'at least ' * bool(memory.left_out)}{_amount(size)}{where}"
        if memory.constants:
            yield f"constants, held for the life of the graph: {_amount(memory.constants)} more"
        if memory.left_out:
            listed = [f"{w.short_name(x)} {x.dtype}{self._shapes[x]}" for x in memory.left_out]
            count = w.counted(len(listed), "tensor")
            yield f"left out, {count} of unknown size: {', '.join(w.first_few(listed, 3))}"
            if names := sorted({name for x in memory.left_out for name in self._shapes[x].names}):
                yield f"to count more, give a size to {', '.join(w.first_few(names, 8))}"


def _implicit_constants(graph: Graph) -> set[Node]:
    """Those that nobody named, and that show among the inputs of some node."""
    nodes = list(traits.all_nodes(graph))
    awaited = {other for node in nodes for other in node.control_inputs}
    used = {x.node for node in nodes for x in node.inputs}
    return {
        node
        for node in used - awaited
        if node.op == "Const" and w.is_named_after_op(node) and not node.control_inputs
    }


def _bytes_cell(tensor: Tensor, memory: Memory) -> str:
    size = memory.bytes_of(tensor)
    return "view of " * (tensor in memory.owners) + ("?" if size is None else f"{size:,}")


def _amount(size: int) -> str:
    units = ["KiB", "MiB", "GiB", "TiB"]
    power = min(max(size.bit_length() - 1, 0) // 10, len(units))
    exact = w.counted(size, "byte")
    return f"{size / 1024**power:,.1f} {units[power - 1]} ({exact})" if power else exact
