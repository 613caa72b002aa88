"""This module has the rule for Pad, and the padding that other rules need."""

from __future__ import annotations

import itertools
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.onnx.rules.operands import (
    Ints,
    Size,
    axis_of,
    constant_list,
    count_to,
    elements,
    larger,
    length_of,
    never_negative,
    rank_of,
    reshaped,
    scalar,
    size,
    sliced,
    vector,
)
from flowexec.formats.onnx.rules.shapes import per_axis
from flowexec.formats.onnx.rules.table import rule
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat


@rule("Pad")
def _pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Tensor | None = None, *, mode: str
) -> Tensor:
    count = length_of(pads) // 2
    if axes is not None and constant_list(axes) is None:
        halves = vector(pads)[:count], vector(pads)[count:]
        pads, axes = concat([per_axis(half, axes, rank_of(x), 0) for half in halves]), None
        count = rank_of(x)
    listed = (
        range(count) if axes is None else [axis_of(x, axis) for axis in constant_list(axes) or ()]
    )
    amounts = elements(pads)
    pairs = dict(zip(listed, zip(amounts[:count], amounts[count:], strict=True), strict=True))
    rank = count if axes is None else rank_of(x)
    if isinstance(value, Tensor):
        value = scalar(value) if value.shape.size != 0 else None
    widths = [pairs.get(axis, (0, 0)) for axis in range(rank)]
    return padded(x, widths, value) if mode == "constant" else _padded_with_itself(x, widths, mode)


def _is_zero(amount: Size) -> bool:
    return isinstance(amount, int) and amount == 0


def _cropped(x: Tensor, widths: list[tuple[Size, Size]]) -> Tensor:
    """Return `x` without the cells that the negative `widths` remove."""
    parts = {}
    for axis, pair in enumerate(widths):
        before, after = (0 if never_negative(width) else larger(-width, 0) for width in pair)
        if not (_is_zero(before) and _is_zero(after)):
            end = (-after or None) if isinstance(after, int) else size(x, axis) - after
            parts[axis] = slice(before, end)
    return sliced(x, parts)


def _added(width: Size) -> Size:
    return width if never_negative(width) else larger(width, 0)


def padded(x: Tensor, widths: list[tuple[Size, Size]], value: Any = None) -> Tensor:
    """Return `x` with cells added before and after each axis, or removed for a negative width."""
    amounts = list(map(_added, itertools.chain.from_iterable(widths)))
    if not all(map(_is_zero, amounts)):
        paddings = reshaped(vector(amounts), [len(widths), 2])
        if value is None or constant_list(value) == [0]:
            x = add_node("Pad", x, paddings)
        else:
            x = add_node("PadV2", x, paddings, value)
    return _cropped(x, widths)


def _padded_with_itself(x: Tensor, widths: list[tuple[Size, Size]], mode: str) -> Tensor:
    """Pad `x` with its own elements, in the mode "edge", "wrap" or "reflect"."""
    x = _cropped(x, widths)
    for axis, pair in enumerate(widths):
        before, after = map(_added, pair)
        if _is_zero(before) and _is_zero(after):
            continue
        length = size(x, axis)
        places = count_to(before + length + after) - before
        if mode == "edge":
            places = add_node("Maximum", add_node("Minimum", places, length - 1), 0)
        elif mode == "wrap":
            places = places % larger(length, 1)
        elif mode == "reflect":
            period = larger(2 * length - 2, 1)
            places = add_node("Minimum", places % period, period - places % period)
        else:
            raise InvalidArgumentError(f"there is no mode {mode!r}")
        x = add_node("GatherV2", x, places, axis)
    return x
