"""AdjustContrastv2, which moves each channel of an image away from its mean."""

from __future__ import annotations

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_rank


def _checked(images: Shape, factor: Shape) -> Shape:
    require_rank(factor, "contrast_factor", 0)
    if images.rank in (0, 1, 2):
        raise InvalidArgumentError(f"images need three axes or more, but have shape {images}")
    return images


@builtin(
    "fx.AdjustContrastv2",
    inputs=["images: T", "contrast_factor: float32"],
    outputs=["output: T"],
    attrs=["T: {float16, float32} = DT_FLOAT"],
    shape_fn=lambda c: c.set_output(0, _checked(c.input(0), c.input(1))),
)
def _adjust_contrast(images: Array, factor: Array) -> Array:
    """Multiply the distance of each pixel from the mean of its channel by `factor`."""
    _checked(Shape(images.shape), Shape(factor.shape))
    if not images.size:
        return images.copy()
    mean = images.mean((-3, -2), np.float64, keepdims=True).astype(np.float32)
    return np.asarray((images - mean) * factor + mean, images.dtype)
