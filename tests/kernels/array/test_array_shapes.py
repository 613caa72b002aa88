"""What inference says of the array ops: exactly this, and nothing that a run contradicts."""

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types import dims as d
from support.ops import inferred, raw, refused, run


def node(op, x, *inputs, **attrs):
    return x.graph.create_node(op, [x, *inputs], attrs).outputs


def size(x, axis):
    return fx.shape(x)[axis]


# Each takes a tensor of shape [b, s, 4].
CASES = [
    ("[s, 4*b]", lambda x: fx.zeros([fx.unstack(fx.shape(x))[1], size(x, 0) * 4])),
    ("[4, b]", lambda x: fx.ones(fx.gather(fx.shape(x), [2, 0]))),
    ("[4, s]", lambda x: fx.ones(fx.shape(x)[[-1, 1]])),
    ("[4, s, b]", lambda x: fx.ones(fx.flip(fx.shape(x)))),
    ("[s, 4]", lambda x: fx.ones(node("Slice", fx.shape(x), [1], [-1])[0])),
    ("[s]", lambda x: fx.ones(fx.split(fx.shape(x), 3)[1])),
    ("[s, 4]", lambda x: fx.ones(node("SplitV", fx.shape(x), [1, -1], 0, num_split=2)[1])),
    ("[s, 4]", lambda x: fx.ones(node("ShapeN", x, fx.sum(x, 0))[1])),
    ("[b, s, 4]", lambda x: fx.ones(node("IdentityN", x, fx.stop_gradient(fx.shape(x)))[1])),
    ("[b, b]", lambda x: fx.ones(fx.tile(fx.shape(x)[:1], 2))),
    ("[s, s]", lambda x: fx.ones(fx.full([2], size(x, 1)))),
    ("[s, s]", lambda x: fx.ones(fx.broadcast_to(size(x, 1), [2]))),
    ("[1, b, s, 4]", lambda x: fx.ones(fx.pad(fx.shape(x), (1, 0), constant_values=1))),
    ("[1, 1, 1]", lambda x: fx.ones(fx.ones_like(fx.shape(x)))),
    ("[b, b+1]", lambda x: fx.ones(fx.arange(size(x, 0), size(x, 0) + 2))),
    ("[b]", lambda x: fx.sum(x, fx.arange(1, fx.rank(x)))),
    ("[s]", lambda x: fx.arange(size(x, 1))),
    ("[s]", lambda x: fx.arange(2 * size(x, 1), 0, -2)),
    ("[(s+1)//2]", lambda x: fx.arange(0, size(x, 1), 2)),
    ("[max(s-1, 0)]", lambda x: fx.arange(1, size(x, 1))),
    ("[s]", lambda x: fx.arange(size(x, 1), dtype="float32")),
    ("[max(b, s)]", lambda x: fx.ones(fx.max(fx.shape(x)[:2]))),
    ("[min(s, 2)]", lambda x: fx.ones(fx.where(size(x, 1) > 2, 2, size(x, 1)))),
    ("[max(s-1, 0)]", lambda x: node("Slice", fx.sum(x, (0, 2)), [0], fx.shape(x)[1:2] - 1)[0]),
    ("[2*b, s, 4*b]", lambda x: fx.tile(x, [2, 1, size(x, 0)])),
    ("[b+3, b+s, 4]", lambda x: fx.pad(x, [(1, 2), (size(x, 0), 0), (0, 0)])),
    ("[3, b, s, 4]", lambda x: fx.broadcast_to(x, fx.concat([[3], fx.shape(x)]))),
    ("[b, s, 2]", lambda x: fx.split(x, 2, -1)[0]),
    ("[b, s, 4]", lambda x: fx.split(fx.concat([x, x]), 2)[1]),
    ("[b, s]", lambda x: fx.unstack(x, 2)[3]),
    ("[b, s, 3]", lambda x: node("Slice", x, [0, 0, 1], fx.stack([-1, size(x, 1), -1]))[0]),
    ("[b, s, b]", lambda x: fx.gather(x, fx.zeros([size(x, 0)], "int32"), 2)),
    ("[b, s, 4, b]", lambda x: fx.one_hot(fx.cast(x, "int32"), size(x, 0))),
    ("[b, s, 4]", lambda x: fx.where(x > 0, 1.0, fx.zeros_like(x))),
    ("[b, s, 4]", lambda x: fx.top_k(x, 9)[1]),
    ("[s, s, 4]", lambda x: fx.unsorted_segment_sum(x, -fx.ones(size(x, 0), "int8"), size(x, 1))),
    ("[s, b]", lambda x: fx.random_normal([size(x, 1), size(x, 0)])),
    ("[b, s]", lambda x: fx.random_categorical(fx.sum(x, 1), size(x, 1))),
    ("[b, s, 2]", lambda x: fx.decode_raw(fx.cast(x, "uint8"), ">i2")),
    ("[b, s]", lambda x: fx.decode_raw(fx.reshape(fx.cast(x, "uint8"), [size(x, 0), -1]), ">f4")),
]


@pytest.mark.parametrize(("want", "build"), CASES)
def test_names_are_followed_and_hold_in_the_run(want, build):
    with fx.Graph():
        x = fx.placeholder("float32", ["b", "s", 4])
        y = build(x)
    assert str(y.shape) == want
    for b, s in [(2, 3), (0, 5), (1, 0), (0, 0)]:
        real = run(y, {x: np.ones((b, s, 4))}).shape
        claimed = [d.substitute(dim, {"b": b, "s": s}) for dim in y.shape]
        assert all(c in (None, n) for c, n in zip(claimed, real, strict=True))


def test_a_size_that_may_turn_out_to_be_minus_one_is_not_claimed():
    def less_one(y):
        return fx.stack([fx.size(y) - 1])

    assert inferred(lambda x, y: node("Slice", x, [0], less_one(y))[0], [None], ["n"]) == "[?]"
    whole = raw("SplitV", num_split=1)
    assert inferred(lambda x, y: whole(x, less_one(y), 0), [None], ["n"]) == "[?]"


@pytest.mark.parametrize(
    ("size", "real"),
    [
        (lambda n: fx.cast(fx.cast(n, "int8") + 101, "int32") % 7, 1),
        (lambda n: (n + (2**31 - 1)) % 7, (99 - 2**31) % 7),
        (lambda n: fx.cast(fx.cast(n, "int64") + 2**40, "int32"), 100),
    ],
)
def test_a_size_that_wraps_around_is_not_claimed(size, real):
    with fx.Graph():
        x = fx.placeholder("float32", ["n"])
        y = fx.zeros([size(fx.size(x))])
    assert str(y.shape) == "[?]"
    assert run(y, {x: np.ones(100)}).shape == (real,)


def test_a_window_of_one_cell_may_pass_over_an_empty_axis():
    with fx.Graph():
        x = fx.placeholder("float32", [1, "h", 0, 1])
        (y,) = node("MaxPoolV2", x, fx.stack([1, size(x, 1), 1, 1]), [1] * 4, padding="VALID")
    assert y.shape == run(y, {x: np.ones((1, 3, 0, 1))}).shape == (1, 1, 0, 1)


def test_an_unknown_axis_is_one_of_those_that_can_be_split():
    def first_part(x):
        return node("SplitV", x, [1, 2], fx.placeholder("int32", []), num_split=2)[0]

    assert inferred(first_part, [5, 3, 2]) == "[5, 1, 2]"
    assert inferred(first_part, [5, 3, "n"]) == "[5, ?, ?]"
    with refused("cannot split a dimension of 5"):
        inferred(first_part, [5, 2])


def test_a_size_that_depends_on_data_is_named_after_its_node():
    with fx.Graph():
        x = fx.placeholder("float32", ["b", "s"])
        values, inverse = fx.unique(x, return_inverse=True, name="u")
        assert (str(values.shape), str(inverse.shape)) == ("[u.n]", "[b, s]")
        assert [str(y.shape) for y in fx.top_k(x, 5, name="t")] == ["[b, min(s, 5)]"] * 2
        k = fx.placeholder("int32", [])
        assert [str(y.shape) for y in fx.top_k(x, k, name="fed")] == ["[b, fed.k]"] * 2
        assert str(fx.argwhere(x, name="w").shape) == "[w.n, 2]"
        assert str(fx.argwhere(x, name="w").shape) == "[w_1.n, 2]"


def test_a_value_that_reached_a_shape_through_several_outputs_cannot_be_fed():
    with fx.Graph():
        sizes = fx.constant([2, 3])
        _, columns = fx.unstack(sizes)
        y = fx.zeros([columns], name="y")
    for tensor, value in [(sizes, [1, 1]), (columns, 1)]:
        with refused("the shape of node 'y' was inferred from its value"):
            run(y, {tensor: value})


def test_constant_indices_can_be_fed():
    with fx.Graph():
        indices = fx.constant([0])
        assert run(fx.gather([5, 6], indices), {indices: [1]}).tolist() == [6]
