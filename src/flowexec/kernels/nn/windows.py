"""Slide windows over images, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Tape
from flowexec.core.ops.lowering.integers import at_most, ceiling, less, maximum
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.graph.building import as_list, is_list
from flowexec.kernels.array.padding import lower_padded, padded

# Steps are one number for both height and width, one for each, or one for each of the four axes.
Steps: TypeAlias = int | Sequence[int]
# Padding is a rule, or the amounts before and after: for height and width, or for all four axes.
Padding: TypeAlias = Literal["SAME", "VALID"] | Sequence[Sequence[int]]

PADDING_RULE = "padding: {'SAME', 'VALID'}"
PADDING_ATTRS = "padding: {'SAME', 'VALID', 'EXPLICIT'}", "explicit_paddings: list(int) = []"


class Slide(NamedTuple):
    """The way that a window moves along one axis. A `padding` of None stands for SAME."""

    stride: int
    dilation: int
    padding: tuple[int, int] | None

    def output_size(self, size: Dim, window: Dim) -> Dim:
        """Return how many positions a window of `window` cells takes on an axis of `size`."""
        if window == 0:
            raise InvalidArgumentError("the window is empty")
        if self.padding is None:
            return d.ceil_divide(size, self.stride)
        extent = d.add(d.multiply(d.subtract(window, 1), self.dilation), 1)
        padded = d.add(size, sum(self.padding))
        room = d.subtract(padded, extent)
        if isinstance(room, int) and room < 0:
            raise InvalidArgumentError(f"a window that spans {extent} does not fit in {padded}")
        return d.floor_divide(d.as_size(d.add(room, self.stride)), self.stride)

    def input_size(self, output: Dim, window: Dim) -> Dim:
        """Return the input size that gives the size `output`, or None unless only one does."""
        if self.stride > 1:
            return None
        if self.padding is None:
            return output
        reach = d.multiply(d.subtract(window, 1), self.dilation)
        size = d.total([output, reach, -sum(self.padding)])
        return None if isinstance(size, int) and size < 0 else size

    def margins(self, size: Any, window: Any) -> tuple[Any, Any]:
        """Return the padding before and after. SAME puts the odd cell at the end.

        The sizes are ints, or symbolic in a lowering rule.
        """
        if self.padding is not None:
            return self.padding
        last_start = (size - 1) // self.stride * self.stride
        total = maximum(last_start + (window - 1) * self.dilation + 1 - size, 0)
        return total // 2, total - total // 2


def slides(
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> list[Slide]:
    """Return a `Slide` for each axis, from attrs that have already been checked."""
    amounts, dilations = explicit_paddings or [0, 0] * len(strides), dilations or [1] * len(strides)
    return [
        Slide(strides[i], dilations[i], None if padding == "SAME" else (before, after))
        for i, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True))
    ]


def slides_of(attrs: Mapping[str, Any]) -> list[Slide]:
    optional = attrs.get("explicit_paddings", ()), attrs.get("dilations", ())
    return slides(attrs["strides"], attrs["padding"], *optional)


def check_steps(values: list[int], what: str, data_format: str, fixed: str = "NC") -> list[int]:
    """Return `values`, which must be positive for each axis, and 1 for the axes in `fixed`."""
    if len(values) != len(data_format) or min(values) < 1:
        count = "four" if len(data_format) == 4 else "five"
        raise InvalidArgumentError(f"{what} must be {count} positive numbers, not {values}")
    for letter in fixed:
        if values[data_format.index(letter)] != 1:
            raise InvalidArgumentError(f"{what} must be 1 for {letter} in {data_format}: {values}")
    return values


def check_paddings(padding: str, amounts: list[int], data_format: str) -> list[int]:
    if padding != "EXPLICIT":
        if amounts:
            raise InvalidArgumentError(f"{padding} padding takes no explicit_paddings")
    elif len(amounts) != 8 or min(amounts) < 0:
        raise InvalidArgumentError(
            f"explicit_paddings must be four pairs of numbers, none negative, not {amounts}"
        )
    elif any(amount for i, amount in enumerate(amounts) if data_format[i // 2] in "NC"):
        raise InvalidArgumentError(f"only H and W of {data_format} can be padded: {amounts}")
    return amounts


def checked_slides(c: InferenceContext) -> list[Slide]:
    """Check the attrs of a convolution, and return a `Slide` for each axis."""
    data_format, padding = c.get_attr("data_format"), c.get_attr("padding")
    amounts = c.get_attr("explicit_paddings") if len(data_format) == 4 else []
    return slides(
        check_steps(c.get_attr("strides"), "strides", data_format),
        padding,
        check_paddings(padding, amounts, data_format),
        check_steps(c.get_attr("dilations"), "dilations", data_format),
    )


def windows(xp: ModuleType, x: Array, moves: dict[int, tuple[Slide, int]], fill: Any) -> Array:
    """Return a view of the windows of `x`, which is first padded with `fill`.

    `moves` maps some axes to their slide and window size. In the view, each of those axes runs over
    the window's positions, and has a further axis at the end for the cells of the window.
    """
    pairs = margins(x, moves)
    if is_padded(pairs) or not x.flags.c_contiguous:
        return _windows_over(xp, x.shape, padded(xp, x, pairs, fill), moves)
    return _windows_over(xp, x.shape, x, moves)


def lower_windows(
    tape: Tape, images: AbstractArray, moves: Mapping[int, tuple[Slide, Int]], fill: float
) -> AbstractArray:
    """Lower `windows` for images with channels last. The new axes come before the channels."""
    pairs = margins(images, moves)
    if is_padded(pairs):
        x = lower_padded(
            tape, images, pairs, tape.constant(np.array(fill, images.dtype)), is_dense=True
        )
    else:
        x = (
            images
            if images.shape[3] == 1 or images.strides[3] == images.itemsize
            else tape.dense(images)
        )
    shape, strides = list(x.shape), list(x.strides)
    for axis, (slide, window) in moves.items():
        room = x.shape[axis] - (window - 1) * slide.dilation - 1
        tape.require(less(0, window), at_most(0, room), less(0, images.shape[axis]))
        is_same = slide.padding is None
        shape[axis] = ceiling(images.shape[axis] if is_same else room + 1, slide.stride)
        strides[axis] *= slide.stride
        shape.insert(-1, window)
        strides.insert(-1, x.strides[axis] * slide.dilation)
    return x.restrided(shape, strides)


def margins(x: Array | AbstractArray, moves: Mapping[int, tuple[Slide, Int]]) -> list[list[Any]]:
    """Return the padding before and after each axis of `x`."""
    return [
        [*moves[axis][0].margins(size, moves[axis][1])] if axis in moves else [0, 0]
        for axis, size in enumerate(x.shape)
    ]


def is_padded(pairs: Sequence[Sequence[Int]]) -> bool:
    """Return whether any of these margins may be other than 0."""
    return any(margin != 0 for pair in pairs for margin in pair)


def _windows_over(
    xp: ModuleType, unpadded: tuple[int, ...], x: Array, moves: dict[int, tuple[Slide, int]]
) -> Array:
    shape, strides = list(unpadded), list(x.strides)
    for axis, (slide, window) in moves.items():
        shape[axis] = cast(int, slide.output_size(unpadded[axis], window))
        shape.append(window)
        # A step that is never taken may be too large for a stride.
        strides[axis] *= min(slide.stride, x.shape[axis])
        strides.append(x.strides[axis] * min(slide.dilation, x.shape[axis]))
    view: Array = xp.lib.stride_tricks.as_strided(x, shape, strides)
    return view


def _for_four_axes(items: list[Any], neutral: Any, what: str, data_format: str) -> list[Any]:
    if len(items) == 2:
        return [neutral, neutral, *items] if data_format == "NCHW" else [neutral, *items, neutral]
    if len(items) != 4:
        raise InvalidArgumentError(f"give {what} for height and width, or for all four axes")
    return items


def steps_attr(steps: Steps, what: str, data_format: str) -> list[int]:
    """Convert a builder's strides, dilations or window size to a number for each axis."""
    items = as_list(steps)
    return _for_four_axes(items * 2 if len(items) == 1 else items, 1, what, data_format)


def padding_attrs(padding: Padding, data_format: str) -> dict[str, Any]:
    """Convert a builder's padding to attrs."""
    if isinstance(padding, str):
        return {"padding": padding}
    pairs = list(map(as_list, padding)) if is_list(padding) else [[]]
    if any(len(pair) != 2 for pair in pairs):
        raise InvalidArgumentError(
            f"padding is 'SAME', 'VALID' or [[top, bottom], [left, right]], not {padding!r}"
        )
    pairs = _for_four_axes(pairs, [0, 0], "padding", data_format)
    return {"padding": "EXPLICIT", "explicit_paddings": [n for pair in pairs for n in pair]}
