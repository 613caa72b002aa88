"""Each fusion rule against its NumPy kernel, and both against a more precise answer."""

import math

import numpy as np
import pytest

import flowexec as fx
from support.ops import raw, refused, run

FLOATS, INTEGERS = ["float32", "float64"], ["int32", "int64"]


def slope(alpha):
    return lambda x: fx.leaky_relu(x, alpha)


def untied(build):
    """The sign of a tie between zeros is left open; adding zero settles it."""
    return lambda *xs: build(*xs) + 0


def clip_by_value(x, y):
    return raw("ClipByValue")(x, y, y + 2)


UNARY_ON_ALL = [fx.abs, fx.sign, fx.square, fx.round, untied(fx.relu6), lambda x: fx.add_n([x])]
BINARY_ON_ALL = [
    *(raw("Add"), fx.squared_difference, untied(clip_by_value)),
    lambda x, y: fx.add_n([x, y, x]),
]
EXACT_UNARY = {
    "b": [fx.logical_not],
    "i": [*UNARY_ON_ALL, fx.invert],
    "f": [
        *(*UNARY_ON_ALL, fx.floor, fx.ceil, fx.sqrt, fx.rsqrt, fx.reciprocal),
        *(fx.isnan, fx.isinf, fx.isfinite, *map(slope, [0.2, 0, -3, 1e300])),
    ],
}
EXACT_BINARY = {
    "b": [fx.logical_and, fx.logical_or, fx.bitwise_xor],
    "i": [
        *(*BINARY_ON_ALL, fx.bitwise_and, fx.bitwise_or, fx.bitwise_xor),
        *(fx.left_shift, fx.right_shift),
    ],
    "f": [*BINARY_ON_ALL, fx.floor_divide, fx.remainder, fx.divide_no_nan],
}
# The precise function, and the most ulps of error in a loop and in the kernel.
ROUNDED = {
    "log": (np.log, 1, 4),
    "log1p": (np.log1p, 1.5, 4),
    "sin": (np.sin, 2, 4),
    "cos": (np.cos, 2, 4),
    "elu": (lambda x: np.where(x < 0, np.expm1(x), x), 3, 4),
    "softplus": (lambda x: np.logaddexp(0, x), 3, 4),
    "erf": (np.vectorize(math.erf, [float]), 5, 5),
    "erfc": (np.vectorize(math.erfc, [float]), 5, 7),
}


def special_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        return np.array([info.min, -7, -1, 0, 1, 5, 31, 32, 63, 64, info.max], dtype)
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 2**23 + 1]
    sizes = np.array([*sizes, 2**52 + 1, 1e30, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def fused_and_plain(session, build, *arrays):
    inputs = [fx.placeholder(array.dtype) for array in arrays]
    output = build(*inputs)
    function = session.compile(output, inputs)
    assert function.explain().count("fused loop") == 1
    assert output.node.op in function.explain().split("fused loop:")[1].split("\n")[0]
    return function(*arrays), run(output, dict(zip(inputs, arrays, strict=True)))


def assert_twins(got, want, ulps=0):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        signed = ~np.isnan(want)
        np.testing.assert_array_equal(np.signbit(got[signed]), np.signbit(want[signed]))
        assert error_in_ulps(got, want) <= ulps
        got, want = got == 0, want == 0
    np.testing.assert_array_equal(got, want)


def error_in_ulps(got, want):
    """NaN and infinities must be exact."""
    with np.errstate(all="ignore"):
        rounded = want.astype(got.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        ulp = np.spacing(np.minimum(abs(rounded[finite]), np.finfo(got.dtype).max / 2))
        return np.max(abs(got[finite] - want[finite]) / ulp, initial=0)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "bool"])
def test_exact_rules_equal_their_kernels_on_special_values(session, fallbacks, dtype):
    values, kind = special_values(dtype), np.dtype(dtype).kind
    for build in EXACT_UNARY[kind]:
        assert_twins(*fused_and_plain(session, build, values))
    for build in EXACT_BINARY[kind]:
        assert_twins(*fused_and_plain(session, build, *np.meshgrid(values, values)))
    assert not fallbacks


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounded_rules_agree_with_their_kernels_on_special_values(session, fallbacks, dtype):
    values = special_values(dtype)
    for name in ROUNDED:
        assert_twins(*fused_and_plain(session, getattr(fx, name), values), ulps=6)
    assert_twins(*fused_and_plain(session, fx.power, values, values[:, None]), ulps=2)
    assert not fallbacks


def wider(x):
    wide = np.dtype("float64" if x.dtype == "float32" else "longdouble")
    if np.finfo(wide).nmant <= np.finfo(x.dtype).nmant:
        pytest.skip(f"this platform has no float wider than {x.dtype}")
    return x.astype(wide)


def spread(rng, dtype, count):
    """Floats of every exponent."""
    x = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(x), 1, x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ROUNDED)
def test_functions_are_within_a_few_ulps(session, name, dtype):
    rng, (exact, *bounds) = np.random.default_rng(0), ROUNDED[name]
    spans = [rng.uniform(-limit, limit, 10_000) for limit in (1, 5, 30, 750, 3e5)]
    near_zeros = [np.arange(10_000) * (np.pi / 2), rng.normal(1, 1e-3, 10_000)]
    x = np.concatenate([*spans, *near_zeros, spread(rng, dtype, 10_000)]).astype(dtype)
    with np.errstate(all="ignore"):
        want = exact(wider(x))
    # The math module's answers are only float64, and are themselves a few ulps out.
    slack = 3 * (want.dtype == dtype)
    for got, bound in zip(fused_and_plain(session, getattr(fx, name), x), bounds, strict=True):
        assert error_in_ulps(got, want) <= bound + slack


@pytest.mark.parametrize("dtype", FLOATS)
def test_erf_stays_within_one_and_erfc_starts_from_it(session, dtype):
    x = np.concatenate([np.linspace(3, 7, 20_000), np.geomspace(7, 1e38, 20_000)]).astype(dtype)
    for got in fused_and_plain(session, fx.erf, x):
        assert got.max() == got[x > 6].min() == 1
    assert fused_and_plain(session, fx.erfc, np.zeros((), dtype)) == (1, 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_are_within_two_ulps_whatever_their_neighbours(session, dtype):
    rng, count = np.random.default_rng(0), 5000
    x = np.concatenate([rng.uniform(-9, 9, 3 * count), rng.normal(1, 1e-3, count)]).astype(dtype)
    exponents = [rng.uniform(-40, 40, count), rng.integers(-9, 9, count)]
    exponents += [rng.choice([2, 3, 0.5], count), rng.normal(0, 3e4, count)]
    y, order = np.concatenate(exponents).astype(dtype), rng.permutation(4 * count)
    got, _ = fused_and_plain(session, fx.power, x, y)
    with np.errstate(all="ignore"):
        assert error_in_ulps(got, wider(x) ** wider(y)) <= 2
    assert_twins(fused_and_plain(session, fx.power, x[order], y[order])[0], got[order])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_remainder_is_exact(session, dtype):
    rng = np.random.default_rng(0)
    y = rng.normal(size=5000).astype(dtype)
    multiples = y * np.rint(10 ** rng.uniform(0, 17, 5000)).astype(dtype)
    x = np.stack([multiples, np.nextafter(multiples, 0), spread(rng, dtype, 5000), y[::-1]])
    assert_twins(*fused_and_plain(session, fx.remainder, x, y))


@pytest.mark.parametrize(
    ("build", "good", "bad", "saying"),
    [
        (lambda x, y: fx.add_n([x, y]), (2, 3), (3,), "do not match"),
        (fx.bias_add, (3,), (1,), "bias has 1 elements"),
        (clip_by_value, (), (2, 1), "a bound must be a scalar"),
    ],
)
def test_a_loop_does_not_broadcast_for_an_op_that_may_not(
    session, fallbacks, build, good, bad, saying
):
    x, y = fx.placeholder("float32"), fx.placeholder("float32")
    output = build(x * 2, y) - 1
    function, a, b = session.compile(output, [x, y]), np.arange(6).reshape(2, 3), np.ones(good)
    assert build(x, y).node.op in function.explain().split("fused loop:")[1].split("\n")[0]
    assert_twins(function(a, b), run(output, {x: a, y: b}))
    assert not fallbacks
    with refused(saying):
        function(a, np.ones(bad))


def test_a_bias_along_the_second_axis_is_not_taken_for_one_along_the_last(session):
    x = fx.placeholder("float32")
    function = session.compile(fx.bias_add(x, [1, 2], data_format="NCHW") * 2, [x])
    assert function(np.zeros((1, 2, 2))).tolist() == [[[2, 2], [4, 4]]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_rules_that_branch_share_a_loop_with_others(session, fallbacks, dtype):
    def build(x):
        wave = fx.sin(x)
        return (fx.abs(wave) ** (x % 3) + wave * fx.cos(x)) * fx.erf(x)

    x = np.random.default_rng(0).normal(size=1001).astype(dtype)
    x[::97] *= 1e20
    got, want = fused_and_plain(session, build, x)
    np.testing.assert_allclose(got, want, rtol=0, atol=16 * np.finfo(dtype).eps)
    assert not fallbacks


def test_ops_that_are_slow_to_compile_make_shorter_loops(session):
    x = y = fx.placeholder("float64")
    for _ in range(6):
        y = y**2
    function = session.compile(y, [x])
    assert function.explain().count("fused loop: Pow Pow Pow\n") == 2
    assert function(2) == 2.0**64
