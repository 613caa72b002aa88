"""Compiled matrix products, convolutions and poolings, against `optimize=False`."""

import functools
import gc
import itertools

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import panels, threads
from support.twins import assert_agree, pieces, whole_numbers

FLOATS = ["float32", "float64"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_remainder_of_rows_and_columns(session, fallbacks, rng, dtype):
    x = fx.placeholder(dtype, [None, 5])
    for columns in [1, 3, 8, 15, 16, 17, 33, 64, 70, 129]:
        weights, bias = whole_numbers(rng, (5, columns), dtype), whole_numbers(rng, columns, dtype)
        function = session.compile(fx.relu(x @ weights + bias), [x])
        for rows in [*range(1, 15), 50, 385, 800]:
            data = whole_numbers(rng, (rows, 5), dtype)
            np.testing.assert_array_equal(function(data), np.maximum(data @ weights + bias, 0))
    assert not fallbacks


@pytest.mark.parametrize("seed", range(60))
def test_random_products_with_batches_and_transposes(fallbacks, seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.choice([1, 2, 5, 16, 32, 49], 3)
    batch, (flip_a, flip_b) = rng.integers(1, 4, rng.integers(3)), rng.integers(2, size=2)

    def side(plane):
        own = np.where(rng.random(len(batch)) < 0.7, batch, 1)[rng.integers(len(batch) + 1) :]
        return whole_numbers(rng, (*own, *plane), FLOATS[seed % 2])

    a, b = side((rows, depth)[:: 1 - 2 * flip_a]), side((depth, columns)[:: 1 - 2 * flip_b])
    product = functools.partial(fx.matmul, transpose_a=bool(flip_a), transpose_b=bool(flip_b))
    assert_agree(product, a, b, known=seed % 3)
    assert_agree(lambda x: product(x, b), a, known=seed % 3)
    assert_agree(lambda y: product(a, y), b, known=seed % 3)
    assert not fallbacks


def test_a_row_gets_the_same_bits_in_any_batch_on_any_number_of_threads(graph, monkeypatch, rng):
    x, data = fx.placeholder("float32", [None, 300]), rng.standard_normal((200, 300), np.float32)
    y = x @ rng.standard_normal((300, 250), np.float32)
    whole = fx.Session(graph).compile(y, [x])(data)
    for count in (1, 2, 5):
        monkeypatch.setattr(threads, "THREADS", count)
        function = fx.Session(graph).compile(y, [x])
        for rows in (1, 3, 7, 200):
            assert function(data[:rows]).tobytes() == whole[:rows].tobytes()


def test_the_error_of_the_longest_sum(session, fallbacks, rng):
    x, a, b = (
        fx.placeholder("float32", [None, None]),
        rng.random((8, 2**14)),
        rng.random((2**14, 16)),
    )
    np.testing.assert_allclose(session.compile(x @ b, [x])(a), a @ b, rtol=1e-5)
    equal, ones = a[:, :1].repeat(2**14, 1), np.ones_like(b)
    np.testing.assert_allclose(session.compile(x @ ones, [x])(equal), equal @ ones, rtol=5e-4)
    assert not fallbacks


@pytest.mark.parametrize(
    ("a", "b"), [((2, 20_000), (20_000, 16)), ((2000, 100), (100, 1)), ((1, 400), (400, 400))]
)
def test_what_blas_does_better_is_left_to_it_and_the_rest_stays_compiled(fallbacks, rng, a, b):
    assert_agree(lambda x, y: fx.abs(fx.abs(x) @ y), whole_numbers(rng, a), whole_numbers(rng, b))
    assert fallbacks == [["MatMul"]]


@pytest.mark.parametrize(("a", "b"), [((0, 3), (3, 4)), ((2, 0), (0, 4)), ((2, 3), (3, 0))])
def test_empty_products(a, b):
    assert_agree(lambda x, y: x @ y + 1, np.ones(a), np.ones(b), known=False)


def norm(x, rng, channels):
    scale, offset, mean = rng.standard_normal((3, channels), np.float32)
    return fx.batch_norm(x, scale, offset, mean, rng.random(channels, np.float32) + 0.5)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda y: fx.relu6(y * 2 - [1, 2, 3]), ["MatMul Mul Sub Relu6"]),
        (lambda y: (y + 1) * [1, 2, 3], ["MatMul AddV2 Mul"]),
        (lambda y: y + 1e9 - 1e9, ["MatMul AddV2 Sub"]),
        (lambda y: y * 1e30 * 1e-30, ["MatMul Mul Mul"]),
        (lambda y: (y + 1) * np.inf, ["MatMul AddV2 Mul"]),
        (lambda y: functools.reduce(fx.add, range(9), y), ["MatMul" + " AddV2" * 9]),
        (lambda y: fx.relu(y) + 1, ["MatMul Relu AddV2"]),
        (lambda y: 1 - y, ["MatMul Sub"]),
        (lambda y: y + np.arange(4)[:, None], ["MatMul AddV2"]),
        (lambda y: [y + 1, y], ["MatMul", "AddV2"]),
        (lambda y: (y + 1) * y, ["MatMul AddV2 Mul"]),
    ],
)
def test_what_a_product_finishes(session, rng, after, expected):
    data, weights = whole_numbers(rng, (4, 2)), whole_numbers(rng, (2, 3))
    data[0], data[1, 0] = np.nan, np.inf
    x = fx.placeholder("float32", [4, 2])
    assert pieces(session.compile(after(x @ weights), [x])) == expected
    assert_agree(lambda x: after(x @ weights), data)


def test_a_bias_that_widens_a_product_is_not_its_finish(rng):
    assert_agree(lambda x: x @ np.ones((2, 1)) + [1, 2, 3], whole_numbers(rng, (4, 2)))


def test_batch_norm_is_a_finish_or_a_kernel_of_its_own(session, fallbacks, rng):
    filters = rng.standard_normal((3, 3, 5, 20), np.float32)

    def network(x):
        rng = np.random.default_rng(1)
        y = fx.relu(norm(fx.conv2d(x, filters) + 0.5, rng, 20))
        return fx.relu6(norm(fx.concat([y, y], 3), rng, 40))

    x = fx.placeholder("float32", [None, 6, 6, 5])
    expected = ["Conv2D AddV2 FusedBatchNormV3 Relu", "ConcatV2", "FusedBatchNormV3 Relu6"]
    assert pieces(session.compile(network(x), [x])) == expected
    assert_agree(network, rng.standard_normal((2, 6, 6, 5), np.float32), tolerance=2e-5)
    assert not fallbacks


def test_a_batch_norm_whose_mean_dwarfs_its_spread_keeps_its_precision(rng):
    data = (1e4 + rng.standard_normal((1, 2, 2, 1)) / 100).astype(np.float32)
    assert_agree(lambda x: fx.batch_norm(x * 1, [1.0], [0.0], [1e4], [1e-4]), data)


@pytest.mark.parametrize("seed", range(80))
def test_random_convolutions_and_poolings(fallbacks, seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 2]
    channels, count = rng.choice([1, 3, 8, 16, 21, 40], 2)
    window, strides, dilations = (rng.integers(1, 4, 2).tolist() for _ in range(3))
    padding = ["SAME", "VALID", rng.integers(0, window, (2, 2)).T.tolist()][seed % 3]
    images = whole_numbers(rng, (rng.integers(1, 3), *rng.integers(7, 12, 2), channels), dtype)
    layout = {"data_format": "NHWC" if seed % 5 else "NCHW"}
    images = images if seed % 5 else images.transpose(0, 3, 1, 2)
    dense, single = (whole_numbers(rng, (*window, channels, n), dtype) for n in (count, 1))
    moves = {"strides": strides, "padding": padding, **layout}
    for convolve, filters in [(fx.conv2d, dense), (fx.depthwise_conv2d, single)]:
        apply = functools.partial(convolve, dilations=dilations, **moves)
        assert_agree(lambda x, f=filters, apply=apply: fx.relu(apply(x, f) + 1), images)
        assert_agree(apply, images, filters, known=False)
    assert_agree(lambda x: fx.avg_pool(x, window, strides, **layout), images)
    images[rng.random(images.shape) < 0.2] = rng.choice([np.nan, -np.inf, np.inf])
    assert_agree(lambda x: fx.max_pool(x, window, **moves), images, known=False)
    assert not fallbacks


@pytest.mark.parametrize("seed", range(40))
def test_random_groups_multipliers_and_padded_means(fallbacks, seed):
    rng, dtype = np.random.default_rng(seed), [*FLOATS, "float16"][seed % 3]
    groups, depth, count = rng.integers(1, 5), *rng.choice([1, 2, 5, 16], 2)
    window, strides = (rng.integers(1, 4, 2).tolist() for _ in range(2))
    images = whole_numbers(rng, (2, *rng.integers(3, 9, 2), groups * depth), dtype)
    grouped = whole_numbers(rng, (*window, depth, groups * count), dtype)
    several = whole_numbers(rng, (*window, groups * depth, 3), dtype)
    padding = ["SAME", "VALID"][seed % 2]
    assert_agree(lambda x: fx.relu(fx.conv2d(x, grouped, strides, padding)), images)
    assert_agree(lambda x, f: fx.conv2d(x, f, strides, padding), images, grouped)
    assert_agree(lambda x: fx.depthwise_conv2d(x, several, strides, padding) + 1, images)
    assert_agree(lambda x: fx.avg_pool(x, window, strides, "SAME") * 2, images, known=seed % 2)
    assert not fallbacks


@pytest.mark.parametrize("seed", range(90))
def test_random_transposed_convolutions(fallbacks, seed):
    rng, dtype = np.random.default_rng(seed), [*FLOATS, "float16"][seed % 7 % 3]
    window, strides = rng.integers(1, 6, 2), rng.integers(1, 4, 2)
    dilations = np.where(strides == 1, rng.integers(1, 3, 2), 1).tolist()
    filters = whole_numbers(rng, (*window, *rng.choice([1, 3, 16], 2)), dtype)
    padding = ["SAME", "VALID", rng.integers(0, window, (2, 2)).T.tolist()][seed % 3]
    moves = {"strides": strides.tolist(), "padding": padding, "dilations": dilations}
    moves["data_format"] = "NHWC" if seed % 4 else "NCHW"
    order = [0, 1, 2, 3] if seed % 4 else [0, 3, 1, 2]
    size = rng.integers(9, 14, 2).tolist()
    with fx.Graph():
        whole = np.zeros((rng.integers(1, 3), *size, filters.shape[2]), dtype).transpose(order)
        images = whole_numbers(rng, fx.conv2d(whole, filters, **moves).shape.as_list(), dtype)
    images[rng.random(images.shape) < 0.02] = np.inf

    def spread(x):
        return fx.conv2d_transpose(x, filters, output_size=size, **moves) + 1

    with np.errstate(invalid="ignore"):
        assert_agree(spread, images, known=seed % 2)
    assert not fallbacks


@pytest.mark.parametrize(
    "build",
    [
        lambda x: fx.max_pool(x, [1, 1, 1, 2]),
        lambda x: fx.conv2d_transpose(x, np.ones((2, 2, 1, 4)), 2, dilations=2),
        lambda x: fx.conv2d_transpose(
            fx.abs(x) + 1, np.float32([1, np.inf]).repeat(4).reshape(2, 1, 1, 4)
        ),
        lambda x: fx.einsum("abbc,abbd->acd", x, x),
    ],
)
def test_rarer_forms_keep_their_plain_kernels(fallbacks, rng, build):
    assert_agree(lambda x: build(x + 1), whole_numbers(rng, (2, 4, 4, 4)))
    assert len(fallbacks) == 1


@pytest.mark.parametrize("seed", range(60))
def test_random_contractions(fallbacks, seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcdef", rng.choice([1, 2, 3, 5], 6), strict=True))
    # The term that lacks each label. A label that none lacks is a batch's, and "a" is summed over.
    lacking = dict(zip(sizes, [2, *rng.integers(4, size=5)], strict=True))
    terms = ["".join(rng.permutation([x for x in sizes if lacking[x] != i])) for i in range(3)]
    a, b = (whole_numbers(rng, [sizes[x] for x in term]) for term in terms[:2])
    if seed % 3 == 0:
        a, b, terms = np.stack([a, -a]), b[None], [f"...{term}" for term in terms]
    equation = "{},{}->{}".format(*terms)
    assert_agree(lambda x, y: fx.relu(fx.einsum(equation, x, y)), a, b, known=seed % 2)
    assert_agree(lambda x: fx.einsum(equation, x, b) - np.arange(2).reshape(-1, *[1] * 7), a)
    assert fallbacks in ([], [["Sub"]])  # NumPy is quicker on many short rows.


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("sizes", [(2, 3, 4), (4, 4, 4), (1, 4, 1)])
def test_a_product_is_finished_through_a_transpose(fallbacks, rng, order, sizes):
    data, weights = whole_numbers(rng, (*sizes[:2], 5)), whole_numbers(rng, (5, sizes[2]))
    shape = [sizes[axis] for axis in order]
    for other in (whole_numbers(rng, x) for x in (shape, shape[-1], [shape[0], 1, 1])):
        assert_agree(lambda x, y: fx.transpose(x @ weights, order) * y, data, other)
    assert not fallbacks


@pytest.mark.parametrize("shape", [[-1], [2, -1], [3, 2, 4], [1, 6, 4], [4, 6], [6, 4, 1]])
@pytest.mark.parametrize("known", [False, True])
def test_a_product_is_finished_through_a_reshape(session, fallbacks, rng, shape, known):
    data, weights = whole_numbers(rng, (6, 5)), whole_numbers(rng, (5, 4))
    other = whole_numbers(rng, 24).reshape(shape)

    def build(x):
        return fx.relu(fx.reshape(x @ weights, shape) + other)

    x = fx.placeholder("float32", [6, 5])
    assert pieces(session.compile(build(x), [x])) == ["MatMul Reshape AddV2 Relu"]
    assert_agree(build, data, known=known)
    assert not fallbacks


def test_weights_are_packed_once_and_freed_with_their_session():
    gc.collect()
    before = len(panels._packed)
    with fx.Graph() as graph:
        x, weights = fx.placeholder("float32", [None, 40]), fx.constant(np.ones((40, 40), "f4"))
        functions = [
            fx.Session(graph).compile(y, [x]) for y in (x @ weights, x @ weights @ weights)
        ]
    for function in functions:
        function(np.ones((1, 40))), function(np.ones((9, 40)))
    gc.collect()
    assert len(panels._packed) == before + 1
    del functions, function
    gc.collect()
    assert len(panels._packed) == before


def test_packed_slices_of_a_constant_are_not_kept(session):
    x, table = fx.placeholder("float32", [1, None]), np.arange(90, dtype="f4").reshape(30, 3)
    function = session.compile(x @ fx.constant(table)[: fx.shape(x)[1]], [x])
    gc.collect()
    before = len(panels._packed)
    for rows in range(1, 30):
        np.testing.assert_array_equal(function(np.ones((1, rows)))[0], table[:rows].sum(0))
    gc.collect()
    assert len(panels._packed) == before
