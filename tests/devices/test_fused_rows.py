"""Reductions, softmaxes, layer norms and poolings as CUDA kernels."""

import functools

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cuda import call
from support import twins
from support.twins import pieces, whole_numbers

assert_agree = functools.partial(twins.assert_agree, device="GPU")
TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 1e-2, "bfloat16": 8e-2}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def layer_norm(x):
    centred = x - fx.mean(x, -1, keepdims=True)
    return centred * fx.rsqrt(fx.mean(fx.square(centred), -1, keepdims=True) + 1e-3) * 2 + 1


@pytest.mark.parametrize("build", [layer_norm, fx.softmax, fx.log_softmax])
def test_a_normalisation_is_one_kernel_at_any_size(machine, session, on_gpu, rng, build):
    x = fx.placeholder("float32", ["rows", "columns"])
    f = on_gpu.compile(y := build(x), [x])
    for shape in [(1, 1), (3, 8), (300, 9), (7, 33), (5, 300), (3, 1025), (1, 5000)]:
        data = rng.standard_normal(shape, np.float32) * 3
        machine.history.clear()
        np.testing.assert_allclose(f(data), session.run(y, {x: data}), 1e-5, 1e-5)
        assert machine.history == ["upload", "kernel", "wait", "download"]
    assert len(set(machine.launches)) == 1


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_normalisations_of_each_float(cupy, fallbacks, rng, dtype):
    data = rng.standard_normal((2, 9, 70)).astype(dtype)
    assert_agree(lambda x: [layer_norm(x), fx.softmax(x)], data, tolerance=TOLERANCES[dtype])
    assert not fallbacks


@pytest.mark.parametrize("is_wide", [False, True], ids=["32-bit indices", "64-bit indices"])
@pytest.mark.parametrize("reduce", [fx.sum, fx.mean, fx.max, fx.min])
def test_reductions_over_any_axes(cupy, fallbacks, monkeypatch, rng, reduce, is_wide):
    if is_wide:
        monkeypatch.setattr(call, "_LARGEST_INT32_INDEX", 0)

    def build(x):
        return [reduce(x, axes) for axes in (0, 1, 2, [0, 2], [1, 2], None)]

    for shape in (3, 1, 5), (130, 7, 40):
        assert_agree(build, whole_numbers(rng, shape), known=False, tolerance=1e-6)
    assert not fallbacks


@pytest.mark.parametrize("reduce", [fx.sum, fx.max, fx.min])
def test_rows_of_bytes_and_of_special_values(cupy, fallbacks, rng, reduce):
    assert_agree(lambda x: reduce(x, 1), rng.integers(-128, 128, (3, 100)).astype("int8"))
    data = np.zeros((4, 100), "float32")
    data[0, 70], data[1, 3], data[2], data[3, [5, 99]] = np.nan, np.inf, -np.inf, [np.inf, -np.inf]
    with np.errstate(invalid="ignore"):
        assert_agree(lambda x: reduce(x, 1), data)
    assert not fallbacks


def test_a_loop_gives_its_rows_and_their_statistics_at_once(cupy, on_gpu, rng):
    x = fx.placeholder("float32", [None, 20])
    total = fx.sum(x, 1, keepdims=True)
    f, data = on_gpu.compile([total, x - total], [x]), whole_numbers(rng, (300, 20))
    assert pieces(f) == ["Sum Sub"]
    totals, rest = f(data)
    np.testing.assert_array_equal(totals, data.sum(1, keepdims=True))
    np.testing.assert_array_equal(rest, data - totals)


def test_the_error_of_a_mean_does_not_grow_with_the_row(on_gpu):
    x, means = fx.placeholder("float32", [None, None]), np.float32([0.1, 1 / 3, 1e7 / 7])
    f = on_gpu.compile(fx.mean(x, 1), [x])
    for length in 1000, 2**17, 2**19:
        np.testing.assert_array_equal(f(means[:, None].repeat(length, 1)), means)


@pytest.mark.parametrize(
    ("build", "shape", "stages"),
    [
        (fx.sum, (3, 50_001), 2),
        (lambda x: fx.mean(x, 0), (40_001, 11), 2),
        (fx.log_softmax, (2, 140_001), 3),
        (layer_norm, (2, 140_001), 3),
    ],
)
def test_a_few_very_long_rows_are_shared_between_blocks(
    machine, fallbacks, rng, build, shape, stages
):
    assert_agree(build, whole_numbers(rng, shape), known=False, tolerance=1e-5)
    assert (len(machine.launches), fallbacks) == (2 * stages, [])  # The helper makes two calls.


def test_empty_rows_go_to_the_plain_kernels(on_gpu, fallbacks):
    x = fx.placeholder("float32", [None, None])
    f = on_gpu.compile(fx.sum(x, 1), [x])
    assert (f(np.ones((0, 3))).tolist(), fallbacks) == ([], [])
    assert (f(np.ones((2, 0))).tolist(), fallbacks) == ([0, 0], [["Sum"]])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_poolings_and_depthwise_convolutions(cupy, fallbacks, rng, data_format, dtype):
    taps, images = whole_numbers(rng, (3, 2, 6, 2), dtype), whole_numbers(rng, (2, 6, 7, 6), dtype)
    where = {"padding": "SAME", "data_format": data_format}

    def build(x):
        pooled = [pool(x, 3, 2, **where) for pool in (fx.max_pool, fx.avg_pool)]
        return [*pooled, fx.relu(fx.depthwise_conv2d(x, taps, **where))]

    assert_agree(build, images, tolerance=TOLERANCES[dtype])
    assert not fallbacks


def test_a_max_pooling_passes_over_nans_as_on_the_cpu(cupy):
    images = np.float32([[np.nan, 1, np.nan, -np.inf]] * 2).reshape(1, 2, 4, 1).repeat(2, 3)
    assert_agree(lambda x: fx.max_pool(x, 2), images)
