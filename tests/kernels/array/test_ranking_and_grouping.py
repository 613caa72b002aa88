import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    DTYPES,
    NUMBERS,
    REALS,
    assert_refused,
    assert_same,
    compute,
    raw,
    refused,
    run,
    sample,
    widened,
)


def best(row, k):
    """Python's sort is stable, reversed too."""
    return sorted(range(len(row)), key=row.tolist().__getitem__, reverse=True)[:k]


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("length", [6, 400])
def test_top_k_gives_ties_to_the_earlier(dtype, length):
    x = sample(dtype, (2, 1, length))
    if dtype[0] in "iu":
        x[0, 0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    for k in (0, 1, 5, length):
        with fx.Graph():
            values, positions = run(fx.top_k(x, k))
        assert_same(positions, np.int32([[best(row, k)] for (row,) in x]))
        assert_same(values, np.take_along_axis(x, positions, -1))


@pytest.mark.parametrize("length", [0, 2, 3, 7])
def test_top_k_gives_fewer_when_there_are_fewer(length):
    data = sample("float32", (2, length))
    with fx.Graph():
        x, blind, k = (fx.placeholder(*spec) for spec in [("float32", [2, "n"]), ("f4",), ("i4",)])
        tops = [
            fx.top_k(x, 3)[0],
            fx.top_k(blind, k)[0],
            fx.top_k(data, 3)[0],
            fx.top_k(data, k)[0],
        ]
    for got in run(tops, {x: data, blind: data, k: 3}):
        assert_same(got, np.sort(data)[:, ::-1][:, :3])


@pytest.mark.parametrize("length", [4, 1000])
def test_top_k_passes_over_nan_as_argmax_does(length):
    x = np.full(length, np.nan)
    x[[1, 3]] = -5, 2
    with fx.Graph():
        values, positions = run(fx.top_k(x, 3))
    assert_same(values, [2, -5, np.nan])
    assert positions.tolist() == [3, 1, 0]


def test_top_k_refuses_positions_that_would_wrap():
    with refused("positions up to 32768 do not fit int16"):
        compute(raw("TopKV2", index_type="int16"), np.zeros(2**15 + 1), 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0,), (), (40,), (3, 20)])
def test_unique_keeps_the_order_first_seen(dtype, shape):
    x = np.asarray(np.random.default_rng(0).choice(sample(dtype, 9), shape), dtype)
    with fx.Graph():
        values, inverse = run(fx.unique(x, return_inverse=True))
    assert values.tolist() == list(dict.fromkeys(x.ravel().tolist()))
    assert (values.dtype, inverse.dtype, inverse.shape) == (dtype, "int32", shape)
    assert_same(values[inverse.ravel()], x.ravel())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_unique_keeps_each_nan_and_one_zero(dtype):
    with fx.Graph():
        x = fx.constant([np.nan, -0.0, 2, np.nan, 0, 2], dtype)
        assert run(fx.unique(x, return_inverse=True)[1]).tolist() == [0, 1, 2, 3, 1, 2]


def test_unique_takes_objects_that_cannot_be_ordered_but_not_those_that_cannot_be_hashed():
    with fx.Graph():
        x = fx.placeholder("object", [None])
        values = fx.unique(x)
    assert run(values, {x: ["a", None, b"a", "a", None]}).tolist() == ["a", None, b"a"]
    with refused("objects must be hashable"):
        run(values, {x: [{}, {}]})


@pytest.mark.parametrize("dtype", NUMBERS)
def test_segment_sum_adds_the_rows_of_each_id_and_drops_negative_ones(dtype):
    data, ids = abs(sample("int8", (2, 3, 5))).astype(dtype), np.array([[2, -1, 0], [2, 2, -7]])
    want = np.stack([widened(data)[ids == i].sum(0) for i in range(4)]).astype(dtype)
    assert_same(compute(fx.unsorted_segment_sum, data, ids, 4), want)


@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 2**9), ("float32", 2**24)])
def test_a_long_segment_sum_does_not_stall(dtype, large):
    data = np.array([large] + [1] * 2048).astype(dtype)
    assert compute(fx.unsorted_segment_sum, data, np.zeros(2049, int), 1) == large + 2048


@pytest.mark.parametrize(
    ("build", "inputs", "saying"),
    [
        (raw("TopKV2"), [[1, 2], 3], "k is 3, but the last dimension is only 2"),
        (raw("TopKV2"), [[1, 2], -1], "k cannot be negative"),
        (raw("TopKV2"), [[1, 2], [1]], "k must be a scalar"),
        (raw("TopKV2"), [1, 1], "must have at least one axis"),
        (raw("Unique"), [[[1]]], "x must be a vector"),
        (fx.unsorted_segment_sum, [np.ones((2, 3)), [0, 0, 0], 1], "must begin with that of"),
        (fx.unsorted_segment_sum, [np.ones((2, 0)), [0, 0], -1], "cannot be negative"),
    ],
)
def test_an_impossible_op_is_refused_as_early_as_it_is_known(build, inputs, saying):
    assert_refused(build, *inputs, saying=saying)


def test_a_segment_id_that_is_too_large_is_refused():
    with refused("segment id 2 is out of range for 2 segments"):
        compute(fx.unsorted_segment_sum, [1.0], [2], 2)
