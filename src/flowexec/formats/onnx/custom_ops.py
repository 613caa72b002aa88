"""Build the nodes whose op is not part of ONNX, but is defined by a user or by a loaded library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.op_def import OpDef
from flowexec.formats.importing.op_lookup import find_op
from flowexec.formats.onnx.weights import Weight, read_dtype, tensor_of
from flowexec.graph.building import add_node, current_graph
from flowexec.graph.tensor import Tensor


def find(op_type: str) -> OpDef | None:
    """Return the user's op of this name, or None. A built-in op is ignored, as its meaning may
    differ.
    """
    op = find_op(op_type, is_saved=True)
    return op if op is not None and op.module is not None else None


def build(
    op: OpDef, inputs: Sequence[Any], attrs: Mapping[str, Any], name: str
) -> Sequence[Tensor]:
    """Add a node of `op`, given an ONNX node's inputs in order and its attributes by name."""
    if any(x is None for x in inputs):
        raise InvalidArgumentError(f"op {op.name} has no optional inputs")
    for key in sorted(attrs.keys() - op.attrs.keys()):
        raise UnimplementedError(f"its attribute {key!r} is no attr of op {op.name}")
    accepted = op.accept_attrs({key: _value(op.attrs[key], x) for key, x in attrs.items()})
    groups = op.group_inputs(list(map(tensor_of, inputs)), accepted)
    outputs = current_graph()._add(op, groups, accepted, name).outputs
    # A library's op gives bytes, and ONNX's other ops take text.
    return [add_node("fx.ToText", x) if x.dtype.hasobject else x for x in outputs]


def _value(attr: AttrDef, value: Any) -> Any:
    """Convert an attribute to the kind of value that `attr` takes. ONNX writes bools and dtypes as
    ints.
    """
    if attr.is_list and isinstance(value, list):
        return [_value(attr, item) for item in value]
    match attr.kind, value:
        case "bool", 0 | 1:
            return bool(value)
        case "type", int():
            return read_dtype(value)
        case "tensor", Weight():
            return value.checked_array()
    return value
