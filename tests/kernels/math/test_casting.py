import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    NUMBERS,
    assert_refused,
    assert_same,
    compute,
    inferred,
    raw,
    refused,
    run,
    sample,
)


@pytest.mark.parametrize("source", [*NUMBERS, "bool"])
def test_every_cast_keeps_values_that_both_dtypes_hold(source):
    values = np.array([[0, 1, 1], [1, 0, 1]] if source == "bool" else [[0, 1, 2], [7, 64, 127]])
    for target in [*NUMBERS, "bool"]:
        got = compute(lambda x, target=target: fx.cast(x, target), values.astype(source))
        assert_same(got, values.astype(target))


@pytest.mark.parametrize(
    ("x", "want"),
    [
        (np.float32([-1.9, 1.9]), np.int32([-1, 1])),
        (np.int32([256, -1]), np.uint8([0, 255])),
        (np.float64([np.nan, -0.0, 0.1]), np.array([True, False, True])),
        (np.float64(1e300), np.float32(np.inf)),
        (np.complex64([2 + 3j]), np.float32([2])),
        (np.complex64([1j, 1]), np.array([False, True])),
        (np.empty((0, 2)), np.empty((0, 2), "int8")),
    ],
)
def test_a_lossy_cast_gives_a_stated_value(x, want):
    assert_same(compute(lambda t: fx.cast(t, want.dtype), x), want)


@pytest.mark.parametrize(
    ("source", "target", "want"),
    [
        ("float32", "bfloat16", 2 - 2**-7),
        ("float32", "float16", 2 - 2**-10),
        ("complex64", "float16", 2 - 2**-10),
        ("float64", "float32", 2 - 2**-23),
        ("complex128", "complex64", 2 - 2**-23),
        ("float64", "bfloat16", 2),
    ],
)
def test_truncate_drops_bits_where_tensorflow_does(source, target, want):
    just_under_two = np.nextafter(2, 0, dtype=np.finfo(source).dtype)
    x = np.array([just_under_two, np.nan], source)
    got = compute(raw("Cast", DstT=target, Truncate=True), x)
    assert_same(got, np.array([want, np.nan]).astype(target))


def test_python_floats_are_cast_with_all_their_digits():
    with fx.Graph():
        assert run(fx.cast([0.1, 1e-50], "float64")).tolist() == [0.1, 1e-50]
        assert run(fx.cast(2.0**24 + 1, "int32")) == 2**24 + 1


@pytest.mark.parametrize(("source", "target"), [("object", "int32"), ("float32", "string")])
def test_objects_do_not_cast(source, target):
    with refused("do that in an op of your own"):
        inferred(lambda x: fx.cast(x, target), [], dtype=source)


@pytest.mark.parametrize("source", NUMBERS)
def test_bitcast_keeps_the_bytes_and_adds_or_consumes_a_last_dimension(source):
    for target in NUMBERS:
        have, want = np.dtype(source).itemsize, np.dtype(target).itemsize
        x = sample(source, (2, 3, want // have) if want > have else (2, 3))
        with fx.Graph() as g:
            fed = fx.placeholder(source, x.shape)
            y = fx.bitcast(fed, target)
        with fx.Session(g) as session:
            got = session.run(y, {fed: np.asfortranarray(x)})
        assert y.shape == got.shape == ((2, 3, have // want) if have > want else (2, 3))
        assert (got.dtype, got.tobytes()) == (target, x.tobytes())


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_empty_tensors_survive_a_round_trip_through_bytes(shape):
    x = sample("float32", shape)
    assert_same(compute(lambda t: fx.bitcast(fx.bitcast(t, "uint8"), "float32"), x), x)


@pytest.mark.parametrize("shape", [(), (8,), (4, 2), (0,)])
def test_widening_needs_a_last_dimension_of_the_ratio(shape):
    x = np.zeros(shape, "uint8")
    assert_refused(lambda t: fx.bitcast(t, "int32"), x, saying="the last dimension must be 4")


@pytest.mark.parametrize(
    ("source", "target"), [("bool", "uint8"), ("uint8", "bool"), ("object", "int64")]
)
def test_only_numbers_bitcast(source, target):
    with refused("is not one of"):
        inferred(lambda x: fx.bitcast(x, target), [2], dtype=source)
