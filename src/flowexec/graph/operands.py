"""Turn *plain* operands (numbers, lists and arrays) into constants, and choose their dtypes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.attrs import REQUIRED
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.ops.specs import ArgDef
from flowexec.core.system.source import SourceLine
from flowexec.core.types.arrays import constant_array, in_natural_dtype
from flowexec.core.types.dtypes import Array, as_dtype, is_float, name_of
from flowexec.core.types.shapes import MAX_RANK
from flowexec.graph.size_tensors import holds_sizes, size_tensor
from flowexec.graph.tensor import Tensor

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph

_LISTS = frozenset({list, tuple})
_NUMBERS = frozenset({int, float})


def as_tensors(
    graph: Graph,
    op: OpDef,
    groups: Sequence[Sequence[Any]],
    attrs: Mapping[str, Any],
    source: SourceLine,
) -> list[list[Tensor]]:
    """Return `groups` with every operand as a tensor of `graph`.

    A plain operand becomes a constant of the dtype that the op needs. A list with tensors in it is
    stacked, and a symbolic size becomes nodes that compute it in each step.
    """
    result = list(map(list, groups))
    types = dict(attrs)
    plain = []
    for arg, group in zip(op.inputs, result, strict=True):
        for position, operand in enumerate(group):
            if not isinstance(operand, Tensor):
                if type(operand) in _NUMBERS or not holds_tensors(operand):
                    plain.append((operand, arg, group, position))
                    continue
                (operand,) = graph._add(REGISTRY.op("Pack"), [operand], {}).outputs
                group[position] = operand
            if operand.node.graph is not graph:
                group[position] = graph._capture(operand)
            if arg.type_attr is not None and arg.type_attr != arg.length_attr:
                types.setdefault(arg.type_attr, operand._facts.dtype)
    if len(plain) > 1:
        # If no tensor sets the dtype, as in add(1, 2.5), the operand that ranks highest does.
        plain.sort(
            key=lambda e: () if e[1].type_attr in types else promotion_rank(e[0]), reverse=True
        )
    for operand, arg, group, position in plain:
        try:
            if type(operand) not in _NUMBERS and holds_sizes(operand):
                # A symbolic size takes the dtype that an int would take.
                dtype = _array_for(op, arg, position, 0, types).dtype
                if not dtype.hasobject:
                    nearby = itertools.chain(*result, graph._operands)
                    group[position] = size_tensor(graph, operand, dtype, nearby)
                    continue
            array = _array_for(op, arg, position, operand, types)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"input {arg.name!r}: {error}") from None
        group[position] = graph._add_operand(array, source)
    return result


def holds_tensors(value: object, depth: int = MAX_RANK) -> bool:
    """Return whether `value` is a tensor, or has one in lists nested at most `depth` deep."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Tensor)
    while depth:
        # This is far quicker than a call for each of a million numbers.
        kinds = set(map(type, value))
        if Tensor in kinds:
            return True
        if kinds.isdisjoint(_LISTS):
            break
        rows = value if kinds <= _LISTS else [x for x in value if type(x) in _LISTS]
        value, depth = list(itertools.chain.from_iterable(rows)), depth - 1
    return False


def promotion_rank(operand: object) -> tuple[int, ...]:
    """Return the sort key that decides which plain operand sets the dtype. The highest wins.

    Arrays beat Python numbers, and values with elements beat empty ones. After that, complex beats
    float, float beats int, and a wide dtype beats a narrow one.
    """
    typed = isinstance(operand, np.ndarray | np.generic)
    try:
        array = np.asarray(operand) if typed else in_natural_dtype(operand)
    except InvalidArgumentError:
        return ()  # The error is raised later, when this operand is converted.
    kind = "f" if is_float(array.dtype) else array.dtype.kind
    return typed, array.size > 0, "buifc".find(kind), array.itemsize


def _array_for(op: OpDef, arg: ArgDef, position: int, value: Any, types: dict[str, Any]) -> Array:
    """Convert a plain operand for the input `arg`. If it sets a type attr, add that to `types`."""
    dims = arg.pattern.head if arg.pattern and not arg.pattern.has_ellipsis else None
    if arg.type_attr is None:
        return constant_array(value, as_dtype(arg.dtype_name), dims)
    known = types.get(arg.type_attr)
    if arg.type_attr == arg.length_attr:
        return constant_array(value, known[position] if known and position < len(known) else None)
    if known is not None:
        return constant_array(value, known, dims)
    array = constant_array(value)
    if preferred := _preferred(op, arg.type_attr, array, hasattr(value, "dtype")):
        array = constant_array(value, as_dtype(preferred), dims)
    types[arg.type_attr] = array.dtype
    return array


def _preferred(op: OpDef, type_attr: str, array: Array, typed: bool) -> str | None:
    """Return a dtype that the op allows, for a plain operand whose natural dtype it would reject.

    Examples are the 1 in `exp(1)`, and `[]` or a uint8 array as axes. Return None to leave the
    operand as it is. `typed` says whether the operand came with a dtype of its own.
    """
    attr = op.attrs[type_attr]
    if attr.allowed is None or name_of(array.dtype) in attr.allowed:
        return None
    if array.dtype.kind == "b":
        return None
    if attr.default is not REQUIRED and (not typed or array.dtype.kind in "iu"):
        return name_of(attr.default)
    if typed:
        return None
    return next((name for name in ("float32", "float64", "int64") if name in attr.allowed), None)
