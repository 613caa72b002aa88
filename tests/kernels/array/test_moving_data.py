"""Ops that reshape, reorder, join or slice, and compute nothing."""

import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    DTYPES,
    assert_refused,
    assert_same,
    compute,
    inferred,
    raw,
    refused,
    run,
    sample,
)

# Each works with `fx` and with `np` for `m`, on an input of shape [2, 1, 3].
LIKE_NUMPY = {
    "expand first": lambda m, x: m.expand_dims(x, 0),
    "expand last": lambda m, x: m.expand_dims(x, -1),
    "expand a scalar": lambda m, x: m.expand_dims(x[0, 0, 0, ...], np.uint8(0)),
    "squeeze all": lambda m, x: m.squeeze(x),
    "squeeze one": lambda m, x: m.squeeze(x, np.array(-2)),
    "squeeze none": lambda m, x: m.squeeze(x, ()),
    "squeeze to a scalar": lambda m, x: m.squeeze(x[:1, :, :1]),
    "reshape": lambda m, x: m.reshape(x, (3, -1)),
    "reshape by an int": lambda m, x: m.reshape(x, np.array(6)),
    "reshape to a scalar": lambda m, x: m.reshape(x[:1, :, :1], ()),
    "reshape nothing": lambda m, x: m.reshape(x[:0], (5, -1)),
    "reverse axes": lambda m, x: m.transpose(x),
    "permute axes": lambda m, x: m.transpose(x, (1, -1, 0)),
    "transpose a scalar": lambda m, x: m.transpose(x[0, 0, 0, ...]),
    "concat": lambda m, x: m.concat([x, x[..., :0], x[..., :2]], axis=-1),
    "concat one": lambda m, x: m.concat([x], axis=1),
    "stack": lambda m, x: m.stack([x, x[::-1]], axis=-2),
    "stack scalars": lambda m, x: m.stack([x[0, 0, 0, ...], x[1, 0, 2, ...]]),
}


@pytest.mark.parametrize("move", LIKE_NUMPY.values(), ids=LIKE_NUMPY)
def test_data_of_every_dtype_moves_as_in_numpy(move):
    for dtype in DTYPES:
        x = sample(dtype, (2, 1, 3))
        assert_same(compute(lambda t: move(fx, t), x), move(np, x))


def test_documents_move_untouched():
    documents = [[1, 2], {"k": 3}]
    with fx.Graph():
        x = fx.placeholder("object", [2])
        first, both = run([x[0], fx.stack([x[1], x[0]])], {x: documents})
    assert (first.shape, both.shape) == ((), (2,))
    assert first.item() is both[1] is documents[0]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        fx.identity,
        fx.squeeze,
        lambda x: fx.expand_dims(x, 1),
        lambda x: fx.reshape(x, [-1]),
        lambda x: fx.bitcast(x, "uint8"),
        lambda x: fx.bitcast(x, "int32"),
        lambda x: fx.bitcast(x, "float64"),
    ],
)
def test_a_view_op_shares_the_buffer_of_a_contiguous_input(view, optimize):
    fed = sample("float32", (3, 1, 2))
    with fx.Graph() as g:
        x = fx.placeholder("float32", ["n", 1, 2])
        y = view(x)
    with fx.Session(g, optimize=optimize) as session:
        assert np.shares_memory(session.run(y, {x: fed}), fed)


def test_fed_axes_and_sizes_give_the_rank_at_build_and_the_rest_in_the_run():
    x = sample("int8", (2, 3))
    with fx.Graph():
        one = fx.placeholder("int64", [])
        moved = [
            fx.expand_dims(x, one),
            fx.transpose(x, [one, 0]),
            fx.concat([x, x], one),
            fx.reshape(x, [one, fx.size(x)]),
        ]
    assert [y.shape.rank for y in moved] == [3, 2, 2, 2]
    wanted = [x[:, None], x.T, np.hstack([x, x]), x.reshape(1, 6)]
    for got, want in zip(run(moved, {one: 1}), wanted, strict=True):
        assert_same(got, want)


def test_the_raw_ops_take_tensorflows_liberties():
    x = np.ones((1, 2, 1))
    assert compute(fx.expand_dims, x, [1]).shape == (1, 1, 2, 1)
    assert compute(raw("Squeeze", squeeze_dims=[0, -3]), x).shape == (2, 1)
    assert compute(raw("Squeeze", squeeze_dims=[]), x).shape == (2,)


def test_minus_one_beside_a_zero_divides_the_sizes_that_are_not_zero():
    with fx.Graph():
        assert run(fx.reshape(np.ones((0, 6)), [0, 2, -1])).shape == (0, 2, 3)
        assert run(fx.reshape(np.ones((0, 0)), [0, -1])).shape == (0, 1)


@pytest.mark.parametrize("seq", [0, 5])
def test_flattening_an_empty_batch_gives_the_inferred_shape(seq):
    with fx.Graph():
        x = fx.placeholder("float32", ["batch", "seq", 8])
        flat = fx.reshape(x, [fx.shape(x)[0], -1])
    assert run(flat, {x: np.ones((0, seq, 8))}).shape == (0, 8 * seq)


def test_concat_takes_any_iterable_of_any_length():
    with fx.Graph():
        for count in (1, 3):
            assert run(fx.concat([n] for n in range(count))).tolist() == list(range(count))
        with refused("must be at least 2, not 0"):
            fx.concat([])


def ones(*shape):
    return np.ones(shape)


def concat(*inputs):
    return fx.concat(inputs[:-1], inputs[-1])


@pytest.mark.parametrize(
    ("build", "inputs", "saying"),
    [
        (fx.expand_dims, [ones(2), 2], "axis 2 is out of range for rank 2"),
        (fx.expand_dims, [ones(2), -3], "axis -3 is out of range"),
        (fx.expand_dims, [ones(2), [0, 1]], "dim must hold one value"),
        (lambda x: fx.squeeze(x, 0), [ones(2, 1)], "cannot squeeze axis 0: its size is 2"),
        (lambda x: fx.squeeze(x, 0), [ones(0)], "its size is 0"),
        (lambda x: fx.squeeze(x, 0), [ones()], "axis 0 is out of range for rank 0"),
        (fx.transpose, [ones(2, 3), [0, 0]], "must list each of the 2 axes once"),
        (fx.transpose, [ones(2, 3), [0, 2]], "axis 2 is out of range"),
        (fx.transpose, [ones(2, 3), [0]], "perm has 1 entries, but x has rank 2"),
        (fx.transpose, [ones(2, 3), [[0, 1]]], "perm must be a vector"),
        (fx.reshape, [ones(6), [4]], "cannot reshape 6 elements to [4]"),
        (fx.reshape, [ones(6), [4, -1]], "6 elements cannot be split into groups of 4"),
        (fx.reshape, [ones(6), [0, -1]], "cannot reshape 6 elements"),
        (fx.reshape, [ones(6), [-1, -1]], "only one size may be -1"),
        (fx.reshape, [ones(0), [-1, 0, -1]], "only one size may be -1"),
        (fx.reshape, [ones(6), [3, -2]], "a size cannot be below -1"),
        (fx.reshape, [ones(6), [[2, 3]]], "shape must be a vector"),
        (raw("Reshape"), [ones(6), 6], "shape must be a vector"),
        (concat, [ones(2, 3), ones(2, 4), 0], "axis 1 is both 3 and 4"),
        (concat, [ones(2, 3), ones(3), 0], "must share one rank above 0"),
        (concat, [ones(), ones(), 0], "must share one rank above 0"),
        (concat, [ones(2), ones(2), 1], "axis 1 is out of range"),
        (concat, [ones(2), ones(2), [0]], "axis must be a scalar"),
        (lambda *xs: fx.stack(xs), [ones(2), ones(1)], "shapes [2] and [1] do not match"),
        (lambda *xs: fx.stack(xs, 2), [ones(2), ones(2)], "axis 2 is out of range"),
        (raw("StridedSlice"), [ones(3), [0], [3], [0]], "strides[0] is zero"),
        (raw("StridedSlice"), [ones(3), [0], [3, 3], [1]], "have lengths [1, 2, 1]"),
        (raw("StridedSlice"), [ones(3), 0, 3, 1], "begin must be a vector"),
        (raw("StridedSlice", shrink_axis_mask=1), [ones(3), [0], [1], [-1]], "is negative"),
        (lambda x: x[0, 0], [ones(3)], "2 indices are too many for shape [3]"),
        (lambda x: x[-4], [ones(3)], "index -4 is out of range for a dimension of 3"),
    ],
)
def test_an_impossible_move_is_refused_as_early_as_it_is_known(build, inputs, saying):
    assert_refused(build, *inputs, saying=saying)


def test_two_ellipses_are_refused():
    with refused("only one ellipsis"):
        inferred(lambda x: x[..., 0, ...], None)


@pytest.mark.parametrize("sizes", [lambda x: ["n", -1], lambda x: [None, 2]])
def test_a_size_that_only_a_run_knows_must_come_from_fx_shape(sizes):
    with refused("take it from fx.shape(x)[axis]"):
        inferred(lambda x: fx.reshape(x, sizes(x)), ["n", 2])
