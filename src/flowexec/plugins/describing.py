"""This module builds the struct from which a plugin reads a node's name, attrs and arguments.

ctypes keeps alive whatever a struct points to, so holding the struct is enough.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.op_def import OpDef, arg_dtypes, arg_length, flat_args
from flowexec.core.ops.specs import ArgDef
from flowexec.core.types.dtypes import TF_CODES, name_of
from flowexec.plugins import bridge


def describe(name: str, op: OpDef, attrs: Mapping[str, Any]) -> Any:
    described = [_attr(attr, attrs[attr.name]) for attr in op.attrs.values()]
    return bridge.Node(
        _utf8(name),
        _utf8(op.name),
        len(described),
        c_array(bridge.Attr, described),
        _side(op.inputs, attrs),
        _side(op.outputs, attrs),
    )


def c_array(struct: Any, items: Sequence[Any]) -> Any:
    return (struct * len(items))(*items)


def _utf8(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def _side(args: Sequence[ArgDef], attrs: Mapping[str, Any]) -> Any:
    """Return the struct for a node's inputs or for its outputs."""
    slots = [
        bridge.Slot(_utf8(arg.name), TF_CODES[name_of(dtype)], dtype)
        for arg, dtype in zip(flat_args(args, attrs), arg_dtypes(args, attrs), strict=True)
    ]
    arguments, stop = [], 0
    for arg in args:
        start, stop = stop, stop + (arg_length(arg, attrs) or 0)
        arguments.append(bridge.Argument(_utf8(arg.name), start, stop))
    return bridge.Side(
        len(slots), len(args), c_array(bridge.Slot, slots), c_array(bridge.Argument, arguments)
    )


def _attr(attr: AttrDef, value: Any) -> Any:
    items = [_item(attr, item) for item in (value if attr.is_list else [value])]
    return bridge.Attr(
        _utf8(attr.name), _utf8(attr.kind), attr.is_list, len(items), c_array(bridge.Item, items)
    )


def _item(attr: AttrDef, value: Any) -> Any:
    """Return the struct for an attr's value, or for one item of a list attr."""
    match attr.kind:
        case "int" if not -(2**63) <= value < 2**63:
            raise InvalidArgumentError(f"attr {attr.name!r}: {value} does not fit int64")
        case "int" | "bool":
            return bridge.Item(number=value)
        case "type":
            return bridge.Item(number=TF_CODES[name_of(value)])
        case "float":
            return bridge.Item(real=value)
        case "string":
            return bridge.Item(number=len(_utf8(value)), data=_utf8(value))
        case "shape" if value.rank is not None:
            sizes = [bridge.UNKNOWN if size is None else size for size in value.as_list()]
            return bridge.Item(number=value.rank, data=np.array(sizes, np.int64).tobytes())
    return bridge.Item(number=bridge.UNKNOWN)
