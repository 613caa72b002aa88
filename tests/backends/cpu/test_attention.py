"""Attention as one launch, against `optimize=False` and against its three stages apart."""

import tracemalloc

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import threads
from flowexec.backends.cpu.records import Loop
from flowexec.backends.cpu.tape import CpuTape
from support.twins import assert_agree, assert_same_bits

ROW_LOOPS = [
    lambda scores, mask: fx.softmax(scores),
    lambda scores, mask: fx.softmax(scores / 3 + mask),
    lambda scores, mask: fx.softmax(fx.where(mask < 0, -1e9, scores * 0.25)),
    lambda scores, mask: (y := fx.exp(fx.tanh(scores))) / fx.sum(y, -1, keepdims=True),
]


def attention(queries, keys, values, mask, weigh=ROW_LOOPS[1]):
    return weigh(fx.matmul(queries, keys, transpose_b=True), mask) @ values


def operands(rng, batch, rows, length, depth, dtype="float32"):
    shapes = (rows, depth), (length, depth), (length, depth + 1)
    arrays = [rng.standard_normal((*batch, *shape)).astype(dtype) for shape in shapes]
    mask_shape = (*batch[:1], *[1] * (len(batch) - 1), rng.choice([1, rows]), length)
    return [*arrays, np.where(rng.random(mask_shape) < 0.3, -1e4, 0).astype(dtype)]


def compiled(build, arrays):
    """Equal sizes get the same name, so it is known that the mask does not widen the scores."""
    with fx.Graph() as graph:
        shapes = [[size if size == 1 else f"n{size}" for size in x.shape] for x in arrays]
        inputs = [fx.placeholder("float32", shape) for shape in shapes]
        return fx.Session(graph).compile(build(*inputs), inputs)


@pytest.mark.parametrize("seed", range(48))
def test_random_attention(fallbacks, seed):
    rng, weigh = np.random.default_rng(seed), ROW_LOOPS[seed % 4]
    batch = rng.integers(1, 4, rng.integers(1, 4))
    sizes = rng.choice([1, 3, 13, 50, 170]), rng.choice([8, 31, 64, 200]), rng.choice([1, 15, 32])
    arrays = operands(rng, batch, *sizes, ["float32", "float64"][seed % 5 == 0])
    assert_agree(lambda *xs: attention(*xs, weigh) + 1, *arrays, known=seed % 3, tolerance=2e-3)
    assert not fallbacks


@pytest.mark.parametrize("count", [1, 2, 5])
def test_it_has_the_bits_of_its_stages_on_any_number_of_threads(monkeypatch, count):
    arrays = operands(np.random.default_rng(0), [2, 3], 157, 90, 24)
    arrays[0][0, 0, 0, 0], arrays[3][1] = np.nan, -np.inf

    def apart(queries, keys, values, mask):
        scores = fx.matmul(queries, keys, transpose_b=True)
        return [ROW_LOOPS[1](scores, mask) @ values, scores]

    stages = compiled(apart, arrays)
    monkeypatch.setattr(threads, "THREADS", count)
    joined = compiled(attention, arrays)
    assert "attention: " in joined.explain()
    assert "attention: " not in stages.explain()
    assert_same_bits(joined(*arrays), stages(*arrays)[0])


def test_each_thread_has_scratch_even_if_the_softmax_alone_would_take_one(monkeypatch):
    def noting(tape, spec, record, tasks, time, arrays):
        if spec == "attention":
            header, *words = record
            loop = Loop(*words[header.starts[0] :][: len(Loop._fields)])
            [scratch] = [x for x in arrays if x.address == loop.scratch]
            seats.append((scratch.shape[0], threads.helpers_for(time) + 1))
        launch(tape, spec, record, tasks, time, arrays)

    seats, launch = [], CpuTape.launch
    monkeypatch.setattr(CpuTape, "launch", noting)
    monkeypatch.setattr(threads, "THREADS", 2)
    arrays = [x / 8 for x in operands(np.random.default_rng(0), [2], 48, 32, 1024)]
    assert_agree(attention, *arrays, tolerance=1e-4)
    assert seats == [(2, 2)]


def test_heads_that_are_views_of_one_projection(fallbacks):
    def heads(x):
        queries, keys, values = (fx.transpose(x[:, :, i], [0, 2, 1, 3]) for i in range(3))
        return fx.transpose(attention(queries, keys, values, 0), [0, 2, 1, 3]) * 2

    for known in (True, False):
        data = np.random.default_rng(0).standard_normal((2, 70, 3, 4, 32), np.float32)
        assert_agree(lambda x: heads(x + 1), data, known=known, tolerance=1e-4)
    assert not fallbacks


@pytest.mark.parametrize(
    "after",
    [
        lambda weights, x: weights @ weights,
        lambda weights, x: x @ weights,
        lambda weights, x: weights @ x + weights,
        lambda weights, x: fx.matmul(weights, x, transpose_a=True),
        lambda weights, x: weights @ fx.stack([x, x]),
        lambda weights, x: weights @ x[:1],
        lambda weights, x: weights @ x + x[:, :1],
        lambda weights, x: fx.reshape(fx.transpose(weights @ x, [1, 0, 2]), [64, -1]) + 1,
    ],
)
@pytest.mark.parametrize("known", [True, False])
def test_weights_that_are_used_in_other_ways(after, known):
    data = np.random.default_rng(0).standard_normal((3, 64, 64), np.float32) / 3
    assert_agree(lambda x: after(fx.softmax(x @ x), x), data, known=known, tolerance=1e-4)


def test_a_mask_that_repeats_the_scores():
    queries, keys, values, _ = operands(np.random.default_rng(0), [1], 1, 40, 8)
    mask = np.random.default_rng(1).standard_normal((3, 50, 40), np.float32)
    for known in (True, False):
        assert_agree(attention, queries, keys, values, mask, known=known, tolerance=1e-4)


def test_the_scores_are_never_all_stored():
    arrays = operands(np.random.default_rng(0), [4], 1000, 1000, 8)
    function = compiled(attention, arrays)
    tracemalloc.start()
    try:
        function(*arrays)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1000 * 1000 * 4 + threads.THREADS * 2**18
