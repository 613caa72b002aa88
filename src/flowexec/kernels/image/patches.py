"""Define the ops that give the elements of each window of an image, or locate its largest."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import product
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import NUMBERS, REALS, Array, DType, is_float
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.nn.channels import with_layout
from flowexec.kernels.nn.windows import (
    PADDING_RULE,
    Slide,
    check_steps,
    lower_windows,
    slides,
    windows,
)

_STRIDES = "strides: list(int) >= 4"


def _output_dims(images: Shape, window: list[int], moves: list[Slide]) -> list[Any]:
    """Return the NHWC dimensions of an array that has one element for each window and channel."""
    batch, *plane, channels = with_layout(images, "the images", "NHWC")
    return [batch, *(moves[i].output_size(plane[i - 1], window[i]) for i in (1, 2)), channels]


def _steps(c: InferenceContext, *attrs: str) -> list[list[int]]:
    return [check_steps(c.get_attr(attr), attr, "NHWC") for attr in attrs]


def _patches_shape(c: InferenceContext) -> None:
    window, strides, rates = _steps(c, "ksizes", "strides", "rates")
    moves = slides(strides, c.get_attr("padding"), dilations=rates)
    *places, channels = _output_dims(c.input(0), window, moves)
    c.set_output(0, [*places, d.multiply(channels, math.prod(window))])


def _lower_patches(site: Site, x: AbstractArray) -> AbstractArray:
    tape, attrs = site
    if x.ndim != 4:
        raise Unsupported
    moves = slides(attrs["strides"], attrs["padding"], dilations=attrs["rates"])
    cells = lower_windows(tape, x, {i: (moves[i], attrs["ksizes"][i]) for i in (1, 2)}, 0)
    return tape.reshape(cells, [*cells.shape[:3], product(cells.shape[3:])])


@builtin(
    "ExtractImagePatches",
    inputs=["images: T"],
    outputs=["patches: T"],
    attrs=[
        "ksizes: list(int) >= 4",
        _STRIDES,
        "rates: list(int) >= 4",
        type_attr("T", NUMBERS | {"bool"}),
        PADDING_RULE,
    ],
    shape_fn=_patches_shape,
    lowering=Lowering(_lower_patches, "other"),
)
def _patches(
    x: Array,
    *,
    xp: ModuleType,
    ksizes: list[int],
    strides: list[int],
    rates: list[int],
    padding: str,
) -> Array:
    moves = slides(strides, padding, dilations=rates)
    view = windows(xp, x, {i: (moves[i], ksizes[i]) for i in (1, 2)}, None)
    cells = view.transpose(0, 1, 2, 4, 5, 3).copy()
    return cells.reshape(*cells.shape[:3], math.prod(cells.shape[3:]))


def _argmax_shape(c: InferenceContext) -> None:
    window, strides = _steps(c, "ksize", "strides")
    for output in range(2):
        c.set_output(
            output, _output_dims(c.input(0), window, slides(strides, c.get_attr("padding")))
        )


def _window_positions(xp: ModuleType, slide: Slide, size: int, window: int) -> Any:
    """Return the positions in each window.

    A position in the padding is clamped to the edge, which is in that window anyway.
    """
    starts = (
        xp.arange(slide.output_size(size, window)) * slide.stride - slide.margins(size, window)[0]
    )
    return (starts[:, None] + xp.arange(window)).clip(0, size - 1)


@builtin(
    "MaxPoolWithArgmax",
    inputs=["input: T"],
    outputs=["output: T", "argmax: Targmax"],
    attrs=[
        "ksize: list(int) >= 4",
        _STRIDES,
        "Targmax: {int32, int64} = DT_INT64",
        PADDING_RULE,
        "include_batch_in_index: bool = false",
        type_attr("T", REALS),
    ],
    shape_fn=_argmax_shape,
    cost=lambda inputs, output: 16 * math.prod(inputs[0]),
)
def _max_pool_with_argmax(
    x: Array,
    *,
    xp: ModuleType,
    ksize: list[int],
    strides: list[int],
    padding: str,
    Targmax: DType,
    include_batch_in_index: bool,
) -> tuple[Array, Array]:
    (batch, height, width, channels), moves = x.shape, slides(strides, padding)
    rows, columns = (_window_positions(xp, moves[i], x.shape[i], ksize[i]) for i in (1, 2))
    pixels = rows[:, None, :, None] * width + columns[:, None, :]
    pixels = pixels.reshape(1, len(rows), len(columns), math.prod(ksize))
    cells = x.reshape(batch, height * width, channels).take(pixels[0], 1)
    if is_float(x.dtype):  # TensorFlow skips a NaN, unless the window starts with it.
        later = cells[..., 1:, :]
        later[xp.isnan(later)] = -math.inf
    within = xp.take_along_axis(pixels, cells.argmax(3), 3) * channels + xp.arange(channels)
    overall = within + xp.arange(batch).reshape(-1, 1, 1, 1) * math.prod(x.shape[1:])
    return x.take(overall), (overall if include_batch_in_index else within).astype(Targmax)
