"""How precise inference is. That it is sound is for test_random_graphs.py to show."""

import pytest

import flowexec as fx
from support.ops import inferred, refused

CASES = {
    "[batch, 8*seq]": lambda x: fx.reshape(x, fx.stack([fx.shape(x)[0], -1])),
    "[batch*seq, 8]": lambda x: fx.reshape(x, [-1, 8]),
    "[4*batch*seq, 2]": lambda x: fx.reshape(x, [-1, 2]),
    "[(8*batch*seq)//3, 3]": lambda x: fx.reshape(x, [-1, 3]),
    "[8*batch*seq]": lambda x: fx.reshape(x, fx.size(x)),
    "[2*batch, seq, 4]": lambda x: fx.reshape(x, fx.shape(x) * [2, 1, 1] - [0, 0, 4]),
    "[batch, seq, 2, 4]": lambda x: fx.reshape(x, fx.concat([fx.shape(x)[:2], [2, -1]])),
    "[8, seq, batch]": lambda x: fx.reshape(x, fx.cast(fx.shape(x), "int64")[::-1]),
    "[batch, 2*seq, 8]": lambda x: fx.concat([x, x], 1),
    "[batch+seq]": lambda x: fx.concat([x[:, 0, 0], x[0, :, 0]]),
    "[batch, seq, 2, 8]": lambda x: fx.stack([x, x], -2),
    "[seq, 8, batch]": lambda x: fx.transpose(x, [1, 2, 0]),
    "[batch, seq, 8, 1]": lambda x: fx.expand_dims(x, fx.rank(x)),
    "[batch, 1, 8]": lambda x: fx.mean(x, 1, keepdims=True),
    "[batch, seq]": lambda x: fx.argmax(x, fx.rank(x) - 1),
    "[batch, seq, 8, 4]": lambda x: fx.bitcast(x, "uint8"),
    "[batch, seq, 8]": lambda x: fx.tanh(x) * x[:, :1, 0:1][:, 0, None] > 0,
    "[batch*seq, 2, 4]": lambda x: fx.reshape(x, [fx.prod(fx.shape(x)[:2]), 2, 4]),
    "[2*batch*seq, 4]": lambda x: fx.reshape(x, [(fx.size(x) + 3) // 4, (fx.size(x) + 12) % 8]),
    "[(batch*seq)//2, ?]": lambda x: fx.reshape(x, [fx.size(x) // 16, -1]),
    "[batch+seq+8]": lambda x: fx.reshape(fx.cumsum(x)[::2], fx.sum(fx.shape(x))),
    "[3*batch]": lambda x: fx.reshape(fx.cumsum(x)[::2], fx.add_n([fx.shape(x)[0]] * 3)),
    "[?]": lambda x: x[:, 0, 0] + x[0, :, 0],
}


@pytest.mark.parametrize(("want", "build"), CASES.items())
def test_names_are_followed_through_ops_and_through_values(want, build):
    assert inferred(build, ["batch", "seq", 8]) == want


def test_squeezing_a_size_that_may_be_one_leaves_the_rank_open():
    assert inferred(fx.squeeze, ["n", 1]) == "[...]"
    assert inferred(fx.squeeze, ["2*n", 1]) == "[2*n]"
    assert inferred(lambda x: fx.squeeze(x, 1), ["n", "m"]) == "[n]"


def test_a_size_that_may_turn_out_to_be_minus_one_is_not_claimed():
    assert inferred(lambda x, y: fx.reshape(x, [fx.size(y) - 1]), [None], ["n"]) == "[?]"


def test_joining_learns_from_every_input():
    assert inferred(lambda *xs: fx.concat(xs), [2, None], None, [1, 5]) == "[?, 5]"
    assert inferred(lambda *xs: fx.stack(xs), ["n", None], None, [None, 5]) == "[3, n, 5]"


def test_a_clash_that_no_size_resolves_is_refused_at_build():
    with refused("cannot reshape 2*n elements to [7]"):
        inferred(lambda x: fx.reshape(x, [7]), ["n", 2])
