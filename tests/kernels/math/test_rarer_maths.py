"""Elementwise ops beyond the everyday ones, in their kernels and in fused loops."""

import cmath
import math
from fractions import Fraction

import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    COMPLEX,
    FLOATS,
    assert_close,
    assert_same,
    compute,
    inferred,
    raw,
    refused,
    run,
    sample,
    widened,
)

SPECIAL = np.array([0, 1e-44, 1e-20, 0.3, 0.5, 1, 2.5, 7, 89, 710, 1e30, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def selu(x):
    return 1.0507009873554805 * np.where(x < 0, 1.6732632423543772 * np.expm1(x), x)


def fused_and_plain(session, build, *arrays):
    inputs = [fx.placeholder(array.dtype) for array in arrays]
    output = build(*inputs)
    function = session.compile(output, inputs)
    assert f"fused loop: {output.node.op}" in function.explain()
    return function(*arrays), run(output, dict(zip(inputs, arrays, strict=True)))


@pytest.mark.parametrize(
    "name", ["tan", "sinh", "cosh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"]
)
def test_a_function_equals_that_of_the_standard_library(name):
    reference = np.vectorize(getattr(cmath, name.replace("arc", "a")), [complex])
    for dtype in FLOATS + COMPLEX:
        x = (np.tanh(sample(dtype, (5,))) * 0.9 + 2 * (name == "arccosh")).astype(dtype)
        want = reference(widened(x))
        assert_close(compute(getattr(fx, name), x), want if dtype in COMPLEX else want.real, dtype)


def test_arctan2_takes_y_first():
    got = compute(fx.arctan2, [[1.0], [-1.0]], [0.0, -1.0])
    assert_close(got, np.array([[2, 3], [-2, -3]]) * math.pi / 4, "float64")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("build", "reference"),
    [
        (fx.tan, np.tan),
        (fx.sinh, np.sinh),
        (fx.cosh, np.cosh),
        (fx.expm1, np.expm1),
        (raw("Selu"), selu),
        (raw("Softsign"), lambda x: x / (1 + abs(x))),
        (raw("Rint"), np.rint),
        (raw("Inv"), np.reciprocal),
    ],
)
def test_a_loop_and_its_kernel_are_within_a_few_ulps(session, build, reference, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    spans = [rng.uniform(-limit, limit, 5000) for limit in (1, 5, 95, 720)]
    x = np.concatenate([SPECIAL, *spans]).astype(dtype)
    with np.errstate(all="ignore"):
        want = reference(x.astype("longdouble")).astype(dtype)
    for got in fused_and_plain(session, build, x):
        np.testing.assert_allclose(got, want, rtol=4 * info.eps, atol=4 * info.smallest_subnormal)
        assert_same(np.signbit(got[want == want]), np.signbit(want[want == want]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("Div", np.divide),
        ("TruncateDiv", lambda x, y: np.trunc(x / y)),
        ("Mod", np.fmod),
        ("TruncateMod", np.fmod),
        ("MulNoNan", lambda x, y: np.where(y == 0, 0, x * y)),
        ("Xdivy", lambda x, y: np.where(x == 0, 0, x / y)),
        ("Xlogy", lambda x, y: np.where(x == 0, 0, x * np.log(y))),
        ("Xlog1py", lambda x, y: np.where(x == 0, 0, x * np.log1p(y))),
    ],
)
def test_a_binary_op_on_special_values(session, op, reference, dtype):
    x, y = np.meshgrid(SPECIAL.astype(dtype), SPECIAL.astype(dtype))
    with np.errstate(all="ignore"):
        want = reference(x, y)
    for got in fused_and_plain(session, raw(op), x, y):
        np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps * ("log" in op))


@pytest.mark.parametrize(("divide", "modulo"), [("Div", "Mod"), ("TruncateDiv", "TruncateMod")])
def test_integers_are_cut_toward_zero_and_never_divided_by_it(divide, modulo):
    x, y = np.int64([7, -7, 7, -7, 0, 1 - 2**63]), np.int64([2, 2, -2, -2, -5, 10])
    want = np.int64([math.trunc(Fraction(int(a), int(b))) for a, b in zip(x, y, strict=True)])
    for op, result in [(divide, want), (modulo, x - want * y)]:
        assert_same(compute(raw(op), x, y), result)
        with fx.Graph():  # Inference works the values out too.
            size = raw(op)(fx.constant(x), fx.constant(y))[1] * -2
            assert fx.zeros([size]).shape == [result[1] * -2]
        with refused("integer division by zero"):
            compute(raw(op), x, y * 0)


@pytest.mark.parametrize(
    ("size", "want"),
    [
        (lambda n: fx.maximum(n, n + 2), "[n+2]"),
        (lambda n: fx.minimum(2 * n, n), "[n]"),
        (lambda n: fx.maximum(n, 0), "[n]"),
        (lambda n: fx.maximum(n, 1), "[max(n, 1)]"),
        (lambda n: fx.minimum(n - 1, 0) + 1, "[min(n, 1)]"),
        (lambda n: raw("Div")(2 * n + 1, fx.constant(np.int32(2))), "[n]"),
        (lambda n: raw("Div")(2 * n - 1, fx.constant(np.int32(2))), "[max(n-1, 0)]"),
    ],
)
def test_sizes_are_followed_through_extremes_and_truncation(size, want):
    assert inferred(lambda x: fx.zeros([size(fx.shape(x)[0])]), ["n"]) == want


@pytest.mark.parametrize("dtype", [*COMPLEX, "float32", "int8"])
@pytest.mark.parametrize("name", ["real", "imag", "conj"])
def test_parts_equal_numpys(name, dtype):
    for x in (sample(dtype, shape) for shape in [(), (2, 3)]):
        assert_same(compute(getattr(fx, name), x), getattr(np, name)(x))


def test_a_complex_number_is_made_of_its_parts():
    got = compute(raw("Complex"), np.float32([[1], [2]]), np.float32([np.inf, -3]))
    assert got.tolist() == [[complex(1, np.inf), 1 - 3j], [complex(2, np.inf), 2 - 3j]]
    assert_same(compute(raw("Angle"), np.complex64(-1)), np.float32(np.pi))
    with refused("Tout is complex64, which is not made of float64"):
        inferred(raw("Complex"), [], [], dtype="float64")


@pytest.mark.parametrize(
    ("narrow_range", "high", "want"),
    [(False, 1.2, [-0.5, -0.5, 0, 0, 0.5, 1]), (True, 0.7, [-0.5, -0.5, 0, 0, 0.5, 0.5])],
)
def test_fake_quantisation_moves_its_range_to_hold_zero(session, narrow_range, high, want):
    x, bounds = np.float32([-9, -0.3, -0.2, 0.2, 0.3, 9]), np.float32([-0.3, high])
    attrs = {"num_bits": 2, "narrow_range": narrow_range}
    by_attrs = raw("FakeQuantWithMinMaxArgs", min=-0.3, max=high, **attrs)
    by_channel = raw("FakeQuantWithMinMaxVarsPerChannel", **attrs)
    both = compute(by_channel, np.stack([x, x], 1), *np.outer(bounds, np.float32([1, 0])))
    by_inputs = compute(raw("FakeQuantWithMinMaxVars", **attrs), x, *bounds)
    for got in (*fused_and_plain(session, by_attrs, x), by_inputs, both[:, 0]):
        assert_close(got, want, "float32")
    assert not both[:, 1].any()


@pytest.mark.parametrize(
    ("attrs", "saying"), [({"num_bits": 17}, "from 2 to 16"), ({"min": 6}, "min must be below max")]
)
def test_bad_levels_are_refused(attrs, saying):
    with refused(saying):
        inferred(raw("FakeQuantWithMinMaxArgs", **attrs), [2])
