import itertools

import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    COMPLEX,
    FLOATS,
    UNSIGNED,
    assert_close,
    assert_refused,
    assert_same,
    compute,
    inferred,
    refused,
    sample,
    widened,
)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [-1, 0, -2, 2])
def test_softmax_normalises_along_its_axis(dtype, axis):
    x = sample(dtype, (2, 3, 4))
    weights = np.exp(widened(x))
    want = weights / weights.sum(axis, keepdims=True)
    assert_close(compute(lambda t: fx.softmax(t, axis), x), want, dtype)


def test_softmax_neither_overflows_nor_minds_masked_logits():
    assert_same(compute(fx.softmax, [1e4, 1e4, -np.inf]), [0.5, 0.5, 0])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_softmax_of_nothing_is_nothing(shape):
    assert_same(compute(fx.softmax, np.ones(shape)), np.ones(shape))


def test_softmax_keeps_names_along_any_axis():
    assert inferred(lambda x: fx.softmax(x, 0), ["a", "b", 3]) == "[a, b, 3]"


def test_softmax_needs_an_axis_to_work_along():
    assert_refused(fx.softmax, 1.0, saying="at least one dimension")
    with refused("the axis must be an int, not 1.0"):
        inferred(lambda x: fx.softmax(x, 1.0), [2, 3])
    with refused("pin it with fx.ensure_shape"):
        inferred(lambda x: fx.softmax(x, 0), None)


@pytest.mark.parametrize("dtype", ["int32", "int64", *UNSIGNED])
@pytest.mark.parametrize(("m", "k", "n"), [(2, 3, 4), (2, 0, 3), (0, 2, 3)])
def test_integer_products_are_exact(dtype, m, k, n):
    a, b = sample(dtype, (m, k)), sample(dtype, (k, n), seed=1)
    assert_same(compute(fx.matmul, a, b), a @ b)


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_either_matrix_may_be_transposed_and_is_not_conjugated(dtype):
    a, b = sample(dtype, (2, 3)), sample(dtype, (3, 4), seed=1)
    for ta, tb in itertools.product([False, True], repeat=2):
        got = compute(
            lambda x, y, ta=ta, tb=tb: fx.matmul(x, y, transpose_a=ta, transpose_b=tb),
            a.T if ta else a,
            b.T if tb else b,
        )
        assert_close(got, widened(a) @ widened(b), dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_long_16_bit_product_does_not_stall(dtype):
    ones = np.ones((1, 4096), dtype)
    assert compute(fx.matmul, ones, ones.T).item() == 4096


def test_matmul_knows_its_rank_whatever_it_is_given():
    assert inferred(fx.matmul, ["batch", "k"], [64, 10]) == "[batch, 10]"
    assert inferred(fx.matmul, None, None) == "[?, ?]"


@pytest.mark.parametrize(
    ("a", "b", "saying"),
    [
        ((2, 3), (4, 5), "a has 3 columns but b has 4 rows"),
        ((2, 3), (3,), "b must be a matrix, but has shape [3]"),
        ((5, 2, 3), (3, 4), "a must be a matrix"),
    ],
)
def test_matmul_takes_two_matrices_that_meet(a, b, saying):
    assert_refused(fx.matmul, np.ones(a), np.ones(b), saying=saying)
