"""Non-maximum suppression within each class, for a batch of images: a detector's last step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.image.suppression import COST_OF_A_ROUND, corners_of, overlaps_with
from flowexec.kernels.inputs import known_size, require_rank

_SETTINGS = "max_output_size_per_class", "max_total_size", "iou_threshold", "score_threshold"


def _detections_dims(shapes: list[Shape], per_class: Dim, total: Dim, pads: bool) -> list[Any]:
    """Return the number of images, and the number of detections that each has room for."""
    boxes, scores, *settings = shapes
    for what, shape in zip(_SETTINGS, settings, strict=True):
        require_rank(shape, what, 0)
    if scores.rank not in (None, 3):
        raise InvalidArgumentError(f"scores must have shape [batch, n, classes], not {scores}")
    batch, count, classes = scores.with_rank(3)
    if boxes.rank not in (None, 4) or all(
        any(map(d.provably_differ, boxes.with_rank(4), [batch, count, kinds, 4]))
        for kinds in (1, classes)
    ):
        raise InvalidArgumentError(
            f"boxes must have shape [batch, n, 1 or classes, 4], not {boxes}, for scores {scores}"
        )
    for what, most in zip(_SETTINGS, [per_class, total], strict=False):
        if isinstance(most, int) and most < 1:
            raise InvalidArgumentError(f"{what} must be positive, not {most}")
    if pads:
        total = d.minimum(d.as_size(total), d.multiply(d.as_size(per_class), classes))
    return [d.most_precise(batch, boxes[0]), total]


def _detections_shape(c: InferenceContext) -> None:
    per_class, total = known_size(c, 2, _SETTINGS[0]), known_size(c, 3, _SETTINGS[1])
    shapes = list(map(c.input, range(6)))
    dims = _detections_dims(shapes, per_class, total, c.get_attr("pad_per_class"))
    for index, shape in enumerate([[*dims, 4], dims, dims, dims[:1]]):
        c.set_output(index, shape)


def _detections_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    rounds, count = math.prod(output[:2]), math.prod(inputs[1][1:2])
    return rounds * (COST_OF_A_ROUND + 8 * count) + 4 * math.prod(inputs[1])


def _best_first(
    xp: ModuleType, boxes: Array, scores: Array, per_class: int, iou: Array, least: Array
) -> Iterator[tuple[int, int]]:
    """Yield the box and the class of each detection in one image, best first.

    The class with the best remaining score goes next, so no work is spent on detections beyond the
    total that the caller takes.
    """
    left = xp.where(scores > least, scores, -math.inf).T.copy()
    leaders, kept = left.max(1, initial=-math.inf), [0] * len(left)
    corners: dict[int, Array] = {}
    while leaders.max(initial=-math.inf) > -math.inf:
        label = leaders.argmax()
        row, kind = left[label], label % boxes.shape[1]
        yield (best := row.argmax()), label
        if kind not in corners:
            corners[kind] = corners_of(xp, boxes[:, kind])
        row[overlaps_with(xp, corners[kind], best) > iou] = row[best] = -math.inf
        kept[label] += 1
        leaders[label] = row.max() if kept[label] < per_class else -math.inf


@builtin(
    "CombinedNonMaxSuppression",
    inputs=[
        "boxes: float32",
        "scores: float32",
        *(f"{name}: int32" for name in _SETTINGS[:2]),
        *(f"{name}: float32" for name in _SETTINGS[2:]),
    ],
    outputs=[
        *(f"nmsed_{name}: float32" for name in ("boxes", "scores", "classes")),
        "valid_detections: int32",
    ],
    attrs=["pad_per_class: bool = false", "clip_boxes: bool = true"],
    shape_fn=_detections_shape,
    host_memory=_SETTINGS,
    cost=_detections_cost,
)
def _detect(*inputs: Array, xp: ModuleType, pad_per_class: bool, clip_boxes: bool) -> list[Any]:
    """Suppress overlapping boxes within each class of each image, as a detector's last step."""
    boxes, scores, per_class, total, iou, least = inputs
    shapes = [Shape(array.shape) for array in inputs]
    batch, room = _detections_dims(shapes, per_class.item(), total.item(), pad_per_class)
    if not 0 <= iou <= 1:
        raise InvalidArgumentError(f"iou_threshold must be from 0 to 1, not {iou}")
    found, counts = xp.zeros((batch, room, 4), np.float32), xp.zeros(batch, np.int32)
    found_scores, labels = (xp.zeros((batch, room), np.float32) for _ in range(2))
    for image in range(batch):
        ranked = _best_first(xp, boxes[image], scores[image], per_class.item(), iou, least)
        for place, (box, label) in zip(range(room), ranked, strict=False):
            found[image, place] = boxes[image, box, label % boxes.shape[2]]
            found_scores[image, place], labels[image, place] = scores[image, box, label], label
            counts[image] += 1
    return [found.clip(0, 1) if clip_boxes else found, found_scores, labels, counts]
