"""Names, types, counts and values as short, printable text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor, type_of

# On an element, these stop MathJax from typesetting what lies between two dollars in it.
NOT_MATHS = "tex2jax_ignore mathjax_ignore"

_MOST_ELEMENTS = 6


def printable(text: str) -> str:
    """With control characters spelt out, which would upset a terminal and are illegal in XML."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def cells(text: str) -> int:
    """The width in a monospaced font."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def clip(text: str, most: int) -> str:
    """Printable, and cut in the middle, since both ends of a name or a shape tell something."""
    text, head = printable(text), most // 2
    return text if len(text) <= most else f"{text[:head]}…{text[head + 1 - most :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def amount(size: int) -> str:
    """Of memory."""
    units = ["KiB", "MiB", "GiB", "TiB"]
    power = min(max(size.bit_length() - 1, 0) // 10, len(units))
    exact = counted(size, "byte")
    return f"{size / 1024**power:,.1f} {units[power - 1]} ({exact})" if power else exact


def first_few(items: Sequence[str], most: int) -> list[str]:
    return [*items[:most], f"and {len(items) - most:,} more"] if len(items) > most else [*items]


def aligned(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """A line for each row. The columns numbered in `right` are set flush right."""
    rows = list(rows)
    widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, text: str) -> str:
        space = " " * (widths[column] - cells(text))
        return space + text if column in right else text + space

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def short_op(node: Node) -> str:
    """Without the module of an `@fx.op`."""
    return node.op.rpartition(".")[2] or node.op


def is_named_after_op(node: Node) -> bool:
    return is_named_after(node.name, short_op(node))


def is_named_after(path: str, op: str) -> bool:
    name = path.rpartition("/")[2]
    return name.startswith(op) and re.fullmatch(r"(_\d+)?", name[len(op) :]) is not None


def constant_text(tensor: Tensor) -> str:
    """The value of a constant if it is a few numbers, and otherwise its type."""
    value = tensor.node._attrs["value"] if tensor.node.op == "Const" else None
    return type_of(tensor) if value is None else array_text(value)


def array_text(array: Array) -> str:
    if array.dtype.hasobject or array.ndim > 1 or not 0 < array.size <= _MOST_ELEMENTS:
        return f"{array.dtype}{Shape(array.shape)}"
    items = [
        f"{x:.4g}" if isinstance(x, float | complex) else str(x) for x in array.ravel().tolist()
    ]
    return f"[{', '.join(items)}]" if array.ndim else items[0]


def attr_text(value: object) -> str:
    """The same in every run, so never the repr of a user's object, which may hold an address."""
    if isinstance(value, np.ndarray):
        return array_text(value)
    if isinstance(value, Subgraph):
        return counted(len(value._nodes), "node")
    if type(value) is list or type(value) is tuple:
        shown = [attr_text(x) if type(x) not in (list, tuple) else "[…]" for x in value[:8]]
        return f"[{', '.join(shown + ['…'] * (len(value) > 8))}]"
    if isinstance(value, np.dtype | Shape):
        return str(value)
    if value is None or type(value) in (str, bytes, int, float, bool):
        return repr(value)
    return f"<{type(value).__name__}>"
