"""The helpers that real C++ ops use."""

import numpy as np
import pytest

import flowexec as fx


@pytest.mark.parametrize(
    ("text", "at_word", "at_any", "said"),
    [
        ("a, b,c, ", ["a", "b,c", ""], ["a", "b", "c"], "Pieces 110 a b..."),
        ("", [""], [], "Pieces 000 "),
    ],
)
def test_splitting_and_printing(helpers, session, text, at_word, at_any, said):
    results = session.run(helpers.pieces(text))
    assert [np.asarray(x).astype(str).tolist() for x in results] == [at_word, at_any, said]


def test_a_number_is_read_only_if_it_is_whole_and_fits(helpers, session):
    texts = ["7", " +12\r\n", "-2147483648"]
    assert session.run([helpers.number(text) for text in texts]) == [7, 12, -(2**31)]
    for text in ["", "+-1", "1.5", "0x1", "1 2", "2147483648"]:
        with pytest.raises(fx.InvalidArgumentError, match="no number"):
            session.run(helpers.number(text))


@pytest.mark.parametrize(
    ("shape", "most", "text"),
    [
        ((), 3, "0"),
        ((4,), 3, "0 1 2..."),
        ((2, 2), -1, "[0 1][2 3]"),
        ((2, 2), 2, "[0 1]..."),
        ((2, 2, 2), 5, "[[0 1][2 3]][[4...]]..."),
    ],
)
def test_a_summary_nests_as_tensorflows_does(helpers, session, shape, most, text):
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    assert session.run(helpers.summary(x, most)) == text.encode()


def test_status_or_holds_a_value(helpers, session):
    assert session.run(helpers.eighth(40)) == 5


@pytest.mark.parametrize(("x", "odd"), [(7, 7), (6, 3), (20, 5)])
def test_status_or_passes_a_failure_on(helpers, session, x, odd):
    with pytest.raises(fx.InvalidArgumentError, match=f": {odd} is odd"):
        session.run(helpers.eighth(x))


@pytest.mark.parametrize(
    ("data_format", "padding", "inferred", "shape", "added"),
    [
        ("NHWC", "VALID", "[2, (h-2)//2, 4, 3]", (2, 3, 4, 3), [0, 0]),
        ("NHWC", "SAME", "[2, (h+1)//2, 6, 3]", (2, 5, 6, 3), [1, 2]),
        ("NCHW", "SAME", "[2, h, 6, 2]", (2, 9, 6, 2), [1, 2]),
    ],
)
def test_formats_and_windows(helpers, session, data_format, padding, inferred, shape, added):
    x = fx.placeholder("float32", [2, "h", 11, 3])
    outputs = helpers.pool_shape(x, window=4, stride=2, padding=padding, data_format=data_format)
    assert str(outputs[0].shape) == inferred
    y, sizes = session.run(outputs, {x: np.zeros((2, 9, 11, 3))})
    assert (y.shape, sizes.tolist()) == (shape, added)


def test_views_of_other_types_and_ranks(helpers, session):
    x = np.arange(2 * 3 * 4 * 5 * 6, dtype=np.float32).reshape(2, 3, 4, 5, 6)
    bits, sizes = session.run(helpers.reread(x))
    np.testing.assert_array_equal(bits, x.ravel().view(np.uint32))
    assert sizes.tolist() == [6, 4, 30]


def test_a_seed_gives_tensorflows_numbers(helpers, session):
    """The expected values are from TensorFlow's RandomUniform and RandomUniformInt."""
    outputs = helpers.draws(seed=3, seed2=9)
    floats, doubles, dice = session.run(outputs)
    assert floats[[0, 5]].tolist() == [0.8105223178863525, 0.5714657306671143]
    assert doubles[:2].tolist() == [0.48417873323575034, 0.5179117254450596]
    assert dice.tolist() == [2, 4, 1, 5, 3, 0]
    assert not set(session.run(outputs[0])) & set(floats)


def test_no_seed_gives_other_numbers_each_time(helpers, session):
    first, second = session.run([helpers.draws()[1], helpers.draws()[1]])
    assert not set(first) & set(second)
