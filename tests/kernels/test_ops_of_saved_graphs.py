"""Older names for ops, and ops that have no builder."""

import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    assert_close,
    assert_refused,
    assert_same,
    compute,
    inferred,
    raw,
    refused,
    run,
    sample,
)

X = sample("int32", (2, 3, 4))
ROWS, COLUMNS = np.indices((3, 4))


@pytest.mark.parametrize(
    ("build", "inputs", "want"),
    [
        (raw("Gather"), [X, [[1], [0]]], X[[[1], [0]],]),
        (raw("Concat"), [np.int32(-1), X, X + 1], np.concatenate([X, X + 1], -1)),
        (raw("TopK", k=2), [X], np.sort(X)[..., :-3:-1]),
        (raw("BiasAddV1"), [X, X[0, 0]], X + X[0, 0]),
        (raw("Reverse"), [X, [True, False, True]], X[::-1, :, ::-1]),
        (raw("Roll"), [X, [1, -6, 4], [1, -1, 1]], X[:, [1, 2, 0]][..., [2, 3, 0, 1]]),
        (raw("Roll"), [X, 1, 0], X[::-1]),
        (raw("Snapshot"), [X], X),
        (raw("PreventGradient"), [X], X),
        (raw("BatchMatMul", adj_y=True), [X, X], X @ X.mT),
        (
            raw("BatchMatMulV3", adj_x=True, Tout="int32"),
            [np.int8(X * 9), np.uint8(abs(X[0]) * 20)],
            X.mT @ abs(X[0]) * 180,
        ),
        (raw("InvertPermutation"), [[2, 0, 1]], [1, 2, 0]),
        (raw("BroadcastArgs"), [[2, 1, 0], [3, 1]], [2, 3, 0]),
        (raw("L2Loss"), [np.ones(600, "bfloat16")], np.array(300, "bfloat16")),
        (raw("LinSpace"), [1.0, -1.0, 5], [1, 0.5, 0, -0.5, -1]),
        (raw("LinSpace"), [1.0, -1.0, 1], [1.0]),
        (raw("MatrixBandPart"), [X, -1, 0], np.tril(X)),
        (raw("MatrixBandPart"), [X, 0, -1], np.triu(X)),
        (raw("MatrixBandPart"), [X, 1, 2], X * ((ROWS - COLUMNS <= 1) & (COLUMNS - ROWS <= 2))),
        (fx.cumprod, [np.int8([[1, 2], [3, 4]])], np.int8([1, 2, 6, 24])),
        (lambda x: fx.cumprod(x, 0, exclusive=True, reverse=True), [[2, 3, 4]], [12, 4, 1]),
    ],
)
def test_an_op_equals_numpy(build, inputs, want):
    assert_same(compute(build, *inputs), want)


@pytest.mark.parametrize(
    ("build", "inputs", "saying"),
    [
        (raw("Gather"), [1.0, 0], "params must have at least one axis"),
        (raw("TopK", k=5), [X], "k is 5, but the last dimension is only 4"),
        (raw("Reverse"), [X, [True]], "dims has 1 entries, but x has rank 3"),
        (raw("BatchMatMul", adj_y=True), [X, X[:1]], "shapes [2] and [1] do not match"),
        (raw("BroadcastArgs"), [[2], [3]], "do not broadcast"),
        (raw("LinSpace"), [0.0, 1.0, 0], "num must be positive"),
        (raw("MatrixBandPart"), [[1], 0, 0], "the input must hold matrices"),
        (raw("ReverseSequence", seq_dim=1), [X, [1]], "there are 2 sequences, but 1 lengths"),
        (raw("ReverseSequence", seq_dim=0), [X, [1, 1]], "name one axis twice"),
        (raw("Roll"), [X, [1], [0, 1]], "shift must have shape [2], not [1]"),
        (raw("Roll"), [X, 1, 3], "axis 3 is out of range for rank 3"),
        (raw("LRN"), [np.float32(X)], "the input must have 4 dimensions"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(build, inputs, saying):
    assert_refused(build, *inputs, saying=saying)


@pytest.mark.parametrize(
    ("build", "inputs", "saying"),
    [
        (raw("Gather"), [X, 2], "index 2 is out of range"),
        (raw("InvertPermutation"), [[0, 2, 2]], "no permutation: it lacks 1"),
        (raw("InvertPermutation"), [[0, -1]], "no permutation: it lacks 1"),
        (raw("MatrixBandPart"), [X, 4, 0], "too wide"),
        (raw("ReverseSequence", seq_dim=1), [X, [1, 4]], "a length must be from 0 to 3, not 4"),
        (raw("BatchMatMulV3", Tout="int32"), [np.eye(2), np.eye(2)], "cannot hold every float64"),
    ],
)
def test_values_that_do_not_fit_are_refused(build, inputs, saying):
    with refused(saying):
        compute(build, *inputs)


def test_each_sequence_is_reversed_up_to_its_length():
    lengths, want = np.int64([0, 2, 3, 1]), X.copy()
    for batch, length in enumerate(lengths):
        want[:, :length, batch] = X[:, :length, batch][:, ::-1]
    assert_same(compute(raw("ReverseSequence", seq_dim=1, batch_dim=2), X, lengths), want)


@pytest.mark.parametrize(
    ("build", "want"),
    [
        (lambda x: fx.zeros(raw("Gather")(fx.shape(x), fx.constant([2, 0]))), "[4, n]"),
        (
            lambda x: fx.zeros(raw("Concat")(fx.constant(np.int32(0)), *[fx.shape(x)[:1]] * 2)),
            "[n, n]",
        ),
        (lambda x: fx.zeros(raw("BroadcastArgs")(fx.shape(x), fx.shape(x[0, :, :1]))), "[n, m, 4]"),
        (lambda x: fx.transpose(x, raw("InvertPermutation")(fx.constant([2, 0, 1]))), "[m, 4, n]"),
        (lambda x: raw("BatchMatMul", adj_y=True)(x, fx.placeholder("float32")), "[n, m, ?]"),
    ],
)
def test_names_are_followed(build, want):
    assert inferred(build, ["n", "m", 4]) == want


@pytest.mark.parametrize(
    ("op", "dtype"), [("FusedBatchNorm", "float32"), ("FusedBatchNormV2", "float16")]
)
def test_an_older_batch_norm_trains_with_no_running_statistics(graph, op, dtype):
    x, (scale, offset) = sample(dtype, (2, 3, 2, 4)), sample("float32", (2, 4), seed=1)
    inputs = map(fx.constant, [x, scale, offset, scale[:0], scale[:0]])
    y, mean, variance, _, _ = run(list(graph.create_node(op, list(inputs)).outputs))
    rows = x.reshape(-1, 4).astype("float64")
    assert_close(y, (x - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-4) * scale + offset, dtype)
    assert_close(mean, rows.mean(0), "float32")
    assert_close(variance, rows.var(0, ddof=1), "float32")


@pytest.mark.parametrize("scales", [False, True])
def test_the_oldest_batch_norm_scales_only_if_asked(scales):
    x, (mean, variance, offset, scale) = (
        sample("float64", (1, 2, 2, 3)),
        abs(sample("float64", (4, 3))),
    )
    attrs = {"variance_epsilon": 0.5, "scale_after_normalization": scales}
    got = compute(
        raw("BatchNormWithGlobalNormalization", **attrs), x, mean, variance, offset, scale
    )
    assert_close(got, (x - mean) / np.sqrt(variance + 0.5) * scale**scales + offset, "float64")


@pytest.mark.parametrize("radius", [0, 2, 10**9])
def test_each_channel_is_normalised_by_its_neighbours(radius):
    x = sample("float32", (1, 2, 2, 6))
    near = abs(np.subtract.outer(range(6), range(6))) <= radius
    got = compute(raw("LRN", depth_radius=radius, bias=2, alpha=0.5, beta=0.75), x)
    assert_close(got, x / (2 + 0.5 * np.float64(x) ** 2 @ near) ** 0.75, "float32")
