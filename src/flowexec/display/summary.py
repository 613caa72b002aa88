"""A graph as a table of nodes, ops, dtypes and shapes."""

from __future__ import annotations

import html

from flowexec.graph.graph import Graph
from flowexec.graph.node import Node

_HEADER = ("node", "op", "dtype", "shape", "inputs")
_MAX_ROWS = 500
_MAX_INPUTS = 8


class Summary:
    """Shows as HTML in a notebook, and as aligned text anywhere else."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes
        self._rows = [row for node in nodes[:_MAX_ROWS] for row in _rows(node)]
        hidden = len(nodes) - _MAX_ROWS
        self._footer = f"... and {hidden} more nodes" if hidden > 0 else ""

    def __repr__(self) -> str:
        rows = [_HEADER, *self._rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, self._footer]).rstrip()

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            start = f'<{tag} style="text-align:left">'
            return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "\n".join(line("td", row) for row in self._rows)
        footer = f"<p>{self._footer}</p>" if self._footer else ""
        return (
            f"<table><thead>{line('th', _HEADER)}</thead><tbody>\n{body}\n</tbody></table>{footer}"
        )


def _rows(node: Node) -> list[tuple[str, ...]]:
    def label(name: str, index: int = 0) -> str:
        text = name if name.isprintable() else repr(name)
        return f"{text}:{index}" if index else text

    inputs = [label(x.node.name, x.index) for x in node.inputs]
    inputs += [f"^{label(other.name)}" for other in node.control_inputs]
    if len(inputs) > _MAX_INPUTS:
        inputs[_MAX_INPUTS:] = [f"and {len(inputs) - _MAX_INPUTS} more"]
    # A dimension that an op introduces carries the name of its node.
    types = [(str(x.dtype), label(str(x.shape))) for x in node.outputs] or [("", "")]
    return [
        (label(node.name, index), label(node.op), dtype, shape, "" if index else ", ".join(inputs))
        for index, (dtype, shape) in enumerate(types)
    ]
