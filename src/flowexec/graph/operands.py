"""Plain operands (numbers, lists, arrays) as constants, and the dtype that each one takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flowexec.core.arrays import constant_array
from flowexec.core.attrs import REQUIRED
from flowexec.core.dtypes import Array, as_dtype, name_of
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.op_def import OpDef
from flowexec.core.source import SourceLine
from flowexec.core.specs import ArgDef
from flowexec.graph.tensor import Tensor

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph


def as_tensors(
    graph: Graph,
    op: OpDef,
    groups: Sequence[Sequence[Any]],
    attrs: Mapping[str, Any],
    source: SourceLine,
) -> list[list[Tensor]]:
    """`groups`, with each plain operand made a constant of the dtype it needs."""
    result = list(map(list, groups))
    types = dict(attrs)
    plain = []
    for arg, group in zip(op.inputs, result, strict=True):
        for position, operand in enumerate(group):
            if not isinstance(operand, Tensor):
                plain.append((operand, arg, group, position))
            elif operand.node.graph is not graph:
                raise InvalidArgumentError(f"{operand!r} belongs to another graph")
            elif arg.type_attr is not None and arg.type_attr != arg.length_attr:
                types.setdefault(arg.type_attr, operand._facts.dtype)
    if len(plain) > 1:
        # With no tensor to follow, an array settles the dtype, or else a float: add(1, 2.5).
        plain.sort(key=lambda entry: _weakness(entry[0]))
    for operand, arg, group, position in plain:
        try:
            array = _array_for(op, arg, position, operand, types)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"input {arg.name!r}: {error}") from None
        group[position] = graph._add_operand(array, source)
    return result


def _weakness(operand: object) -> int:
    return 0 if hasattr(operand, "dtype") else 1 if isinstance(operand, float | complex) else 2


def _array_for(op: OpDef, arg: ArgDef, position: int, value: Any, types: dict[str, Any]) -> Array:
    dims = arg.pattern.head if arg.pattern and not arg.pattern.has_ellipsis else None
    if arg.type_attr is None:
        return constant_array(value, as_dtype(arg.dtype_name), dims)
    known = types.get(arg.type_attr)
    if arg.type_attr == arg.length_attr:
        return constant_array(value, known[position] if known and position < len(known) else None)
    if known is not None:
        return constant_array(value, known, dims)
    array = constant_array(value)
    if not hasattr(value, "dtype") and (preferred := _preferred(op, arg.type_attr, array)):
        array = constant_array(value, as_dtype(preferred), dims)
    types[arg.type_attr] = array.dtype
    return array


def _preferred(op: OpDef, type_attr: str, array: Array) -> str | None:
    """For Python numbers that the op would refuse as they are: `exp(1)`, or `[]` for axes."""
    attr = op.attrs[type_attr]
    if attr.allowed is None or name_of(array.dtype) in attr.allowed:
        return None
    if attr.default is not REQUIRED:
        return name_of(attr.default)
    return next((name for name in ("float32", "float64", "int64") if name in attr.allowed), None)
