"""Writing whole tensors into a message, as Keras's lookup layers do for their assertions."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array
from flowexec.kernels.define import builtin
from flowexec.kernels.text.encoding import to_bytes

_SPECIAL = re.compile(rb"""[\0-\x1f\x7f"'\\]""")
_ESCAPES = {b"\n": b"n", b"\r": b"r", b"\t": b"t", b'"': b'"', b"'": b"'", b"\\": b"\\"}


def _escaped(match: re.Match[bytes]) -> bytes:
    return b"\\" + _ESCAPES.get(match[0], b"%03o" % ord(match[0]))


def _element(x: Array) -> bytes:
    """Format one element as TensorFlow's StringFormat does."""
    item: Any = x.item()
    if x.dtype.hasobject:
        return b'"%s"' % _SPECIAL.sub(_escaped, to_bytes(item))
    if x.dtype.kind in "biu":
        return b"%d" % item
    if x.dtype.kind == "c":
        return b"?"
    # A float has few digits if those are enough to read it back, and otherwise all that it needs.
    kind, few, many = (np.float64, 15, 17) if x.dtype == np.float64 else (np.float32, 6, 9)
    short = b"%.*g" % (few, item)
    return short if kind(float(short)) == item else b"%.*g" % (many, item)


def _written(x: Array, edge: int, depth: int = 1) -> bytes:
    """Format `x` as nested lists that show `edge` items at each end of an axis, or with -1 all."""
    if x.dtype.kind == "b" and not (x.size and edge):
        return b""  # For bools alone, TensorFlow then writes nothing.
    if not x.ndim:
        return _element(x) if edge else b"..."
    if not x.size:
        return b"[]"

    def items(positions: Iterable[int]) -> list[bytes]:
        return [_written(x[i, ...], edge, depth + 1) for i in positions]

    count = len(x)
    if 0 <= 2 * edge < count:
        parts = [*(items(range(edge)) or [b""]), b"...", *items(range(count - edge, count))]
    else:
        parts = items(range(count))
    return b"[%s]" % (b"\n" * (x.ndim - 1) + b" " * depth if x.ndim > 1 else b" ").join(parts)


def _pieces(template: str | bytes, placeholder: str | bytes, count: int) -> list[bytes]:
    pieces = to_bytes(template).split(to_bytes(placeholder)) if placeholder else []
    if len(pieces) != count + 1:
        raise InvalidArgumentError(f"the template needs {placeholder!r} {count} times")
    return pieces


def _format_shape(c: InferenceContext) -> None:
    _pieces(c.get_attr("template"), c.get_attr("placeholder"), c.num_inputs)
    c.set_output(0, [])


@builtin(
    "fx.StringFormat",
    inputs=["inputs: T"],
    outputs=["output: string"],
    attrs=[
        "T: list(type) >= 0",
        "template: string = '%s'",
        "placeholder: string = '%s'",
        "summarize: int = 3",
    ],
    shape_fn=_format_shape,
)
def _format(
    *inputs: Array, template: str | bytes, placeholder: str | bytes, summarize: int
) -> Array:
    """Write whole tensors into a message, as Keras's lookup layers do for their assertions."""
    tensors = [_written(x, summarize) for x in inputs]
    pairs = zip(_pieces(template, placeholder, len(inputs)), [*tensors, b""], strict=True)
    return np.array(b"".join(itertools.chain(*pairs)), object)
