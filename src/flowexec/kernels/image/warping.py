"""Define the ops that resample an image within boxes, or through a projective transform.

Keras rotates, shifts and zooms images with ImageProjectiveTransform.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim, provably_differ
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.array.gathering import check_range
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.image.resizing import PIXEL_TYPES, blend, resampled_dims, round_half_up
from flowexec.kernels.image.suppression import box_count
from flowexec.kernels.inputs import require_rank, require_shape, require_sizes


def _crop_dims(shapes: list[Shape], sizes: list[Dim] | None) -> list[Any]:
    images, boxes, box_ind, crop_size = shapes
    _, *crop = resampled_dims(images, crop_size, sizes, "crop_size")
    return [box_count(boxes, box_ind, "box_ind"), *crop]


def _crop_shape(c: InferenceContext) -> None:
    c.set_output(0, _crop_dims(list(map(c.input, range(4))), c.input_dims(3)))


def _box_samples(xp: ModuleType, edges: Array, length: int, count: int) -> tuple[Any, Any]:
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
    down, above_or_below = _box_samples(xp, boxes[:, 0::2], height, shape[1])
    across, beside = _box_samples(xp, boxes[:, 1::2], width, shape[2])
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


def _warped_dims(shapes: list[Shape], sizes: list[Dim] | None) -> list[Dim]:
    images, transforms, output_shape, *fill = shapes
    batch, _, _, channels = images.with_rank(4)
    require_shape(transforms, "transforms", [None, 8])
    require_shape(output_shape, "output_shape", [2])
    for shape in fill:
        require_rank(shape, "fill_value", 0)
    if provably_differ(transforms[0], 1) and provably_differ(transforms[0], batch):
        raise InvalidArgumentError(f"there are {batch} images, but {transforms[0]} transforms")
    require_sizes(sizes or (), "a size in output_shape")
    return [batch, *(sizes or [None, None]), channels]


def _warp_shape(c: InferenceContext) -> None:
    c.set_output(0, _warped_dims(list(map(c.input, range(c.num_inputs))), c.input_dims(2)))


def _apply_fill_mode(at: Array, length: int, mode: str) -> Array:
    """Map the positions `at` into an axis of `length` by the fill `mode`, as TensorFlow does."""
    last = length - 1
    if mode == "REFLECT" and last > 0:
        folded = np.fmod(at, 2 * length)
        before = np.where(folded < -length, folded + 2 * length, -folded - 1)
        at = np.where(at < 0, before, np.where(folded >= length, 2 * length - folded - 1, folded))
    elif mode == "WRAP" and last > 0:
        turns = np.where(at < 0, np.trunc(at / last) - 1, np.trunc(at / last) * (at > last))
        at = at - length * turns
    return at if mode == "CONSTANT" else np.clip(at, 0, last)


def _warp(*inputs: Array, interpolation: str, fill_mode: str) -> Array:
    """Read each pixel of the result from where the transform maps that pixel's position."""
    images, transforms, output_shape, *given = inputs
    shape: Any = _warped_dims([Shape(x.shape) for x in inputs], output_shape.ravel().tolist())
    fill = np.asarray(given[0] if given else 0).astype(images.dtype)
    if not images.size:
        return np.full(shape, fill)
    rows, columns = np.indices(shape[1:3], np.float32, sparse=True)
    a, b, c, d, e, f, g, h = transforms.T[:, :, None, None]
    scale = g * columns + h * rows + 1
    y = _apply_fill_mode((d * columns + e * rows + f) / scale, images.shape[1], fill_mode)
    x = _apply_fill_mode((a * columns + b * rows + c) / scale, images.shape[2], fill_mode)
    batch = np.arange(len(images))[:, None, None]

    def pixels(y: Array, x: Array) -> Array:
        is_inside = (y >= 0) & (y < images.shape[1]) & (x >= 0) & (x < images.shape[2])
        row, column = (np.where(is_inside, at, 0).astype(np.intp) for at in (y, x))
        return np.where(is_inside[..., None], images[batch, row, column], fill)

    if interpolation == "NEAREST":
        result = pixels(*(np.copysign(np.floor(np.abs(at, dtype="f8") + 0.5), at) for at in (y, x)))
    else:
        top, left = np.floor(y), np.floor(x)
        upper, lower = (
            (left + 1 - x)[..., None] * pixels(row, left).astype(np.float32)
            + (x - left)[..., None] * pixels(row, left + 1).astype(np.float32)
            for row in (top, top + 1)
        )
        result = (top + 1 - y)[..., None] * upper + (y - top)[..., None] * lower
    return np.where((scale == 0)[..., None], fill, result.astype(images.dtype, copy=False))


for _version, _fill in {"V2": [], "V3": ["fill_value: float32"]}.items():
    builtin(
        f"fx.ImageProjectiveTransform{_version}",
        inputs=["images: dtype", "transforms: float32", "output_shape: int32", *_fill],
        outputs=["transformed_images: dtype"],
        attrs=[
            "dtype: {uint8, int32, int64, bfloat16, float16, float32, float64}",
            "interpolation: {'NEAREST', 'BILINEAR'}",
            "fill_mode: {'CONSTANT', 'NEAREST', 'REFLECT', 'WRAP'} = 'CONSTANT'",
        ],
        shape_fn=_warp_shape,
        cost=lambda inputs, output: 32 * math.prod(output),
    )(_warp)
