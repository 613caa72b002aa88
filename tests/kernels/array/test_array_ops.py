"""Ops that fill, repeat, pad, pick or split, against NumPy."""

import numpy as np
import pytest

import flowexec as fx
from support.ops import DTYPES, assert_refused, assert_same, compute, raw, refused, run, sample


def unstack_last(m, matrix):
    return list(matrix.T) if m is np else fx.unstack(matrix, axis=-1)  # NumPy 2.0 has none.


# Each works with `fx` and with `np` for `m`, on an input of shape [2, 1, 3].
LIKE_NUMPY = {
    "broadcast": lambda m, x: m.broadcast_to(x, (4, 2, 5, 3)),
    "broadcast to nothing": lambda m, x: m.broadcast_to(x, (2, 0, 3)),
    "full": lambda m, x: m.full((2, 3), x[1, 0, 2, ...]),
    "full of a row": lambda m, x: m.full((4, 3), x[1, 0]),
    "tile": lambda m, x: m.tile(x, (2, 3, 1)),
    "tile the last axis": lambda m, x: m.tile(x, 2),
    "tile a new axis": lambda m, x: m.tile(x, (2, 1, 0, 1)),
    "tile a scalar": lambda m, x: m.tile(x[0, 0, 0, ...], ()),
    "flip all": lambda m, x: m.flip(x),
    "flip one": lambda m, x: m.flip(x, -1),
    "flip none": lambda m, x: m.flip(x, ()),
    "take flat": lambda m, x: m.take(x, [[5, -1], [0, -6]]),
    "take along an axis": lambda m, x: m.take(x, np.uint8([2, 0]), -1),
    "take one": lambda m, x: m.take(x, -1, 0),
    "take none": lambda m, x: m.take(x, np.int32([]), 2),
    "where": lambda m, x: m.where([[True], [False]], x, x[0, 0, 0, ...]),
    "where not zero": lambda m, x: m.where([0.5, 0, -1], x, x[::-1]),
    "reflect": lambda m, x: m.pad(x, [(1, 0), (0, 0), (2, 1)], "reflect"),
    "symmetric": lambda m, x: m.pad(x, (1, 0), "symmetric"),
    "split evenly": lambda m, x: m.stack(m.split(x, 3, -1)),
    "split at positions": lambda m, x: m.concat(m.split(x, [2, -2, 7], 2)[::-1], axis=2),
    "unstack": lambda m, x: m.stack(unstack_last(m, m.reshape(x, (2, 3)))),
}


@pytest.mark.parametrize("move", LIKE_NUMPY.values(), ids=LIKE_NUMPY)
def test_data_of_every_dtype_moves_as_in_numpy(move):
    for dtype in DTYPES:
        x = sample(dtype, (2, 1, 3))
        with np.errstate(all="ignore"):
            want = move(np, x)
        assert_same(compute(lambda t: move(fx, t), x), want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_ones_and_borders_take_the_dtype(dtype):
    x, zero = sample(dtype, (2, 3)), "" if dtype == "object" else 0
    assert_same(compute(fx.zeros_like, x), np.full((2, 3), zero, dtype))
    assert_same(compute(lambda t: fx.zeros(fx.shape(t), dtype), x), np.full((2, 3), zero, dtype))
    assert_same(compute(lambda t: fx.ones_like(t, dtype), x > x), np.ones((2, 3), dtype))
    assert_same(compute(lambda t: fx.ones([fx.size(t), 2], dtype), x), np.ones((6, 2), dtype))
    for value in (None, x[:1, :1].reshape(())):
        want = np.full((3, 7), zero if value is None else value, dtype)
        want[1:, 1:4] = x
        padded = compute(lambda t, v=value: fx.pad(t, [(1, 0), (1, 3)], constant_values=v), x)
        assert_same(padded, want)


@pytest.mark.parametrize("widths", [2, (1, 2), [(1, 2)], [[1], [2]], np.int8([[0, 1], [2, 3]])])
def test_pad_widths_broadcast_as_in_numpy(widths):
    x = sample("int8", (2, 3))
    assert_same(compute(lambda t: fx.pad(t, widths), x), np.pad(x, widths))
    with fx.Graph():
        blind = fx.placeholder("int8")
        assert_same(run(fx.pad(blind, widths), {blind: x}), np.pad(x, widths))


def test_sizes_may_mix_ints_and_fed_tensors():
    x = sample("int8", (2, 1))
    builds = [
        lambda m, n: m.pad(x, [(n, 0), (1, n)]),
        lambda m, n: m.pad(x, n),
        lambda m, n: m.tile(x, [n]),
        lambda m, n: m.broadcast_to(x, [n, 2, n]),
        lambda m, n: m.full([1, n], 7, "int8"),
        lambda m, n: m.split(x, [n - 2])[1],
    ]
    for build in builds:
        with fx.Graph():
            n = fx.placeholder("int32", [])
            assert_same(run(build(fx, n), {n: 3}), build(np, 3))


def test_documents_move_untouched():
    documents = [[1, 2], {"k": 3}]
    with fx.Graph():
        x = fx.placeholder("object", [2])
        first, _ = fx.unstack(x)
        moved = [
            first,
            fx.gather(x, 0),
            fx.gather_nd(x, [0]),
            fx.full([], first),
            fx.where(True, first, first),
            fx.pad(first, np.zeros((0, 2), int)),
            fx.pad(x, 1, constant_values=first)[0],
            fx.one_hot(1, 2, on_value=first)[1],
        ]
    for result in run(moved, {x: documents}):
        assert result.shape == ()
        assert result.item() is documents[0]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: fx.broadcast_to(x, [2, 3]),
        lambda x: fx.tile(x, 1),
        lambda x: fx.pad(x, 0),
        lambda x: fx.pad(x, 0, "reflect"),
        lambda x: fx.gather(x, 1),
        lambda x: fx.gather_nd(x, [1]),
        lambda x: fx.gather_nd(x, []),
        lambda x: fx.where(True, x, x),
        lambda x: fx.top_k(x, 3)[0],
        lambda x: fx.unique(x),
    ],
)
def test_an_op_that_is_no_view_gives_an_array_of_its_own(build):
    fed = sample("float32", (2, 3))
    with fx.Graph():
        x = fx.placeholder("float32", [2, 3])
        result = run(build(x), {x: fed})
    assert result.flags.writeable
    assert not np.shares_memory(result, fed)


@pytest.mark.parametrize(
    "bounds",
    [(4,), (0,), (-3,), (2, 9, 3), (9, 2, -3), (9, 2), (2, 9, -1), (1, 2, 0.25), (0.5, -1, -0.5)],
)
def test_arange_counts_as_numpy_does(bounds):
    dtype = "int32" if all(isinstance(bound, int) for bound in bounds) else "float32"
    want = np.arange(*bounds, dtype=dtype)
    with fx.Graph():
        assert_same(run(fx.arange(*bounds)), want)
        feeds = {fx.placeholder(dtype, []): bound for bound in bounds}
        assert_same(run(fx.arange(*feeds), feeds), want)


def test_arange_casts_its_bounds_to_the_dtype_asked_for():
    assert_same(compute(lambda n: fx.arange(n, dtype="int64"), np.int32(2)), np.int64([0, 1]))
    with fx.Graph():
        assert_same(run(fx.arange(0, fx.constant(1), 0.5, "float32")), np.float32([0, 0.5]))


def test_arange_neither_overflows_nor_stalls_in_a_narrow_dtype():
    with fx.Graph():
        assert run(fx.arange(-128, 127, 100, "int8")).tolist() == [-128, -28, 72]
        assert run(fx.arange(-(2**63), 2**63 - 1, 2**63 - 1)).tolist() == [-(2**63), -1, 2**63 - 2]
        assert run(fx.arange(2**64 - 3, 2**64 - 1, 1, "uint64")).tolist() == [2**64 - 3, 2**64 - 2]
        assert_same(run(fx.arange(512, dtype="bfloat16")), np.arange(512).astype("bfloat16"))
        assert run(fx.arange(0, 0.3, 0.1, "float64")).tolist() == [0, 0.1, 0.2]


def test_gather_gives_each_row_of_a_batch_its_own_indices():
    x, indices = sample("float32", (2, 3, 4)), np.int16([[3, 0, 3, 1, 2], [1, 1, 0, 2, 2]])
    want = np.stack([x[0][:, indices[0]], x[1][:, indices[1]]])
    assert_same(compute(lambda t, i: fx.gather(t, i, 2, batch_dims=1), x, indices), want)
    for batch_dims in (1, -1):
        picked = compute(lambda t, i, b=batch_dims: fx.gather(t, i, batch_dims=b), x[:, 0], indices)
        assert_same(picked, np.take_along_axis(x[:, 0], indices, 1))


def test_a_narrow_negative_index_is_not_taken_for_a_large_one():
    with refused("index -32768 is out of range"):
        compute(raw("GatherV2"), np.zeros(70000), np.int16([-32768]), 0)


def test_gather_nd_takes_the_leading_axes_from_the_last_of_its_indices():
    x = sample("int8", (2, 3, 4))
    assert_same(compute(fx.gather_nd, x, [[[1, 2]], [[0, 1]]]), x[[[1], [0]], [[2], [1]]])
    assert_same(compute(fx.gather_nd, x, np.zeros((5, 0), int)), np.stack([x] * 5))
    lenient = raw("GatherNd", bad_indices_policy="IGNORE")
    assert_same(compute(lenient, x, [[1, 3], [1, 2], [-1, 0]]), x[1, 2] * np.int8([[0], [1], [0]]))


def test_one_hot_marks_nothing_for_an_index_out_of_range():
    want = np.float32([[0, 0, 1], [0, 0, 0], [1, 0, 0], [0, 0, 0]])
    assert_same(compute(lambda i: fx.one_hot(i, 3), [2, -1, 0, 3]), want)
    assert_same(compute(lambda i, n: fx.one_hot(i, n, axis=-2), [2, -1, 0, 3], 3), want.T)
    assert_same(compute(lambda i: fx.one_hot(i, 2, dtype="bool"), np.uint16(1)), [False, True])
    smoothed = compute(lambda i: fx.one_hot(i, 2, on_value=1, off_value=0.25), 0)
    assert_same(smoothed, np.float32([1, 0.25]))


def test_select_picks_rows_by_a_vector():
    x, y = sample("int8", (2, 2, 3)), sample("int8", (2, 2, 3), seed=1)
    assert_same(compute(raw("Select"), [False, True], x, y), [y[0], x[1]])
    assert_same(compute(raw("Select"), False, x, y), y)
    assert_same(compute(raw("Select"), x > y, x, y), np.maximum(x, y))


def test_slice_and_split_v_take_minus_one_for_the_rest():
    x = sample("int8", (3, 5))
    assert_same(compute(raw("Slice"), x, [1, 2], [-1, 2]), x[1:, 2:4])
    with fx.Graph() as g:
        parts = g.create_node("SplitV", [x, [1, -1, 0], -1], {"num_split": 3}).outputs
    for part, got, want in zip(parts, run(parts), np.split(x, [1, 5], 1), strict=True):
        assert part.shape == want.shape
        assert_same(got, want)


@pytest.mark.parametrize("cuts", [2, [1]])
def test_the_parts_of_a_split_go_by_its_name(cuts):
    with fx.Graph():
        assert [part.name for part in fx.split([1, 2], cuts, name="s")] == ["s:0", "s:1"]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (3, 1, 4)])
def test_argwhere_lists_what_is_not_zero(dtype, shape):
    x = np.asarray(sample(dtype, shape) * sample("bool", shape, seed=1))  # Some zeros are -0.
    with fx.Graph():
        assert_same(run(fx.argwhere(x)), np.argwhere(x.astype(complex)))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "bool"])
def test_where_and_the_likes_fuse_into_one_loop(dtype):
    data, mask = sample(dtype, (70, 3)), sample("bool", (70, 1))
    with fx.Graph() as g:
        x, chosen = fx.placeholder(dtype, ["n", 3]), fx.placeholder("bool", ["n", 1])
        y = fx.where(chosen, x, fx.where(fx.cast(x, "bool"), fx.zeros_like(x), fx.ones_like(x)))
    with fx.Session(g) as session:
        f = session.compile(y, inputs=[x, chosen])
        assert_same(f(data, mask), np.where(mask, data, (data == 0).astype(dtype)))
        assert "SelectV2(" not in str(f.explain())
        assert "Like(" not in str(f.explain())


def ones(*shape):
    return np.ones(shape)


def mask(*shape):
    return np.ones(shape, bool)


def int32(number):
    return np.int32(number)


@pytest.mark.parametrize(
    ("build", "inputs", "saying"),
    [
        (fx.broadcast_to, [ones(2, 3), [2, 1]], "cannot broadcast [2, 3] to [2, 1]: 3 against 1"),
        (fx.broadcast_to, [ones(1, 3), [3]], "which has fewer axes"),
        (fx.broadcast_to, [ones(1), [-1]], "a size in shape cannot be negative"),
        (raw("Fill"), [[2, -1], 0], "a size in dims cannot be negative"),
        (raw("Fill"), [[2], [0, 0]], "the value must be a scalar"),
        (raw("Tile"), [ones(2, 3), [2]], "multiples has 1 entries, but x has rank 2"),
        (raw("Tile"), [ones(0), [-1]], "cannot be negative"),
        (raw("Range"), [0, 3, 0], "delta cannot be zero"),
        (raw("Range"), [0, 3, -5], "a delta of -5 leads from 0 away from 3"),
        (raw("Range"), [0.0, np.inf, 1.0], "cannot count the steps"),
        (raw("Range"), [[0], 3, 1], "start must be a scalar"),
        (raw("Pad"), [ones(2, 3), [[1, 1]]], "paddings must have shape [2, 2]"),
        (raw("Pad"), [ones(3), [[-1, 2]]], "a padding cannot be negative"),
        (raw("PadV2"), [ones(3), [[0, 0]], ones(1)], "constant_values must be a scalar"),
        (raw("MirrorPad", mode="REFLECT"), [ones(3), [[0, 3]]], "of 3 by at most 2"),
        (raw("MirrorPad", mode="SYMMETRIC"), [ones(3), [[4, 0]]], "of 3 by at most 3"),
        (fx.flip, [ones(2, 3), [1, -1]], "name one axis twice"),
        (raw("Slice"), [ones(3), [2], [2]], "size 2 from 2 runs past a dimension of 3"),
        (raw("Slice"), [ones(3), [4], [-1]], "runs past a dimension of 3"),
        (raw("Slice"), [ones(3), [-1], [1]], "begin cannot be negative"),
        (raw("Slice"), [ones(3), [0], [-2]], "a size cannot be below -1"),
        (raw("Slice"), [ones(3, 2), [0], [1]], "have 1 entries, but x has rank 2"),
        (fx.gather, [ones(), 0], "params must have at least one axis"),
        (fx.gather, [ones(3), 0, 1], "axis 1 is out of range for rank 1"),
        (raw("GatherV2", batch_dims=1), [ones(2, 3), [[0]], 1], "must agree in their first 1"),
        (raw("GatherV2", batch_dims=1), [ones(1, 3), [[0]], 0], "axis 0 is one of the 1 batch"),
        (raw("GatherV2", batch_dims=2), [ones(1, 1, 1), [0], 2], "but indices has rank 1"),
        (fx.gather_nd, [ones(3), [[0, 0]]], "2 indices are too many for shape [3]"),
        (fx.gather_nd, [ones(3), 0], "indices must have at least one axis"),
        (fx.one_hot, [[0], -1], "depth cannot be negative"),
        (raw("OneHot"), [[0], int32(2), [1], 0], "on_value must be a scalar"),
        (raw("Select"), [mask(3), ones(2, 3), ones(2, 3)], "cannot pick rows of [2, 3]"),
        (raw("Select"), [mask(), ones(3), ones(1)], "shapes [3] and [1] do not match"),
        (raw("Select"), [mask(1), ones(), ones()], "do not match"),
        (fx.where, [mask(2), ones(3), ones()], "do not broadcast"),
        (lambda x: fx.split(x, 2)[0], [ones(3)], "a dimension of 3 into 2 equal parts"),
        (raw("SplitV", num_split=2), [ones(3), [1, 1], int32(0)], "into sizes [1, 1]"),
        (raw("SplitV", num_split=2), [ones(3), [4, -1], int32(0)], "into sizes [4, -1]"),
        (raw("SplitV", num_split=2), [ones(3), [-1, -1], int32(0)], "one size may be -1"),
        (raw("SplitV", num_split=2), [ones(3), [3], int32(0)], "but there are 1 sizes"),
        (raw("Unpack", num=2), [ones(3)], "num is 2, but axis 0 has size 3"),
    ],
)
def test_an_impossible_op_is_refused_as_early_as_it_is_known(build, inputs, saying):
    assert_refused(build, *inputs, saying=saying)


@pytest.mark.parametrize("build", [fx.gather, fx.gather_nd])
def test_a_gather_does_not_count_from_the_end(build):
    with refused("index -1 is out of range for a dimension of 3; only fx.take and x[indices]"):
        compute(build, ones(3), [-1])


@pytest.mark.parametrize(
    ("build", "saying"),
    [
        (lambda x: fx.pad(x, 1, "edge"), "mode is 'constant', 'reflect' or 'symmetric'"),
        (lambda x: fx.pad(x, 1, "reflect", constant_values=1), "takes no constant_values"),
        (lambda x: fx.pad(x, 1.5), "expected integers"),
        (lambda x: fx.take(x, [True]), "expected integers"),
        (lambda x: fx.gather(x, x), "expected integers"),
        (lambda x: fx.unstack(x), "not known before a run; pin it with fx.ensure_shape"),
        (lambda x: fx.full([2], x[0], "int8"), "nothing is promoted, so use fx.cast"),
        (lambda x: fx.zeros([None]), "take it from fx.shape(x)[axis]"),
    ],
)
def test_a_builder_says_what_is_wrong_with_its_arguments(build, saying):
    with fx.Graph(), refused(saying) as caught:
        build(fx.placeholder("float32", ["n"]))
    assert "test_array_ops.py" in str(caught.value)
