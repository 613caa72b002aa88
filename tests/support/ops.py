"""Shorthands for testing ops, shapes and refusals."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import flowexec as fx

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTEGERS = SIGNED + UNSIGNED
FLOATS = ["bfloat16", "float16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
REALS = INTEGERS + FLOATS
NUMBERS = REALS + COMPLEX
DTYPES = [*NUMBERS, "bool", "object"]

_op_numbers = itertools.count()


def unique_op_name():
    """The registry outlives a test, so each op that a test defines takes a name of its own."""
    return f"ThrowawayOp{next(_op_numbers)}"


def define(inputs=(), outputs=(), attrs=(), **options):
    return fx.register_op(unique_op_name(), inputs=inputs, outputs=outputs, attrs=attrs, **options)


def refused(text, error=fx.InvalidArgumentError):
    return pytest.raises(error, match=re.escape(text))


def sample(dtype, shape, seed=0):
    """Small values that vary, negative ones among them where the dtype has such."""
    rng = np.random.default_rng(seed)
    if dtype == "object":
        return np.array(rng.choice(["ant", "bee", "", "żuk"], shape), dtype=object)
    if dtype in [*INTEGERS, "bool"]:
        low, high = (-9, 10) if dtype in SIGNED else (0, 2 if dtype == "bool" else 10)
        return np.asarray(rng.integers(low, high, shape)).astype(dtype)
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype in COMPLEX else 0)
    return np.asarray(values).astype(dtype)


def run(fetches, feeds=None):
    first = fetches[0] if isinstance(fetches, list | tuple) else fetches
    with fx.Session(first.graph, optimize=False) as session:
        return session.run(fetches, feeds)


def compute(build, *arrays):
    """`build` applied to `arrays`, which must give one answer however much is known of them."""
    arrays = [np.asarray(array) for array in arrays]
    with fx.Graph():
        folded = build(*map(fx.constant, arrays))
    with fx.Session(folded.graph) as session:
        result = session.run(folded)
    assert (folded.dtype, folded.shape) == (result.dtype, result.shape)
    with fx.Graph():
        inputs = [fx.placeholder(array.dtype, [None] * array.ndim) for array in arrays]
        feeds = {x: array.copy(order="F") for x, array in zip(inputs, arrays, strict=True)}
        assert_same(run(build(*inputs), feeds), result)
    return result


def assert_refused(build, *arrays, saying):
    """`build` is refused at build if its inputs are known, and in the run if they are not."""
    arrays = [np.asarray(array) for array in arrays]
    with fx.Graph(), refused(saying) as caught:
        build(*map(fx.constant, arrays))
    assert caught.value.phase == "build"
    with fx.Graph():
        feeds = {fx.placeholder(array.dtype, None): array for array in arrays}
        output = build(*feeds)
    with refused(saying) as caught:
        run(output, feeds)
    assert caught.value.phase == "compute"


def inferred(build, *shapes, dtype="float32"):
    """The static shape, as text, that `build` gives to placeholders of `shapes`."""
    with fx.Graph():
        return str(build(*[fx.placeholder(dtype, shape) for shape in shapes]).shape)


def raw(op, **attrs):
    """A builder that adds exactly one node of `op`."""
    return lambda *inputs: inputs[0].graph.create_node(op, inputs, attrs).outputs[0]


def assert_same(got, want):
    want = np.asarray(want)
    assert type(got) is np.ndarray
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.name == "bfloat16":  # NumPy's testing does not recognise its NaN.
        got, want = got.astype("float32"), want.astype("float32")
    np.testing.assert_array_equal(got, want)


def assert_close(got, want, dtype):
    """`got` has `dtype`, and is within a few of that dtype's ulps of `want`, which is wider."""
    assert (got.dtype, got.shape) == (dtype, np.shape(want))
    tolerance = 4 * float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(widened(got), want, rtol=tolerance, atol=tolerance)


def widened(array):
    return array.astype("complex128" if array.dtype.kind == "c" else "float64")


def outputs(op, *arrays, **attrs):
    with fx.Graph() as graph:
        return run(list(graph.create_node(op, list(map(fx.constant, arrays)), attrs).outputs))
