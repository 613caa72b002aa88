"""This module has the rule for Slice."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flowexec.core.types.dims import Dim
from flowexec.formats.onnx.rules.operands import (
    Ints,
    Size,
    axis_of,
    constant_list,
    elements,
    inferred_elements,
    is_all_zero,
    larger,
    length_of,
    never_negative,
    rank_of,
    reshaped,
    scalar,
    select,
    shape_of,
    size,
    sliced,
    vector,
)
from flowexec.formats.onnx.rules.shapes import per_axis
from flowexec.formats.onnx.rules.table import rule
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor

# For "to the end", exporters write this or the largest int32 or int64.
_ENDLESS = 10**9
_LAST = np.iinfo(np.int64).max
_LARGEST = np.iinfo(np.int32).max, _LAST


@rule("Slice")
def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    count = length_of(starts if axes is None else axes)
    starts, ends = _of_length(starts, count), _of_length(ends, count)
    steps = [1] * count if steps is None else steps
    if (listed := range(count) if axes is None else constant_list(axes)) is None:
        assert isinstance(axes, Tensor)
        start, end, step = (
            per_axis(vector(values), axes, rank_of(x), default)
            for values, default in [(starts, 0), (ends, _LAST), (steps, 1)]
        )
        return add_node("StridedSlice", x, larger(start, -shape_of(x)), _end(end, step), step)
    stops = elements(ends)
    if constant_list(steps) == [1] * count:
        for index, amount in _cropped_amounts(ends).items():
            stops[index] = larger(size(x, listed[index]) - scalar(amount), 0)
    bounds_by_axis = zip(listed, elements(starts), stops, elements(steps), strict=True)
    parts = [_python_slice(x, *given) for given in bounds_by_axis]
    if not x.shape and count == 1 and listed[0] < 0:
        return x[(..., parts[0], *[slice(None)] * (-1 - listed[0]))]
    return sliced(x, dict(zip((axis_of(x, axis) for axis in listed), parts, strict=True)))


def _of_length(bounds: Ints, count: int) -> Ints:
    """Return `bounds` with the known length `count`. Exporters slice them from other tensors in the
    run.
    """
    if isinstance(bounds, Tensor) and not isinstance(bounds.shape.size, int):
        return reshaped(bounds, [count])
    return bounds


def _python_slice(x: Tensor, axis: int, start: Size, end: Size, step: Size) -> slice:
    """Return the Python slice that selects from an axis of `x` what ONNX's bounds do.

    The two differ only for a negative step. ONNX then clamps a start before the first element to
    that element, and ONNX Runtime takes an end of the largest int32 or int64 to mean "all the way".
    """
    if isinstance(step, Tensor) or step < 0:
        if not (never_negative(start) or inferred_elements(start) == [-1]):
            start = larger(start, -size(x, axis))
        if inferred_elements(end)[0] in (None, *_LARGEST):
            end = _end(end, step)
    return slice(_bound(start, x.shape[axis]), _bound(end, x.shape[axis]), step)


def _end(end: Size, step: Size) -> Size:
    """Return `end`, or the lowest bound if `end` means "all the way" for a negative step."""
    is_largest = (end == _LARGEST[0]) | (end == _LARGEST[1])
    return select(is_largest & (step < 0), -_LAST, end)


def _bound(position: Size, length: Dim) -> Size:
    """Return `position`, or the bound that inference knows as an end of the axis if `position` is
    huge.
    """
    if isinstance(position, int) and abs(position) >= _ENDLESS and not isinstance(length, int):
        return _LAST if position > 0 else -_LAST
    return position


def _cropped_amounts(ends: Ints) -> dict[int, Tensor]:
    """Return how much is cropped from each axis whose end has tf2onnx's pattern, by position in
    `ends`.

    tf2onnx crops after a dilated convolution. Since an end of -0 would keep nothing, it writes
    `amount * -(amount != 0) + LARGEST * (amount == 0)`, which inference cannot simplify.
    """
    if not isinstance(ends, Tensor):
        return {}
    parts = ends.node.inputs[:-1] if ends.node.op == "ConcatV2" else [ends]
    if any(part.shape != (1,) for part in parts):
        return {}
    amounts = enumerate(map(_cropped_amount, parts))
    return {index: amount for index, amount in amounts if amount is not None}


def _cropped_amount(end: Tensor) -> Tensor | None:
    try:
        if_some, if_none = _inputs(end, "AddV2")
        amount, sign = _inputs(if_some, "Mul")
        largest, flag = _inputs(if_none, "Mul")
        (is_none,) = _inputs(flag, "Cast")
        compared, zero = _inputs(is_none, "Equal")
        (negated,) = _inputs(sign, "Neg", "Cast", "LogicalNot")
    except _NoMatch:
        return None
    is_match = negated is is_none and compared is amount and is_all_zero(zero)
    is_endless = inferred_elements(largest)[0] in _LARGEST
    return amount if is_match and is_endless and never_negative(amount) else None


class _NoMatch(Exception):
    """A tensor is not the output of the expected op."""


def _inputs(x: Tensor, *ops: str) -> Sequence[Tensor]:
    """Match `ops` from `x` back through first inputs, and return the inputs of the last node
    matched.
    """
    inputs: Sequence[Tensor] = [x]
    for op in ops:
        if inputs[0].node.op != op:
            raise _NoMatch
        inputs = inputs[0].node.inputs
    return inputs
