import operator

import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    SIGNED,
    assert_close,
    assert_same,
    compute,
    raw,
    refused,
    run,
    sample,
    widened,
)


def by_python(op, x, y):
    """`op` on Python's integers, wrapped around into the dtype of `x`."""
    exact = np.frompyfunc(op, 2, 1)(x.astype(object), y.astype(object))
    return (exact % 2**64).astype("uint64").astype(x.dtype)


def edges(dtype):
    info = np.iinfo(dtype)
    return np.array([n for n in (info.min, -7, -1, 0, 1, 2, 7, info.max) if n >= info.min], dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    ("build", "op"),
    [
        (fx.floor_divide, operator.floordiv),
        (fx.remainder, operator.mod),
        (fx.bitwise_and, operator.and_),
        (fx.bitwise_or, operator.or_),
        (fx.bitwise_xor, operator.xor),
    ],
)
def test_integer_ops_equal_pythons(build, op, dtype):
    x = edges(dtype)
    assert_same(compute(build, x[:, None], x[x != 0]), by_python(op, x[:, None], x[x != 0]))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    ("build", "op"), [(fx.left_shift, operator.lshift), (fx.right_shift, operator.rshift)]
)
def test_a_shift_count_is_clamped_to_the_width(build, op, dtype):
    x, most = edges(dtype), np.iinfo(dtype).bits - 1
    want = by_python(lambda a, count: op(a, min(max(count, 0), most)), x[:, None], x)
    assert_same(compute(build, x[:, None], x), want)


@pytest.mark.parametrize("dtype", SIGNED)
def test_integer_powers_wrap_around(dtype):
    x, y = edges(dtype)[:, None], np.array([0, 1, 2, 5, 40], dtype)
    assert_same(compute(fx.power, x, y), by_python(pow, x, y))


@pytest.mark.parametrize(
    ("build", "bad", "saying"),
    [
        (fx.floor_divide, 0, "integer division by zero"),
        (fx.remainder, 0, "integer division by zero"),
        (fx.power, -1, "an integer has no negative power"),
    ],
)
def test_what_has_no_integer_answer_is_refused_even_when_compiled(session, build, bad, saying):
    x, y = fx.placeholder("int32"), fx.placeholder("int32")
    function = session.compile(build(x + 1, y, name="culprit") * 2, [x, y])
    with refused(saying) as caught:
        function([4, 5], [1, bad])
    assert caught.value.node_name == "culprit"
    with refused(saying):
        run(build(4, bad))
    assert function([], bad).shape == (0,)


def test_float_floor_division_rounds_the_quotient_first():
    assert_same(compute(fx.floor_divide, [1.0, -7, 1], [0.1, 2, 0]), [10.0, -4.0, np.inf])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_remainder_has_the_sign_of_the_divisor(dtype):
    x, y, want = np.array([[5.5, -5.5, 5.5, 1], [2, 2, -2, 0], [1.5, 0.5, -0.5, np.nan]])
    assert_same(compute(fx.remainder, x.astype(dtype), y.astype(dtype)), want.astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_divide_no_nan_gives_zero_for_a_zero_divisor(dtype):
    x, y, want = np.array([[3, 0, np.inf, np.nan], [2, 0, 0, -0.0], [1.5, 0, 0, 0]]).astype(dtype)
    assert_same(compute(fx.divide_no_nan, x, y), want)


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_powers_and_squared_differences_broadcast(dtype):
    x, y = np.abs(sample(dtype, (2, 1))).astype(dtype), sample(dtype, (3,), seed=1)
    assert_close(compute(fx.power, x, y), widened(x) ** widened(y), dtype)
    assert_close(compute(fx.squared_difference, x, y), abs(widened(x) - widened(y)) ** 2, dtype)


@pytest.mark.parametrize("half", [0.5, [0.5] * 3])
def test_a_power_of_a_half_does_not_depend_on_its_layout(half):
    got = compute(fx.power, [-np.inf, -0.0, 4], half)
    assert_same(got, [np.inf, 0, 2])
    assert not np.signbit(got).any()


def test_a_python_int_has_a_reciprocal_but_an_integer_tensor_does_not(graph):
    assert_same(run(fx.reciprocal(2)), np.float32(0.5))
    with refused("int32 is not one of"):
        fx.reciprocal(fx.constant(2))


def test_add_is_add_v2_under_its_older_name():
    x, y = sample("int8", (2, 1)), sample("int8", (3,))
    assert_same(compute(raw("Add"), x, y), x + y)


@pytest.mark.parametrize(
    "name", ["logical_and", "logical_or", "bitwise_and", "bitwise_or", "bitwise_xor"]
)
def test_truth_tables(name):
    x, y = [[False], [True]], [False, True, True]
    assert_same(compute(getattr(fx, name), x, y), getattr(np, name)(x, y))
    with fx.Graph():
        assert_same(run(getattr(fx, name)(x, y)), getattr(np, name)(x, y))


def test_logical_ops_take_only_bools(graph):
    assert_same(run(fx.logical_not([True, False])), [False, True])
    with refused("must be bool, not int32"):
        fx.logical_not(fx.constant(1))
