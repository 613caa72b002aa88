"""This module writes the HTML that a notebook shows for a tensor, a node or a signature."""

from __future__ import annotations

import html

from flowexec.display import wording as w
from flowexec.display.node_lines import node_details
from flowexec.display.values import held_array, values_of
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor, type_of

# A long name breaks at the edge of the cell. JupyterLab's sanitiser would drop `anywhere`.
_LINE = "font-family:monospace;overflow-wrap:break-word"


def tensor_html(tensor: Tensor) -> str:
    name, kind, op = (
        html.escape(w.printable(text)) for text in (tensor.name, type_of(tensor), tensor.node.op)
    )
    node = tensor.node
    is_constant = node.op == "Const" and node._def.obstacle is None
    return (
        f'<div class="{w.NOT_MATHS}" style="{_LINE}">'
        f'<span style="opacity:.7">Tensor</span> <b>{name}</b> {kind}'
        f' <span style="opacity:.7">op {op}</span>'
        f"{_under([values_of(held_array(node))] if is_constant else [])}</div>"
    )


def node_html(node: Node) -> str:
    return (
        f'<div class="{w.NOT_MATHS}" style="{_LINE}"><span style="opacity:.7">Node</span>'
        f" <b>{html.escape(w.printable(node.name))}</b>{_under(node_details(node))}</div>"
    )


def signature_html(signature: str) -> str:
    text = html.escape(w.printable(signature))
    return f'<div class="{w.NOT_MATHS}" style="{_LINE};margin:.5em 0">{text}</div>'


def _under(lines: list[str]) -> str:
    look = "white-space:pre-wrap;margin-left:2em"
    return "".join(f'<div style="{look}">{html.escape(w.printable(x))}</div>' for x in lines)
