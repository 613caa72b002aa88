"""Reductions in compiled code: of rows within loops, and of other axes as poolings."""

import itertools

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import threads
from support.twins import assert_agree, pieces, whole_numbers

REDUCTIONS = [fx.sum, fx.mean, fx.max, fx.min]


def layer_norm(x):
    centred = x - fx.mean(x, -1, keepdims=True)
    return centred * fx.rsqrt(fx.mean(fx.square(centred), -1, keepdims=True) + 1e-5) * 2 + 1


def softmax_by_hand(x):
    raised = fx.exp(x - fx.max(x, -1, keepdims=True))
    return raised / fx.sum(raised, -1, keepdims=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("build", [layer_norm, softmax_by_hand, fx.softmax, fx.log_softmax])
def test_a_normalisation_is_one_loop_at_any_length(session, fallbacks, monkeypatch, build, dtype):
    monkeypatch.setattr(threads, "THREADS", 3)
    rng, x = np.random.default_rng(0), fx.placeholder(dtype, ["rows", "columns"])
    function = session.compile(y := build(x), [x])
    assert len(pieces(function)) == 1
    plain = fx.Session(x.graph, optimize=False)
    for shape in [(1, 1), (3, 5), (2, 31), (1, 32), (7, 33), (500, 300), (3, 2**16), (2, 2**18)]:
        data = rng.standard_normal(shape, dtype) * 3
        tolerance = 40 * np.finfo(dtype).eps
        np.testing.assert_allclose(function(data), plain.run(y, {x: data}), tolerance, tolerance)
    assert not fallbacks


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_error_of_a_large_mean_does_not_grow_with_the_row(session, fallbacks, dtype):
    rng, x = np.random.default_rng(0), fx.placeholder(dtype, [None, None])
    function, means = session.compile(fx.mean(x, -1), [x]), rng.uniform(1e4, 1e7, 16).astype(dtype)
    for length in [992, 993, 1024, 1025, 2047, 2049, 20_000, 2**16, 2**20]:
        got = function(means[:, None].repeat(length, 1))
        np.testing.assert_allclose(got, means, rtol=6 * np.finfo(dtype).eps)
    assert not fallbacks


def test_the_error_of_a_mean_over_an_open_axis_does_not_grow_with_it(session, fallbacks):
    x, means = fx.placeholder("float32", [None, 5]), np.float32([0.1, 1 / 3, 7.7, 1e4 / 3, 1e7 / 7])
    function = session.compile(fx.mean(x, 0), [x])
    for length in [3, 1024, 1025, 2**20]:
        np.testing.assert_array_equal(function(np.tile(means, (length, 1))), means, strict=True)
    assert not fallbacks


def row_sums(x):
    return fx.sum(x, -1, keepdims=True)


@pytest.mark.parametrize("is_ranked", [True, False])
@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda a, b: [a * row_sums(b)], [(4, 16), (4, 9)]),
        (lambda a, b: [row_sums(a) - row_sums(b)], [(4, 16), (4, 9)]),
        (lambda a, b: [row_sums(row_sums(a)) + b], [(4, 16), (4, 9)]),
        (lambda a, b: [row_sums(a * a) - 2 * b], [(4, 16), (4, 1)]),
        (lambda a, b: [(a - row_sums(a)) * (b - row_sums(b))], [(1, 16), (9, 16)]),
        (lambda a, b: [y := row_sums(a) + 1, y + a * b], [(1, 16), (9, 16)]),
        (lambda a, b: [y := (s := row_sums(a)) + 1, y + b, fx.cumsum(s)], [(4, 16), (4, 16)]),
        (lambda a, b: [y := a * 2, y + b], [(1, 16), (4, 16)]),
        (lambda a, b: [y := a * 2, y + b], [(4, 1), (4, 16)]),
    ],
)
def test_operands_that_differ_only_in_the_call_stay_compiled(
    session, fallbacks, build, shapes, is_ranked
):
    inputs = [fx.placeholder("float32", [None, None] if is_ranked else None) for _ in shapes]
    function = session.compile(fetches := build(*inputs), inputs)
    rng, plain = np.random.default_rng(0), fx.Session(session.graph, optimize=False)
    for each in (shapes, [shapes[1]] * 2):
        arrays = [whole_numbers(rng, shape) for shape in each]
        wanted = plain.run(fetches, dict(zip(inputs, arrays, strict=True)))
        for got, want in zip(function(*arrays), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    assert not fallbacks


def test_a_masked_mean_and_pairwise_distances_stay_compiled(fallbacks):
    rng = np.random.default_rng(0)
    states, mask = whole_numbers(rng, (4, 7, 16)), np.tri(4, 7, dtype="float32")
    assert_agree(lambda h, m: fx.sum(h * m[..., None], 1) / row_sums(m), states, mask, known=False)

    def distances(a, b):
        return row_sums(a * a) - 2 * a @ fx.transpose(b) + fx.transpose(row_sums(b * b))

    assert_agree(distances, states[0], states[:, 0], known=False)
    assert not fallbacks


def test_a_normalisation_of_unknown_rank_is_one_loop(session):
    x = fx.placeholder("float32")
    assert len(pieces(session.compile(layer_norm(x), [x]))) == 1


def test_a_long_sum_keeps_nan_and_infinities(fallbacks):
    rows = np.ones((6, 5000), np.float32)
    rows[:3, 3] = np.inf, -np.inf, np.nan
    rows[3, [3, 4000]] = np.inf, -np.inf
    rows[4, [3, 1027]] = 3e38  # They overflow only once their blocks meet.
    assert_agree(lambda x: fx.sum(x, -1), rows)
    assert not fallbacks


@pytest.mark.parametrize("build", [*REDUCTIONS, fx.softmax, fx.log_softmax])
def test_nan_and_infinities_anywhere_in_a_row(build):
    rows = np.ones((4, 40, 40), np.float32)
    for plane, special in zip(rows, [np.nan, np.inf, -np.inf], strict=False):
        np.fill_diagonal(plane, special)
    rows[3] = -np.inf
    for axis in (-1, 1):
        assert_agree(lambda x, axis=axis: build(x, axis), rows, tolerance=1e-6)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("keepdims", [False, True])
def test_every_choice_of_axes(fallbacks, reduce, keepdims):
    data = whole_numbers(np.random.default_rng(0), (3, 2, 5, 19))
    for count in range(1, 5):
        for axes in itertools.combinations(range(4), count):
            assert_agree(lambda x, axes=axes: reduce(x, axes, keepdims=keepdims), data, known=False)
    assert not fallbacks


@pytest.mark.parametrize(("shape", "axis"), [((1000, 3), 1), ((2000, 40), 0), ((4, 0), 1)])
def test_what_numpy_does_better_is_left_to_it(fallbacks, shape, axis):
    data = whole_numbers(np.random.default_rng(0), shape)
    assert_agree(lambda x: fx.sum(x * 2, axis), data)
    assert fallbacks[0] == ["Sum"]


@pytest.mark.parametrize("seed", range(60))
def test_random_mixtures_of_rows_and_elements(seed):
    """Operands of every kind meet: whole, one for each row, one for each column, and square."""
    rng = np.random.default_rng(seed)
    rows, columns = [(4, 4), (1, 9), (5, 1), (3, 40)][seed % 4]
    arrays = [whole_numbers(rng, x, "float64") for x in [(rows, columns), (rows, 1), (columns,)]]
    choices = rng.integers(1000, size=(rng.integers(2, 10), 3))

    def build(*inputs):
        tensors = [inputs[2], inputs[1], inputs[0]]
        for kind, first, second in choices:
            x, y = tensors[-1 - first % 2], tensors[second % len(tensors)]
            if kind % 5 < 2 and x.shape.rank:
                keepdims = bool(second % 3 or rows != columns)
                tensors.append([fx.sum, fx.max, fx.min][kind % 3](x, -1, keepdims=keepdims))
            else:
                tensors.append(
                    [fx.add, fx.subtract, fx.maximum][kind % 3](x, y if second % 4 else 2)
                )
        return [tensors[-1], *tensors[3 + seed % 4 :: 3]]

    assert_agree(build, *arrays, known=seed % 3 == 0)


@pytest.mark.parametrize("length", [1, 2**15 - 1, 2**15, 2**15 + 1, 100_003])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_the_extreme_of_a_long_row_is_found_wherever_it_lies(session, fallbacks, length, dtype):
    x = fx.placeholder(dtype, [None])
    function = session.compile([fx.max(x), fx.min(x[None], -1, keepdims=True)], [x])
    for place in {0, length // 2, length // 3, length - 1}:
        for value in [5, -5] + [np.nan] * (dtype != "int8"):
            data = np.zeros(length, dtype)
            data[place] = value
            largest, smallest = function(data)
            np.testing.assert_array_equal(largest, data.max(), strict=True)
            np.testing.assert_array_equal(smallest, data.min()[None, None], strict=True)
    assert not fallbacks
