import numpy as np
import pytest

import flowexec as fx
from support.ops import DTYPES, assert_refused, assert_same, compute, inferred, refused, run, sample

ASYNC_IDENTITY_DTYPES = [
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *("uint8", "int8", "int16", "uint32", "int32", "int64"),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 1, 3)])
def test_any_tensor_passes_through_and_reports_its_shape(dtype, shape):
    x = sample(dtype, shape)
    assert_same(compute(fx.identity, x), x)
    assert_same(compute(fx.shape, x), np.int32(shape))
    assert_same(compute(fx.rank, x), np.int32(x.ndim))
    assert_same(compute(fx.size, x), np.int32(x.size))


@pytest.mark.parametrize("query", [fx.shape, fx.size])
def test_a_size_beyond_int32_is_refused_unless_int64_is_asked_for(query):
    huge = np.broadcast_to(np.int8(0), [2**31])
    with fx.Graph():
        x = fx.placeholder("int8", ["n"])
        assert run(query(x, dtype="int64"), {x: huge}).item() == 2**31
        with refused("does not fit int32; ask for int64"):
            run(query(x), {x: huge})
        with refused("int16 is not one of {int32, int64}"):
            query(x, dtype="int16")


def test_a_constant_is_copied_in():
    value = np.zeros(2)
    with fx.Graph():
        constant = fx.constant(value)
    value[0] = 1
    assert_same(run(constant), np.zeros(2))


def test_a_raw_constant_must_have_the_dtype_it_declares():
    with refused("value is int8, but dtype is int32"):
        fx.Graph().create_node("Const", [], {"value": np.int8(1), "dtype": "int32"})


def test_a_placeholder_must_be_fed():
    with fx.Graph(), refused("'x", fx.OpError):
        run(fx.placeholder("string", ["n"], name="x"))


def test_no_op_gives_none():
    with fx.Graph():
        assert run(fx.no_op()) is None


@pytest.mark.parametrize("dtype", ASYNC_IDENTITY_DTYPES)
def test_async_identity_passes_its_dtypes_on(dtype):
    for x in (sample(dtype, shape) for shape in [(), (0,), (2, 3)]):
        assert_same(compute(fx.async_identity, x), x)
    assert inferred(fx.async_identity, ["n", None, 3], dtype=dtype) == "[n, ?, 3]"


@pytest.mark.parametrize("dtype", sorted(set(DTYPES) - set(ASYNC_IDENTITY_DTYPES)))
def test_async_identity_refuses_the_other_dtypes(dtype):
    with refused(f"(op TestAsyncIdentity): input 'in' breaks attr 'T': {dtype} is not one of"):
        inferred(fx.async_identity, [2], dtype=dtype)


@pytest.mark.parametrize(
    ("known", "ensured", "want"),
    [
        (None, ["hits", 64], "[hits, 64]"),
        (["n", 64], [None, None], "[n, 64]"),
        (["n", 64], ["hits", "width"], "[hits, 64]"),
        (["n"], None, "[n]"),
    ],
)
def test_ensure_shape_names_or_pins_dimensions(known, ensured, want):
    assert inferred(lambda x: fx.ensure_shape(x, ensured), known) == want


@pytest.mark.parametrize("shape", [[2, 4], [None], []])
def test_ensure_shape_refuses_another_shape(shape):
    assert_refused(lambda x: fx.ensure_shape(x, shape), np.ones((2, 3)), saying="do not match")


def test_ensure_shape_holds_a_name_to_one_size_in_a_step():
    with fx.Graph():
        x, y = fx.placeholder("int32", ["n"]), fx.placeholder("int32")
        checked = fx.ensure_shape(y, ["n"])
    assert run(checked, {x: [1, 2], y: [3, 4]}).tolist() == [3, 4]
    with refused("n is 1 elsewhere in this step"):
        run(checked, {x: [1], y: [3, 4]})
