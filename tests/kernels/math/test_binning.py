import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_refused, assert_same, compute, inferred, raw, refused, run, sample

NO_WEIGHTS = np.zeros(0, np.float32)


@pytest.mark.parametrize(
    ("x", "boundaries", "want"),
    [
        (np.float32([[-1, 0], [5, np.nan]]), [0, 1, 1, 5], [[0, 1], [4, 4]]),
        (np.float32(0.7), [0.7], 1),
        (np.float64(0.1), [0.1], 0),  # The boundary is a float32, and a little larger.
        (np.int64([2**25 - 1, 3]), [2**25], [1, 0]),  # An integer is rounded to float32.
        (np.int32([1, 2]), [], [0, 0]),
    ],
)
def test_a_number_on_a_boundary_goes_in_the_later_bucket(x, boundaries, want):
    assert_same(compute(raw("Bucketize", boundaries=boundaries), x), np.int32(want))


def test_boundaries_must_be_sorted():
    with refused("boundaries must be sorted"):
        inferred(raw("Bucketize", boundaries=[1, 0]), [2])


@pytest.mark.parametrize("length", [0, 1, 2, 7, 8, 9])
@pytest.mark.parametrize(("op", "side"), [("LowerBound", "left"), ("UpperBound", "right")])
def test_each_row_is_searched_on_its_own(op, side, length):
    edges, values = np.sort(sample("int8", (3, length))), sample("int8", (3, 30), 1)
    want = [row.searchsorted(keys, side) for row, keys in zip(edges, values, strict=True)]
    assert_same(compute(raw(op, out_type="int64"), edges, values), np.int64(want))


def test_a_nan_lies_between_the_two_ends():
    assert_same(compute(raw("LowerBound"), [[1.0, 2.0]], [[np.nan]]), np.int32([[0]]))
    assert_same(compute(raw("UpperBound"), [[1.0, 2.0]], [[np.nan]]), np.int32([[2]]))


@pytest.mark.parametrize(
    ("build", "ids", "weights", "want"),
    [
        (raw("Bincount"), [[2, 0], [2, 3]], NO_WEIGHTS, [1, 0, 2]),
        (raw("Bincount"), [1, 1], np.int64([2**60, 1]), [0, 2**60 + 1, 0]),
        (raw("DenseBincount"), [2, 0, 2], np.float64([0.5, 1, 2]), [1, 0, 2.5]),
        (raw("DenseBincount"), [[3, 0], [2, 2]], NO_WEIGHTS, [[1, 0, 0], [0, 0, 2]]),
        (raw("DenseBincount", binary_output=True), [[2, 2]], np.int32([[0, -5]]), [[0, 0, 1]]),
        (raw("DenseBincount"), np.zeros((0, 2)), NO_WEIGHTS, np.zeros((0, 3))),
    ],
)
def test_counts_leave_out_what_is_past_the_last_bin(build, ids, weights, want):
    assert_same(compute(build, np.int32(ids), np.int32(3), weights), np.array(want, weights.dtype))


def test_a_negative_value_cannot_be_counted(graph):
    inputs = map(fx.constant, [np.int32([[0], [-1]]), np.int32(2), NO_WEIGHTS])
    with refused("a value to count cannot be negative, but got -1"):
        run(raw("DenseBincount")(*inputs))


@pytest.mark.parametrize(
    ("op", "inputs", "saying"),
    [
        ("LowerBound", [[[1, 2]], [[1], [2]]], "sorted_inputs has 1 rows, but values has 2"),
        ("UpperBound", [[1, 2], [[1]]], "sorted_inputs must be a matrix"),
        ("DenseBincount", [[1], -1, NO_WEIGHTS], "size cannot be negative"),
        ("DenseBincount", [[[[1]]], 2, NO_WEIGHTS], "input must be a scalar or"),
        ("DenseBincount", [[[1, 0]], 2, [1.0, 2.0]], "must have shape [1, 2], not [2]"),
    ],
)
def test_refusals(op, inputs, saying):
    assert_refused(raw(op), *inputs, saying=saying)


def test_names_are_kept():
    def counts(ids):
        return raw("DenseBincount")(ids, fx.shape(ids)[1], fx.constant(NO_WEIGHTS))

    assert inferred(counts, ["batch", "n"], dtype="int32") == "[batch, n]"
    assert inferred(raw("LowerBound"), ["batch", 9], [None, "n"]) == "[batch, n]"
