"""CropAndResize: boxes cut out of images, and brought to one size."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.array.gathering import check_range
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.image.resizing import PIXEL_TYPES, blend, resampled_dims, round_half_up
from flowexec.kernels.image.suppression import box_count


def _crop_dims(shapes: list[Shape], sizes: list[Dim] | None) -> list[Any]:
    images, boxes, box_ind, crop_size = shapes
    _, *crop = resampled_dims(images, crop_size, sizes, "crop_size")
    return [box_count(boxes, box_ind, "box_ind"), *crop]


def _crop_shape(c: InferenceContext) -> None:
    c.set_output(0, _crop_dims(list(map(c.input, range(4))), c.input_dims(3)))


def _samples(xp: ModuleType, edges: Array, length: int, count: int) -> tuple[Any, Any]:
    """Return `count` positions between the edges of each box, and a mask of those off the image."""
    start, stop, last = edges[:, :1], edges[:, 1:], length - 1
    if count > 1:
        at = start * last + xp.arange(count, dtype=np.float32) * (
            (stop - start) * last / (count - 1)
        )
    else:
        at = (start + stop) * (last / 2)
    outside = ~((at >= 0) & (at <= last))
    return xp.where(outside, 0, at), outside


@builtin(
    "CropAndResize",
    inputs=["image: T", "boxes: float32", "box_ind: int32", "crop_size: int32"],
    outputs=["crops: float32"],
    attrs=[
        type_attr("T", PIXEL_TYPES - {"bfloat16"}),
        "method: {'bilinear', 'nearest'} = 'bilinear'",
        "extrapolation_value: float = 0",
    ],
    shape_fn=_crop_shape,
    host_memory=["crop_size"],
    cost=lambda inputs, output: 16 * math.prod(output),
)
def _crop_and_resize(
    *inputs: Array, xp: ModuleType, method: str, extrapolation_value: float
) -> Any:
    images, boxes, box_ind, crop_size = inputs
    shape = _crop_dims([Shape(x.shape) for x in inputs], crop_size.ravel().tolist())
    if not xp.isfinite(boxes).all():
        raise InvalidArgumentError("a box has a corner that is NaN or infinite")
    batch, height, width, channels = images.shape
    check_range(box_ind, batch)
    down, above_or_below = _samples(xp, boxes[:, 0::2], height, shape[1])
    across, beside = _samples(xp, boxes[:, 1::2], width, shape[2])
    pixels = images.reshape(batch * height * width, channels)
    first_rows = box_ind.astype(np.intp)[:, None] * height

    def read(rows: Array, columns: Array) -> Any:
        starts = (first_rows + rows.astype(np.intp)) * width
        found = pixels.take(starts[:, :, None] + columns.astype(np.intp)[:, None], 0)
        return found.astype(np.float32, copy=False)

    if method == "nearest":
        crops = read(round_half_up(xp, down), round_half_up(xp, across))
    else:
        top, left, right = xp.floor(down), xp.floor(across), xp.ceil(across)
        further = (across - left)[:, None, :, None].repeat(channels, 3)
        upper, lower = (blend(read(y, left), read(y, right), further) for y in (top, xp.ceil(down)))
        crops = blend(upper, lower, (down - top)[:, :, None, None])
    crops[above_or_below[:, :, None] | beside[:, None]] = extrapolation_value
    return crops
