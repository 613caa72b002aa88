"""What follows a product or a pooling has the bits of the plain kernels, whatever the data.

A sum may be added up in another order. So the plain kernels are fed the compiled sum.
"""

import numpy as np
import pytest

import flowexec as fx
from support.twins import assert_same_bits, compiled_and_plain, pieces

FLOATS = ["float32", "float64"]


def first_cell_only(dtype, *shape):
    weights = np.zeros(shape, dtype)
    weights.reshape(-1, shape[-1])[0] = 1
    return weights


# Each takes images with `n` channels, and keeps that many.
HEADS = {
    "matmul": lambda x, n: fx.reshape(x, [-1, n]) @ np.eye(n, dtype=x.dtype),
    "batch_matmul": lambda x, n: x @ np.eye(n, dtype=x.dtype),
    "conv2d": lambda x, n: fx.conv2d(x, first_cell_only(x.dtype, 2, 1, n, n), padding="SAME"),
    "depthwise": lambda x, n: fx.depthwise_conv2d(x, np.ones((1, 2, n, 1), x.dtype), 1, "SAME"),
    "max_pool": lambda x, n: fx.max_pool(x, 2),
    "avg_pool": lambda x, n: fx.avg_pool(x, 2),
    "sum": lambda x, n: fx.sum(x, 1, keepdims=True),
    "nothing": lambda x, n: x,
}


def extreme_numbers(rng, dtype, shape):
    """Numbers of any size that the dtype has, and at times special ones."""
    info = np.finfo(dtype)
    reach = rng.choice([1, 20, info.maxexp - 2])
    numbers = rng.uniform(-2, 2, shape) * 2.0 ** rng.integers(-reach, reach, shape)
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal]
    is_special = rng.random(shape) < rng.choice([0, 0, 0.3])
    return np.where(is_special, rng.choice(special, shape), numbers).astype(dtype)


def plain(y, feeds):
    return fx.Session(y.graph, optimize=False).run(y, feeds)


def with_a_random_op(rng, y, value):
    """`value` is that of `y`. Shifts are often taken from it, so that they cancel."""
    dtype, columns = value.dtype, value.shape[-1]
    shape = [(), (1,), (columns,), (columns,)][rng.integers(4)]
    row = value.reshape(-1, columns)[0]
    scale = extreme_numbers(rng, dtype, shape)
    shift = np.resize(row, shape) if rng.random() < 0.6 else extreme_numbers(rng, dtype, shape)
    ops = [
        *[lambda: y - shift, lambda: y + -shift, lambda: y * scale, lambda: scale * y] * 3,
        lambda: fx.bias_add(y, -row),
        lambda: shift - y,
        lambda: y / scale,
        lambda: -y,
        lambda: fx.relu(y),
        lambda: fx.relu6(y),
    ]
    if dtype == "float32" and value.ndim == 4:
        gain, offset, variance = (extreme_numbers(rng, dtype, columns) for _ in range(3))
        epsilon = [0, 1e-4][rng.integers(2)]
        ops += [lambda: fx.batch_norm(y, gain, offset, row, abs(variance), epsilon=epsilon)] * 6
    return ops[rng.integers(len(ops))]()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("head", HEADS)
def test_random_chains_on_data_that_cancels(graph, fallbacks, head, dtype):
    rng = np.random.default_rng(list(HEADS).index(head))
    for _ in range(24):
        columns = int(rng.choice([1, 5, 16, 37, 70]))
        shape = (1, *rng.choice([2, 3, 7], 2).tolist(), columns)
        mean = rng.choice([0, 1, 1e3, 0.7 / np.finfo(dtype).eps, 1e30, 1e-30])
        data = (mean * (1 + np.finfo(dtype).eps * rng.integers(-2, 3, shape))).astype(dtype)
        x = fx.placeholder(dtype, shape)
        y = total = HEADS[head](x, columns)
        feeds = {total: fx.Session(graph).compile(total, [x])(data)}
        for _ in range(rng.integers(1, 7)):
            y = with_a_random_op(rng, y, plain(y, feeds))
        assert_same_bits(fx.Session(graph).compile(y, [x])(data), plain(y, feeds))
    assert not fallbacks


@pytest.mark.parametrize(("dtype", "mean"), [("float32", 12_345_678), ("float64", 7e15 + 1)])
def test_standardising_a_product_with_a_large_mean(session, dtype, mean):
    x = fx.placeholder(dtype, [None, 8])
    function = session.compile((x @ np.eye(8) - mean) * 0.1, [x])
    assert pieces(function) == ["MatMul Sub Mul"]
    steps = np.arange(4, dtype=dtype)[:, None].repeat(8, 1)
    assert_same_bits(function(mean + steps), steps * np.array(0.1, dtype))


@pytest.mark.parametrize(
    ("after", "given", "expected"),
    [
        (lambda y: y * 0.1 - np.float32(3) * np.float32(0.1), 3, 0.0),  # One rounding gives 7e-9.
        (lambda y: y + 1e9 - 1e9, 1, 0.0),
        (lambda y: y * 1e30 * 1e-30, 1e10, np.inf),
        (lambda y: y * 2.0**100 * 2.0**100, 2.0**-120, 2.0**80),
        (lambda y: (y + 1) * np.inf, -0.5, np.inf),
        (lambda y: (y - 1) * -2, 1, -0.0),
        (lambda y: fx.relu(y * -2), 0, 0.0),
        (lambda y: fx.relu6(y * -2 - 0), 0, 0.0),
    ],
)
def test_each_operation_of_a_finish_rounds_by_itself(after, given, expected):
    data = np.full((2, 1), given, np.float32)
    for result in compiled_and_plain(lambda x: after(x @ np.ones((1, 3))), data):
        assert_same_bits(result, np.full((2, 3), expected, np.float32))


def test_a_batch_norm_by_itself_keeps_a_negative_zero():
    zeros = np.full((1, 2, 2, 1), -0.0, np.float32)
    for result in compiled_and_plain(lambda x: fx.batch_norm(x, [1], [-0.0], [0], [1]), zeros):
        assert_same_bits(result, zeros)
