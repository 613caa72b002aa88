"""Whatever NumPy gives for a spelling on arrays, it gives on tensors, or else it is refused."""

import itertools
import zlib

import numpy as np
import pytest

from support.numpy_spellings import DTYPES, MOVES, SUMS, UFUNCS, WITH_SIZES, compare, operands

SHAPES = [(3, 4), (2, 3, 4), (4,), (4, 4), (), (1, 1), (0, 4), (3, 0)]
SIZES = ["static", "named", "unknown"]
NEVER_VALID = {"np.pad(x, -1)", "np.repeat(x, -1)", "x.sum(5)", "x.take(7, -1)"}
LAX_IN_NUMPY = {"x.squeeze(-1)", "np.repeat(x, -1)", "np.full_like(x, v)", "x.take(7, -1)"}

# Before these versions, NumPy raised on some operands where tensors give a result, or the reverse.
SETTLED_IN = {
    **dict.fromkeys(["np.nonzero(x)", "x.nonzero()", "np.where(x)"], "2.1.0"),
    **dict.fromkeys(["np.clip(x, -300, 300)", "np.clip(x, n - 2, 100 * n)"], "2.1.0"),
    "np.full_like(x, 300)": "2.1.0",
    "np.linalg.norm(x, 1)": "2.3.0",
    "np.linalg.norm(x, np.inf)": "2.3.0",
    "np.linalg.norm(x, 1, (-1, 0))": "2.3.0",
}
NUMPY = np.lib.NumpyVersion(np.__version__)


def settled(spellings):
    return [x for x in spellings if SETTLED_IN.get(x, "2.0.0") <= NUMPY]


def seeded(text):
    return np.random.default_rng(zlib.crc32(text.encode()))


def cycled(rng, choices):
    return itertools.cycle([choices[i] for i in rng.permutation(len(choices))])


@pytest.mark.parametrize("spelling", settled(MOVES + SUMS))
def test_a_function_gives_numpys_result_or_fails_as_it_does(spelling):
    rng = seeded(spelling)
    firsts, seconds, sizes = cycled(rng, DTYPES), cycled(rng, DTYPES), cycled(rng, SIZES)
    for number, shape in enumerate(SHAPES * 2):
        dtypes = next(firsts), next(seconds)
        # Which parts of a complex sum of infinities are NaN depends on the machine's BLAS.
        is_portable = spelling in MOVES or not any("complex" in dtype for dtype in dtypes)
        arrays = operands(rng, *dtypes, shape, extremes=number < 10 and is_portable)
        outcome = compare(spelling, arrays, next(sizes), compiled=number == 0)
        if not isinstance(outcome, str):
            # On a scalar or an empty array, NumPy lets some bad arguments pass.
            is_corner = arrays["x"].size <= 1 and spelling in LAX_IN_NUMPY
            assert is_corner or "complex numbers have no order" in str(outcome)


@pytest.mark.parametrize("spelling", sorted(set(MOVES + SUMS) - NEVER_VALID))
def test_each_spelling_has_a_result_to_compare(spelling):
    rng = seeded(spelling)
    for dtype, shape in itertools.product(["float32", "int8", "float64"], SHAPES):
        if compare(spelling, operands(rng, dtype, dtype, shape, extremes=False)) == "same":
            return
    pytest.fail("it failed in NumPy, or was refused, on all operands")


@pytest.mark.parametrize("spelling", settled(WITH_SIZES))
def test_a_named_size_stands_for_a_python_int(spelling):
    rng = seeded(spelling)
    shapes = [(3, 4), (4, 2), (1, 1), (0, 4), (3, 0)]
    outcomes = [
        compare(spelling, operands(rng, dtype, dtype, shape), "named")
        for dtype, shape in itertools.product(["float32", "int8", "uint32", "uint64"], shapes)
    ]
    assert set(outcomes) - {"both fail"} == {"same"}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("spelling", ["np.average(x, 1, v)", "np.average(x, 1, y)"])
def test_weights_are_not_broadcast(spelling, sizes):
    arrays = {"x": np.ones((2, 3)), "y": np.ones((1, 3)), "v": np.ones(1)}
    assert compare(spelling, arrays, sizes) == "both fail"


def test_reshape_takes_the_keyword_that_this_numpy_has():
    keyword = "shape" if NUMPY >= "2.1.0" else "newshape"
    assert compare(f"np.reshape(x, {keyword}=-1)", {"x": np.eye(2)}) == "same"


@pytest.mark.parametrize("name", UFUNCS)
def test_a_ufunc_is_never_refused_and_gives_numpys_result(name):
    rng = seeded(name)
    spelling = f"np.{name}({'x, y' if getattr(np, name).nin == 2 else 'x'})"
    pairs = [(x, x) for x in DTYPES]
    if "y)" in spelling:
        pairs += [("int64", "uint64"), ("float32", "int32"), *rng.choice(DTYPES, (6, 2))]
    outcomes = {
        compare(spelling, operands(rng, *pair, (200,)), "named", pair[0] in ("float32", "int64"))
        for pair in pairs
    }
    assert outcomes - {"both fail"} == {"same"}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("spelling", "x"),
    [
        ("x.argmax(1)", [[1, np.inf, np.nan, np.nan], [-np.inf, -np.inf, -np.inf, -np.inf]]),
        ("x.argmin()", [-np.inf, np.nan]),
        ("np.floor_divide(x, 0.1)", [1.0, -1.0, np.inf]),
        ("np.floor_divide(x, x - 1)", np.int8([1, -128, 0])),
        ("x.sum()", np.uint8([200, 200])),
        ("x.mean()", np.int64([2**62, 2**62, 2**62])),
        ("x.cumsum()", np.ones(3000, "float16")),
        ("x.mean()", np.full(70_000, 2, "float16")),
        ("np.linalg.norm(x)", np.full(4096, 1e-4, "float16")),
        ("np.power(x, 0.5)", np.tile(np.float32([-np.inf, -0.0, 4]), 50)),
        ("np.log2(x)", 2.0 ** np.arange(-60, 60)),
        ("x.astype(bool)", [1j, 0j]),
        ("np.argsort(x, kind='stable')", np.tile([np.nan, 0.0, np.inf, -0.0], 50)),
        ("x.max(-1)", np.float32(np.arange(64 * 300).reshape(64, 300) % 101)),
        ("x.min(0)", np.where(np.eye(64, 32, 9), np.nan, np.arange(32))),
        ("np.add(x, np.arange(2, dtype='>i2'))", np.int8([1, 2])),
    ],
)
def test_the_cases_in_which_a_builder_differs(spelling, x, compiled):
    assert compare(spelling, {"x": np.asarray(x)}, "named", compiled) == "same"
