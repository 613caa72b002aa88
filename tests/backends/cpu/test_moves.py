"""Compiled resizing, mirroring and gathering, in either layout, against `optimize=False`."""

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu.tape import CpuTape
from support.ops import raw
from support.twins import assert_agree, whole_numbers

COORDINATES = "asymmetric half_pixel pytorch_half_pixel tf_half_pixel_for_nn align_corners"
ROUNDINGS = ["ceil", "floor", "round_prefer_ceil", "round_prefer_floor"]


def channels_first(x):
    """Return it as a convolution leaves it: the channels come first, but lie last in memory."""
    return fx.transpose(x * 2, [0, 3, 1, 2])


@pytest.mark.parametrize("seed", range(100))
def test_random_resizing_of_an_axis(fallbacks, seed):
    rng, axis = np.random.default_rng(seed), 1 + seed % 3
    dtype = ["float32", "float64", "float16"][seed % 7 % 3]
    images = rng.standard_normal((2, *rng.integers(2, 12, 2), 17)).astype(dtype)
    before = images.transpose(0, 3, 1, 2).shape[axis]
    scale = np.float32(rng.choice([0, 0, 1.5, 2, 3, 1.7] + [0.5, 0.6] * (before > 4)))
    after = int(before * scale) or int(rng.choice([n for n in range(16, 30) if n != before]))
    attrs = {"axis": axis, "coordinates": COORDINATES.split()[seed % 5]}
    attrs |= {"mode": ["nearest", "linear"][seed % 2], "rounding": rng.choice(ROUNDINGS).item()}

    def resize(x):
        return -raw("fx.ResizeAxis", **attrs)(channels_first(x), after, scale, [0, 1])

    assert_agree(resize, images, known=seed // 2 % 2)
    assert not fallbacks


@pytest.mark.parametrize("seed", range(60))
def test_random_resizing_of_images(fallbacks, seed):
    rng, op = np.random.default_rng(seed), ["ResizeBilinear", "ResizeNearestNeighbor"][seed % 2]
    attrs = [{}, {"align_corners": True}, {"half_pixel_centers": True}][seed % 3]
    images = rng.integers(0, 100, (2, *rng.integers(1, 12, 2), rng.choice([1, 16, 35])))
    images = images.astype(rng.choice(["float32", "float64", "int32"]))
    size = np.int32([rng.integers(1, 20), rng.integers(12, 30)])
    assert_agree(lambda x: raw(op, **attrs)(x * 2, size) + 1, images, known=seed // 6 % 2)
    assert not fallbacks


def test_resizing_to_the_same_size_keeps_an_infinity():
    images = np.float32([1, np.inf, 2, 3]).reshape(1, 2, 2, 1)
    attrs = {"axis": 1, "mode": "linear", "coordinates": "half_pixel"}
    assert_agree(lambda x: fx.resize_images(x * 2, [2, 2]), images, known=False)
    assert_agree(lambda x: raw("fx.ResizeAxis", **attrs)(x * 2, 2, 0, [0, 1]), images, known=False)


@pytest.mark.parametrize("seed", range(30))
def test_random_borders(fallbacks, seed):
    rng, mode = np.random.default_rng(seed), ["reflect", "symmetric", "constant"][seed % 3]
    images = rng.standard_normal(rng.integers(1, 6, 4))
    limits = np.array(images.transpose(0, 3, 1, 2).shape) + (mode != "reflect")
    widths = rng.integers(0, limits, (2, 4)).T
    assert_agree(lambda x: -fx.pad(channels_first(x), widths, mode), images, known=seed % 2)
    assert not fallbacks


def test_a_mirror_that_is_too_wide_is_refused(session):
    x = fx.placeholder("float32", [None])
    with pytest.raises(fx.InvalidArgumentError, match="by at most 2"):
        session.compile(-fx.pad(x * 2, 3, "reflect"), [x])([1, 2, 3])


@pytest.mark.parametrize("seed", range(24))
def test_random_points(fallbacks, seed):
    rng, depth = np.random.default_rng(seed), 1 + seed % 4
    images = rng.standard_normal(rng.integers(1, 5, 4))
    limits = images.transpose(0, 3, 1, 2).shape[:depth]
    points = rng.integers(0, limits, (*rng.integers(0, 4, seed % 3), depth))
    points = points.astype(["int16", "int32", "int64"][seed // 3 % 3])
    with fx.Graph() as graph:
        x, y = fx.placeholder("float64", [None] * 4), fx.placeholder(points.dtype, points.shape)
        result = -fx.gather_nd(channels_first(x), y)
    want = -(images * 2).transpose(0, 3, 1, 2)[tuple(np.moveaxis(points, -1, 0))]
    np.testing.assert_array_equal(fx.Session(graph).compile(result, [x, y])(images, points), want)
    assert not fallbacks


@pytest.mark.parametrize("point", [[0, 3], [1, -1], [-1, 2], [2, 0], [2**62, 0], [-(2**63), 0]])
def test_a_point_outside_is_refused_even_if_its_flat_place_is_inside(session, point):
    x, points = fx.placeholder("float32", [None, None]), fx.placeholder("int64", [1, 2])
    with pytest.raises(fx.InvalidArgumentError, match="out of range"):
        session.compile(-fx.gather_nd(x * 2, points), [x, points])(np.ones((2, 3)), [point])


@pytest.mark.parametrize(
    "between",
    [
        lambda y: fx.concat([y, -y], 1),
        lambda y: fx.concat([y[:, :4] * y[:, 4:], y[:, :4], y], 1),
        lambda y: fx.concat([y, y], 3),
        lambda y: fx.pad(y, [[0, 0], [0, 0], [1, 2], [2, 1]]),
        lambda y: fx.gather(y, [3, 0, 0, 1], 2),
    ],
)
def test_channels_stay_last_between_convolutions(monkeypatch, between):
    def network(x):
        y = between(fx.conv2d(x, whole_numbers(rng, (1, 1, 3, 8)), data_format="NCHW"))
        return fx.conv2d(y, whole_numbers(rng, (1, 1, y.shape[1], 5)), data_format="NCHW")

    def noting(tape, target, source):
        if source.ndim and 0 not in target.shape:
            transposes.append(target.strides.index(4) != source.strides.index(4))
        copy(tape, target, source)

    rng, transposes, copy = np.random.default_rng(0), [], CpuTape.copy
    monkeypatch.setattr(CpuTape, "copy", noting)
    assert_agree(network, whole_numbers(rng, (2, 3, 6, 7)))
    assert sum(transposes) == 2  # The feed and the result have their channels first.


@pytest.mark.parametrize("seed", range(24))
def test_each_row_gathers_at_its_own_indices(session, fallbacks, seed):
    rng, axis = np.random.default_rng(seed), 1 + seed % 3
    images = rng.standard_normal(rng.choice([1, 3, 20], 4))
    table = (images * 2).transpose(0, 3, 1, 2)
    picks = rng.integers(0, table.shape[axis], (*table.shape[:axis], *rng.integers(0, 4, seed % 2)))
    x, y = fx.placeholder("float64", [None] * 4), fx.placeholder("int64", [None] * picks.ndim)
    result = -fx.gather(channels_first(x), y, batch_dims=axis)
    want = fx.Session(x.graph, optimize=False).run(result, {x: images, y: picks})
    function = session.compile(result, [x, y])
    np.testing.assert_array_equal(function(images, picks), want, strict=True)
    assert not fallbacks
    with pytest.raises(fx.InvalidArgumentError, match="must agree"):
        function(images, np.concatenate([picks, picks]))


def test_a_loop_takes_a_row_of_a_reversed_sequence_without_copying_it(session, monkeypatch):
    def noting(tape, target, source):
        ranks.append(target.ndim)
        copy(tape, target, source)

    ranks, copy = [], CpuTape.copy
    monkeypatch.setattr(CpuTape, "copy", noting)
    x, turns = fx.placeholder("float32", [None, 4]), fx.placeholder("int32", [])
    rows = (x * 2)[::-1]
    _, total = fx.while_loop(
        lambda i, total: i < turns,
        lambda i, total: (i + 1, total * 2 + fx.gather(rows, i, 0)),
        (0, fx.zeros([4])),
    )
    function, data = session.compile(total, [x, turns]), np.eye(3, 4)
    np.testing.assert_array_equal(function(data, 3), [2, 4, 8, 0])
    assert set(ranks) == {1}
    with pytest.raises(fx.InvalidArgumentError, match="index 3 is out of range"):
        function(data, 4)
