"""Define non-maximum suppression, which keeps only the best of the boxes that overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import as_tensor, checked_int32
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import ints, known_size, new_dim, require_rank, require_sizes

_SETTINGS = "iou_threshold", "score_threshold", "soft_nms_sigma"
_TYPES = "{float16, float32} = DT_FLOAT"
_PADS = "pad_to_max_output_size: bool = false"
# This is the cost of the calls to NumPy for one kept box, in elementwise operations.
COST_OF_A_ROUND = 2**14


def box_count(boxes: Shape, per_box: Shape, what: str) -> Dim:
    """Return the number of boxes, and check that the vector `per_box` has an element for each."""
    if boxes.rank not in (None, 2) or d.provably_differ(boxes[1], 4):
        raise InvalidArgumentError(f"boxes must have shape [n, 4], not {boxes}")
    require_rank(per_box, what, 1)
    if d.provably_differ(boxes[0], per_box[0]):
        raise InvalidArgumentError(f"there are {boxes[0]} boxes, but {what} has shape {per_box}")
    return d.most_precise(boxes[0], per_box[0])


def _suppression_shape(c: InferenceContext) -> None:
    count, most = box_count(c.input(0), c.input(1), "scores"), known_size(c, 2, "max_output_size")
    for index in range(3, c.num_inputs):
        require_rank(c.input(index), _SETTINGS[index - 3], 0)
    kept = 0 if 0 in (count, most) else new_dim(c, "n")
    if c.num_outputs == 1:
        c.set_output(0, [kept])
        return
    for index in range(c.num_outputs - 1):
        c.set_output(index, [most if c.get_attr("pad_to_max_output_size") else kept])
    c.set_output(c.num_outputs - 1, [])


def _suppression_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    count, kept = math.prod(inputs[1]), math.prod(output)
    return max(min(count, kept) * (COST_OF_A_ROUND + 8 * count), count, kept)


def corners_of(xp: ModuleType, boxes: Array) -> Any:
    """Return a matrix with a column for each box: its low corner, its high corner and its area."""
    first, second = boxes.astype(np.float32).T.reshape(2, 2, len(boxes))
    low, high = xp.minimum(first, second), xp.maximum(first, second)
    return xp.vstack([low, high, (high - low).prod(0)])


def overlaps_with(xp: ModuleType, corners: Array, index: int) -> Any:
    """Return the intersection over union of each box with the box at `index`."""
    box = corners[:, index, None]
    sides = xp.maximum(xp.minimum(corners[2:4], box[2:4]) - xp.maximum(corners[:2], box[:2]), 0)
    shared = sides[0] * sides[1]
    return xp.where(shared > 0, shared / (corners[4] + box[4] - shared), 0)


def _select(
    xp: ModuleType, boxes: Array, scores: Array, limit: Array, *settings: Array
) -> tuple[Array, Array]:
    """Return the positions of the boxes that are kept, best first, and their scores.

    `settings` are in the order of `_SETTINGS`, and the last two may be left out.
    """
    box_count(Shape(boxes.shape), Shape(scores.shape), "scores")
    (most,) = ints(limit, "max_output_size", 0)
    require_sizes([most], "max_output_size")
    for setting, what in zip(settings, _SETTINGS, strict=False):
        require_rank(setting.shape, what, 0)
    defaults = [np.finfo(scores.dtype).min, 0][len(settings) - 1 :]
    iou, least, sigma = (scores.dtype.type(x) for x in (*settings, *defaults))
    if not 0 <= iou <= 1:
        raise InvalidArgumentError(f"iou_threshold must be from 0 to 1, not {iou}")
    if not sigma >= 0:
        raise InvalidArgumentError(f"soft_nms_sigma must be 0 or more, not {sigma}")

    ids = xp.flatnonzero(scores > least)
    corners, left = corners_of(xp, boxes[ids]), scores[ids]
    kept, kept_scores = list[Any](), list[Any]()
    while len(ids) and len(kept) < most:
        # Decay raises a negative score, but must not make its box come earlier.
        best = (xp.minimum(left, scores[ids]) if sigma else left).argmax()
        kept.append(ids[best])
        kept_scores.append(left[best])
        overlaps = overlaps_with(xp, corners, best).astype(scores.dtype, copy=False)
        if sigma:
            left = left * xp.exp(-0.5 / sigma * overlaps * overlaps)
        stays = left > least if sigma else ~(overlaps > iou)
        stays[best] = False
        ids, corners, left = ids[stays], corners.compress(stays, 1), left[stays]
    return xp.array(kept, np.int32), xp.array(kept_scores, scores.dtype)


def _suppression(
    version: str,
    settings: Sequence[str],
    attrs: Sequence[str],
    outputs: Sequence[str] = (),
) -> Callable[[Any], Any]:
    """Register one version of NonMaxSuppression. `settings` has the dtype of each that it takes."""
    dtype = "T" if version else "float32"
    scalars = dict(zip(_SETTINGS, settings, strict=False), max_output_size="int32")
    order = ["max_output_size", *_SETTINGS[: len(settings)]]
    return builtin(
        f"NonMaxSuppression{version}",
        inputs=[f"boxes: {dtype}", f"scores: {dtype}", *(f"{x}: {scalars[x]}" for x in order)],
        outputs=["selected_indices: int32", *outputs],
        attrs=attrs,
        shape_fn=_suppression_shape,
        host_memory=order,
        cost=_suppression_cost,
    )


@_suppression("", [], ["iou_threshold: float = 0.5"])
def _by_attr(*inputs: Array, xp: ModuleType, iou_threshold: float) -> Any:
    return _indices(*inputs, np.array(iou_threshold), xp=xp)


_TYPE_ATTRS = f"T: {_TYPES}", f"T_threshold: {_TYPES}"


@_suppression("V2", ["T_threshold"], _TYPE_ATTRS)
@_suppression("V3", ["T_threshold"] * 2, _TYPE_ATTRS)
def _indices(*inputs: Array, xp: ModuleType) -> Array:
    return _select(xp, *inputs)[0]


@_suppression(
    "V5", ["T"] * 3, [f"T: {_TYPES}", _PADS], ["selected_scores: T", "valid_outputs: int32"]
)
def _with_scores(*inputs: Array, xp: ModuleType, pad_to_max_output_size: bool) -> list[Array]:
    kept, scores = _select(xp, *inputs)
    spare = int(inputs[2]) - len(kept) if pad_to_max_output_size else 0
    return [xp.pad(kept, (0, spare)), xp.pad(scores, (0, spare)), xp.array(len(kept), np.int32)]


@_suppression("V4", ["T_threshold"] * 2, [*_TYPE_ATTRS, _PADS], ["valid_outputs: int32"])
def _with_count(*inputs: Array, xp: ModuleType, pad_to_max_output_size: bool) -> list[Array]:
    kept, _, count = _with_scores(*inputs, xp=xp, pad_to_max_output_size=pad_to_max_output_size)
    return [kept, count]


def non_max_suppression(
    boxes: TensorLike,
    scores: TensorLike,
    max_output_size: int | Tensor,
    *,
    iou_threshold: float | Tensor = 0.5,
    score_threshold: float | Tensor = -math.inf,
    name: str | None = None,
) -> Tensor:
    """Return the int32 positions of the best `boxes` that do not overlap too much, best first.

    `boxes` has shape [n, 4], and each row is two opposite corners. A box is dropped unless its
    score is above `score_threshold`. It is dropped too if its intersection over union with a better
    box that is kept is above `iou_threshold`. Of two equal scores, the earlier wins.
    """
    with all_or_nothing("NonMaxSuppressionV3", name, boxes, scores, max_output_size):
        typed = [x.dtype for x in (boxes, scores) if isinstance(x, Tensor)]
        dtype = typed[0] if typed else "float32"
        thresholds = [as_tensor(x, dtype) for x in (iou_threshold, score_threshold)]
        most = checked_int32(max_output_size, "max_output_size")
        return add_node("NonMaxSuppressionV3", boxes, scores, most, *thresholds, T=dtype, name=name)


_DETECTION_SETTINGS = (
    "max_output_size_per_class",
    "max_total_size",
    "iou_threshold",
    "score_threshold",
)


def _detections_dims(shapes: list[Shape], per_class: Dim, total: Dim, pads: bool) -> list[Any]:
    """Return the number of images, and the number of detections that each has room for."""
    boxes, scores, *settings = shapes
    for what, shape in zip(_DETECTION_SETTINGS, settings, strict=True):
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
    for what, most in zip(_DETECTION_SETTINGS, [per_class, total], strict=False):
        if isinstance(most, int) and most < 1:
            raise InvalidArgumentError(f"{what} must be positive, not {most}")
    if pads:
        total = d.minimum(d.as_size(total), d.multiply(d.as_size(per_class), classes))
    return [d.most_precise(batch, boxes[0]), total]


def _detections_shape(c: InferenceContext) -> None:
    per_class, total = (
        known_size(c, 2, _DETECTION_SETTINGS[0]),
        known_size(c, 3, _DETECTION_SETTINGS[1]),
    )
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
        *(f"{name}: int32" for name in _DETECTION_SETTINGS[:2]),
        *(f"{name}: float32" for name in _DETECTION_SETTINGS[2:]),
    ],
    outputs=[
        *(f"nmsed_{name}: float32" for name in ("boxes", "scores", "classes")),
        "valid_detections: int32",
    ],
    attrs=["pad_per_class: bool = false", "clip_boxes: bool = true"],
    shape_fn=_detections_shape,
    host_memory=_DETECTION_SETTINGS,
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
