"""Redo in integers the arithmetic that a model does on sizes in floats, so that inference follows
it.

Exporters write `h * 2` as a cast to float, a product, a floor and a cast back. Both ways give the
same number as long as the floats are exact, which for float32 is up to 2**24.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import MAX_FOLLOWED
from flowexec.formats.onnx.rules.operands import cast, constant_value, never_negative
from flowexec.graph.building import add_node, current_graph
from flowexec.graph.tensor import Tensor

_LARGEST_TERM = 2**16
_MOST_NODES = 32
# A factor with this many significant bits leaves 20 of float32's 24 bits for the size.
_FACTOR_BITS = 4
# These ops only rearrange the elements of their float inputs.
_MOVES = frozenset(
    {"ConcatV2", "ExpandDims", "GatherV2", "Identity", "Reshape", "Squeeze", "StridedSlice"}
)


class _Ratio(NamedTuple):
    """The fractions `top / bottom`, where `top` is a tensor of integers."""

    top: Tensor
    bottom: int

    @property
    def is_exact(self) -> bool:
        """Whether a float holds the fractions exactly. If not, they may only be rearranged or
        rounded.
        """
        return self.bottom.bit_count() == 1

    def over(self, bottom: int) -> Tensor:
        """Return the numerator for the denominator `bottom`, which must be a multiple of the
        ratio's own.
        """
        return self.top if bottom == self.bottom else self.top * (bottom // self.bottom)


class _NotSizes(Exception):
    """A tensor is not computed from sizes by arithmetic that floats do exactly."""


def as_integers(x: Tensor, truncate: bool = False) -> Tensor | None:
    """Return a float tensor as int64 if it is computed from sizes and constants, or else None.

    The values must be whole, unless `truncate` is set, which rounds them toward zero as a cast
    does.
    """
    if (value := constant_value(x)) is not None:
        fits = value.size <= MAX_FOLLOWED and (np.abs(value.astype(np.float64)) < 2.0**62).all()
        if fits and (truncate or (value % 1 == 0).all()):
            return cast(value.astype(np.int64), "int64")
        return None
    graph = current_graph()
    mark = len(graph._nodes)
    try:
        top, bottom = _ratio(x, [])
        if bottom == 1:
            return top
        if truncate:
            return top // bottom if never_negative(top) else add_node("Div", top, bottom)
    except _NotSizes:
        pass
    graph._roll_back(mark)
    return None


def all_as_integers(*inputs: Tensor) -> list[Tensor] | None:
    """Return `as_integers` of every input. If any has none, return None and add no node."""
    mark = len(current_graph()._nodes)
    whole = [y for x in inputs if (y := as_integers(x)) is not None]
    if len(whole) == len(inputs):
        return whole
    current_graph()._roll_back(mark)
    return None


def _ratio(x: Tensor, seen: list[Tensor]) -> _Ratio:
    """Return `x` as a ratio, or raise `_NotSizes`. `seen` collects the visited tensors, to bound
    the work.
    """
    node, count = x.node, x.shape.size
    seen.append(x)
    if not isinstance(count, int) or count > MAX_FOLLOWED or len(seen) > _MOST_NODES:
        raise _NotSizes
    if x.dtype.kind == "i" and (x._facts.tracked or x._facts).value is not None:
        return _Ratio(cast(x, "int64"), 1)
    if x.dtype not in (np.float32, np.float64):
        raise _NotSizes
    if (value := constant_value(x)) is not None:
        return _constant(value)
    if node.op == "Cast":
        return _ratio(node.inputs[0], seen)
    if node.op in ("Floor", "Ceil"):
        top, bottom = _ratio(node.inputs[0], seen)
        return _Ratio((top + bottom - 1 if node.op == "Ceil" else top) // bottom, 1)
    if node.op == "RealDiv" and (divisor := constant_value(node.inputs[1])) is not None:
        return _product(_exact(node.inputs[0], seen), _constant(divisor, power=-1))
    if node.op == "Mul":
        if x.dtype == np.float32 and any(map(_has_many_digits, node.inputs)):
            raise _NotSizes
        return _product(*(_exact(operand, seen) for operand in node.inputs))
    if node.op in ("AddV2", "Sub", "Maximum", "Minimum", "Neg", *_MOVES):
        read = _ratio if node.op in _MOVES else _exact
        ratios = {
            operand: read(operand, seen) for operand in node.inputs if operand.dtype == x.dtype
        }
        bottom = _bounded(math.lcm(*(ratio.bottom for ratio in ratios.values())))
        inputs = [ratios[y].over(bottom) if y in ratios else y for y in node.inputs]
        attrs = {key: attr for key, attr in node._attrs.items() if key not in node._def.type_attrs}
        return _Ratio(current_graph().create_node(node.op, inputs, attrs).outputs[0], bottom)
    raise _NotSizes


def _has_many_digits(factor: Tensor) -> bool:
    """Return whether `factor` is a constant, such as 441, whose product with a size float32 may
    round.
    """
    if (value := constant_value(factor)) is None:
        return False
    return bool((np.frexp(value)[0] * 2**_FACTOR_BITS % 1).any())


def _exact(x: Tensor, seen: list[Tensor]) -> _Ratio:
    if not (ratio := _ratio(x, seen)).is_exact:
        raise _NotSizes
    return ratio


def _product(a: _Ratio, b: _Ratio) -> _Ratio:
    return _Ratio(a.top * b.top, _bounded(a.bottom * b.bottom))


def _constant(value: Array, power: int = 1) -> _Ratio:
    if not np.isfinite(value).all() or (power < 0 and not value.all()):
        raise _NotSizes
    parts = [Fraction(item) ** power for item in value.ravel().tolist()]
    bottom = _bounded(functools.reduce(math.lcm, (part.denominator for part in parts), 1))
    tops = np.array([_bounded(int(part * bottom)) for part in parts], np.int64)
    return _Ratio(cast(tops.reshape(value.shape), "int64"), bottom)


def _bounded(number: int) -> int:
    if abs(number) > _LARGEST_TERM:
        raise _NotSizes
    return number
