"""Ops that write or combine rows by position, against loops."""

import functools
import operator

import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    assert_refused,
    assert_same,
    compute,
    inferred,
    outputs,
    raw,
    refused,
    sample,
)

COMBINE = {"Sum": np.add, "Prod": np.multiply, "Max": np.maximum, "Min": np.minimum}
UPDATE = {
    "Update": lambda old, new: new,
    "Add": operator.add,
    "Sub": operator.sub,
    "Max": np.maximum,
    "Min": np.minimum,
}
POINTS = np.int32([[[2, 1], [0, 3]], [[2, 1], [1, 0]]])


@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("kind", UPDATE)
def test_updates_are_applied_in_order(kind, depth, dtype):
    x, points = sample("int8", (3, 4)).astype(dtype), POINTS[..., :depth]
    updates, want = sample("int8", (2, 2, *x.shape[depth:]), seed=1).astype(dtype), x.copy()
    for at in np.ndindex(2, 2):
        want[tuple(points[at])] = UPDATE[kind](want[tuple(points[at])], updates[at])
    assert_same(compute(raw(f"TensorScatter{kind}"), x, points, updates), want)


def test_scatter_nd_adds_to_zeros_and_can_ignore_bad_indices():
    inputs = np.int32([[2], [0], [2], [-1], [3]]), np.int32([1, 2, 4, 8, 16]), np.int32([3])
    assert compute(raw("ScatterNd", bad_indices_policy="IGNORE"), *inputs).tolist() == [2, 0, 5]
    with refused("index -1 is out of range for a dimension of 3"):
        outputs("ScatterNd", *inputs)


@pytest.mark.parametrize(
    ("points", "updates", "saying"),
    [((2, 1), (2, 1), "updates must have shape [2, 4]"), ((2, 3), (2,), "3 indices are too many")],
)
def test_updates_that_do_not_fit_are_refused(points, updates, saying):
    inputs = np.ones((3, 4)), np.zeros(points, "int32"), np.ones(updates)
    assert_refused(raw("TensorScatterAdd"), *inputs, saying=saying)


@pytest.mark.parametrize(
    ("indices", "shape", "values", "want"),
    [
        (1, [3], 5, [9, 5, 9]),
        ([0, 2], [3], [5, 6], [5, 9, 6]),
        ([[0, 1], [1, 0]], [2, 2], 5, [[9, 5], [5, 9]]),
    ],
)
def test_sparse_values_are_set_among_defaults(indices, shape, values, want):
    assert compute(raw("SparseToDense"), indices, shape, values, 9).tolist() == want


def test_sparse_indices_must_be_in_order_unless_told_otherwise():
    inputs = [2, 0], [3], [5, 6], 9
    assert compute(raw("SparseToDense", validate_indices=False), *inputs).tolist() == [6, 9, 5]
    with refused("index [0] is repeated or out of order"):
        outputs("SparseToDense", *inputs)
    assert_refused(raw("SparseToDense"), [0, 1], [3], [5], 9, saying="2 indices, but 1 values")


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("kind", COMBINE)
def test_segments_equal_a_loop(kind, dtype):
    def reduced(ids, empty):
        rows = [data[ids == i] for i in range(4)]
        full = [functools.reduce(COMBINE[kind], x) if len(x) else [empty] * 2 for x in rows]
        return np.array(full, dtype)

    data, ids = sample("int32", (6, 2)).astype(dtype), np.int64([3, 0, -1, 3, 1, 0])
    limits = (np.iinfo if dtype == "int32" else np.finfo)(dtype)
    empty = {"Sum": 0, "Prod": 1, "Max": limits.min, "Min": limits.max}
    assert_same(compute(raw(f"UnsortedSegment{kind}"), data, ids, 4), reduced(ids, empty[kind]))
    ids = np.int64([0, 0, 0, 1, 3, 3])
    assert_same(compute(raw(f"Segment{kind}"), data, ids), reduced(ids, kind == "Prod"))


def test_a_segments_mean_neither_overflows_nor_stalls():
    mean, ids = raw("SegmentMean"), np.int32([0, 0, 2, 2])
    assert_same(compute(mean, np.int8([100, 101, -3, -4]), ids), np.int8([100, 0, -3]))
    ones = np.ones(600, "bfloat16")
    assert_same(compute(mean, ones, np.zeros(600, "int32")), ones[:1])


@pytest.mark.parametrize(
    ("ids", "saying"),
    [([1, 0], "must be sorted"), ([-1, 0], "cannot be negative"), ([0], "must begin with that of")],
)
def test_bad_sorted_ids_are_refused(ids, saying):
    assert_refused(raw("SegmentSum"), np.ones((2, 3)), ids, saying=saying)


@pytest.mark.parametrize("dtype", ["float32", "object"])
@pytest.mark.parametrize("stitch", ["DynamicStitch", "ParallelDynamicStitch"])
def test_stitching_undoes_partitioning(stitch, dtype):
    data, ids = sample(dtype, (2, 3, 2)), np.int32([[2, 0, 2], [0, 0, 2]])
    parts = outputs("DynamicPartition", data, ids, num_partitions=4)
    for number, part in enumerate(parts):
        assert_same(part, data[ids == number])
    places = [np.int32(np.flatnonzero(ids == number)) for number in range(4)]
    assert_same(compute(raw(stitch), *places, *parts), data.reshape(6, 2))


def test_the_last_row_stitched_to_a_place_stays_and_a_gap_is_zero():
    indices = np.int32([3, 0]), np.int32(3)
    assert compute(raw("DynamicStitch"), *indices, [5, 6], 7).tolist() == [6, 0, 0, 7]


def test_a_stray_partition_or_place_is_refused():
    with refused("there is no partition 2 among 2"):
        outputs("DynamicPartition", [1.0], np.int32([2]), num_partitions=2)
    assert_refused(raw("DynamicStitch"), np.int32([-1]), [1.0], saying="cannot be negative")


def test_rows_keep_their_names():
    def with_ids(op, **attrs):
        return lambda x: raw(op, **attrs)(x, fx.placeholder("int32", [None]))

    assert inferred(with_ids("SegmentMax"), ["n", "k"]) == "[SegmentMax.n, k]"
    assert inferred(with_ids("DynamicPartition", num_partitions=2), ["n", "k"]).endswith("n0, k]")


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "object"])
def test_list_diff_keeps_order_and_repeats(dtype):
    x, y = (np.array(items).astype(dtype) for items in ([4, 1, 7, 4, 2], [2, 9, 1, 1]))
    values, positions = outputs("ListDiff", x, y)
    assert_same(positions, np.int32([0, 2, 3]))
    assert_same(values, x[positions])


def test_unique_can_count():
    got = outputs("UniqueWithCounts", [4, 1, 4, 4, 2])
    assert [x.tolist() for x in got] == [[4, 1, 2], [0, 1, 0, 0, 2], [3, 1, 1]]
