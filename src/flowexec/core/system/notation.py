"""Define protobuf messages from a short notation, since generated code needs a matching protobuf.

Each field is written as `type name=number`. A `*` after the type makes the field repeated, and
`{key}` there makes it a map. All the fields after a `|` form one oneof, which is named `value`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELD = re.compile(r"(\|)|(\w+)(\*)?(?:\{(\w+)\})? (\w+)=(\d+)")
_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(
    syntax: str, messages: Mapping[str, str], enums: Mapping[str, Mapping[str, int]]
) -> dict[str, Any]:
    """Return a class for each of `messages`, by name.

    The classes are in a private descriptor pool, so they do not clash with TensorFlow's or ONNX's.
    """
    file = descriptor_pb2.FileDescriptorProto(name="schema", package="flowexec", syntax=syntax)
    for name, numbers in enums.items():
        file.enum_type.add(name=name, value=[{"name": x, "number": n} for x, n in numbers.items()])
    for name, fields in messages.items():
        _add_fields(file.message_type.add(name=name), fields)
    added = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {x: message_factory.GetMessageClass(added.message_types_by_name[x]) for x in messages}


def _add_fields(message: Any, fields: str) -> None:
    for bar, kind, star, key, name, digits in _FIELD.findall(fields):
        if bar:
            message.oneof_decl.add(name="value")
            continue
        if key:
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
            entry.options.map_entry = True
            _add_field(entry, key, "key", 1)
            _add_field(entry, kind, "value", 2)
            kind = f"{message.name}.{entry.name}"
        field = _add_field(message, kind, name, int(digits), repeats=bool(star or key))
        if message.oneof_decl:
            field.oneof_index = 0


def _add_field(message: Any, kind: str, name: str, number: int, repeats: bool = False) -> Any:
    label = _Field.LABEL_REPEATED if repeats else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if kind.islower():
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    else:  # The pool works out whether the name is that of a message or an enum.
        field.type_name = f".flowexec.{kind}"
    return field
