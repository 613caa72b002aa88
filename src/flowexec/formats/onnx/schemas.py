"""Look up an op's schema in the `onnx` package, for its attributes' defaults and its function
body.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import defs, helper

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.formats.onnx.bodies import Attribute, Entry, read_attribute
from flowexec.formats.onnx.reading import ModelFiles
from flowexec.graph.tensor import Tensor

# The opsets that the rules were written for. A later form of an op may mean something else.
OPSETS = {"": range(7, 30), "ai.onnx.ml": range(1, 6), "ai.onnx.preview": range(1, 2)}


def find(entry: Entry, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    """Return the schema of a node's op, or None for an op that is not part of the standard."""
    if entry.domain not in OPSETS:
        return None
    known, version = OPSETS[entry.domain], opsets.get(entry.domain, 0)
    newest = min(known[-1], defs.onnx_opset_version())
    if version > newest:
        upgrade = "flowexec" if newest == known[-1] else "the onnx package"
        raise UnimplementedError(
            f"its opset is {version}, and the newest is {newest}; upgrade {upgrade}"
        )
    schema = schema_in(entry.domain, entry.op, max(version, known[0]))
    # A model may name an older opset, as long as its ops have not changed since.
    if schema is not None and schema.since_version > version:
        raise UnimplementedError(f"its opset is {version}, and the oldest is {known[0]}")
    return schema


@functools.lru_cache(maxsize=1024)
def schema_in(domain: str, op: str, version: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, version, domain)
    except defs.SchemaError:
        return None


def checked_defaults(
    schema: defs.OpSchema | None, given: Mapping[str, Attribute], files: ModelFiles
) -> dict[str, Attribute]:
    """Return the defaults of an op's attributes, after checking that the `given` ones fit the
    schema.
    """
    defaults = {}
    declared: Mapping[str, Any] = schema.attributes if schema else {}
    for key, attr in declared.items():
        if key in given and given[key].proto.type != int(attr.type):
            raise InvalidArgumentError(f"attribute {key!r} must be of the kind {attr.type.name}")
        if key not in given and attr.required:
            raise InvalidArgumentError(f"attribute {key!r} is required")
        if attr.default_value.name:
            defaults[key] = read_attribute(attr.default_value, files, key)
    return defaults


def has_body(schema: defs.OpSchema | None) -> bool:
    """Return whether ONNX defines an op by a function of other ops."""
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def body_of(
    schema: Any, opset: int, entry: Entry, attrs: Mapping[str, Attribute], inputs: Sequence[Any]
) -> onnx.FunctionProto:
    """Return the function that defines a node's op, for its attributes and its inputs' types."""
    # A context-dependent body is generated for each node, and is preferred to a fixed one.
    adaptive = schema.context_dependent_function_opset_versions
    versions = adaptive or schema.function_opset_versions
    version = max((x for x in versions if x <= opset), default=min(versions))
    if not adaptive:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    node = helper.make_node(entry.op, names, entry.outputs, domain=entry.domain)
    for key, attr in attrs.items():
        node.attribute.append(attr.proto)
        node.attribute[-1].name = key
    types = [_type_of(x).SerializeToString() for x in inputs]
    try:
        content = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    except (RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise InvalidArgumentError(str(error)) from None
    if not content:
        raise UnimplementedError("ONNX defines no function for this form of the op")
    return onnx.FunctionProto.FromString(content)


def _type_of(x: Any) -> onnx.TypeProto:
    if not isinstance(x, Tensor):
        return onnx.TypeProto()
    sizes = x.shape.as_list() if x.shape else None
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), sizes)
