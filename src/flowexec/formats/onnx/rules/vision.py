"""These rules build the ops that sample images at given points, and that choose among boxes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.onnx.rules.control import scan
from flowexec.formats.onnx.rules.loops import sequence_of
from flowexec.formats.onnx.rules.operands import (
    Size,
    along,
    as_float,
    cast,
    count_to,
    elements,
    larger,
    product,
    rank_of,
    reshaped,
    scalar,
    size,
    sizes,
    widened,
)
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.formats.onnx.rules.windows import Windows, pad_spatial
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat, stack
from flowexec.kernels.array.selecting import where
from flowexec.kernels.math.magnitudes import clip

# Taps are the pixels along one axis from which a point is interpolated, as positions and weights.
_Taps = list[tuple[Tensor, Any]]
_CUBIC = -0.75


def _taps(points: Tensor, mode: str) -> _Taps:
    if mode == "nearest":
        return [(add_node("Round", points), add_node("OnesLike", points))]
    low = add_node("Floor", points)
    rest = points - low
    if mode in ("linear", "bilinear"):
        return [(low, 1 - rest), (low + 1, rest)]
    if mode not in ("cubic", "bicubic"):
        raise InvalidArgumentError(f"there is no mode {mode!r}")
    near = [((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1 for t in (rest, 1 - rest)]
    far = [_CUBIC * (((t - 5) * t + 8) * t - 4) for t in (rest + 1, 2 - rest)]
    return [(low - 1, far[0]), (low, near[0]), (low + 1, near[1]), (low + 2, far[1])]


def _reflected(points: Tensor, low: Any, high: Any) -> Tensor:
    """Reflect `points` at `low` and `high` until they lie between the two."""
    span = high - low
    return where(span > 0, high - abs((points - low) % (2 * span) - span), 0)


def _kept_inside(taps: _Taps, length: Size) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return for each tap a position that is safe to read, its weight, and whether it lay
    inside.
    """
    kept = []
    for place, weight in taps:
        fits = (place >= 0) & (place < cast(length, place.dtype))
        kept.append((cast(where(fits, place, 0), "int64"), weight, fits))
    return kept


def _sampled(x: Tensor, taps: Sequence[_Taps]) -> Tensor:
    """Interpolate `x`, given each spatial axis's taps of shape [batch, *points].

    The result has shape [batch, channels, *points]. Pixels outside `x` count as 0.
    """
    batch, channels, *plane = sizes(x)
    flat = reshaped(x, [batch, channels, product(plane)])
    terms = []
    for corner in itertools.product(*map(_kept_inside, taps, plane)):
        places, weights, fits = zip(*corner, strict=True)
        index = places[0]
        for place, length in zip(places[1:], plane[1:], strict=True):
            index = index * length + place
        pixels = add_node("GatherV2", flat, index, 2, batch_dims=1)
        weight, is_inside = product(weights), functools.reduce(operator.and_, fits)
        # A weight of 0 would not do for a point outside, since the pixel read may be infinite.
        terms.append(where(is_inside[:, None], pixels * weight[:, None], 0))
    return functools.reduce(operator.add, terms)


@rule("GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str
) -> Tensor:
    if not 3 <= rank_of(x) <= 5 or padding_mode not in ("zeros", "border", "reflection"):
        raise InvalidArgumentError(
            "it samples one to three axes, with zeros, a border or a reflection"
        )
    wide = as_float(x)
    grid, margin, taps = cast(grid, wide.dtype), 0 if align_corners else 0.5, []
    for axis in range(2, rank_of(x)):
        last = cast(size(x, axis) - 1, wide.dtype)
        points = (grid[..., rank_of(x) - 1 - axis] + 1) / 2 * (last + 2 * margin) - margin
        own = _taps(points, mode)
        if padding_mode == "reflection":
            own = [
                (add_node("Round", _reflected(place, -margin, last + margin)), w)
                for place, w in own
            ]
        taps.append(
            own if padding_mode == "zeros" else [(clip(place, 0, last), w) for place, w in own]
        )
    return cast(_sampled(wide, taps), x.dtype)


def _window_places(windows: Windows, counts: Sequence[Size]) -> list[Tensor]:
    """Return the positions of the windows' cells on each axis, shaped to broadcast to [*kernel,
    *counts].
    """
    rank = 2 * len(counts)
    places = []
    for axis, count in enumerate(counts):
        cells = count_to(windows.kernel[axis]) * windows.dilations[axis]
        starts = count_to(count) * windows.strides[axis]
        places.append(along(cells, axis, rank) + along(starts, len(counts) + axis, rank))
    return places


@rule("DeformConv", ignore="kernel_shape")
def _deformed(
    x: Tensor,
    filters: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    (count, per_group, *kernel), (batch, channels, *plane) = sizes(filters), sizes(x)
    if len(kernel) > 3:
        raise InvalidArgumentError("it works on one to three axes")
    windows, counts = Windows.of(kernel, strides, dilations, pads, "NOTSET"), sizes(offsets)[2:]
    rows = batch * offset_group
    moves = reshaped(widened(offsets), [rows, *kernel, len(kernel), *counts])
    taps = []
    for axis, places in enumerate(_window_places(windows, counts)):
        before, _ = windows.explicit[axis]
        move = moves[(*[slice(None)] * (1 + len(kernel)), axis)]
        taps.append(_taps(move + cast(places - before, move.dtype), "linear"))
    cells = _sampled(reshaped(widened(x), [rows, channels // offset_group, *plane]), taps)
    if mask is not None:
        cells = cells * reshaped(widened(mask), [rows, 1, *kernel, *counts])
    terms = per_group * product(kernel)
    weights = reshaped(widened(filters), [group, count // group, terms])
    y = reshaped(
        weights @ reshaped(cells, [batch, group, terms, product(counts)]), [batch, count, *counts]
    )
    y = cast(y, x.dtype)
    return y if bias is None else y + along(bias, 1, rank_of(y))


@rule("Col2Im")
def _columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = Windows.of(elements(block_shape), strides, dilations, pads, "NOTSET")
    whole = [
        side + sum(pair) for side, pair in zip(elements(image_shape), windows.explicit, strict=True)
    ]
    counts = [
        (side - extent) // stride + 1
        for side, extent, stride in zip(whole, windows.extents, windows.strides, strict=True)
    ]
    index, *others = _window_places(windows, counts)
    for places, side in zip(others, whole[1:], strict=True):
        index = index * side + places
    batch, cells = size(x, 0), product(windows.kernel)
    channels = size(x, 1) // cells
    rows = add_node("Transpose", reshaped(x, [batch, channels, cells * size(x, 2)]), [2, 0, 1])
    total = add_node(
        "UnsortedSegmentSum", rows, reshaped(index, [-1]), cast(product(whole), "int64")
    )
    image = reshaped(add_node("Transpose", total, [1, 2, 0]), [batch, channels, *whole])
    return pad_spatial(image, [(-before, -after) for before, after in windows.explicit])


@rule("RoiAlign")
def _align_regions(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    site: Site,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    wide, is_centred = widened(x), coordinate_transformation_mode == "half_pixel"
    corners = widened(boxes) * spatial_scale - 0.5 * is_centred

    def taps_along(axis: int, start: Tensor, end: Tensor, bins: int) -> _Taps:
        """Return the taps for each sample of each bin. A sample just outside the image is moved
        in.
        """
        step = (end - start if is_centred else add_node("Maximum", end - start, 1)) / bins
        count: Size = sampling_ratio
        if sampling_ratio <= 0:
            count = larger(cast(add_node("Ceil", step), "int64"), 1)
        within = (cast(count_to(count), step.dtype) + 0.5) * step / cast(count, step.dtype)
        points = start + cast(count_to(bins), step.dtype)[:, None] * step + within
        last = cast(size(x, axis) - 1, step.dtype)
        counts = cast(
            (points >= -1) & (points <= last + 1) & ((step > 0) | (sampling_ratio > 0)), step.dtype
        )
        taps = _taps(clip(points, 0, last), "linear")
        return [(cast(add_node("Minimum", place, last), "int64"), w * counts) for place, w in taps]

    def region(_: list[Any], row: list[Tensor]) -> list[Tensor]:
        box, image = row[0], add_node("GatherV2", wide, row[1], 0)
        down, across = (
            taps_along(2, box[1], box[3], output_height),
            taps_along(3, box[0], box[2], output_width),
        )
        strips = [add_node("GatherV2", image, places, 1) * w[..., None] for places, w in down]
        terms = [
            add_node("GatherV2", strip, places, 3) * w for strip in strips for places, w in across
        ]
        # ONNX takes the maximum of the weighted corners, and not of their sums.
        join, reduce = {"avg": ("AddV2", "Mean"), "max": ("Maximum", "Max")}[mode]
        return [
            add_node(reduce, functools.reduce(functools.partial(add_node, join), terms), [2, 4])
        ]

    return cast(scan(site.name, region, [], [corners, images])[0], x.dtype)


@rule("NonMaxSuppression")
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    if center_point_box:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = concat([centres - halves, centres + halves], -1)
    limit = 0 if most is None else cast(clip(scalar(most), 0, np.iinfo(np.int32).max), "int32")
    thresholds = (
        0 if overlap is None else scalar(overlap),
        -math.inf if least_score is None else scalar(least_score),
    )
    classes = size(scores, 1)

    def chosen(pair: Tensor) -> Tensor:
        image, kind = pair // classes, pair % classes
        kept = cast(
            add_node("NonMaxSuppressionV3", boxes[image], scores[image, kind], limit, *thresholds),
            "int64",
        )
        return stack([0 * kept + image, 0 * kept + kind, kept], 1)

    rows = sequence_of(cast(size(scores, 0) * classes, "int64"), chosen, np.dtype("int64"))
    return add_node(
        "TensorListConcatV2", rows.handle(), [-1, 3], np.zeros(0, np.int64), element_dtype="int64"
    )
