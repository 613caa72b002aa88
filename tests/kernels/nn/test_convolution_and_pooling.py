"""Against loops over the output's pixels. Inputs are whole numbers, so that sums are exact."""

import functools
import itertools
import tracemalloc

import numpy as np
import pytest

import flowexec as fx
from flowexec.kernels.nn import convolution
from support.ops import (
    FLOATS,
    assert_close,
    assert_refused,
    assert_same,
    compute,
    inferred,
    raw,
    refused,
    sample,
)

PADDINGS = ["VALID", "SAME", [[1, 0], [0, 2]]]
TO_NCHW = 0, 3, 1, 2


def whole(shape, seed=0):
    return sample("int32", shape, seed).astype("float32")


def places(size, window, stride, dilation, padding):
    """For each place of a window, its cells that are inside, each with its position."""
    span = (window - 1) * dilation + 1
    if padding == "SAME":
        count = -(-size // stride)
        before = max((count - 1) * stride + span - size, 0) // 2
    else:
        before, after = (0, 0) if padding == "VALID" else padding
        count = (before + size + after - span) // stride + 1
    starts = range(-before, count * stride - before, stride)
    return [
        [(cell, at) for cell in range(window) if 0 <= (at := start + cell * dilation) < size]
        for start in starts
    ]


def by_pixel(x, window, strides, dilations, padding, channels, combine):
    paddings = [padding] * 2 if isinstance(padding, str) else padding
    rows, columns = map(places, x.shape[1:3], window, strides, dilations, paddings)
    result = np.zeros((len(x), len(rows), len(columns), channels))
    for h, w in np.ndindex(result.shape[1:3]):
        cells = itertools.product(rows[h], columns[w])
        result[:, h, w] = combine([((i, j), x[:, r, c]) for (i, r), (j, c) in cells])
    return result


def convolved(x, filters, strides=(1, 1), dilations=(1, 1), padding="VALID"):
    per_group, channels = filters.shape[2:]
    groups = x.shape[3] // per_group
    dense = np.zeros((*filters.shape[:2], x.shape[3], channels))
    for out in range(channels):
        first = out // (channels // groups) * per_group
        dense[:, :, first : first + per_group, out] = filters[..., out]

    def combine(cells):
        return sum(pixels @ dense[cell] for cell, pixels in cells)

    return by_pixel(x, filters.shape[:2], strides, dilations, padding, channels, combine)


def in_both_formats(build, x, *others):
    """The result in NHWC, which NCHW must agree with."""
    result = compute(build, x, *others)
    planar = compute(functools.partial(build, data_format="NCHW"), x.transpose(TO_NCHW), *others)
    assert_same(planar, result.transpose(TO_NCHW))
    return result


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize(
    ("strides", "dilations"), [((1, 1), (1, 1)), ((2, 3), (1, 1)), ((2, 1), (3, 2))]
)
@pytest.mark.parametrize("shape", [(2, 3, 6, 4), (1, 1, 6, 5), (2, 3, 2, 9), (3, 2, 1, 12)])
def test_conv2d_with_any_groups_equals_a_loop(shape, strides, dilations, padding):
    x, filters = whole((2, 7, 8, 6)), whole(shape, seed=1)
    build = functools.partial(fx.conv2d, strides=strides, padding=padding, dilations=dilations)
    want = convolved(x, filters, strides, dilations, padding)
    assert_same(in_both_formats(build, x, filters), want.astype("float32"))


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize(("channels", "multiplier"), [(3, 1), (3, 2), (1, 2)])
def test_depthwise_conv2d_equals_a_loop(channels, multiplier, stride, dilation, padding):
    x, filters = whole((2, 7, 8, channels)), whole((2, 3, channels, multiplier), seed=1)
    options = {"strides": stride, "padding": padding, "dilations": dilation}
    got = in_both_formats(functools.partial(fx.depthwise_conv2d, **options), x, filters)
    want = convolved(x, filters.reshape(2, 3, 1, -1), [stride] * 2, [dilation] * 2, padding)
    assert_same(got, want.astype("float32"))


@pytest.mark.parametrize("dtype", [*FLOATS, "int32"])
@pytest.mark.parametrize("shape", [(3, 2, 4, 5), (3, 2, 1, 4)])
def test_a_convolution_keeps_its_dtype_and_is_rounded_once(dtype, shape):
    x, filters = whole((1, 4, 5, 4)), whole(shape, seed=1)
    got = compute(fx.conv2d, x.astype(dtype), filters.astype(dtype))
    assert_same(got, convolved(x, filters).astype(dtype))


@pytest.mark.parametrize("scratch", [1, 100, 500, 2000])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 2, 6), (2, 3, 1, 4)])
def test_a_convolution_is_the_same_however_it_is_cut(monkeypatch, scratch, shape):
    monkeypatch.setattr(convolution, "_SCRATCH", scratch)
    x, filters = whole((3, 6, 9, 4)), whole(shape, seed=1)
    assert_same(compute(fx.conv2d, x, filters), convolved(x, filters).astype("float32"))


def test_a_convolution_does_not_copy_all_its_windows_at_once(session):
    x, data = fx.placeholder("float32"), np.ones((1, 1, 2**18, 1), "float32")
    function = session.compile(fx.conv2d(x, np.ones((1, 64, 1, 1))), [x])
    tracemalloc.start()
    result = function(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result == 64).all()
    assert peak < 8 * data.nbytes


@pytest.mark.parametrize(
    ("build", "shapes", "want"),
    [
        (fx.conv2d, [(0, 4, 5, 2), (2, 2, 2, 3)], (0, 4, 5, 3)),
        (fx.conv2d, [(1, 0, 5, 2), (2, 2, 2, 3)], (1, 0, 5, 3)),
        (fx.conv2d, [(1, 4, 5, 2), (2, 2, 2, 0)], (1, 4, 5, 0)),
        (fx.depthwise_conv2d, [(1, 4, 5, 0), (2, 2, 0, 3)], (1, 4, 5, 0)),
        (functools.partial(fx.max_pool, ksize=2), [(0, 4, 5, 2)], (0, 2, 3, 2)),
        (functools.partial(fx.avg_pool, ksize=2), [(1, 0, 5, 2)], (1, 0, 3, 2)),
    ],
)
def test_empty_images_give_empty_results(build, shapes, want):
    got = compute(functools.partial(build, padding="SAME"), *map(np.ones, shapes))
    assert_same(got, np.ones(want))


@pytest.mark.parametrize(
    ("window", "strides"), [((2, 3), (2, 3)), ((3, 4), (2, 1)), ((1, 1), (1, 3))]
)
@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize(("build", "reduce"), [(fx.max_pool, np.max), (fx.avg_pool, np.mean)])
def test_pooling_equals_a_loop_and_ignores_padding(build, reduce, padding, window, strides):
    x = whole((2, 7, 8, 3)) - 10
    want = by_pixel(
        x, window, strides, (1, 1), padding, 3, lambda cells: reduce([v for _, v in cells], 0)
    )
    got = in_both_formats(
        functools.partial(build, ksize=window, strides=strides, padding=padding), x
    )
    assert_close(got, want, "float32")


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int64"])
def test_max_pool_takes_explicit_padding_and_strides_by_its_window(dtype):
    x, want = (np.reshape(a, (1, 1, -1, 1)).astype(dtype) for a in ([-5, -4, -3, -9], [-5, -3, -9]))
    assert_same(compute(lambda t: fx.max_pool(t, [1, 2], padding=[[0, 0], [1, 1]]), x), want)


def test_max_pool_skips_nan_and_can_pool_channels():
    x = np.reshape([np.nan, 1, 3, 2], (1, 1, 1, 4))
    assert compute(lambda t: fx.max_pool(t, [1, 1, 1, 2]), x).tolist() == [[[[1, 3]]]]


def test_a_16_bit_mean_does_not_stall():
    got = compute(lambda t: fx.avg_pool(t, [600, 1]), np.ones((1, 600, 1, 2), "bfloat16"))
    assert_same(got, np.ones((1, 1, 1, 2), "bfloat16"))


@pytest.mark.parametrize(
    ("build", "want"),
    [
        (lambda x, f: fx.conv2d(x, f, 1, "SAME"), "[batch, 2*h, w, 8]"),
        (lambda x, f: fx.conv2d(x, f, 2, "SAME"), "[batch, h, (w+1)//2, 8]"),
        (lambda x, f: fx.conv2d(x, f, [2, 1]), "[batch, h-1, w-4, 8]"),
        (lambda x, f: fx.depthwise_conv2d(x, f, 1, [[1, 1], [2, 2]]), "[batch, 2*h, w, 32]"),
        (lambda x, f: fx.max_pool(x, [2, 1]), "[batch, h, w, 4]"),
    ],
)
def test_windows_keep_names(build, want):
    assert inferred(build, ["batch", "2*h", "w", 4], [3, 5, 4, 8]) == want


@pytest.mark.parametrize(
    ("build", "shapes", "saying"),
    [
        (fx.conv2d, [(4, 5, 2), (2, 2, 2, 3)], "the input must have 4 dimensions (NHWC)"),
        (fx.conv2d, [(1, 4, 5, 2), (2, 2, 3)], "the filter must have 4 dimensions"),
        (fx.conv2d, [(1, 4, 5, 3), (2, 2, 2, 3)], "3 channels, which is no multiple"),
        (fx.conv2d, [(1, 4, 5, 4), (2, 2, 2, 3)], "2 groups cannot share 3 output channels"),
        (fx.conv2d, [(1, 4, 5, 0), (2, 2, 0, 3)], "at least one channel"),
        (fx.conv2d, [(1, 4, 5, 2), (0, 2, 2, 3)], "the window is empty"),
        (fx.conv2d, [(1, 4, 5, 2), (5, 2, 2, 3)], "a window that spans 5 does not fit in 4"),
        (fx.depthwise_conv2d, [(1, 4, 5, 4), (2, 2, 2, 2)], "has 4 channels but the filter 2"),
        (lambda x: fx.max_pool(x, 5), [(1, 4, 5, 2)], "a window that spans 5 does not fit in 4"),
        (lambda x: fx.avg_pool(x, 2), [(1, 4, 5, 2, 2)], "the input must have 4 dimensions"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(build, shapes, saying):
    assert_refused(build, *map(np.ones, shapes), saying=saying)


@pytest.mark.parametrize(
    ("build", "saying"),
    [
        (lambda x: fx.conv2d(x, x, 0), "strides must be four positive numbers"),
        (lambda x: fx.conv2d(x, x, [1, 2, 3]), "give strides for height and width"),
        (lambda x: fx.conv2d(x, x, dilations=[2, 1, 1, 1]), "dilations must be 1 for N"),
        (lambda x: fx.conv2d(x, x, padding="same"), "same is not one of"),
        (lambda x: fx.conv2d_transpose(x, x, data_format="last"), "last is not one of"),
        (lambda x: fx.conv2d(x, x, padding=1), "padding is 'SAME', 'VALID' or"),
        (lambda x: fx.conv2d(x, x, padding=[[-1, 0], [0, 0]]), "none negative"),
        (lambda x: fx.conv2d(x, x, padding=[[1, 1]] * 4), "only H and W of NHWC can be padded"),
        (lambda x: fx.max_pool(x, 2, padding=[[2, 0], [0, 0]]), "must be less than the window"),
        (lambda x: fx.max_pool(x, [1, 1, 1, 2], 1), "the stride must be the window's size"),
        (lambda x: fx.avg_pool(x, [1, 1, 1, 2]), "ksize must be 1 for C"),
        (lambda x: fx.avg_pool(x, 2, padding=[[1, 1], [1, 1]]), "padding is 'SAME' or 'VALID'"),
        (
            raw("MaxPool", ksize=[1] * 4, strides=[1] * 4, padding="SAME", explicit_paddings=[0]),
            "SAME padding takes no explicit_paddings",
        ),
    ],
)
def test_bad_attrs_are_refused(build, saying):
    with refused(saying):
        inferred(build, None)


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize(("strides", "dilations"), [((1, 1), (1, 1)), ((2, 4), (2, 1))])
def test_conv2d_transpose_is_the_transpose_of_conv2d(strides, dilations, padding):
    filters, basis = whole((2, 3, 2, 3)), np.eye(5 * 6 * 2).reshape(-1, 5, 6, 2)
    matrix = convolved(basis, filters, strides, dilations, padding)
    y = whole((2, *matrix.shape[1:]), seed=1)
    want = np.tensordot(y, matrix, [(1, 2, 3)] * 2).reshape(2, 5, 6, 2)
    options = {"strides": strides, "padding": padding, "dilations": dilations}
    build = functools.partial(fx.conv2d_transpose, output_size=[5, 6], **options)
    assert_same(in_both_formats(build, y, filters), want.astype("float32"))


@pytest.mark.parametrize(
    ("padding", "want"),
    [("SAME", "[n, 2*h, 10, 8]"), ("VALID", "[n, 2*h+1, 12, 8]"), (PADDINGS[2], "[n, 2*h, 10, 8]")],
)
def test_conv2d_transpose_has_a_natural_size(padding, want):
    build = functools.partial(fx.conv2d_transpose, strides=2, padding=padding)
    assert inferred(build, ["n", "h", 5, 2], [3, 4, 8, 2]) == want


def test_conv2d_transpose_takes_plain_operands_and_an_empty_batch():
    x, filters = np.ones((0, 2, 2, 1), "float32"), [[[[1]], [[2]]]]
    assert_same(compute(lambda t: fx.conv2d_transpose(t, filters), x), np.ones((0, 2, 3, 1), "f4"))


@pytest.mark.parametrize(
    ("sizes", "saying"),
    [
        ([1, 5, 4, 3], "a convolution turns a size of 5 into 4, not 3"),
        ([1, 4, 4, 6], "do not match"),
        ([1, 4, 4], "input_sizes must hold 4 sizes or 2, not 3"),
    ],
)
def test_a_size_that_no_convolution_came_from_is_refused(sizes, saying):
    build = raw("Conv2DBackpropInput", strides=[1] * 4, padding="VALID")
    inputs = np.int32(sizes), np.ones((2, 2, 3, 2)), np.ones((1, 3, 3, 2))
    assert_refused(build, *inputs, saying=saying)


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize("per_group", [1, 2])
def test_conv3d_is_a_sum_of_conv2ds(per_group, padding):
    x, filters = whole((2, 6, 4, 5, 2)), whole((2, 3, 2, per_group, 4), seed=1)
    planes = [
        sum(convolved(x[:, at], filters[cell], (1, 2), (1, 1), padding) for cell, at in cells)
        for cells in places(6, 2, 2, 3, padding)
    ]
    want = np.stack(planes, 1).astype("float32")
    build = raw("Conv3D", strides=[1, 2, 1, 2, 1], dilations=[1, 3, 1, 1, 1], padding=padding)
    assert_same(compute(build, x, filters), want)
    attrs = {"strides": [1, 1, 2, 1, 2], "dilations": [1, 1, 3, 1, 1], "data_format": "NCDHW"}
    planar = compute(raw("Conv3D", padding=padding, **attrs), np.moveaxis(x, -1, 1), filters)
    assert_same(planar, np.moveaxis(want, -1, 1))


def test_conv3d_has_a_transpose():
    attrs = {"strides": [1, 2, 1, 3, 1], "padding": "SAME"}
    x, filters, y = whole((2, 5, 3, 4, 2)), whole((3, 2, 2, 2, 3), 1), whole((2, 3, 3, 2, 3), 2)
    spread = compute(raw("Conv3DBackpropInputV2", **attrs), x.shape, filters, y)
    assert np.vdot(spread, x) == np.vdot(y, compute(raw("Conv3D", **attrs), x, filters)) != 0


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize(("op", "reduce"), [("MaxPool3D", np.max), ("AvgPool3D", np.mean)])
def test_pooling_a_volume_equals_a_loop(op, reduce, padding):
    x = want = whole((2, 5, 4, 7, 2)) - 10
    ksize, strides = [1, 2, 3, 1, 1], [1, 2, 1, 3, 1]
    for axis in (1, 2, 3):
        spans = places(x.shape[axis], ksize[axis], strides[axis], 1, padding)
        want = np.stack([reduce(want.take([at for _, at in s], axis), axis) for s in spans], axis)
    assert_close(
        compute(raw(op, ksize=ksize, strides=strides, padding=padding), x), want, "float32"
    )


def test_max_pool_can_be_fed_its_window():
    x, build = whole((2, 5, 4, 2)), raw("MaxPoolV2", padding="SAME")
    ksize, strides = np.int32([[1, 3, 2, 1], [1, 2, 1, 1]])
    want = compute(lambda t: fx.max_pool(t, [3, 2], [2, 1], "SAME"), x)
    assert_same(compute(build, x, ksize, strides), want)
    assert_refused(build, x, ksize, strides * 2, saying="strides must be 1 for N")
