"""Convert attr values to and from their protobuf form.

That form is lossy: floats have 32 bits, text cannot be told from bytes, and an attr of an `@fx.op`
function can be any plain value. When a value would not read back unchanged, the saved node's notes
also hold it as JSON. For an array, the note says only which of the strings were text.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.attrs import AttrDef, fingerprint
from flowexec.formats.graph_def import tensors, wire
from flowexec.formats.graph_def.notes import encode_noted_array, from_json, to_json, with_text
from flowexec.formats.graph_def.schema import encoded, encoded_field, message

_FIELDS = {
    "string": "s",
    "int": "i",
    "float": "f",
    "bool": "b",
    "type": "type",
    "shape": "shape",
    "tensor": "tensor",
}
_WRITERS: dict[str, Callable[[Any], Any]] = {
    "type": tensors.dtype_code,
    "shape": tensors.shape_proto,
    "string": tensors.as_bytes,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "type": tensors.read_dtype,
    "shape": tensors.read_shape,
    "tensor": tensors.read_array,
}


def read_attr(attr: AttrDef, proto: Any) -> Any:
    """Return the value in an Attr message, which must be of the kind that `attr` declares."""
    if attr.kind == "any":
        attr = _described_by(attr.name, proto)
    field, read = _FIELDS.get(attr.kind), _READERS.get(attr.kind, _plain)
    if field is None or proto.WhichOneof("value") != ("list" if attr.is_list else field):
        if field is not None and attr.is_list and proto.WhichOneof("value") is None:
            return []
        raise InvalidArgumentError(f"attr {attr.name!r} does not hold the right kind of value")
    return (
        list(map(read, getattr(proto.list, field))) if attr.is_list else read(getattr(proto, field))
    )


def _described_by(name: str, proto: Any) -> AttrDef:
    """Return a definition that matches the kind of value in `proto`, for an attr of any kind."""
    is_list = proto.HasField("list")
    filled = [field.name for field, _ in (proto.list if is_list else proto).ListFields()]
    return AttrDef(name, next((k for k, f in _FIELDS.items() if f in filled), "int"), is_list)


def _plain(value: Any) -> Any:
    """Return bytes as text if they are valid UTF-8, and any other value unchanged."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def encode_attr(attr: AttrDef, value: Any) -> tuple[wire.Chunks, Any]:
    """Return a serialised Attr, and the note that restores the value, or None if it needs none."""
    if attr.kind == "tensor" and not attr.is_list:
        tensor, note = encode_noted_array(value)
        return encoded_field("Attr", "tensor", tensor), note
    items = value if attr.is_list else [value]
    if attr.kind not in _FIELDS or attr.kind == "tensor" or not all(map(_fits, items)):
        return encoded("Attr", s=b""), {"value": to_json(value)}
    items = list(map(_WRITERS[attr.kind], items)) if attr.kind in _WRITERS else items
    field = _FIELDS[attr.kind]
    fields = {"list": message("List", **{field: items})} if attr.is_list else {field: items[0]}
    proto = message("Attr", **fields)
    is_exact = fingerprint(read_attr(attr, proto)) == fingerprint(value)
    return [proto.SerializeToString()], None if is_exact else {"value": to_json(value)}


def restore_attr(attr: AttrDef, proto: Any, note: Any) -> Any:
    """Return the value that `encode_attr` was given, from the Attr and the note that it
    returned.
    """
    if note is not None and "value" in note:
        return from_json(note["value"])
    return with_text(read_attr(attr, proto), note)


def _fits(item: object) -> bool:
    """Return whether protobuf can hold `item`. Only an int of over 64 bits does not fit."""
    return not isinstance(item, int) or -(2**63) <= item < 2**63
