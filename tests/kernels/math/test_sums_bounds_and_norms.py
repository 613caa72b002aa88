"""Elementwise ops whose operands do not simply broadcast."""

import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    NUMBERS,
    REALS,
    assert_close,
    assert_refused,
    assert_same,
    compute,
    inferred,
    raw,
    run,
    sample,
    widened,
)


def add_n(*xs):
    return fx.add_n(xs)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize(("count", "shape"), [(1, (2, 3)), (2, ()), (4, (2, 3))])
def test_add_n_adds_them_all(dtype, count, shape):
    xs = sample("uint8", (count, *shape))
    assert_same(compute(add_n, *xs.astype(dtype)), xs.sum(0).astype(dtype))


def test_add_n_rounds_16_bit_floats_once():
    assert compute(add_n, *np.float16([2048, 1, 1])) == 2050


def test_add_n_learns_from_every_input_and_does_not_broadcast():
    assert inferred(add_n, ["n", None], None, [None, 3]) == "[n, 3]"
    assert_refused(add_n, np.ones((2, 3)), np.ones(3), saying="[2, 3] and [3] do not match")


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "complex64"])
def test_a_bias_goes_along_the_channels(dtype):
    x, last, second = (sample(dtype, shape) for shape in [(2, 3, 1, 4), (4,), (3,)])
    assert_same(compute(fx.bias_add, x, last), x + last)
    got = compute(lambda *xs: fx.bias_add(*xs, data_format="NCHW"), x, second)
    assert_same(got, x + second[:, None, None])


@pytest.mark.parametrize(
    ("value", "bias", "saying"),
    [
        ((2, 3), (1,), "bias has 1 elements, but there are 3 channels"),
        ((2, 3), (1, 3), "bias must be a vector"),
        ((3,), (3,), "value must have at least 2 dimensions"),
    ],
)
def test_a_bias_does_not_broadcast(value, bias, saying):
    assert_refused(fx.bias_add, np.ones(value), np.ones(bias), saying=saying)


@pytest.mark.parametrize(
    "bounds", [(-1, 1), (None, 0), (0, None), (1, -1), ([[-1], [0]], [0, 1, 2]), (np.nan, 1)]
)
def test_clip_equals_numpys(bounds):
    x = np.array([-2, 0.5, np.nan])
    assert_same(compute(lambda t: fx.clip(t, *bounds), x), np.clip(x, *bounds))


def test_clip_without_bounds_changes_nothing():
    assert_same(compute(fx.clip, [1.0, -2.0]), [1.0, -2.0])


@pytest.mark.parametrize("dtype", REALS)
def test_clip_by_value_lets_the_lower_bound_win(dtype):
    x, low, want = np.array([[0, 3, 9, 9], [1, 1, 1, 7], [1, 3, 5, 7]]).astype(dtype)
    assert_same(compute(raw("ClipByValue"), x, low, np.array(5).astype(dtype)), want)


def test_clip_by_value_ignores_a_nan_bound_and_clips_complex_parts_apart():
    assert_same(compute(raw("ClipByValue"), [-3, np.nan, 3], np.nan, 1.0), [-3, np.nan, 1])
    assert_same(compute(raw("ClipByValue"), [3 - 2j, -1 + 5j], 0j, 1 + 2j), [1, 2j])


def test_the_bounds_of_clip_by_value_do_not_broadcast():
    saying = "a bound must be a scalar or have shape [2, 3], but has shape [3]"
    assert_refused(raw("ClipByValue"), np.ones((2, 3)), np.ones(3), 1.0, saying=saying)


SCALE, OFFSET, MEAN, VARIANCE = VECTORS = np.abs(sample("float32", (4, 3)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW", "NDHWC", "NCDHW"])
def test_batch_norm_scales_each_channel(dtype, data_format):
    x, axis = sample(dtype, (2, 4, 1, 5, 3)[-len(data_format) :]), data_format.index("C")
    want = (widened(x) - MEAN) / np.sqrt(widened(VARIANCE) + 0.5) * SCALE + OFFSET
    got = compute(
        lambda *xs: fx.batch_norm(*xs, epsilon=0.5, data_format=data_format),
        np.moveaxis(x, -1, axis),
        *VECTORS,
    )
    assert_close(got, np.moveaxis(want, -1, axis), dtype)


@pytest.mark.parametrize("weight", [1, 0.25])
def test_batch_norm_in_training_measures_the_batch(graph, weight):
    x, axes = sample("float32", (2, 4, 5, 3)), (0, 1, 2)
    inputs = [x, SCALE, OFFSET, *([[], []] if weight == 1 else [MEAN, VARIANCE])]
    node = graph.create_node("FusedBatchNormV3", inputs, {"exponential_avg_factor": weight})
    results, x = run(list(node.outputs)), widened(x)
    assert [output.shape for output in node.outputs] == [result.shape for result in results]
    wanted = [
        (x - x.mean(axes)) / np.sqrt(x.var(axes) + 1e-4) * SCALE + OFFSET,
        (1 - weight) * MEAN + weight * x.mean(axes),
        (1 - weight) * VARIANCE + weight * x.var(axes, ddof=1),
    ]
    for got, want in zip(results[:3], wanted, strict=True):
        assert_close(got, want, "float32")


def test_batch_norm_in_training_finds_a_large_mean(graph):
    x = np.full((4, 16, 16, 3), 1_234_567, np.float32)
    x[:2] += 2
    ones = np.ones(3, np.float32)
    node = graph.create_node("FusedBatchNormV3", [x, ones, 0 * ones, [], []], {"epsilon": 0.0})
    assert_same(run(node.outputs[0]), x - 1_234_568)


@pytest.mark.parametrize("size", [2.0**60, 2.0**-60])
def test_batch_norm_survives_a_scale_over_a_spread_that_is_out_of_range(size):
    x = np.float32([0, 1, -2]).reshape(1, 1, 3, 1)
    scale, variance, zero = np.float32([[size**2], [size**-2], [0]])
    oldest = raw(
        "BatchNormWithGlobalNormalization", variance_epsilon=0.0, scale_after_normalization=True
    )
    for build in (
        lambda t: fx.batch_norm(t, scale, zero, zero, variance, epsilon=0),
        lambda t: oldest(t, zero, variance, zero, scale),
    ):
        assert_same(compute(build, x / size), x * scale)


def test_batch_norm_takes_plain_float64_vectors():
    x, ones = sample("float32", (2, 4, 5, 3)), np.ones(3)
    assert_same(
        compute(lambda t: fx.batch_norm(t, ones, 0 * ones, 0 * ones, ones, epsilon=3), x), x / 2
    )


def test_batch_norm_needs_images_and_a_number_for_each_channel():
    x = np.ones((2, 4, 5, 3), "float32")
    assert_refused(fx.batch_norm, x[0], *VECTORS, saying="x must have 4 dimensions (NHWC)")
    assert_refused(fx.batch_norm, x, *VECTORS[:3], MEAN[:1], saying="variance has 1 elements")


def test_a_vector_tells_how_many_channels_there_are():
    assert inferred(fx.bias_add, ["batch", None], ["c"]) == "[batch, c]"
    assert inferred(fx.batch_norm, None, None, [3], None, None) == "[?, ?, ?, 3]"


@pytest.mark.parametrize(
    "build",
    [
        add_n,
        fx.round,
        lambda x: fx.sum(x, []),
        lambda x: fx.prod(x, []),
        lambda x: fx.min(x, []),
        lambda x: fx.einsum("abcd->dcba", x),
        lambda x: fx.max_pool(x, 1),
    ],
)
def test_an_op_with_nothing_to_do_still_gives_a_new_array(graph, build):
    x, data = fx.placeholder("int32"), sample("int32", (2, 3, 4, 5))
    assert not np.shares_memory(run(build(x), {x: data}), data)
