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
    raw,
    refused,
    run,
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


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [-1, 0])
def test_log_softmax_is_the_logarithm_of_softmax(dtype, axis):
    x = sample(dtype, (2, 3, 4))
    want = widened(x) - np.log(np.exp(widened(x)).sum(axis, keepdims=True))
    assert_close(compute(lambda t: fx.log_softmax(t, axis), x), want, dtype)


def test_log_softmax_is_finite_where_softmax_underflows():
    assert_same(compute(fx.log_softmax, [1e4, 0, -np.inf]), [0, -1e4, -np.inf])
    assert_same(compute(fx.log_softmax, np.ones((3, 0))), np.ones((3, 0)))
    assert_refused(fx.log_softmax, 1.0, saying="at least one dimension")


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


@pytest.mark.parametrize(
    ("left", "right", "op"),
    [
        ((2, 3), (3, 4), "MatMul"),
        ((3,), (3,), "Squeeze"),
        ((3,), (3, 4), "Squeeze"),
        ((2, 3), (3,), "Squeeze"),
        ((3,), (5, 3, 4), "Squeeze"),
        ((5, 2, 3), (3,), "Squeeze"),
        ((5, 2, 3), (3, 4), "BatchMatMulV2"),
        ((2, 3), (5, 3, 4), "BatchMatMulV2"),
        ((6, 1, 2, 3), (5, 3, 4), "BatchMatMulV2"),
        ((0, 2, 3), (3, 4), "BatchMatMulV2"),
        ((5, 2, 0), (0, 4), "BatchMatMulV2"),
    ],
)
def test_matmul_takes_vectors_and_batches_as_numpy_does(left, right, op):
    a, b = sample("int32", left), sample("int32", right, seed=1)
    assert_same(compute(fx.matmul, a, b), a @ b)
    assert_same(compute(lambda x: x @ b, a), a @ b)
    with fx.Graph():
        product = fx.matmul(a, b, name="product")
    assert (product.node.op, product.node.name) == (op, "product")


def test_a_plain_vector_takes_the_dtype_of_the_tensor():
    a = np.float64([[1, 2], [3, 4]])
    assert_same(compute(lambda x: x @ [0.1, 1], a), a @ [0.1, 1])
    assert_same(compute(lambda x: range(2) @ x, a), a[1])
    with fx.Graph():
        assert_same(run(fx.matmul([1, 2], [0.5, 1.0])), np.float32(2.5))


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
@pytest.mark.parametrize(("ta", "tb"), [(False, True), (True, False), (True, True)])
def test_batches_are_conjugated_by_the_raw_op_but_not_by_the_builder(dtype, ta, tb):
    a, b = sample(dtype, (5, 2, 3)), sample(dtype, (1, 3, 4), seed=1)
    x, y, want = a.mT if ta else a, b.mT if tb else b, widened(a) @ widened(b)
    got = compute(lambda x, y: fx.matmul(x, y, transpose_a=ta, transpose_b=tb), x, y)
    assert_close(got, want, dtype)
    if dtype in COMPLEX:
        x, y = x.conj() if ta else x, y.conj() if tb else y
    assert_close(compute(raw("BatchMatMulV2", adj_x=ta, adj_y=tb), x, y), want, dtype)


def test_products_keep_names():
    assert inferred(fx.matmul, ["batch", "k"], [64, 10]) == "[batch, 10]"
    assert inferred(fx.matmul, ["batch", 1, "seq", 8], [4, 8, "n"]) == "[batch, 4, seq, n]"
    assert inferred(fx.matmul, ["batch", "seq", 8], [8]) == "[batch, seq]"
    assert inferred(fx.matmul, None, [8, 2]) == "[...]"
    assert inferred(raw("MatMul"), None, None) == "[?, ?]"


@pytest.mark.parametrize(
    ("op", "a", "b", "saying"),
    [
        ("MatMul", (2, 3), (4, 5), "a has 3 columns but b has 4 rows"),
        ("MatMul", (2, 3), (3,), "b must be a matrix, but has shape [3]"),
        ("MatMul", (5, 2, 3), (3, 4), "a must be a matrix"),
        ("BatchMatMulV2", (6, 2, 3), (4, 5), "x has 3 columns but y has 4 rows"),
        ("BatchMatMulV2", (2, 3), (3,), "y must hold matrices, but has shape [3]"),
        ("BatchMatMulV2", (5, 2, 3), (6, 3, 4), "do not broadcast: 5 against 6"),
    ],
)
def test_a_product_takes_matrices_that_meet(op, a, b, saying):
    assert_refused(raw(op), np.ones(a), np.ones(b), saying=saying)


def test_a_product_that_is_refused_adds_nothing(graph):
    x = fx.placeholder("float32", [3])
    before = str(graph.summary())
    with refused("a scalar has no matrix product"):
        x @ 2.0
    with refused("a has 3 columns but b has 2 rows"):
        x @ [1, 2]
    assert str(graph.summary()) == before
