"""Encode and decode the *notes* of a saved node or function.

Notes hold whatever a GraphDef has no field for. They are stored as JSON in one attr.
"""

from __future__ import annotations

import base64
import json
import reprlib
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dims.polynomials import Compound, Floor
from flowexec.core.types.dtypes import Array, as_dtype, name_of
from flowexec.core.types.shapes import Shape
from flowexec.formats.graph_def import tensors, wire
from flowexec.formats.graph_def.schema import encoded_field, message

NOTES_ATTR = "_flowexec"
_BLOCK_BYTES = 2**18


def read_notes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(attrs[NOTES_ATTR].s)) if NOTES_ATTR in attrs else {}


class _Binary:
    """Bytes in a note, which are converted to base64 a block at a time as the note is encoded."""

    def __init__(self, chunks: wire.Chunks) -> None:
        self._chunks = chunks

    def in_base64(self) -> Iterator[bytes]:
        pending = b""
        for chunk in self._chunks:
            for start in range(0, len(chunk), _BLOCK_BYTES):
                pending += chunk[start : start + _BLOCK_BYTES]
                whole = len(pending) // 3 * 3  # Any other length would be padded.
                yield base64.b64encode(pending[:whole])
                pending = pending[whole:]
        yield base64.b64encode(pending)


def encode_notes(notes: Mapping[str, Any]) -> dict[str, wire.Chunks]:
    """Return a dict of the one attr that holds `notes`, or an empty dict if there are no notes."""
    if not notes:
        return {}
    marker, binaries = secrets.token_hex(16), []

    def mark(binary: _Binary) -> str:
        binaries.append(binary)
        return marker

    first, *rest = json.dumps(notes, separators=(",", ":"), default=mark).split(marker)
    chunks: wire.Chunks = [first.encode()]
    for binary, text in zip(binaries, rest, strict=True):
        chunks += [*binary.in_base64(), text.encode()]
    return {NOTES_ATTR: encoded_field("Attr", "s", chunks)}


def encode_noted_array(array: Array) -> tuple[wire.Chunks, Any]:
    """Return a serialised Tensor, and a note of which strings are text, or None if none is."""
    items = array.ravel().tolist() if array.dtype.hasobject else []
    for item in items:
        if not isinstance(item, str | bytes):
            raise InvalidArgumentError(
                f"a constant of objects can hold only text and bytes, not {reprlib.repr(item)};"
                " feed such values instead"
            )
    flags = [isinstance(item, str) for item in items]
    note = {"text": True if all(flags) else flags} if any(flags) else None
    return tensors.encode_array(array), note


def with_text(array: Array, note: Any) -> Array:
    """Return `array` with the strings decoded that `note` marks as text."""
    if note is None:
        return array
    flags = [True] * array.size if note["text"] is True else note["text"]
    pairs = zip(array.flat, flags, strict=True)
    items = [item.decode(errors="surrogatepass") if is_text else item for item, is_text in pairs]
    return np.array(items, object).reshape(array.shape)


def to_json(value: Any) -> Any:
    """Return `value` in a form that `encode_notes` can write as JSON.

    A value of a type that JSON lacks becomes an object whose one key names the type.
    """
    match value:
        case np.ndarray() | np.generic():
            array = np.asarray(value, as_dtype(value.dtype))
            chunks, note = encode_noted_array(array)
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: [{"bytes": _Binary(chunks)}, note]}
        case np.dtype() if as_dtype(value) == value:
            return {"dtype": name_of(value)}
        case Shape():
            return {"shape": None if value.dims is None else to_json(list(value.dims))}
        case d.Symbolic():
            return {"size": [[factor, *map(_atom, atoms)] for atoms, factor in value._terms]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(to_json, value))
    if type(value) in (tuple, dict):
        items = value.items() if type(value) is dict else value
        return {type(value).__name__: list(map(to_json, items))}
    if type(value) is complex:
        return {"complex": [value.real, value.imag]}
    if type(value) is bytes:
        return {"bytes": _Binary([value])}
    raise InvalidArgumentError(
        f"{reprlib.repr(value)} cannot be stored; use numbers, text, bytes, None, arrays, or lists,"
        " tuples and dicts of those"
    )


def _atom(atom: str) -> Any:
    if not isinstance(atom, Compound):
        return atom
    if isinstance(atom, Floor):
        return {"floor_divide": list(map(to_json, atom.operands))}
    return {"max": [to_json(atom.operands[0]), 0]}


def from_json(data: Any) -> Any:
    """Return the value that `to_json` was given."""
    if not isinstance(data, dict):
        return list(map(from_json, data)) if isinstance(data, list) else data
    ((kind, content),) = data.items()
    if kind in ("array", "scalar"):
        (proto := message("Tensor")).ParseFromString(from_json(content[0]))
        if tensors.repeated_bytes(proto):
            raise ValueError("an array lacks elements")
        array = with_text(tensors.read_array(proto), content[1])
        return array if kind == "array" else array[()]
    makers: dict[str, Any] = {
        "bytes": base64.b64decode,
        "complex": lambda parts: complex(*parts),
        "dict": dict,
        "dtype": as_dtype,
        "floor_divide": lambda operands: d.floor_divide(*map(d.as_size, operands)),
        "max": lambda operands: d.maximum(*operands),
        "shape": Shape,
        "size": _size,
        "tuple": tuple,
    }
    return makers[kind](from_json(content))


def _size(terms: list[list[Any]]) -> d.Dim:
    """Rebuild a symbolic size by arithmetic, so that no file depends on how `dims` orders terms."""
    return d.total(
        d.product(d.named(x) if isinstance(x, str) else x for x in term) for term in terms
    )
