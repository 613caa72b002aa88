import colorsys

import numpy as np
import pytest

from support.ops import assert_close, assert_refused, assert_same, compute, inferred, raw, sample


def test_a_patch_lists_rows_then_columns_then_channels():
    x = sample("int16", (2, 5, 4, 3))
    build = raw(
        "ExtractImagePatches",
        ksizes=[1, 2, 3, 1],
        strides=[1, 2, 1, 1],
        rates=[1, 2, 1, 1],
        padding="SAME",
    )
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    want = np.zeros((2, 3, 4, 18), np.int16)
    for n, row, column in np.ndindex(2, 3, 4):
        want[n, row, column] = padded[n, 2 * row : 2 * row + 3 : 2, column : column + 3].ravel()
    assert_same(compute(build, x), want)
    assert inferred(build, ["batch", 5, "width", "c"]) == "[batch, 3, width, 6*c]"
    assert_refused(build, x[0], saying="the images must have 4 dimensions")


def pooling(output, **attrs):
    attrs = {"ksize": [1, 3, 3, 1], "strides": [1, 2, 2, 1], "padding": "SAME", **attrs}
    return lambda x: x.graph.create_node("MaxPoolWithArgmax", [x], attrs).outputs[output]


@pytest.mark.parametrize("with_batch", [False, True])
def test_pooling_finds_the_first_largest_cell_and_never_the_padding(with_batch):
    x = -abs(sample("int8", (2, 5, 4, 3)) // 3)
    positions, want = np.arange(x.size).reshape(x.shape), np.zeros((2, 3, 2, 3), np.int64)
    for n, row, column, c in np.ndindex(want.shape):
        window = n, slice(max(2 * row - 1, 0), 2 * row + 2), slice(2 * column, 2 * column + 3), c
        want[n, row, column, c] = positions[window].flat[x[window].argmax()]
    assert_same(compute(pooling(0), x), x.take(want))
    got = compute(pooling(1, include_batch_in_index=with_batch), x)
    assert_same(got, want if with_batch else want % x[0].size)


def test_pooling_passes_over_a_nan_unless_it_comes_first():
    x = np.float32([[np.nan, 1, 2], [1, np.nan, 2]]).reshape(2, 1, 3, 1)
    build = pooling(0, ksize=[1, 1, 3, 1], padding="VALID")
    assert_same(compute(build, x).ravel(), np.float32([np.nan, 2]))
    assert inferred(build, ["batch", 1, 7, "c"]) == "[batch, 1, 3, c]"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("op", "convert"), [("RGBToHSV", colorsys.rgb_to_hsv), ("HSVToRGB", colorsys.hsv_to_rgb)]
)
def test_colours_with_greys_and_ties(op, convert, dtype):
    pixels = np.array(list(np.ndindex(5, 5, 5))) / 4
    want = np.array([convert(*pixel) for pixel in pixels])
    assert_close(compute(raw(op), pixels.astype(dtype)), want, dtype)
    assert_close(compute(raw(op), pixels[38].astype(dtype)), want[38], dtype)
    assert inferred(raw(op), ["batch", None]) == "[batch, 3]"
    assert_refused(raw(op), pixels.T, saying="images must have 3 channels")
