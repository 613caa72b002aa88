import math

import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    COMPLEX,
    DTYPES,
    FLOATS,
    INTEGERS,
    NUMBERS,
    REALS,
    SIGNED,
    assert_close,
    assert_refused,
    assert_same,
    compute,
    inferred,
    raw,
    refused,
    run,
    sample,
    widened,
)

BINARY = {
    "add": NUMBERS,
    "subtract": NUMBERS,
    "multiply": NUMBERS,
    "divide": FLOATS + COMPLEX,
    "maximum": REALS,
    "minimum": REALS,
    "less": REALS,
    "less_equal": REALS,
    "greater": REALS,
    "greater_equal": REALS,
    "equal": DTYPES,
    "not_equal": DTYPES,
}
UNARY = {
    "negative": (np.negative, SIGNED + FLOATS + COMPLEX),
    "relu": (lambda x: np.where(x > 0, x, x.dtype.type(0)), REALS),
    "relu6": (lambda x: np.clip(widened(x), 0, 6).astype(x.dtype), REALS),
    "floor": (np.floor, FLOATS),
    "ceil": (np.ceil, FLOATS),
    "round": (lambda x: np.rint(widened(x)).astype(x.dtype), SIGNED + FLOATS + COMPLEX),
    "sign": (np.sign, SIGNED + FLOATS + COMPLEX),
    "square": (np.square, NUMBERS),
    "abs": (np.abs, NUMBERS),
    "invert": (np.invert, [*INTEGERS, "bool"]),
}
SMOOTH = {"exp": np.exp, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
SMOOTH |= {name: getattr(np, name) for name in ("sin", "cos")}
# These are tried on positive numbers and complex ones.
ONE_SIDED = {name: getattr(np, name) for name in ("sqrt", "log", "log1p", "reciprocal")}
ONE_SIDED["rsqrt"] = lambda x: x**-0.5
OF_REALS = {
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "softplus": lambda x: np.logaddexp(0, x),
    "leaky_relu": lambda x: np.where(x < 0, x * np.float32(0.2), x),
}
SHAPES = [(), (0, 2), (2, 3)]


@pytest.mark.parametrize(("name", "dtypes"), BINARY.items())
def test_a_binary_op_equals_numpys_for_each_dtype(name, dtypes):
    for dtype in dtypes:
        for left, right in [((2, 1, 4), (3, 1)), ((), ()), ((0, 1), (3,))]:
            x, y = sample(dtype, left, seed=1), sample(dtype, right, seed=2)
            assert_same(compute(getattr(fx, name), x, y), getattr(np, name)(x, y))


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinities_behave_as_in_numpy_and_warn_of_nothing(name, dtype):
    y = np.array([np.nan, np.inf, -np.inf, 0, 1]).astype(dtype)
    with np.errstate(all="ignore"):
        want = getattr(np, name)(widened(y[:, None]), widened(y))
    got = compute(getattr(fx, name), y[:, None], y)
    assert_same(got, want if want.dtype == bool else want.astype(dtype))


@pytest.mark.parametrize("name", BINARY)
def test_shapes_that_do_not_broadcast_are_refused(name):
    saying = "shapes [2, 3] and [2] do not broadcast: 3 against 2"
    assert_refused(getattr(fx, name), np.ones((2, 3)), np.ones(2), saying=saying)


@pytest.mark.parametrize("name", sorted(BINARY.keys() - {"divide", "equal", "not_equal"}))
def test_a_binary_op_refuses_every_other_dtype(name):
    for dtype in set(DTYPES) - set(BINARY[name]):
        with refused(f"{dtype} is not one of"):
            inferred(getattr(fx, name), [], [], dtype=dtype)


def test_integers_wrap_around():
    assert_same(compute(fx.add, np.int8(127), np.int8(1)), np.int8(-128))
    assert_same(compute(fx.subtract, np.uint8(0), np.uint8(1)), np.uint8(255))


def test_divide_takes_integers_but_the_raw_op_has_no_kernel_for_them():
    assert_same(compute(fx.divide, np.int32([1, -7]), np.int32(2)), [0.5, -3.5])
    with fx.Graph(), refused("no kernel for CPU, T=int32", fx.NotFoundError):
        run(raw("RealDiv")(fx.constant(1), fx.constant(2)))


@pytest.mark.parametrize(("op", "clash"), [("Equal", False), ("NotEqual", True)])
def test_lenient_equality_gives_a_scalar_for_shapes_that_clash(op, clash):
    lenient = raw(op, incompatible_shape_error=False)
    assert_same(compute(lenient, [1, 2], [1, 2, 3]), clash)
    assert_same(compute(lenient, [1, 2], [[1, 3]]), [[not clash, clash]])
    assert inferred(lenient, ["n", 1], ["n", 4]) == "[n, 4]"
    assert inferred(lenient, [None], [None]) == inferred(lenient, ["n"], [4]) == "[...]"


@pytest.mark.parametrize("name", UNARY)
def test_an_exact_unary_op_equals_numpys_and_refuses_other_dtypes(name):
    reference, dtypes = UNARY[name]
    for dtype in dtypes:
        for x in (sample(dtype, shape) for shape in SHAPES):
            assert_same(compute(getattr(fx, name), x), reference(x))
    for dtype in set(DTYPES) - set(dtypes):
        with refused(f"{dtype} is not one of"):
            inferred(getattr(fx, name), [], dtype=dtype)


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_a_smooth_function_is_within_a_few_ulps(name, dtype):
    for x in (sample(dtype, shape) for shape in SHAPES):
        assert_close(compute(getattr(fx, name), x), SMOOTH[name](widened(x)), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("exp", [0, 0, np.inf, np.inf, np.nan]),
        ("tanh", [-1, -1, 1, 1, np.nan]),
        ("sigmoid", [0, 0, 1, 1, np.nan]),
        ("relu", [0, 0, 1024, np.inf, np.nan]),
        ("relu6", [0, 0, 6, 6, np.nan]),
        ("elu", [-1, -1, 1024, np.inf, np.nan]),
        ("softplus", [0, 0, 1024, np.inf, np.nan]),
        ("erf", [-1, -1, 1, 1, np.nan]),
        ("erfc", [2, 2, 0, 0, np.nan]),
        ("sign", [-1, -1, 1, 1, np.nan]),
    ],
)
def test_activations_saturate_and_keep_nan(name, want, dtype):
    x = np.array([-np.inf, -1024, 1024, np.inf, np.nan]).astype(dtype)
    assert_same(compute(getattr(fx, name), x), np.array(want).astype(dtype))


def test_sigmoid_keeps_its_precision_in_the_tail():
    assert compute(fx.sigmoid, np.float32(-80)) / np.exp(-80) == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize("name", ONE_SIDED)
@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_roots_and_logarithms_are_within_a_few_ulps(name, dtype):
    for x in (sample(dtype, shape) for shape in SHAPES):
        x = x if dtype in COMPLEX else np.abs(x)
        assert_close(compute(getattr(fx, name), x), ONE_SIDED[name](widened(x)), dtype)


@pytest.mark.parametrize("name", OF_REALS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_function_of_reals_is_within_a_few_ulps(name, dtype):
    for x in (sample(dtype, shape) for shape in SHAPES):
        assert_close(compute(getattr(fx, name), x), OF_REALS[name](widened(x)), dtype)


def test_log1p_keeps_a_tiny_complex_number():
    assert_same(compute(fx.log1p, np.complex64(1e-20 + 2e-20j)), np.complex64(1e-20 + 2e-20j))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_half_rounds_to_the_even_neighbour(dtype):
    x, want = np.array([[-2.5, -0.5, 1.5, 2.5], [-2, 0, 2, 2]]).astype(dtype)
    assert_same(compute(fx.round, x), want)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
def test_floats_are_classified(name, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 0, -3])
    assert_same(compute(getattr(fx, name), x.astype(dtype)), getattr(np, name)(x))


@pytest.mark.parametrize(
    ("alpha", "want"),
    [(0.5, [-np.inf, -1]), (3, [-np.inf, -6]), (-1, [np.inf, 2]), (0, [np.nan, 0])],
)
def test_leaky_relu_takes_any_slope(alpha, want):
    got = compute(lambda x: fx.leaky_relu(x, alpha), [-np.inf, -2, 2, np.inf])
    assert_same(got, [*want, 2, np.inf])


def test_complex_abs_gives_only_the_float_that_its_input_is_made_of():
    with refused("Tout is float32, but complex128 is not made of that"):
        inferred(raw("ComplexAbs"), [2], dtype="complex128")
