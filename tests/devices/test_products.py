"""Products, convolutions and attention on cuBLAS."""

import functools

import numpy as np
import pytest

import flowexec as fx
from support import twins
from support.twins import pieces, whole_numbers

assert_agree = functools.partial(twins.assert_agree, device="GPU")
FLOATS = ["float32", "float64", "float16", "bfloat16"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("seed", range(24))
def test_random_products_with_batches_transposes_and_gaps(cupy, fallbacks, seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.choice([1, 2, 5, 17], 3)
    batch, (flip_a, flip_b) = rng.integers(1, 4, rng.integers(3)), rng.integers(2, size=2)

    def side(height, width):
        own = np.where(rng.random(len(batch)) < 0.7, batch, 1)[rng.integers(len(batch) + 1) :]
        return whole_numbers(rng, (*own, height, width + 1), FLOATS[seed % 4])

    def product(x, y):
        x, y = x[..., 1:], y[..., :0:-1] if seed % 5 == 0 else y[..., :-1]
        return fx.matmul(x, y, transpose_a=bool(flip_a), transpose_b=bool(flip_b))

    a, b = side(*(rows, depth)[:: 1 - 2 * flip_a]), side(*(depth, columns)[:: 1 - 2 * flip_b])
    assert_agree(product, a, b, known=seed % 3)
    assert_agree(lambda x: product(x, fx.constant(b)), a, known=seed % 3)
    assert not fallbacks


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_dense_layer_is_one_product_and_one_kernel(machine, session, on_gpu, rng, dtype):
    """The sums need rounding in 16 bits, which comes before the epilogue as it does on the CPU."""
    x = fx.placeholder(dtype, [None, None, 37])
    data, weights, bias = (
        rng.integers(-40, 41, shape).astype("float32").astype(dtype)
        for shape in [(2, 5, 37), (37, 9), 9]
    )
    f = on_gpu.compile(y := fx.relu(x @ weights + bias), [x])
    f.warm_up()
    machine.history.clear()
    twins.assert_close(f(data), session.run(y, {x: data}), tolerance=0)
    assert machine.history == ["upload", "product", "kernel", "wait", "download"]
    assert machine.products == [("64F" if dtype == "float64" else "32F", dtype, 1)]


def test_tf32_is_used_only_if_it_is_asked_for(machine, monkeypatch, on_gpu):
    x = fx.placeholder("float32", [2, 2])
    for setting in "0", "1":
        monkeypatch.setenv("CUPY_TF32", setting)
        on_gpu.run(x @ x, {x: np.eye(2)})
    assert [x.compute_type for x in machine.products] == ["32F", "32F_FAST_TF32"]


def test_a_plain_product_stays_in_float32(machine, graph):
    x = fx.placeholder("float32", [2, 2])
    with fx.Session(graph, device="GPU", optimize=False) as session:
        session.run(x @ x, {x: np.eye(2)})
    assert machine.plain_products == ["float32"]


def test_float32_keeps_all_its_digits(on_gpu, rng):
    x, data = fx.placeholder("float32", [256, 256]), rng.standard_normal((256, 256), np.float32)
    np.testing.assert_array_equal(on_gpu.run(x @ np.eye(256, dtype="float32"), {x: data}), data)


def test_an_older_gpu_multiplies_bfloat16_as_float32(machine, fallbacks, rng):
    machine.capability = 75
    assert_agree(fx.matmul, *[whole_numbers(rng, (4, 4), "bfloat16") for _ in range(2)])
    assert {x.dtype for x in machine.products} == {"float32"}
    assert not fallbacks


@pytest.mark.parametrize("shapes", [((0, 3), (3, 4)), ((2, 3), (3, 0)), ((2, 0), (0, 4))])
def test_empty_products(cupy, shapes):
    assert_agree(lambda a, b: a @ b + 1, *[np.ones(x, "float32") for x in shapes], known=False)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_convolutions(cupy, fallbacks, rng, data_format, dtype):
    shapes = (2, 6, 7, 6), (3, 2, 6, 4), (1, 1, 4, 8), (2, 2, 4, 6)
    images, first, pointwise, grouped = (whole_numbers(rng, x, dtype) for x in shapes)

    def build(x):
        x = fx.conv2d(x, first, 2, "SAME", data_format=data_format)
        x = fx.conv2d(fx.relu6(x), pointwise, data_format=data_format)
        return fx.conv2d(fx.relu6(x), grouped, dilations=[2, 1], data_format=data_format)

    assert_agree(build, images)
    assert not fallbacks


def test_a_pointwise_convolution_copies_nothing(machine, on_gpu, rng):
    x = fx.placeholder("float32", [None, 5, 5, 4])
    on_gpu.run(fx.conv2d(x, whole_numbers(rng, (1, 1, 4, 8))), {x: np.ones((2, 5, 5, 4))})
    assert (len(machine.products), machine.launches) == (1, [])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-2)])
def test_attention_has_the_cpus_fusion_plan(
    cupy, fallbacks, session, on_gpu, rng, dtype, tolerance
):
    x = fx.placeholder(dtype, ["batch", "length", 3, 4, 8])
    q, k, v = (fx.transpose(x[:, :, i], [0, 2, 1, 3]) for i in range(3))
    y = fx.softmax(fx.matmul(q, k, transpose_b=True) * 0.25) @ v
    ours, theirs = on_gpu.compile(y, [x]), session.compile(y, [x])
    assert pieces(ours) == pieces(theirs)
    assert "attention: " in ours.explain()
    for sizes in (1, 1), (3, 11):
        data = rng.standard_normal((*sizes, 3, 4, 8)).astype(dtype)
        twins.assert_close(ours(data), theirs(data), tolerance)
    assert not fallbacks
