"""Non-maximum suppression, against a loop over pairs of boxes."""

import math

import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_refused, assert_same, inferred, outputs, raw, refused, run


def scene(seed, count=40):
    """Corners in either order, flat boxes and tied scores."""
    rng = np.random.default_rng(seed)
    return rng.integers(0, 6, (count, 4)).astype("float32"), np.float32(rng.integers(0, 16, count))


def overlap(a, b):
    def cells(box):
        return {(y, x) for y in range(*sorted(box[0::2])) for x in range(*sorted(box[1::2]))}

    first, second = cells(a.astype(int)), cells(b.astype(int))
    return len(first & second) / max(len(first | second), 1)


def suppressed(boxes, scores, most, iou, least=-math.inf):
    kept = []
    for i in sorted(range(len(scores)), key=lambda i: -scores[i]):
        if scores[i] > least and all(overlap(boxes[i], boxes[j]) <= iou for j in kept):
            kept.append(i)
    return np.int32(kept[:most])


@pytest.mark.parametrize("iou", [0, 0.25, 0.5, 1])
@pytest.mark.parametrize(
    ("count", "most", "least"), [(40, 99, -1), (40, 5, -1), (40, 99, 8), (0, 3, 0)]
)
def test_suppression_equals_a_loop(graph, count, most, least, iou):
    boxes, scores = scene(1, count)
    got = run(fx.non_max_suppression(boxes, scores, most, iou_threshold=iou, score_threshold=least))
    assert_same(got, suppressed(boxes, scores, most, iou, least))


def test_every_version_keeps_the_same_boxes():
    boxes, scores = scene(2)
    want, inputs = suppressed(boxes, scores, 50, 0.25), (boxes, scores, np.int32(50))
    iou, least, sigma = np.float32([0.25, -1, 0])
    assert_same(*outputs("NonMaxSuppression", *inputs, iou_threshold=0.25), want)
    assert_same(*outputs("NonMaxSuppressionV2", *inputs, iou), want)
    kept, count = outputs("NonMaxSuppressionV4", *inputs, iou, least, pad_to_max_output_size=True)
    assert_same(kept, np.pad(want, (0, 50 - len(want))))
    assert_same(count, np.int32(len(want)))
    kept, kept_scores, _ = outputs("NonMaxSuppressionV5", *inputs, iou, least, sigma)
    assert_same(kept, want)
    assert_same(kept_scores, scores[want])


def test_soft_suppression_lowers_scores_in_place_of_dropping_boxes():
    boxes = np.float32([[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6], [0, 0, 2, 2]])
    inputs = boxes, np.float32([1, 0.9, 0.8, 0.5]), np.int32(9), *np.float32([0.1, 0.3, 0.5])
    kept, scores, _ = outputs("NonMaxSuppressionV5", *inputs)
    assert kept.tolist() == [0, 2, 1]
    np.testing.assert_allclose(scores, [1, 0.8, 0.9 * math.exp(-0.25)], rtol=1e-6)


def test_plain_boxes_and_a_nan_score(graph):
    kept = fx.non_max_suppression([[0, 0, 1, 1]] * 3, [math.nan, 0.2, 0.7], 3)
    assert run(kept).tolist() == [2]


def test_the_number_kept_is_a_name_of_its_own():
    assert (
        inferred(lambda b, s: fx.non_max_suppression(b, s, 5, name="best"), None, None)
        == "[best.n]"
    )


@pytest.mark.parametrize(
    ("boxes", "scores", "most", "saying"),
    [
        ((2, 3), (2,), 1, "boxes must have shape [n, 4]"),
        ((2, 4), (3,), 1, "there are 2 boxes, but scores has shape [3]"),
        ((2, 4), (2,), -1, "max_output_size cannot be negative"),
    ],
)
def test_bad_inputs_are_refused(boxes, scores, most, saying):
    inputs = np.ones(boxes, "float32"), np.ones(scores, "float32"), np.int32(most)
    assert_refused(raw("NonMaxSuppression"), *inputs, saying=saying)


def test_a_threshold_above_one_is_refused(graph):
    with refused("iou_threshold must be from 0 to 1"):
        run(fx.non_max_suppression(*scene(0), 5, iou_threshold=1.5))
