"""This module formats names, types, counts and values as short, printable text."""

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

# These CSS classes stop MathJax from typesetting the text between two dollar signs.
NOT_MATHS = "tex2jax_ignore mathjax_ignore"

_MOST_ELEMENTS = 6


def printable(text: str) -> str:
    """Return `text` with control characters escaped, as they upset terminals and are illegal in
    XML.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def cells(text: str) -> int:
    """Return the width of `text` in the cells of a monospaced font."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def clip(text: str, most: int) -> str:
    """Return `text` made printable and cut to at most `most` characters.

    It is cut in the middle, since both ends of a name or a shape are informative.
    """
    text, head = printable(text), most // 2
    return text if len(text) <= most else f"{text[:head]}…{text[head + 1 - most :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def amount(size: int) -> str:
    """Format a number of bytes in a binary unit, followed by the exact count."""
    units = ["KiB", "MiB", "GiB", "TiB"]
    power = min(max(size.bit_length() - 1, 0) // 10, len(units))
    exact = counted(size, "byte")
    return f"{size / 1024**power:,.1f} {units[power - 1]} ({exact})" if power else exact


def first_few(items: Sequence[str], most: int) -> list[str]:
    """Return the first `most` items, followed by a count of the rest if there are more."""
    return [*items[:most], f"and {len(items) - most:,} more"] if len(items) > most else [*items]


def aligned(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Return a line for each row, with columns aligned.

    Those numbered in `right` are flush right.
    """
    rows = list(rows)
    widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, text: str) -> str:
        space = " " * (widths[column] - cells(text))
        return space + text if column in right else text + space

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def short_op(node: Node) -> str:
    """Return a node's op, without the module prefix that an `@fx.op` has."""
    return node.op.rpartition(".")[2] or node.op


def is_named_after_op(node: Node) -> bool:
    return is_named_after(node.name, short_op(node))


def is_named_after(path: str, op: str) -> bool:
    """Return whether a path ends in the default name for `op`, such as `Add` or `Add_2`."""
    name = path.rpartition("/")[2]
    return name.startswith(op) and re.fullmatch(r"(_\d+)?", name[len(op) :]) is not None


def constant_text(tensor: Tensor) -> str:
    """Return a tensor's value if it is a constant of a few numbers, and otherwise its type."""
    value = tensor.node._attrs["value"] if tensor.node.op == "Const" else None
    return type_of(tensor) if value is None else array_text(value)


def array_text(array: Array) -> str:
    """Return an array's values if they are a few numbers, and otherwise its type."""
    if array.dtype.hasobject or array.ndim > 1 or not 0 < array.size <= _MOST_ELEMENTS:
        return f"{array.dtype}{Shape(array.shape)}"
    items = [
        f"{x:.4g}" if isinstance(x, float | complex) else str(x) for x in array.ravel().tolist()
    ]
    return f"[{', '.join(items)}]" if array.ndim else items[0]


def attr_text(value: object) -> str:
    """Return an attr's value as text that is the same in every run.

    The repr of a user's object may hold an address, so only its class is shown.
    """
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
