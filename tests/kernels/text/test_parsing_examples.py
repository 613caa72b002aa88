"""Parsing `tf.train.Example` messages, which are framed by hand here."""

import random
import struct

import numpy as np
import pytest

import flowexec as fx
from support.ops import refused
from support.text import node, results

NO_KEYS, REQUIRED = np.empty(0, object), np.zeros(0, "float32")


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


def feature(values):
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, x) for x in values))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, bytes(values)))


def example(**features):
    entries = (field(1, key.encode()) + field(2, feature(x)) for key, x in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def arguments(default=REQUIRED, shape=(2,)):
    """A node's other inputs and its attrs, for a sparse `s`, a dense `x` and a ragged `r`."""
    attrs = {"num_sparse": 1, "sparse_types": ["string"], "dense_shapes": [shape]}
    attrs |= {"ragged_value_types": ["int64"], "ragged_split_types": ["int32"]}
    return [NO_KEYS, ["s"], ["x"], ["r"], default], attrs


def parse(examples, **how):
    inputs, attrs = arguments(**how)
    return results("ParseExampleV2", np.array(examples, object), *inputs, **attrs)


def test_dense_sparse_and_ragged_features_are_read():
    examples = [example(x=[1.0, 2.0], r=[5, 6], other=[1]), example(s=[b"a", b"\xff"])]
    *sparse, dense, values, splits = parse(examples, default=np.float32([7, 8]))
    assert sparse == [[[1, 0], [1, 1]], [b"a", b"\xff"], [2, 2]]
    assert (dense, values, splits) == ([[1, 2], [7, 8]], [5, 6], [0, 2, 2])


def test_a_scalar_gives_no_batch_axis_and_an_empty_batch_no_rows():
    assert parse(example(x=[1.0, 2.0], s=[b"a"]))[:4] == [[[0]], [b"a"], [1], [1, 2]]
    assert parse([]) == [[], [], [0, 0], [], [], [0]]


def test_a_feature_of_open_length_is_padded_to_the_longest():
    dense = parse([example(x=[1.0]), example(x=[2.0, 3.0])], default=np.float32(9), shape=[None])[3]
    assert dense == [[1, 9], [2, 3]]


def test_of_two_joined_examples_the_later_feature_wins():
    assert parse([example(x=[1.0, 2.0]) + example(x=[3.0, 4.0])])[3] == [[3, 4]]


def test_the_older_ops_take_their_keys_in_other_ways():
    given, how = example(x=[1.0, 2.0]), {"sparse_types": [], "dense_shapes": [[2]]}
    batch = results("ParseExample", [given], NO_KEYS, "x", REQUIRED, Nsparse=0, Ndense=1, **how)
    keys = {"num_sparse": 0, "sparse_keys": [], "dense_keys": ["x"]}
    assert batch == [results("ParseSingleExample", given, REQUIRED, **keys, **how)] == [[1, 2]]


@pytest.mark.parametrize(
    ("bad", "saying"),
    [
        (example(r=[1]), "feature 'x' of example 1 is missing, and has no default"),
        (example(x=[1.0]), "feature 'x' of example 1 has 1 values, but its shape is [2]"),
        (example(x=[1, 2]), "must be in float_list, but is in int64_list"),
        (example(x=[1.0, 2.0])[:-1], "example 1 is not a serialised tf.train.Example"),
    ],
)
def test_a_bad_example_is_named(bad, saying):
    with refused(saying):
        parse([example(x=[1.0, 2.0]), bad])


def test_damaged_examples_are_read_or_refused(session):
    rng, whole = random.Random(0), example(x=[1.0, 2.0], s=[b"ab"], r=[1, 2, 3])
    (inputs, attrs), x = arguments(np.float32([0, 0])), fx.placeholder("string", ["n"])
    outputs, refusals = node("ParseExampleV2", x, *inputs, **attrs), 0
    assert outputs[3].shape == ["n", 2]
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        try:
            assert session.run(outputs, {x: np.array([bytes(damaged)], object)})[3].shape == (1, 2)
        except fx.InvalidArgumentError:
            refusals += 1
    assert 0 < refusals < 300
