import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_refused, assert_same, compute, inferred, raw

OP = "CombinedNonMaxSuppression"
BOXES = np.float32([[0, 0, 1, 1], [0, 0, 1, 1.1], [-1, 2, 1, 3], [0.5, 4, 0.7, 5]])[None, :, None]
SCORES = np.float32([[[0.9, 0.1], [0.8, 0.85], [0.7, 0.2], [0.6, 0.3]]])


def settings(per_class=4, total=6, iou=0.5, least=0.2):
    return np.int32(per_class), np.int32(total), np.float32(iou), np.float32(least)


def detect(*inputs, **attrs):
    def output(index):
        return lambda *xs: xs[0].graph.create_node(OP, xs, attrs).outputs[index]

    return [compute(output(index), *inputs) for index in range(4)]


@pytest.mark.parametrize(
    ("given", "boxes", "classes"),
    [
        ({}, [0, 1, 2, 3, 3], [0, 1, 0, 0, 1]),
        ({"per_class": 2}, [0, 1, 2, 3], [0, 1, 0, 1]),
        ({"total": 3}, [0, 1, 2], [0, 1, 0]),
        ({"iou": 1, "least": 0.7}, [0, 1, 1], [0, 1, 0]),
        ({"least": 0.9}, [], []),
    ],
)
def test_a_box_suppresses_only_its_own_class(given, boxes, classes):
    found, scores, labels, counts = detect(BOXES, SCORES, *settings(**given), clip_boxes=False)
    spare = (0, given.get("total", 6) - len(boxes))
    assert_same(found[0], np.pad(BOXES[0, boxes, 0], [spare, (0, 0)]))
    assert_same(scores[0], np.pad(SCORES[0, boxes, classes], spare))
    assert_same(labels[0], np.pad(np.float32(classes), spare))
    assert_same(counts, np.int32([len(boxes)]))


def test_each_class_may_have_its_own_boxes_and_each_image_its_own_result():
    boxes = np.concatenate([BOXES, BOXES / 2], 2).repeat(2, 0)
    scores = np.concatenate([SCORES, SCORES[..., ::-1]])
    found, _, labels, _ = detect(boxes, scores, *settings(per_class=1), pad_per_class=True)
    assert_same(labels, np.float32([[0, 1], [1, 0]]))
    want = [[[0, 0, 1, 1], [0, 0, 0.5, 0.55]], [[0, 0, 0.5, 0.5], [0, 0, 1, 1]]]
    assert_same(found, np.float32(want))


@pytest.mark.parametrize(
    ("inputs", "saying"),
    [
        ([BOXES.repeat(3, 2), SCORES, *settings()], "[batch, n, 1 or classes, 4], not [1, 4, 3"),
        ([BOXES, SCORES[0], *settings()], "scores must have shape [batch, n, classes]"),
        ([BOXES, SCORES, *settings(total=0)], "max_total_size must be positive"),
    ],
)
def test_refusals(inputs, saying):
    assert_refused(raw(OP), *inputs, saying=saying)


def test_the_batch_keeps_its_name():
    def build(boxes, scores):
        return raw(OP)(boxes, scores, *map(fx.constant, settings()))

    assert inferred(build, ["batch", "n", 1, 4], [None, "n", 80]) == "[batch, 6, 4]"
