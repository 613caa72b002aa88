"""Ops that only SavedModels use. `with_tensorflow` compares them with TensorFlow's kernels too."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import flowexec as fx

IMAGE = np.float32([[1, 2, 3], [4, 5, 6]]).reshape(1, 2, 3, 1)


def run(op, *inputs, **attrs):
    with fx.Graph() as g:
        node = g.create_node(f"fx.{op}", list(map(fx.constant, inputs)), attrs)
    results = fx.Session(g).run(list(node.outputs))
    return results[0] if len(results) == 1 else results


def test_the_generator_gives_the_published_answers_of_philox():
    def block(word):
        key, counter = np.uint64([word]), np.uint64([word, word])
        return run("StatelessRandomUniformFullIntV2", [4], key, counter, 1, dtype="uint32").tolist()

    assert block(0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert block(2**64 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("op", "distribution"),
    [
        ("StatelessRandomUniform", scipy.stats.uniform),
        ("StatelessRandomNormal", scipy.stats.norm),
        ("StatelessTruncatedNormal", scipy.stats.truncnorm(-2, 2)),
    ],
)
def test_a_seed_fixes_numbers_of_the_right_distribution(op, distribution, dtype):
    drawn = run(op, [3001], [1, 2], dtype=dtype)
    assert scipy.stats.kstest(drawn, distribution.cdf).pvalue > 0.01
    keyed = run(f"{op}V2", [3001], *run("StatelessRandomGetKeyCounterAlg", [1, 2]), dtype=dtype)
    assert np.array_equal(drawn, keyed)
    assert not np.array_equal(drawn, run(op, [3001], [1, 3], dtype=dtype))


def test_seeded_ints_stay_in_their_range():
    assert set(run("StatelessRandomUniformInt", [99], [1, 2], -1, 2).tolist()) == {-1, 0, 1}
    with pytest.raises(fx.InvalidArgumentError, match="minval must be below maxval"):
        run("StatelessRandomUniformInt", [1], [1, 2], 2, 2)
    with pytest.raises(fx.UnimplementedError, match="only Philox"):
        run("StatelessRandomUniformV2", [1], np.uint64([0]), np.uint64([0, 0]), 2)


@pytest.mark.parametrize(
    ("mode", "interpolation", "shift", "first_row"),
    [
        ("CONSTANT", "BILINEAR", 0.5, [1.5, 2.5, 6]),
        ("CONSTANT", "NEAREST", -1, [9, 1, 2]),
        ("NEAREST", "NEAREST", 2, [3, 3, 3]),
        ("REFLECT", "BILINEAR", -2, [2, 1, 1]),
        ("WRAP", "NEAREST", 1, [2, 3, 1]),
    ],
)
def test_a_shifted_image_is_filled_as_its_mode_says(mode, interpolation, shift, first_row):
    inputs = IMAGE, np.float32([[1, 0, shift, 0, 1, 0, 0, 0]]), [2, 3], 9.0
    result = run("ImageProjectiveTransformV3", *inputs, interpolation=interpolation, fill_mode=mode)
    assert result[0, 0, :, 0].tolist() == first_row


def test_contrast_and_slice_updates():
    assert np.array_equal(run("AdjustContrastv2", IMAGE, 2.0), 2 * IMAGE - 3.5)
    assert run("TensorStridedSliceUpdate", [1, 2, 3], [0], [3], [2], 0).tolist() == [0, 2, 0]
    with pytest.raises(fx.InvalidArgumentError, match=r"shape \[3\] cannot fill .* \[2\]"):
        run("TensorStridedSliceUpdate", [1, 2, 3], [0], [3], [2], [0, 0, 0])


def test_linear_systems():
    x, sides = np.float64([[4, 1], [2, 3]]), np.float64([[1], [2]])
    assert np.allclose(run("MatrixInverse", x) @ x, np.eye(2))
    assert np.allclose(x.T @ run("MatrixSolve", x, sides, adjoint=True), sides)
    assert np.allclose(np.tril(x) @ run("MatrixTriangularSolve", x, sides), sides)
    factor, failed = run("Cholesky", np.stack([x, -x]))
    assert np.allclose(factor @ factor.T, [[4, 2], [2, 3]])
    assert np.isnan(failed[0, 0])
    with pytest.raises(fx.InvalidArgumentError, match="not invertible"):
        run("MatrixInverse", np.zeros((2, 2)))


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("Erfinv", scipy.special.erfinv),
        ("Lgamma", scipy.special.gammaln),
        ("Ndtri", scipy.special.ndtri),
    ],
)
def test_special_functions_agree_with_scipy(op, reference):
    x = np.float64([0, 1, -1, 1e-9, 2e-4, 0.3, 0.999, -0.4, 7, np.nan])
    np.testing.assert_allclose(run(op, x), reference(x), rtol=1e-10)


def test_cross_entropy_with_either_kind_of_label():
    logits = np.float32([[1, 2, -np.inf], [0, 0, 0]])
    loss, _ = run("SparseSoftmaxCrossEntropyWithLogits", logits, [1, 2])
    assert np.allclose(loss, [np.log1p(np.exp(-1)), np.log(3)])
    loss, gradient = run("SoftmaxCrossEntropyWithLogits", logits[1:], np.float32([[0, 0, 1]]))
    assert np.allclose([*loss, *gradient[0]], [np.log(3), 1 / 3, 1 / 3, -2 / 3])


def test_greedy_decoding_merges_repeats_and_drops_blanks():
    logits = np.eye(3, dtype="float32")[[[0, 1], [0, 2], [2, 0], [0, 0]]]
    indices, values, shape, scores = run("CTCGreedyDecoder", logits, [4, 2], merge_repeated=True)
    assert (indices.tolist(), values.tolist()) == ([[0, 0], [0, 1], [1, 0]], [0, 0, 1])
    assert (shape.tolist(), scores.tolist()) == ([2, 2], [[-4], [-2]])
