import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    REALS,
    assert_close,
    assert_refused,
    assert_same,
    compute,
    inferred,
    refused,
    run,
    sample,
    widened,
)

NAMES = ["sum", "mean", "max", "min", "prod"]
BLOCK = sample("int32", (2, 3, 4)).astype("float64")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 1, -1, (), (2, 0), np.uint8(1), np.array(1)], ids=repr)
def test_axes_mean_what_they_mean_in_numpy(name, axis, keepdims):
    got = compute(lambda x: getattr(fx, name)(x, axis, keepdims=keepdims), BLOCK)
    assert_same(got, getattr(np, name)(BLOCK, axis, keepdims=keepdims))


@pytest.mark.parametrize("name", NAMES)
def test_a_scalar_reduces_to_itself(name):
    assert_same(compute(getattr(fx, name), np.float16(3)), np.float16(3))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_sums_keep_their_dtype_and_means_are_cut_toward_zero(dtype):
    x = sample(dtype, (5, 3))
    assert_same(compute(lambda t: fx.sum(t, 1), x), x.sum(1, dtype))
    assert_same(compute(lambda t: fx.mean(t, 1), x), np.trunc(x.mean(1)).astype(dtype))


def test_a_sum_wraps_around_but_a_mean_does_not():
    assert_same(compute(fx.sum, np.int8([100, 100])), np.int8(-56))
    assert_same(compute(fx.mean, np.int8([100, 100])), np.int8(100))
    assert_same(compute(fx.mean, np.int64([2**60 + 1] * 2)), np.int64(2**60 + 1))


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_float_sums_and_means_keep_their_dtype(name, dtype):
    x = sample(dtype, (5, 3))
    got = compute(lambda t: getattr(fx, name)(t, 0), x)
    assert_close(got, getattr(np, name)(widened(x), 0), dtype)


def test_long_sums_do_not_stall():
    assert compute(fx.sum, np.ones(8192, "bfloat16")) == 8192
    column = np.float32([[2**24] * 2] + [[1, 1]] * 2000)
    assert compute(lambda x: fx.sum(x, 0), column).tolist() == [2**24 + 2000] * 2


@pytest.mark.parametrize("dtype", REALS)
def test_max_and_min_equal_numpys(dtype):
    x = sample(dtype, (5, 3))
    assert_same(compute(lambda t: fx.max(t, 0), x), x.max(0))
    assert_same(compute(lambda t: fx.min(t, 0), x), x.min(0))


@pytest.mark.parametrize("name", ["all", "any"])
@pytest.mark.parametrize("axis", [None, 1, (), (2, 0)], ids=repr)
def test_all_and_any_equal_numpys(name, axis):
    for x in (BLOCK > -7, BLOCK > 6, np.empty((2, 0, 3), bool)):
        assert_same(compute(lambda t: getattr(fx, name)(t, axis), x), getattr(np, name)(x, axis))
    with refused("must be bool, not float32"):
        inferred(getattr(fx, name), [2])


def test_a_product_wraps_around_and_16_bit_floats_do_not_overflow_on_the_way():
    assert_same(compute(fx.prod, np.int8([16, 9])), np.int8(-112))
    assert_same(compute(fx.prod, np.float16([512, 512, 2**-10])), np.float16(256))


@pytest.mark.parametrize("dtype", FLOATS)
def test_max_and_min_keep_nan(dtype):
    x = np.array([[np.nan, 1], [1, np.nan], [1, 2]]).astype(dtype)
    assert_same(compute(lambda t: fx.max(t, 1), x), np.array([np.nan, np.nan, 2]).astype(dtype))
    assert_same(compute(lambda t: fx.min(t, 1), x), np.array([np.nan, np.nan, 1]).astype(dtype))


@pytest.mark.parametrize(
    ("name", "dtype", "want"),
    [
        ("sum", "float32", 0),
        ("mean", "float32", np.nan),
        ("mean", "int32", 0),
        ("mean", "complex64", 0),
        ("max", "bfloat16", -np.inf),
        ("max", "int8", -128),
        ("max", "uint8", 0),
        ("min", "float16", np.inf),
        ("min", "uint8", 255),
        ("prod", "int16", 1),
    ],
)
def test_reducing_nothing_gives_a_stated_value(name, dtype, want):
    got = compute(lambda x: getattr(fx, name)(x, 1), np.empty((2, 0), dtype))
    assert_same(got, np.full(2, want).astype(dtype))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("axes", "saying"),
    [
        (3, "axis 3 is out of range for rank 3"),
        ([0, -4], "axis -4 is out of range"),
        ([0, -3], "name one axis twice"),
        ([[0]], "must be a scalar or a vector"),
    ],
)
def test_bad_axes_are_refused(name, axes, saying):
    assert_refused(getattr(fx, name), BLOCK, axes, saying=saying)


@pytest.mark.parametrize("axis", [True, 1.0, [0, True]])
def test_an_axis_is_an_integer(axis):
    with refused("expected integers"):
        inferred(lambda x: fx.sum(x, axis), [2, 3])


def test_fed_axes_leave_the_rank_known():
    with fx.Graph():
        axis = fx.placeholder("int64", [])
        dropped, kept = fx.sum(BLOCK, [axis, 0]), fx.sum(BLOCK[:1], axis, keepdims=True)
    assert (dropped.shape, kept.shape) == ([None], [1, None, None])
    assert_same(run(dropped, {axis: -1}), BLOCK.sum((0, 2)))


def test_all_axes_of_an_unknown_rank_reduce_to_a_scalar():
    with fx.Graph():
        x = fx.placeholder("float64")
        total = fx.sum(x)
    assert (total.shape, run(total, {x: BLOCK})) == ([], BLOCK.sum())


@pytest.mark.parametrize("dtype", [*REALS, "bool"])
def test_argmax_and_argmin_find_the_first_of_equals(dtype):
    x = sample(dtype, (2, 9, 3))
    for axis in (None, 1, -1):
        assert_same(compute(lambda t, axis=axis: fx.argmax(t, axis), x), np.argmax(x, axis))
        assert_same(compute(lambda t, axis=axis: fx.argmin(t, axis), x), np.argmin(x, axis))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_argmax_and_argmin_keep_dimensions_as_numpy_does(name, axis):
    got = compute(lambda x: getattr(fx, name)(x, axis, keepdims=True), BLOCK)
    assert_same(got, getattr(np, name)(BLOCK, axis, keepdims=True))


def test_argmax_and_argmin_pass_over_nan():
    assert_same(compute(fx.argmin, [np.nan, 1, 3, np.nan]), np.int64(1))
    assert_same(compute(fx.argmax, [np.nan, 1, 3, np.nan]), np.int64(2))


def test_argmax_gives_the_dtype_asked_for_if_positions_fit_it():
    assert_same(compute(lambda x: fx.argmax(x, 0, dtype="int16"), [1, 5, 2]), np.int16(1))
    with fx.Graph(), refused("positions up to 39999 do not fit int16"):
        run(fx.argmax(np.zeros(40000), 0, dtype="int16"))


@pytest.mark.parametrize(
    ("shape", "axis", "saying"),
    [
        ((2, 0), 1, "axis 1 is empty"),
        ((2, 3), 2, "axis 2 is out of range"),
        ((2, 3), [0], "the axis must be a scalar"),
        ((), 0, "a scalar has no axis to search"),
    ],
)
def test_a_search_needs_one_axis_with_something_on_it(shape, axis, saying):
    assert_refused(fx.argmax, np.ones(shape), axis, saying=saying)
    assert_refused(fx.argmin, np.ones(shape), axis, saying=saying)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("dtype", ["int8", "uint32", "bfloat16", "float64", "complex64"])
def test_cumsum_equals_numpys_and_keeps_its_dtype(axis, dtype):
    x = sample("uint8", (2, 3, 4))
    got = compute(lambda t: fx.cumsum(t, axis), x.astype(dtype))
    assert_same(got, np.cumsum(x, axis).astype(dtype))


@pytest.mark.parametrize(
    ("exclusive", "reverse", "want"),
    [
        (True, False, [0, 1, np.inf]),
        (False, True, [np.inf, np.inf, 4]),
        (True, True, [np.inf, 4, 0]),
    ],
)
def test_cumsum_may_start_from_the_end_and_leave_each_element_out(exclusive, reverse, want):
    def build(x):
        return fx.cumsum(x, 1, exclusive=exclusive, reverse=reverse)

    assert_same(compute(build, [[1, np.inf, 4]] * 2), [want] * 2)
    assert_same(compute(build, np.ones((2, 0))), np.ones((2, 0)))


def test_long_running_sums_do_not_stall():
    assert compute(fx.cumsum, np.ones(512, "bfloat16"))[-1] == 512
    assert compute(fx.cumsum, np.float32([2**24] + [1] * 2000))[-1] == 2**24 + 2000


@pytest.mark.parametrize(
    ("shape", "axis", "saying"),
    [((2, 3), 2, "axis 2 is out of range"), ((2,), [0], "must be a scalar"), ((), 0, "no axis")],
)
def test_cumsum_needs_one_axis(shape, axis, saying):
    assert_refused(fx.cumsum, np.ones(shape), axis, saying=saying)
