"""Attr values, to and from their protobuf form.

That form is lossy: floats are 32 bits, text and bytes are alike, and an attr of an `@fx.op`
function can be any plain value. So where it would not read back the same, a saved node also has
the value as JSON, in its notes. For an array that says only which of its strings were text.
"""

from __future__ import annotations

import base64
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.attrs import AttrDef, fingerprint
from flowexec.core.dims import Symbolic
from flowexec.core.dtypes import Array, as_dtype, name_of
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.shapes import Shape
from flowexec.formats import tensors
from flowexec.formats.schema import message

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
    is_list = proto.HasField("list")
    filled = [field.name for field, _ in (proto.list if is_list else proto).ListFields()]
    return AttrDef(name, next((k for k, f in _FIELDS.items() if f in filled), "int"), is_list)


def _plain(value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def write_attr(attr: AttrDef, value: Any, proto: Any) -> Any:
    """Fill in `proto`, and give the note that restores the value, or None if it needs none."""
    if attr.kind == "tensor" and not attr.is_list:
        _check_storable(value)
        tensors.write_array(value, proto.tensor)
        return _text_flags(value)
    items = value if attr.is_list else [value]
    if attr.kind not in _FIELDS or attr.kind == "tensor" or not all(map(_fits, items)):
        proto.s = b""
        return {"value": to_json(value)}
    items = list(map(_WRITERS[attr.kind], items)) if attr.kind in _WRITERS else items
    field = _FIELDS[attr.kind]
    fields = {"list": message("List", **{field: items})} if attr.is_list else {field: items[0]}
    proto.CopyFrom(message("Attr", **fields))
    is_exact = fingerprint(read_attr(attr, proto)) == fingerprint(value)
    return None if is_exact else {"value": to_json(value)}


def restore_attr(attr: AttrDef, proto: Any, note: Any) -> Any:
    if "value" in note:
        return from_json(note["value"])
    return _with_text(read_attr(attr, proto), note["text"])


def _fits(item: object) -> bool:
    return not isinstance(item, int) or -(2**63) <= item < 2**63


def _check_storable(array: Array) -> None:
    for item in array.flat if array.dtype.hasobject else ():
        if not isinstance(item, str | bytes):
            raise InvalidArgumentError(
                f"a constant of objects can hold only text and bytes, not {reprlib.repr(item)};"
                " feed such values instead"
            )


def _text_flags(array: Array) -> Any:
    flags = [isinstance(item, str) for item in array.flat] if array.dtype.hasobject else []
    return {"text": True if all(flags) else flags} if any(flags) else None


def _with_text(array: Array, flags: Any) -> Array:
    pairs = zip(array.flat, [True] * array.size if flags is True else flags, strict=True)
    items = [item.decode(errors="surrogatepass") if is_text else item for item, is_text in pairs]
    return np.array(items, object).reshape(array.shape)


def to_json(value: Any) -> Any:
    """A value that JSON lacks becomes an object whose one key names its kind."""
    match value:
        case np.ndarray() | np.generic():
            _check_storable(array := np.asarray(value, as_dtype(value.dtype)))
            tensors.write_array(array, proto := message("Tensor"))
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: [to_json(proto.SerializeToString()), _text_flags(array)]}
        case np.dtype() if as_dtype(value) == value:
            return {"dtype": name_of(value)}
        case Shape():
            return {"shape": to_json(value.dims)}
        case Symbolic():
            return {"size": to_json(value.terms)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(to_json, value))
    if type(value) in (tuple, dict):
        items = value.items() if type(value) is dict else value
        return {type(value).__name__: list(map(to_json, items))}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    raise InvalidArgumentError(
        f"{reprlib.repr(value)} cannot be stored; use numbers, text, bytes, None, arrays, or lists,"
        " tuples and dicts of those"
    )


def from_json(data: Any) -> Any:
    if not isinstance(data, dict):
        return list(map(from_json, data)) if isinstance(data, list) else data
    ((kind, content),) = data.items()
    if kind in ("array", "scalar"):
        (proto := message("Tensor")).ParseFromString(from_json(content[0]))
        if tensors.repeated_bytes(proto):
            raise ValueError("an array lacks elements")
        array = tensors.read_array(proto)
        array = _with_text(array, content[1]["text"]) if content[1] else array
        return array if kind == "array" else array[()]
    makers: dict[str, Any] = {
        "bytes": base64.b64decode,
        "dict": dict,
        "dtype": as_dtype,
        "shape": Shape,
        "size": Symbolic,
        "tuple": tuple,
    }
    return makers[kind](from_json(content))
