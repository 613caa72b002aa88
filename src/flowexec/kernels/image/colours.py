"""Define the ops that convert between RGB and HSV, and that adjust contrast.

In the conversions, every channel runs from 0 to 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import FLOATS, Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import require_rank
from flowexec.kernels.math.elementwise import widened


def _pixels_shape(images: Shape) -> Shape:
    if images.rank == 0 or d.provably_differ(images[-1], 3):
        raise InvalidArgumentError(f"images must have 3 channels, last, but have shape {images}")
    return Shape([*images[:-1], 3]) if images else images


def _define_conversion(name: str, convert: Callable[..., list[Any]]) -> None:
    @builtin(
        name,
        inputs=["images: T"],
        outputs=["output: T"],
        attrs=[f"{type_attr('T', FLOATS)} = DT_FLOAT"],
        shape_fn=lambda c: c.set_output(0, _pixels_shape(c.input(0))),
        cost=lambda inputs, output: 8 * math.prod(output),
    )
    def kernel(x: Array, *, xp: ModuleType) -> Any:
        _pixels_shape(Shape(x.shape))
        channels = convert(xp, *xp.moveaxis(widened(x), -1, 0))
        return xp.stack(channels, -1).astype(x.dtype, copy=False)


def _to_hsv(xp: ModuleType, red: Array, green: Array, blue: Array) -> list[Any]:
    value = xp.maximum(xp.maximum(red, green), blue)
    spread = value - xp.minimum(xp.minimum(red, green), blue)
    unless_red = xp.where(green == value, (blue - red) / spread + 2, (red - green) / spread + 4)
    sixths = xp.where(red == value, (green - blue) / spread, unless_red)
    hue = xp.where(spread > 0, sixths / 6 + (sixths < 0), 0)
    return [hue, xp.where(value > 0, spread / value, 0), value]


def _to_rgb(xp: ModuleType, hue: Array, saturation: Array, value: Array) -> list[Any]:
    sixths = hue * 6
    pure = abs(sixths - 3) - 1, 2 - abs(sixths - 2), 2 - abs(sixths - 4)
    return [(1 - saturation + saturation * share.clip(0, 1)) * value for share in pure]


_define_conversion("RGBToHSV", _to_hsv)
_define_conversion("HSVToRGB", _to_rgb)


def _contrast_shape(images: Shape, factor: Shape) -> Shape:
    require_rank(factor, "contrast_factor", 0)
    if images.rank in (0, 1, 2):
        raise InvalidArgumentError(f"images need three axes or more, but have shape {images}")
    return images


@builtin(
    "fx.AdjustContrastv2",
    inputs=["images: T", "contrast_factor: float32"],
    outputs=["output: T"],
    attrs=["T: {float16, float32} = DT_FLOAT"],
    shape_fn=lambda c: c.set_output(0, _contrast_shape(c.input(0), c.input(1))),
)
def _adjust_contrast(images: Array, factor: Array) -> Array:
    """Multiply the distance of each pixel from the mean of its channel by `factor`."""
    _contrast_shape(Shape(images.shape), Shape(factor.shape))
    if not images.size:
        return images.copy()
    mean = images.mean((-3, -2), np.float64, keepdims=True).astype(np.float32)
    return np.asarray((images - mean) * factor + mean, images.dtype)
