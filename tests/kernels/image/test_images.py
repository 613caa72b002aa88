"""Resizing, cropping and the moves of blocks, against loops over pixels."""

import functools
import math

import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_refused, assert_same, compute, inferred, raw, refused, run, sample

PLACINGS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
# Every scale between these is exact in binary, with or without the corners.
SIZES = [(5, 2), (3, 2), (9, 2), (3, 1), (1, 4), (2, 2)]


def position(i, old, new, align_corners=False, half_pixel_centers=False):
    if align_corners and new > 1:
        return i * (old - 1) / (new - 1)
    return (i + 0.5) * old / new - 0.5 if half_pixel_centers else i * old / new


def linear(at, old, **placing):
    return [(cell, 1 - abs(at - cell)) for cell in (math.floor(at), math.floor(at) + 1)]


def nearest(at, old, align_corners=False, half_pixel_centers=False):
    return [(math.floor(at + 0.5 * (align_corners or half_pixel_centers)), 1)]


def cubic(at, old, align_corners=False, half_pixel_centers=False):
    a = -0.5 if half_pixel_centers else -0.75

    def weight(t):
        return np.polyval([a + 2, -a - 3, 0, 1] if t <= 1 else [a, -5 * a, 8 * a, -4 * a], t)

    cells = range(math.floor(at) - 1, math.floor(at) + 3)
    return [(i, weight(abs(at - i))) for i in cells if 0 <= i < old or not half_pixel_centers]


def resized(x, size, taps, placing):
    for axis, new in zip((1, 2), size, strict=True):
        old = x.shape[axis]
        matrix = np.zeros((new, old))
        for i in range(new):
            for cell, weight in taps(position(i, old, new, **placing), old, **placing):
                matrix[i, np.clip(cell, 0, old - 1)] += weight
        matrix /= matrix.sum(1, keepdims=True)
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


@pytest.mark.parametrize("placing", PLACINGS, ids=str)
@pytest.mark.parametrize(
    ("op", "taps", "dtype"),
    [
        ("ResizeBilinear", linear, "float32"),
        ("ResizeBicubic", cubic, "float32"),
        ("ResizeNearestNeighbor", nearest, "uint8"),
    ],
)
def test_a_resize_equals_a_loop(op, taps, dtype, placing):
    growing = [(3, 9), (2, 5)] if placing.get("align_corners") else [(3, 8), (5, 16)]
    for i, (height, new_height) in enumerate(sizes := SIZES + growing):
        width, new_width = sizes[i - 1]
        x, size = sample("uint8", (2, height, width, 3)), np.int32([new_height, new_width])
        got = compute(raw(op, **placing), x, size)
        assert got.dtype == dtype
        np.testing.assert_allclose(got, resized(x, size, taps, placing), atol=1e-5)


def test_resizing_by_area_averages_what_each_pixel_covers():
    x = sample("float32", (2, 7, 2, 3))
    want = x.repeat(3, 1).repeat(5, 2).reshape(2, 3, 7, 5, 2, 3).mean((2, 4))
    np.testing.assert_allclose(
        compute(lambda t: fx.resize_images(t, [3, 5], "area"), x), want, atol=1e-5
    )


def test_resize_centres_its_pixels_and_takes_a_size_in_any_form():
    x = np.reshape([0, 4], (1, 1, 2, 1)).astype("int32")
    want = np.float32([0, 1, 3, 4]).reshape(1, 1, 4, 1)
    assert_same(compute(fx.resize_images, x, np.int64([1, 4])), want)
    assert_same(compute(lambda t: fx.resize_images(t, np.uint8([1, 4])), x), want)
    assert_same(compute(lambda t: fx.resize_images(t, [1, 4], "nearest"), x), x.repeat(2, 2))


def test_resize_keeps_names():
    def doubled(x):
        return fx.resize_images(x, fx.shape(x, dtype="int64")[1:3] * 2)

    assert inferred(doubled, ["batch", "h", 5, 3]) == "[batch, 2*h, 10, 3]"


@pytest.mark.parametrize(
    ("shape", "size", "saying"),
    [
        ((2, 2, 1), [2, 2], "the images must have 4 dimensions"),
        ((1, 0, 2, 1), [2, 2], "the images have no pixels"),
        ((1, 2, 2, 1), [2, 2, 2], "size must hold a height and a width"),
        ((1, 2, 2, 1), [2, 0], "size must be positive"),
    ],
)
def test_a_bad_resize_is_refused(shape, size, saying):
    assert_refused(fx.resize_images, np.ones(shape), np.int32(size), saying=saying)


def test_resizing_has_one_method_and_one_placing(graph):
    x, size = fx.placeholder("float32"), fx.constant(np.int32([2, 2]))
    with refused("method is one of"):
        fx.resize_images(x, size, "lanczos")
    with refused("cannot both be set"):
        raw("ResizeBilinear", align_corners=True, half_pixel_centers=True)(x, size)


@pytest.mark.parametrize(
    ("build", "what"),
    [
        (lambda n: fx.one_hot([0], n), "depth"),
        (lambda n: fx.random_categorical([[0.0]], n), "num_samples"),
        (lambda n: fx.resize_images(np.ones((1, 1, 1, 1)), [n, 1]), "size"),
    ],
)
def test_a_size_that_int32_cannot_hold_does_not_wrap_around(session, build, what):
    count = fx.placeholder("int64", [])
    output = build(count)
    assert session.run(output, {count: 3}).size == 3
    for wraps_to_three in (2**32 + 3, 3 - 2**32):
        with refused(f"{what} must fit int32"):
            session.run(output, {count: wraps_to_three})


@pytest.mark.parametrize("size", [(3, 5), (1, 2)])
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_crops_equal_a_loop(method, size):
    images, owners = sample("uint8", (2, 6, 4, 2)), np.int32([1, 0, 1])
    boxes = np.float32([[0, 0, 1, 1], [0.75, 0.5, 0.125, 0.25], [-0.5, 0.5, 1, 1.5]])
    want = np.full((3, *size, 2), -1.0)
    for box, i, j in np.ndindex(3, *size):
        down, across = (
            (np.linspace(*edges, count)[step] if count > 1 else edges.mean()) * last
            for edges, count, step, last in zip(
                boxes[box].reshape(2, 2).T, size, (i, j), (5, 3), strict=True
            )
        )
        if 0 <= down <= 5 and 0 <= across <= 3:
            taps = linear if method == "bilinear" else nearest
            rows, columns = (taps(at, None, align_corners=True) for at in (down, across))
            cells = [(r, c, u * v) for r, u in rows for c, v in columns if u * v]
            want[box, i, j] = sum(images[owners[box], r, c] * float(w) for r, c, w in cells)
    build = raw("CropAndResize", method=method, extrapolation_value=-1)
    assert_same(compute(build, images, boxes, owners, np.int32(size)), want.astype("float32"))
    assert compute(build, images, boxes[:0], owners[:0], np.int32(size)).shape == (0, *size, 2)


@pytest.mark.parametrize(
    ("box", "owner", "saying"),
    [([0, 0, 1, np.nan], 0, "NaN or infinite"), ([0, 0, 1, 1], 1, "index 1 is out of range")],
)
def test_a_bad_box_is_refused(graph, box, owner, saying):
    inputs = np.ones((1, 2, 2, 1)), np.float32([box]), np.int32([owner]), np.int32([2, 2])
    with refused(saying):
        run(raw("CropAndResize")(*map(fx.constant, inputs)))


@pytest.mark.parametrize("dtype", ["float32", "object"])
@pytest.mark.parametrize(
    ("shape", "block", "margins"),
    [
        ((2, 5), [3], [[1, 0]]),
        ((2, 3, 4, 2), [2, 3], [[0, 1], [1, 1]]),
        ((1, 2, 0, 3), [1, 2], [[0, 0], [0, 0]]),
    ],
)
def test_each_cell_of_a_block_becomes_a_batch_and_returns(shape, block, margins, dtype):
    x = sample(dtype, shape)
    widths = [[0, 0], *margins, *[[0, 0]] * (x.ndim - len(block) - 1)]
    whole = np.pad(x, widths, constant_values="" if dtype == "object" else 0).astype(dtype)
    parts = [whole[:, *map(slice, at, whole.shape[1:], block)] for at in np.ndindex(*block)]
    assert_same(compute(raw("SpaceToBatchND"), x, block, margins), np.concatenate(parts))
    assert_same(compute(raw("BatchToSpaceND"), np.concatenate(parts), block, margins), x)


def test_the_older_ops_take_square_blocks():
    x, margins = sample("int32", (2, 3, 4, 2)), [[1, 0], [1, 1]]
    batched = compute(raw("SpaceToBatch", block_size=2), x, margins)
    assert_same(batched, compute(raw("SpaceToBatchND"), x, [2, 2], margins))
    assert_same(compute(raw("BatchToSpace", block_size=2), batched, margins), x)


@pytest.mark.parametrize(("data_format", "order"), [("NHWC", (0, 1, 2, 3)), ("NCHW", (0, 3, 1, 2))])
def test_each_cell_of_a_block_becomes_channels_and_returns(data_format, order):
    x, op = (
        sample("int32", (2, 3, 6, 2)),
        functools.partial(raw, block_size=3, data_format=data_format),
    )
    deep = np.concatenate([x[:, i::3, j::3] for i, j in np.ndindex(3, 3)], -1).transpose(order)
    assert_same(compute(op("SpaceToDepth"), x.transpose(order)), deep)
    assert_same(compute(op("DepthToSpace"), deep), x.transpose(order))


def with_blocks(op, margins):
    return lambda x: raw(op)(x, fx.constant([2]), fx.constant([margins]))


@pytest.mark.parametrize(
    ("build", "want"),
    [
        (with_blocks("SpaceToBatchND", [1, 1]), "[4*n, h+1, w, 8]"),
        (with_blocks("BatchToSpaceND", [1, 2]), "[n, 4*h-3, w, 8]"),
        (raw("SpaceToDepth", block_size=2), "[2*n, h, w//2, 32]"),
        (raw("DepthToSpace", block_size=2), "[2*n, 4*h, 2*w, 2]"),
    ],
)
def test_blocks_keep_names(build, want):
    assert inferred(build, ["2*n", "2*h", "w", 8]) == want


@pytest.mark.parametrize(
    ("op", "block", "margins", "saying"),
    [
        ("SpaceToBatchND", [2], [[0, 0]], "a padded dimension is 3, which is no multiple of 2"),
        ("SpaceToBatchND", [0], [[0, 0]], "the block's sizes must be positive"),
        ("SpaceToBatchND", [2], [[-1, 0]], "a padding or a crop cannot be negative"),
        ("SpaceToBatchND", [1], [[0, 0, 0]], "paddings must have shape [1, 2]"),
        ("SpaceToBatchND", [1, 1], [[0, 0], [0, 0]], "a batch axis and 2 more"),
        ("BatchToSpaceND", [3], [[0, 0]], "the batch is 2, which is no multiple of 3"),
        ("BatchToSpaceND", [2], [[4, 3]], "a cropped dimension cannot be negative"),
    ],
)
def test_a_bad_block_is_refused(op, block, margins, saying):
    assert_refused(raw(op), np.ones((2, 3)), block, margins, saying=saying)
