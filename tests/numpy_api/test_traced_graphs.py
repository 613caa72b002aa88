"""Traced NumPy code beside the rest: operators, sizes, fusion, batches and files."""

import operator

import ml_dtypes
import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_same, refused, run, sample
from support.processes import run_python

ROWS = sample("float32", (5, 8))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def unit_length(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-9)


def gated(x):
    return np.clip(np.where(x > 0, np.tanh(np.power(x, 2)), 0), -0.5, 0.5)


def ranked(x):
    order = np.argsort(np.log2(np.abs(x)), axis=1)
    return np.maximum.accumulate(np.take_along_axis(x, order, 1), 1) + np.sort(x)


def binned(x):
    return np.searchsorted([-1.0, 0.0, 1.0], x) + x.argmax(1, keepdims=True)


def spread(x):
    return np.repeat(np.pad(x, [(0, 0), (1, 1)], "wrap"), 2, 1).std(1, ddof=1, keepdims=True)


@pytest.mark.parametrize(
    "left", [np.float64(2), np.array(2.0), np.full(3, 2.0), np.ma.array([2.0] * 3)], ids=repr
)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_an_array_left_of_an_operator_takes_the_tensors_dtype(graph, left, name):
    op, values = getattr(operator, name), np.float32([1, 2, 4])
    assert_same(run(op(left, fx.constant(values))), op(np.float32(2), values))


def test_only_an_array_first_and_a_tensor_second_follow_the_operators_rules(graph):
    a, t = np.ones(2), fx.constant([0.1, 0.1])
    assert {x.dtype for x in (np.add(a, t), np.matmul(a, t), *divmod(a, t))} == {t.dtype}
    promoted = np.add(t, a), np.maximum(a, t), np.dot(a, t), np.add([1.0], t)
    assert {x.dtype for x in (*promoted, np.add(a, t, dtype=float))} == {a.dtype}
    tenth = fx.constant(0.1, "float64")
    assert run([np.floor_divide(np.array(1.0), tenth), np.floor_divide(1.0, tenth)]) == [10, 9]
    with refused("float64 values cannot become int32"):
        np.less(a, fx.constant(1))


def test_a_tensor_reports_its_shape_as_an_array_does(graph):
    x = fx.placeholder("complex64", [2, "n"])
    assert (len(x), x.ndim, np.ndim(x), np.size(x, 0)) == (2, 2, 2, 2)
    assert (np.shape(x), x.size, np.size(x)) == (x.shape, x.shape.size, x.shape.size)
    assert (np.result_type(x, np.float64), np.iscomplexobj(x)) == (np.complex128, True)
    assert graph.nodes == (x.node,)


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: x.reshape(-1, 4), "[batch*seq, 4]"),
        (lambda x: np.repeat(x, 3, 1), "[batch, 3*seq, 4]"),
        (lambda x: np.pad(x, [(0, 0), (1, 2), (0, 0)], "reflect"), "[batch, seq+3, 4]"),
        (lambda x: np.take_along_axis(x, x.argsort(1), 1), "[batch, seq, 4]"),
        (lambda x: np.triu(np.einsum("bid,bjd->bij", x, x)), "[batch, seq, seq]"),
        (lambda x: np.median(x, (1, 2), keepdims=True), "[batch, 1, 1]"),
        (lambda x: np.repeat(x, fx.shape(x)[:1], 2), "[batch, seq, 4*batch]"),
        (lambda x: np.concatenate(np.array_split(x, 3, 1), 1), "[batch, seq, 4]"),
        (lambda x: np.diff(x, 2, 1), "[batch, max(seq-2, 0), 4]"),
        (lambda x: np.diagonal(x, x.shape[1] - x.shape[0]), "[4, min(batch, seq)]"),
        (lambda x: np.full_like(np.roll(x, 1), 2, int), "[batch, seq, 4]"),
    ],
)
def test_named_sizes_are_kept(graph, fn, shape):
    assert str(fn(fx.placeholder("float32", ["batch", "seq", 4])).shape) == shape


def test_sizes_may_be_tensors(graph):
    x = fx.placeholder("int32", [None, 2])
    n, a = fx.shape(x)[0], np.int32([[1, 2], [3, 4], [5, 6]])

    def code(x, n):
        return [
            x.reshape(2, n),
            np.tile(x, (n, 1)),
            np.repeat(x, n, 1),
            np.roll(x, n, 1),
            np.roll(x, np.stack([n, 1]), (1, 0)),
            np.diag(x[0], n - 4),
            np.triu(x, n - 3),
            np.pad(x, [(n, 0), (0, 1)]),
            *np.split(x, [n - 1]),
        ]

    for got, want in zip(run(code(x, n), {x: a}), code(a, 3), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("fn", [softmax, gated, layer_norm, lambda x: np.matmul(x, ROWS.T)])
def test_an_unknown_rank_serves_where_no_rule_needs_it(graph, fn):
    x = fx.placeholder("float32")
    np.testing.assert_allclose(run(fn(x), {x: ROWS[0]}), fn(ROWS[0]), 1e-5)


@pytest.mark.parametrize("fn", [softmax, layer_norm, unit_length, gated])
def test_common_float_code_is_one_fused_loop(graph, session, fn):
    x = fx.placeholder("float32", ["batch", "n"])
    f = session.compile(fn(x), [x])
    assert f.explain().count("a fused loop") == 1
    assert not {"Cast", "fx.Ufunc", "Assert"} & {node.op for node in graph.nodes}
    np.testing.assert_allclose(f(ROWS), fn(ROWS), 1e-5, 1e-6)


@pytest.mark.parametrize("shape", [["batch", 8], [None, None]])
@pytest.mark.parametrize("fn", [softmax, layer_norm, ranked, binned, spread])
def test_code_that_treats_rows_apart_can_be_batched(graph, session, fn, shape):
    x = fx.placeholder("float32", shape)
    y = fx.batched(fn, [x], max_wait=0)
    np.testing.assert_allclose(session.run(y, {x: ROWS}), fn(ROWS), 1e-5, 1e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.sort(x, 0),
        lambda x: np.argsort(x, -2),
        lambda x: x - x.max(0),
        lambda x: np.maximum.accumulate(x),
        lambda x: np.searchsorted(x[:, 0], x),
        np.triu,
    ],
)
def test_code_that_mixes_rows_cannot(graph, fn):
    with refused("cannot be in fx.batched"):
        fx.batched(fn, [fx.placeholder("float32", ["batch", 8])])


def test_a_traced_graph_is_saved_and_loaded(tmp_path):
    with fx.Graph() as graph:
        x = fx.placeholder("float32", ["batch", "n"], name="x")
        y = fx.identity(softmax(ranked(x)), name="y")
    graph.save(tmp_path / "graph.pb")
    loaded = fx.load(tmp_path / "graph.pb")
    assert_same(run(loaded.tensor("y"), {"x": ROWS}), run(y, {x: ROWS}))


def test_a_tensor_of_the_outer_graph_is_traced_into_a_body(graph):
    x = fx.constant([4.0, 1.0])
    assert run(fx.cond(x.any(), lambda: np.sqrt(np.sort(x)), x.copy)).tolist() == [1, 2]


def test_bfloat16_keeps_its_dtype_and_sorts_nan_last(graph):
    a = np.array([3, np.nan, 1, 2], ml_dtypes.bfloat16)
    x = fx.constant(a.astype("float32")).astype("bfloat16")
    assert_same(run(np.sort(x)), a[[2, 3, 0, 1]])
    assert_same(run(np.log2(np.square(x))), np.log2(np.square(a)))
    assert_same(run(x[2:].mean()), a[2:].mean())


def test_the_rules_load_at_the_first_numpy_call():
    program = """
import sys, numpy as np, flowexec as fx
with fx.Graph():
    x = np.ones(2) * fx.placeholder("float32", [2])
print("flowexec.numpy_api" in sys.modules, np.exp(x).dtype, "flowexec.numpy_api" in sys.modules)
"""
    assert run_python(program).split() == ["False", "float32", "True"]
