"""Resampling images through a filter, as `tf.image.resize` does to antialias or for Lanczos."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.image.resizing import PIXEL_TYPES, resampled_dims, weighted_sums
from flowexec.kernels.inputs import require_shape

_Filter = tuple[float, Callable[[Array], Any]]


def _lanczos(radius: int) -> _Filter:
    return radius, lambda x: np.sinc(x) * np.sinc(x / radius)


def _cubic(near: list[float], far: list[float]) -> _Filter:
    return 2, lambda x: np.where(x < 1, np.polyval(near, x), np.polyval(far, x))


# These are the filters of ScaleAndTranslate, which `tf.image.resize` uses to antialias and for
# Lanczos. Each is the distance from which the weight is 0, and the weight at a shorter distance.
_FILTERS: dict[str, _Filter] = {
    "lanczos1": _lanczos(1),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x)),
    "box": (1, lambda x: (np.sign(0.5 - x) + 1) / 2),
    "triangle": (1, lambda x: 1 - x),
    "keyscubic": _cubic([1.5, -2.5, 0, 1], [-0.5, 2.5, -4, 2]),
    "mitchellcubic": _cubic([7 / 6, -2, 0, 8 / 9], [-7 / 18, 2, -10 / 3, 16 / 9]),
}


def _scaled_dims(shapes: list[Shape], sizes: list[Dim] | None) -> list[Any]:
    images, size, scale, translation = shapes
    require_shape(scale, "scale", [2])
    require_shape(translation, "translation", [2])
    return resampled_dims(images, size, sizes, "size")


def _scaled_shape(c: InferenceContext) -> None:
    if (name := c.get_attr("kernel_type")).lower() not in _FILTERS:
        raise InvalidArgumentError(f"kernel_type is one of {list(_FILTERS)}, not {name!r}")
    c.set_output(0, _scaled_dims(list(map(c.input, range(4))), c.input_dims(1)))


def _taps(
    old: int, new: int, scale: Any, shift: Any, name: str, antialias: bool
) -> tuple[Array, Array]:
    """Return the old positions that each new position reads along one axis, and their weights."""
    (radius, weigh), step = _FILTERS[name], 1 / scale
    stretch = max(step, np.float32(1)) if antialias else np.float32(1)
    centres = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * step - step * shift
    count = int(min(2 * np.ceil(radius * stretch) + 1, old))
    first = np.ceil(centres - radius * stretch - 0.5).clip(0, old - count)
    sources = first + np.arange(count, dtype=np.float32)
    far = abs((sources + 0.5 - centres) * (1 / stretch))
    weights = np.where((far < radius) & (centres >= 0) & (centres <= old), weigh(far), 0)
    totals = weights.sum(1, keepdims=True)
    return sources.astype(np.intp), np.where(totals == 0, 0, weights / totals)


@builtin(
    "ScaleAndTranslate",
    inputs=["images: T", "size: int32", "scale: float32", "translation: float32"],
    outputs=["resized_images: float32"],
    attrs=[
        type_attr("T", PIXEL_TYPES),
        "kernel_type: string = 'lanczos3'",
        "antialias: bool = true",
    ],
    shape_fn=_scaled_shape,
    host_memory=["size", "scale", "translation"],
    cost=lambda inputs, output: 16 * (math.prod(output) + math.prod(inputs[0])),
)
def _scale_and_translate(*inputs: Array, xp: ModuleType, kernel_type: str, antialias: bool) -> Any:
    x, size, scale, shift = inputs
    shape = _scaled_dims([Shape(array.shape) for array in inputs], size.ravel().tolist())
    if not ((scale > 0).all() and np.isfinite([1 / scale, shift]).all()):
        raise InvalidArgumentError(
            f"scale must be positive and translation finite, but they are {scale} and {shift}"
        )
    axes = zip(x.shape[1:3], shape[1:3], scale, shift, strict=True)
    return weighted_sums(xp, x, *[_taps(*axis, kernel_type.lower(), antialias) for axis in axes])
