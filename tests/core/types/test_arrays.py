import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowexec as fx
from flowexec.core.types import arrays
from flowexec.core.types.dtypes import as_dtype
from flowexec.core.types.ownership import read_only
from support.ops import DTYPES, NUMBERS, assert_same, refused, sample


def convert(value, dtype, dims=None):
    return arrays.convert(value, as_dtype(dtype), dims)


def test_an_array_of_the_right_dtype_is_not_copied():
    value = sample("float32", (3, 4))[:, ::2]
    assert convert(value, "float32") is value


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_form_of_a_value_gives_the_same_array(dtype):
    want = sample(dtype, (2, 3))
    forms = [want.tolist(), tuple(want), np.asfortranarray(want), want[::-1].copy()[::-1]]
    if dtype not in ("bfloat16", "object"):
        forms += [want.astype(want.dtype.newbyteorder()), np.ma.array(want), want.astype(object)]
    for form in forms:
        assert_same(convert(form, dtype), want)


@pytest.mark.parametrize("value", [range(3), array.array("h", [0, 1, 2]), memoryview(b"\0\1\2")])
def test_array_likes_convert(value):
    assert_same(convert(value, "int32"), np.int32([0, 1, 2]))


def test_bytes_are_uint8_alone_and_as_rows():
    assert_same(convert(b"\1\xff\0", "uint8"), np.uint8([1, 255, 0]))
    assert_same(convert([b"\1\0", bytearray(b"\3\4")], "uint8"), np.uint8([[1, 0], [3, 4]]))
    assert_same(convert(b"", "uint8"), np.uint8([]))


@pytest.mark.parametrize(
    ("value", "dtype", "saying"),
    [
        (1.0, "int32", "float64 values cannot become int32"),
        ([1, 2.5], "int64", "cannot become int64"),
        (np.float32([1]), "bool", "cannot become bool"),
        (1j, "float64", "complex128 values cannot become float64"),
        (256, "uint8", "256 does not fit uint8"),
        ([3, -1], "uint64", "-1 does not fit uint64"),
        ([2**63, 1], "int64", f"{2**63} does not fit int64"),
        (2**70, "uint64", "does not fit uint64"),
        (2, "bool", "2 does not fit bool"),
        (2**24 + 1, "float32", "16777217 does not fit float32 exactly"),
        (np.int64(2**53 + 1), "float64", "does not fit float64 exactly"),
        (257, "bfloat16", "257 does not fit bfloat16 exactly"),
        (10**400, "float64", "too large for float64"),
        ([1.0, 1e39], "float32", "1e+39 does not fit float32"),
        (7e4, "float16", "does not fit float16"),
        ("12", "int32", "expected int32 values, got '12'"),
        (b"12", "int32", "expected int32 values"),
        ([1.0, None], "float32", "expected float32 values"),
        (np.timedelta64(1, "s"), "int64", "expected int64 values"),
        ([[1], [2, 3]], "int32", "is not an array"),
        ([b"a", b"bc"], "uint8", "is not an array"),
        ([np.zeros((2, 2)), np.zeros((2, 3))], "object", "is not an array"),
        (np.ma.array([1, 2], mask=[0, 1]), "int64", ".filled()"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_conversion_that_would_change_the_value_is_refused(value, dtype, saying):
    with refused(saying):
        convert(value, dtype)


def test_floats_may_round_and_special_values_survive():
    values = [0.1, np.inf, -np.inf, np.nan, 1e-30]
    assert_same(convert(values, "float16"), np.float16([0.1, np.inf, -np.inf, np.nan, 0]))


def test_integers_beyond_int64_stay_exact():
    assert convert([2**64 - 1, 1], "uint64").tolist() == [2**64 - 1, 1]
    assert convert(2**70, "float32") == 2.0**70


@given(st.lists(st.integers(-(2**65), 2**65), min_size=1, max_size=3), st.sampled_from(NUMBERS))
def test_integers_are_kept_exactly_or_refused(values, dtype):
    try:
        converted = convert(values, dtype)
    except fx.InvalidArgumentError:
        assert not all(0 <= value <= 127 for value in values)
    else:
        assert converted.tolist() == values


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_empty_list_fits_any_dtype_and_takes_the_known_dimensions(dtype):
    assert_same(convert([], dtype, fx.Shape(["n", 64]).dims), np.empty((0, 64), dtype))


@pytest.mark.parametrize("document", ["a\0", b"b\0", {"k": 1}, [1, [2]], [], None, bytearray(b"c")])
def test_a_document_is_kept_unchanged_below_the_expected_rank(document):
    assert convert(document, "object", ()).item() is document
    assert [item is document for item in convert([document] * 2, "object", (2,))] == [True] * 2


def test_rows_of_objects_must_be_even():
    with refused("rows differ in length: [1, 2]"):
        convert([["a"], ["b", "c"]], "object", (None, None))


def test_objects_of_too_low_a_rank_keep_their_own_shape():
    assert convert([np.array(1), np.array(2)], "object", (None, None)).shape == (2,)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, "int32"),
        ([[1.5, 2]], "float32"),
        (True, "bool"),
        (1j, "complex128"),
        (2**40, "int64"),
        ([2**63 + 1, 1], "uint64"),
        ([1e300, 1], "float64"),
        (np.float64(1), "float64"),
        ([np.int8(1)], "int8"),
        (np.array([1, 2], ">i2"), "int16"),
        (["a", "b\0"], "object"),
        (np.array(["a", "bc"]), "object"),
        ([], "float32"),
    ],
)
def test_a_constant_takes_a_dtype_that_holds_it(value, dtype):
    constant = arrays.constant_array(value)
    assert constant.dtype == dtype
    assert constant.tolist() == (value.tolist() if hasattr(value, "tolist") else value)


def test_a_constant_of_integers_that_no_dtype_holds_is_refused():
    with refused("-1 does not fit uint64"):
        arrays.constant_array([2**63 + 1, -1])


def test_a_constant_is_a_copy_that_cannot_be_made_writable():
    value = np.zeros(2)
    constant = arrays.constant_array(value)
    value[0] = 1
    assert constant.tolist() == [0, 0]
    with pytest.raises(ValueError, match="WRITEABLE"):
        constant.setflags(write=True)


def test_a_read_only_view_leaves_the_original_writable():
    value = np.zeros(2)
    view = read_only(value)
    assert (view.flags.writeable, value.flags.writeable, view.base is value) == (False, True, True)
