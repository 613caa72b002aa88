"""Compiled code for numbers of 8 and 16 bits, with open shapes, against `optimize=False`."""

import gc

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import backend, kernels, panels, threads
from flowexec.backends.cpu.llvm.target import Target
from flowexec.core.ops.registry import REGISTRY
from support.ops import DTYPES, assert_same, raw, refused, run, sample
from support.twins import compiled_and_plain, every_value, pieces, whole_numbers

HALVES, BYTES = ["float16", "bfloat16"], ["int8", "uint8"]
INTEGERS = [*BYTES, "int16", "uint16"]

EXACT_ON_ALL = """Add Sub Mul Square Maximum Minimum Relu Relu6 AddN ZerosLike OnesLike
    Equal NotEqual Less LessEqual Greater GreaterEqual"""
EXACT_ON_SIGNED = "Neg Abs Sign Round"
EXACT_ON_INTEGERS = "BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift"
EXACT_ON_FLOATS = """RealDiv Div FloorDiv TruncateDiv FloorMod Mod DivNoNan Xdivy MulNoNan
    Reciprocal SquaredDifference Sqrt Rsqrt Floor Ceil Rint LeakyRelu Softsign
    IsNan IsInf IsFinite"""
ROUNDED = """Exp Expm1 Log Log1p Xlogy Xlog1py Pow Sin Cos Tan Sinh Cosh Tanh Sigmoid Elu Selu
    Softplus Erf Erfc"""

integer_product = raw("fx.MatMulInteger")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def pairs_of(rng, dtype):
    """All pairs of bytes. Of a wider dtype, each value beside a random one and special ones."""
    values = every_value(dtype)
    if dtype in BYTES:
        return [x.ravel() for x in np.meshgrid(values, values)]
    special = [0, -0.0, 1, -1, 0.5, 2, 3, 15, 16, np.inf, -np.inf, np.nan]
    special = np.array(special if dtype in HALVES else special[:-3], "float32").astype(dtype)
    some, grid = rng.choice(special, values.size), np.meshgrid(special, special)
    return [
        np.concatenate([values, values, some, grid[0].ravel()]),
        np.concatenate([rng.permutation(values), some, values, grid[1].ravel()]),
    ]


def applied(op, x, y):
    count = 3 if op == "AddN" else len(REGISTRY.op(op).inputs)
    return raw(op)(*[x, y, x][:count])


def assert_within(got, want, ulps=0, what=""):
    """Zeros must have the same sign, but any NaN stands for any other."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), what
    if got.dtype.kind not in "biu":
        is_nan = np.isnan(want)
        np.testing.assert_array_equal(np.isnan(got), is_nan, what)
        got, want = got[~is_nan], want[~is_nan]
    bits = [x.view(f"u{x.itemsize}").astype("int64") for x in (got, want)]
    assert abs(bits[0] - bits[1]).max(initial=0) <= ulps, what


def assert_twins(build, *arrays, ulps=0, known=False):
    got, want = compiled_and_plain(build, *arrays, known=known)
    for pair in zip(got, want, strict=True) if isinstance(got, list) else [(got, want)]:
        assert_within(*pair, ulps)


def assert_fused_twins(session, outputs, feeds, ulps=0):
    function = session.compile(outputs, list(feeds))
    assert {y.node.op for y in outputs} <= set(" ".join(pieces(function)).split())
    for y, got, want in zip(outputs, function(*feeds.values()), run(outputs, feeds), strict=True):
        assert_within(got, want, ulps, f"{y.node.op} to {y.dtype}")


@pytest.mark.parametrize("dtype", HALVES + INTEGERS)
def test_exact_rules_give_the_bits_of_their_kernels(session, fallbacks, rng, dtype):
    ops = f"{EXACT_ON_ALL} {EXACT_ON_FLOATS if dtype in HALVES else EXACT_ON_INTEGERS}".split()
    ops += [] if dtype.startswith("u") else EXACT_ON_SIGNED.split()
    x, y = fx.placeholder(dtype, [None]), fx.placeholder(dtype, [None])
    outputs = [applied("AddV2" if op == "Add" else op, x, y) for op in ops]
    outputs += [
        fx.where(x < y, x, y * y),
        raw("ClipByValue")(x, y, y + 2),
        raw("ClipByValue")(x, x - y, y),
    ]
    assert_fused_twins(session, outputs, dict(zip((x, y), pairs_of(rng, dtype), strict=True)))
    assert not fallbacks


@pytest.mark.parametrize("dtype", HALVES)
def test_other_functions_are_within_one_ulp(session, fallbacks, rng, dtype):
    x, y = fx.placeholder(dtype, [None]), fx.placeholder(dtype, [None])
    # The C library's pow treats a signalling NaN unlike a quiet one.
    arrays = [np.where(np.isnan(v), v.dtype.type(np.nan), v) for v in pairs_of(rng, dtype)]
    outputs = [applied(op, x, y) for op in ROUNDED.split()]
    assert_fused_twins(session, outputs, dict(zip((x, y), arrays, strict=True)), ulps=1)
    assert not fallbacks


@pytest.mark.parametrize("dtype", HALVES + INTEGERS)
def test_each_node_of_a_long_loop_is_rounded(fallbacks, rng, dtype):
    def build(x, row, column):
        for _ in range(3):
            x = fx.maximum(x * row + 3, column) - x * column
        return x

    shapes = (7, 301), (301,), (7, 1)
    scale = 1 if dtype in HALVES else 1000
    arrays = [(rng.normal(size=shape) * scale).astype("float32") for shape in shapes]
    assert_twins(build, *[(x if scale == 1 else x.astype("int32")).astype(dtype) for x in arrays])
    assert not fallbacks


@pytest.mark.parametrize("dtype", HALVES + INTEGERS)
def test_casts_of_every_value(session, fallbacks, monkeypatch, dtype):
    monkeypatch.setattr(backend, "_FEWEST_NARROW_OPS", 0)
    x, values = fx.placeholder(dtype, [None]), every_value(dtype)
    floats = [fx.cast(x, to) for to in [*HALVES, "float32", "float64", "bool"] if to != dtype]
    assert_fused_twins(session, floats, {x: values})
    for to in {*INTEGERS, "int32", "int64"} - {dtype} if dtype != "bfloat16" else ():
        # What becomes of a float that is out of range depends on the platform.
        wide, limits = values.astype("float64"), np.iinfo(to)
        fits = (dtype in INTEGERS) | ((wide > limits.min - 1) & (wide < limits.max + 1))
        assert_fused_twins(session, [fx.cast(x, to)], {x: values[fits]})
    assert not fallbacks


@pytest.mark.parametrize("source", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("dtype", HALVES)
def test_casts_to_16_bits_round_ties_and_their_neighbours_as_the_kernel_does(
    session, rng, source, dtype
):
    values = np.sort(every_value(dtype).astype("float64"))
    ties = np.append((values[1:] + values[:-1]) / 2, [65520, -65520])
    near = [ties * (1 + sign * step) for sign in (1, -1) for step in (2.0**-23, 2.0**-40)]
    data = np.concatenate([values, ties, *near]).astype(source)
    data = np.append(data, np.frombuffer(rng.bytes(2**16), source))
    x = fx.placeholder(source, [None])
    function = session.compile(y := fx.cast(x, dtype), [x])
    assert pieces(function) == ["Cast"] * (dtype == "float16" or source == "float32")
    assert_within(function(data), run(y, {x: data}))


@pytest.mark.parametrize("dtype", HALVES + INTEGERS)
def test_reductions_of_rows(session, fallbacks, rng, dtype):
    x = fx.placeholder(dtype, [None, None])
    outputs = [reduce(x, -1) for reduce in (fx.sum, fx.mean, fx.max, fx.min)]
    outputs.append(x - fx.mean(x, -1, keepdims=True))
    for length in 1, 31, 32, 100, 3001:
        if dtype in HALVES:  # Their sums are exact in float32, but not in 16 bits.
            data = rng.integers(-20, 100, (5, length)).astype("float32").astype(dtype)
        else:
            data = rng.choice(every_value(dtype), (5, length))
        assert_fused_twins(session, outputs, {x: data})
    assert not fallbacks


def test_a_few_ops_on_bytes_are_left_to_numpy_unless_the_call_does_more(session):
    x, data = fx.placeholder("uint8", [None]), np.array([3, 200], "uint8")
    function = session.compile(x * 2 + 1, [x])
    assert (pieces(function), function(data).tolist()) == ([], [7, 145])
    function = session.compile(fx.cast(x * 2 + 1, "float32") / 2, [x])
    assert (pieces(function), function(data).tolist()) == (["Mul AddV2 Cast RealDiv"], [3.5, 72.5])


def test_the_mean_of_integers_whose_sum_exceeds_int32(fallbacks):
    assert_twins(lambda x: fx.mean(x, -1), np.full((2, 70_000), 65_535, "uint16"))
    assert not fallbacks


@pytest.mark.parametrize("dtype", HALVES)
def test_a_softmax_is_rounded_only_at_its_end(fallbacks, rng, dtype):
    x = rng.normal(size=(9, 77)).astype(dtype)
    assert_twins(lambda x: [fx.softmax(x * 3), fx.log_softmax(x)], x, ulps=1)
    assert not fallbacks


def moves(x, indices):
    joined = fx.concat([fx.transpose(x)[::-1], fx.pad(fx.transpose(x), [[1, 2], [0, 0]])], 0)
    return fx.gather(fx.tile(joined, [1, 2]), indices, 1)[1:]


@pytest.mark.parametrize("dtype", [x for x in DTYPES if x not in ("complex128", "object")])
def test_moves_of_every_dtype_up_to_eight_bytes(session, fallbacks, dtype):
    x, indices = fx.placeholder(dtype, [None, None]), fx.placeholder("int32", [4])
    start = moves(x, indices)
    shape, count = fx.constant([4]), fx.shape(start)[0]
    items = raw("TensorListReserve", element_dtype=dtype)(shape, count)

    def turn(i, before, items):
        row = fx.concat([before[1:], start[i, :1]], 0)
        return i + 1, row, raw("TensorListSetItem")(items, i, row)

    *_, items = fx.while_loop(lambda i, *_: i < count, turn, (0, start[0], items))
    rows = raw("TensorListStack", element_dtype=dtype)(items, shape)
    function = session.compile(rows, [x, indices])
    assert function.explain().count("compiled call") == 1
    assert "compiled control flow: While" in function.explain()
    assert {"ConcatV2", "GatherV2", "Tile"} <= set(" ".join(pieces(function)).split())
    feeds = {x: sample(dtype, (3, 37)), indices: np.array([5, 0, 2, 2], "int32")}
    assert_same(function(*feeds.values()), run(rows, feeds))
    assert not fallbacks


@pytest.mark.parametrize("dtype", ["complex128", "complex64", "bfloat16", "uint8"])
def test_a_branch_passes_on_a_scalar_of_any_size(session, dtype):
    flag, x, y = (fx.placeholder(each, []) for each in ("bool", dtype, dtype))
    function = session.compile(fx.cond(flag, lambda: x, lambda: y), [flag, x, y])
    first, second = np.array(3, dtype), np.array(5, dtype)
    assert_same(function(True, first, second), first)
    assert_same(function(False, first, second), second)


def large_numbers(rng, shape, dtype):
    """Their sums of products are exact in float32, and need rounding in 16 bits."""
    return rng.integers(-40, 41, shape).astype("float32").astype(dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_product_is_rounded_once_and_before_its_epilogue(session, fallbacks, rng, dtype):
    x = fx.placeholder(dtype, [None, 37])
    for columns in 1, 16, 17, 70:
        weights, bias = large_numbers(rng, (37, columns), dtype), sample(dtype, columns)
        function = session.compile(y := fx.relu(x @ weights + bias), [x])
        assert pieces(function) == ["MatMul AddV2 Relu"]
        for rows in 0, 1, 3, 7, 50:
            data = large_numbers(rng, (rows, 37), dtype)
            assert_within(function(data), run(y, {x: data}))
    assert not fallbacks


@pytest.mark.parametrize("dtype", HALVES)
def test_products_of_two_inputs(fallbacks, rng, dtype):
    for a, b in [((5, 9), (9, 32)), ((2, 1, 50, 9), (3, 9, 21)), ((2, 3, 0), (0, 4))]:
        a, b = large_numbers(rng, a, dtype), large_numbers(rng, b, dtype)
        assert_twins(fx.matmul, a, b)
        assert_twins(lambda x: fx.cast(fx.matmul(x, x, transpose_b=True), "float32"), a)
        assert_twins(lambda x: fx.matmul(x, x, transpose_a=True), b, known=a.size > 0)
    assert not fallbacks


@pytest.mark.parametrize("dtype", HALVES)
def test_convolutions_and_poolings(fallbacks, rng, dtype):
    def build(x):
        return [
            fx.relu(fx.conv2d(x, filters, 2, "SAME") - 1),
            fx.depthwise_conv2d(x, filters[..., :1], padding="SAME") * 3,
            fx.max_pool(x, 3, 2, "SAME"),
            fx.avg_pool(x, 3) + 1,
            *[reduce(x, [1, 2]) for reduce in (fx.sum, fx.mean, fx.max, fx.min)],
        ]

    for channels in 3, 37:
        filters = large_numbers(rng, (3, 3, channels, 19), dtype)
        assert_twins(build, large_numbers(rng, (2, 9, 8, channels), dtype))
    lowest = np.array([-np.inf, np.nan] * 8, dtype).reshape(1, 2, 2, 4)
    assert_twins(lambda x: fx.max_pool(x, 2), lowest)
    assert not fallbacks


def exact_product(a, b, a_zero, b_zero):
    return ((a.astype("int64") - a_zero) @ (b.astype("int64") - b_zero)).astype("int32")


@pytest.fixture(params=[False, True], ids=["pairs", "quads"])
def with_and_without_vnni(request, monkeypatch):
    """On a CPU that lacks VNNI, the same sums are made with other instructions."""
    monkeypatch.setattr(Target, "multiplies_bytes", request.param)


@pytest.mark.usefixtures("with_and_without_vnni")
@pytest.mark.parametrize("seed", range(32))
def test_random_products_of_bytes(fallbacks, seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.choice([1, 2, 3, 16, 33, 50], 3)
    left, right = every_value(BYTES[seed % 2]), every_value(BYTES[seed // 2 % 2])
    batches = [[(), (2,), (3, 1)][rng.integers(3)], [(), (), (2,)][rng.integers(3)]]
    a = rng.choice(left, (*batches[0], rows, depth))
    b = rng.choice(right, (*batches[1], depth, columns))
    a_zero = np.array(rng.choice(left, [(), (1,), (rows, 1), (2, rows, 1)][rng.integers(4)]))
    b_zero = np.array(rng.choice(right, [(), (columns,), (2, 1, columns)][rng.integers(3)]))
    centre = np.array(128 * (b.dtype == "uint8"), b.dtype)  # The weights then stay bytes.

    def build(x, y, x_zero, y_zero):
        constants = [(fx.constant(b), x_zero, fx.constant(zero)) for zero in (b_zero, centre)]
        return [integer_product(x, *others) for others in [(y, x_zero, y_zero), *constants]]

    got, want = compiled_and_plain(build, a, b, a_zero, b_zero, known=seed // 4 % 2)
    for ours, theirs, zero in zip(got, want, (b_zero, b_zero, centre), strict=True):
        assert_same(ours, theirs)
        assert_same(ours, exact_product(a, b, a_zero, zero))
    assert not fallbacks


@pytest.mark.usefixtures("with_and_without_vnni")
def test_products_of_one_matrix_with_other_zero_points_share_no_panels():
    a, b = np.uint8([[1, 2], [3, 4]]), np.uint8([[255, 0], [9, 100]])
    zeros = np.uint8([5, 200]), np.uint8([128, 0])

    def build(x):
        matrix, x_zero = fx.constant(b), fx.zeros([], "uint8")
        return [integer_product(x, matrix, x_zero, fx.constant(zero)) for zero in zeros]

    for got, zero in zip(compiled_and_plain(build, a)[0], zeros, strict=True):
        assert_same(got, exact_product(a, b, 0, zero))


@pytest.mark.usefixtures("with_and_without_vnni")
@pytest.mark.parametrize("depth", [0, 1, 2, 30_001])
@pytest.mark.parametrize("known", [False, True])
def test_the_largest_bytes_do_not_saturate(depth, known):
    a, b = np.full((5, depth), 255, "uint8"), np.full((depth, 5), -128, "int8")
    zeros = np.array(0, "uint8"), np.array(127, "int8")
    with fx.Graph() as graph:
        x, y = (fx.placeholder(v.dtype, v.shape if known else [None, None]) for v in (a, b))
        outputs = [integer_product(x, w, *map(fx.constant, zeros)) for w in (y, fx.constant(b))]
    for got in fx.Session(graph).run(outputs, {x: a, y: b}):
        assert_same(got, np.full((5, 5), -255 * 255 * depth, "int32"))


@pytest.mark.usefixtures("with_and_without_vnni")
@pytest.mark.parametrize("dtype", BYTES)
def test_a_product_of_bytes_has_an_epilogue_on_any_number_of_threads(
    graph, fallbacks, monkeypatch, rng, dtype
):
    x, zero = fx.placeholder("uint8", [None, None, 96]), fx.placeholder("uint8", [])
    weights = fx.constant(rng.choice(every_value(dtype), (96, 150)))
    total = fx.cast(integer_product(x, weights, zero, fx.zeros([], dtype)), "float32")
    y = fx.cast(fx.clip(fx.round(total * (rng.random(150, "float32") / 500)), -128, 127), "int8")
    feeds = {x: rng.choice(every_value("uint8"), (3, 170, 96)), zero: np.array(120, "uint8")}
    for count in 1, 3:
        monkeypatch.setattr(threads, "THREADS", count)
        function = fx.Session(graph).compile(y, list(feeds))
        assert pieces(function) == ["fx.MatMulInteger Cast Mul Round Maximum Minimum Cast"]
        assert_same(function(*feeds.values()), run(y, feeds))
    assert not fallbacks


@pytest.mark.parametrize(
    ("shapes", "saying"),
    [
        ([(2, 3), (4, 2), (1, 1), (1, 1)], "a has 3 columns but b has 4 rows"),
        ([(2, 3), (3, 2), (1, 3), (1, 1)], "the zero point of a cannot vary"),
        ([(2, 4), (4, 2), (1, 1), (2, 1)], "the zero point of b cannot vary"),
        ([(2, 4), (4, 2), (3, 1), (1, 1)], "broadcast"),
    ],
)
def test_a_product_of_bytes_names_what_does_not_fit(session, shapes, saying):
    inputs = [fx.placeholder("int8", [None, None]) for _ in shapes]
    function = session.compile(integer_product(*inputs), inputs)
    assert pieces(function) == ["fx.MatMulInteger"]
    with refused(saying):
        function(*[np.ones(shape, "int8") for shape in shapes])


@pytest.mark.parametrize("dtype", [*HALVES, "int8"])
def test_weights_stay_narrow_and_plans_share_them(graph, rng, dtype):
    x, weights = fx.placeholder(dtype, [None, 64]), whole_numbers(rng, (64, 128), dtype)
    zero = fx.zeros([], dtype)
    y = x @ weights if dtype in HALVES else integer_product(x, fx.constant(weights), zero, zero)
    gc.collect()
    before = set(panels._packed)
    functions = [fx.Session(graph).compile(output, [x]) for output in (y, y + 1)]
    [packed] = [panels._packed[key] for key in set(panels._packed) - before]
    is_widened = dtype == "float16" and not kernels.target().converts_float16
    assert packed.nbytes == weights.nbytes * (2 if is_widened else 1)
    assert all(map(pieces, functions))
