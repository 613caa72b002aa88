"""Dtypes, attributes and empty inputs that ONNX's specs allow and its node tests leave out."""

import numpy as np
import pytest

import flowexec as fx
from support.onnx_models import Fed, agrees, floats, integers, loaded, one_node


def result_of(op, *inputs, **attrs):
    model, feeds = one_node(op, *inputs, **attrs)
    with loaded(model) as function:
        return function(**feeds)["y0"]


def grams(mode, columns, weights):
    """A TfIdfVectorizer of the n-grams [1], [2], [1, 2] and [2, 0]."""
    return one_node(
        "TfIdfVectorizer",
        Fed(integers(3, 2, 7)),
        mode=mode,
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=1,
        ngram_counts=[0, 2],
        pool_int64s=[1, 2, 1, 2, 2, 0],
        ngram_indexes=columns,
        weights=weights,
    )


@pytest.mark.parametrize("mode", ["IDF", "TFIDF"])
@pytest.mark.parametrize("columns", [[3, 0, 2, 1], [5, 0, 2, 1]], ids=str)
def test_a_weight_belongs_to_its_n_gram_and_not_to_a_column(mode, columns):
    agrees(*grams(mode, columns, [1.0, 2.0, 3.0, 4.0]))


def test_weights_that_do_not_fit_the_n_grams_are_refused():
    with pytest.raises(fx.InvalidArgumentError, match="1 weights for 4 n-grams"):
        loaded(grams("TFIDF", [0, 1, 2, 3], [2.0])[0])
    with pytest.raises(fx.UnimplementedError, match="share a column"):
        loaded(grams("TFIDF", [0, 0, 1, 2], [1.0, 2.0, 3.0, 4.0])[0])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_wide_integers_are_resized_exactly(dtype):
    x, scales = np.array([[0, 4]], dtype) + 2**30 + 1, np.float32([1, 2])
    y = result_of("Resize", Fed(x), None, scales, mode="linear")
    np.testing.assert_array_equal(y, np.array([[0, 1, 3, 4]], dtype) + 2**30 + 1, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_a_cubic_resize_that_overshoots_the_largest_integer_saturates(dtype):
    top = np.iinfo(dtype).max
    x = np.array([[0, 0, top, top]], dtype)
    y = result_of("Resize", Fed(x), None, np.float32([1, 2]), mode="cubic")
    assert y[0, 5] >= top - 2**11


def test_wide_integers_are_sampled_exactly():
    x, corners = np.int32([[[[2**30 + 1, 2**30 + 3]]]]), np.float32([[[[1, 0], [-1, 0]]]])
    y = result_of("GridSample", Fed(x), corners, mode="nearest", align_corners=1)
    np.testing.assert_array_equal(y, x[..., ::-1], strict=True)


@pytest.mark.parametrize("dtypes", [("int64", "int64"), ("int32", "int32"), ("int32", "int64")])
def test_a_negative_power_of_an_integer_is_truncated(dtypes):
    x = np.array([[2], [1], [-1], [-3]], dtypes[0])
    agrees(*one_node("Pow", Fed(x), Fed(np.array([-3, -2, -1, 0, 3], dtypes[1]), ())))


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
@pytest.mark.parametrize("bias", [0.0, 0.5])
def test_shrink_keeps_the_fractions_of_its_attributes(dtype, bias):
    x = np.arange(0 if dtype == "uint8" else -4, 5).astype(dtype)
    agrees(*one_node("Shrink", Fed(x), bias=bias, lambd=1.5))


@pytest.mark.parametrize(("dtype", "mean"), [("float16", 0), ("float32", 1000), ("float64", 0)])
def test_mean_variance_normalization_takes_any_float_and_a_large_mean(dtype, mean):
    x = (floats(2, 3, 4, 5) + mean).astype(dtype)
    wide, axes = x.astype("float64"), (0, 2, 3)
    expected = (wide - wide.mean(axes, keepdims=True)) / wide.std(axes, keepdims=True)
    model, feeds = one_node("MeanVarianceNormalization", Fed(x))
    agrees(model, feeds, expected=[expected.astype(dtype)], tolerance=2e-3)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("x", [floats(2, 0), np.float32([[-np.inf] * 3, [1, 2, 2]])], ids=np.size)
def test_hardmax_takes_an_empty_axis_and_picks_the_first_maximum(x, opset):
    agrees(*one_node("Hardmax", Fed(x, (0, 1)), opset=opset))


def test_only_an_empty_string_counts_as_zero():
    assert result_of("NonZero", Fed(np.array(["a", "", "0"], object))).tolist() == [[0, 2]]


def test_a_string_with_a_fraction_is_cast_to_bool():
    agrees(*one_node("Cast", Fed(np.array(["1.5", "0.0", "-3"], object)), to=9))


@pytest.mark.parametrize(
    ("reduction", "combine"),
    [
        ("add", np.logical_or),
        ("max", np.logical_or),
        ("mul", np.logical_and),
        ("min", np.logical_and),
    ],
)
def test_bools_are_scattered_with_any_reduction(reduction, combine):
    x, updates = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    for op, indices in ("ScatterElements", np.arange(4)), ("ScatterND", np.arange(4)[:, None]):
        y = result_of(op, Fed(x), indices, updates, reduction=reduction)
        np.testing.assert_array_equal(y, combine(x, updates), strict=True)


@pytest.mark.parametrize("shapes", [[(4,), (4,)], [(3, 4), (4,)], [(4,), (2, 4, 3)]], ids=str)
def test_a_quantised_product_drops_the_axis_of_a_vector(shapes):
    a, b = (integers(255, *shape, dtype="uint8") for shape in shapes)
    small, large, zero = np.float32([0.1]), np.float32([3]), np.uint8([128])
    agrees(*one_node("QLinearMatMul", Fed(a, ()), small, zero, b, small, zero, large, zero))


def test_each_row_keeps_its_own_scale_in_a_quantised_product_with_a_vector():
    a, b, one, zero = np.uint8([[1, 2], [3, 4]]), np.uint8([1, 1]), np.float32(1), np.uint8(0)
    by_row = np.float32([1, 10]), np.uint8([0, 0])
    assert result_of("QLinearMatMul", Fed(a, ()), *by_row, b, one, zero, one, zero).tolist() == [
        3,
        70,
    ]
