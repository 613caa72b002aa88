"""A tensor, or the signature of a function, in a notebook's cell."""

from __future__ import annotations

import html

from flowexec.display import wording as w
from flowexec.graph.tensor import Tensor, type_of

# A long name breaks at the edge of the cell. JupyterLab's sanitiser would drop `anywhere`.
_LINE = "font-family:monospace;overflow-wrap:break-word"


def tensor_html(tensor: Tensor) -> str:
    name, kind, op = (
        html.escape(w.printable(text)) for text in (tensor.name, type_of(tensor), tensor.node.op)
    )
    return (
        f'<div class="{w.NOT_MATHS}" style="{_LINE}">'
        f'<span style="opacity:.7">Tensor</span> <b>{name}</b> {kind}'
        f' <span style="opacity:.7">op {op}</span></div>'
    )


def signature_html(signature: str) -> str:
    text = html.escape(w.printable(signature))
    return f'<div class="{w.NOT_MATHS}" style="{_LINE};margin:.5em 0">{text}</div>'
