"""Ops that SavedModels brought in, each against TensorFlow's own kernel."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import flowexec as fx

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype("float32")


def agree(op, inputs, tolerance=1e-5, **attrs):
    wanted = tf.nest.flatten(getattr(tf.raw_ops, op)(**inputs, **attrs))
    with fx.Graph() as g:
        node = g.create_node(f"fx.{op}", list(map(fx.constant, inputs.values())), attrs)
    for got, want in zip(fx.Session(g).run(list(node.outputs)), wanted, strict=True):
        assert (got.dtype, got.shape) == (want.numpy().dtype, want.numpy().shape)
        if got.dtype.kind in "iu":
            np.testing.assert_array_equal(got, want)
        else:
            wide = [np.asarray(x).astype("complex128") for x in (got, want)]
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)


SHAPE = np.int32([7, 53])
SEEDS = np.int32([3, -4]), np.int64([2**40, 9])
KEYED = {
    "key": np.uint64([2**63 + 5]),
    "counter": np.uint64([2**64 - 3, 7]),
    "alg": np.int32(3),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("op", ["RandomUniform", "RandomNormal", "TruncatedNormal"])
def test_seeded_floats(op, dtype):
    tolerance = 0 if op == "RandomUniform" else 1e-2 if "16" in dtype else 1e-5
    for seed in SEEDS:
        agree(f"Stateless{op}", {"shape": SHAPE, "seed": seed}, tolerance, dtype=dtype)
    agree(f"Stateless{op}V2", {"shape": SHAPE, **KEYED}, tolerance, dtype=dtype)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_seeded_ints(dtype):
    agree("StatelessRandomGetKeyCounter", {"seed": SEEDS[0].astype(dtype)})
    agree("StatelessRandomUniformFullInt", {"shape": SHAPE, "seed": SEEDS[1]}, dtype=dtype)
    agree("StatelessRandomUniformFullIntV2", {"shape": SHAPE, **KEYED}, dtype=f"u{dtype}")
    for low, high in (-3, 8), (np.iinfo(dtype).min, np.iinfo(dtype).max):
        bounds = {"minval": np.array(low, dtype), "maxval": np.array(high, dtype)}
        agree("StatelessRandomUniformInt", {"shape": SHAPE, "seed": SEEDS[0], **bounds})
        agree("StatelessRandomUniformIntV2", {"shape": SHAPE, **KEYED, **bounds})


@pytest.mark.parametrize("mode", ["CONSTANT", "NEAREST", "REFLECT", "WRAP"])
@pytest.mark.parametrize("interpolation", ["NEAREST", "BILINEAR"])
def test_projective_transforms(interpolation, mode):
    for count, size in itertools.product([1, 3], [(6, 5), (1, 4)]):
        inputs = {
            "images": floats(3, *size, 2),
            "transforms": floats(count, 8) * np.float32([2, 2, 6, 2, 2, 6, 0.01, 0.01]),
            "output_shape": np.int32([7, 9]),
            "fill_value": np.float32(2),
        }
        agree(
            "ImageProjectiveTransformV3", inputs, 1e-4, interpolation=interpolation, fill_mode=mode
        )


@pytest.mark.parametrize("adjoint", [False, True])
def test_linear_systems(adjoint):
    x = (floats(2, 3, 3) + 1j * floats(2, 3, 3) + 3 * np.eye(3)).astype("complex64")
    sides = floats(2, 3, 4).astype("complex64")
    agree("MatrixInverse", {"input": x}, adjoint=adjoint)
    agree("MatrixSolve", {"matrix": x, "rhs": sides}, adjoint=adjoint)
    for lower in False, True:
        agree("MatrixTriangularSolve", {"matrix": x[0], "rhs": sides}, lower=lower, adjoint=adjoint)


def test_cholesky():
    matrices = np.float32([[[4, 9], [1, 3]], [[1, 0], [2, 1]]])
    # Above the NaNs of a matrix that has no factor, TensorFlow leaves its memory unset.
    wanted = np.tril(tf.raw_ops.Cholesky(input=matrices))
    with fx.Graph() as g:
        got = fx.Session(g).run(g.create_node("fx.Cholesky", [matrices]).outputs[0])
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("op", ["Erfinv", "Lgamma", "Ndtri"])
def test_special_functions(op):
    agree(op, {"x": np.float64([0, 1, -1, 1e-9, 0.3, 0.999, -0.4, np.nan])}, 1e-9)


def test_scoring():
    logits = floats(4, 5)
    agree("SoftmaxCrossEntropyWithLogits", {"features": logits, "labels": abs(floats(1, 5))})
    labels = np.int32([0, 4, 2, 2])
    agree("SparseSoftmaxCrossEntropyWithLogits", {"features": logits, "labels": labels})
    inputs = {"inputs": floats(12, 4, 3), "sequence_length": np.int32([12, 0, 5, 9])}
    for merges, blank in itertools.product([False, True], [-1, 0]):
        agree("CTCGreedyDecoder", inputs, merge_repeated=merges, blank_index=blank)


def test_contrast_and_slice_updates():
    agree("AdjustContrastv2", {"images": floats(2, 4, 5, 3), "contrast_factor": np.float32(1.5)})
    bounds = {"begin": np.int32([1, 0]), "end": np.int32([2, 4]), "strides": np.int32([1, 2])}
    inputs = {"input": floats(3, 5), **bounds, "value": floats(2)}
    agree("TensorStridedSliceUpdate", inputs, shrink_axis_mask=1)
