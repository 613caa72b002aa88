import gc

import numpy as np
import pytest

import flowexec as fx
from flowexec.kernels.text import tables


def lookup(query, keys, values, default):
    operands = [x if isinstance(x, fx.Tensor) else fx.constant(x) for x in (keys, values, default)]
    return query.graph.create_node("fx.Lookup", [query, *operands]).outputs[0]


def objects(items):
    return np.array(items, object)


@pytest.mark.parametrize(
    ("keys", "query", "expected"),
    [
        (objects(["a", "é", "a"]), objects([["é", "b"], ["a", b"a"]]), [[1, -1], [2, -1]]),
        (np.int64([5, -(2**62), 5]), np.int64([5, 6, -(2**63), -(2**62)]), [2, -1, -1, 1]),
        (np.float32([np.nan, 0, np.inf]), np.float32([-0.0, np.nan, 1, np.inf]), [1, 0, -1, 2]),
        (np.float32([1, 2]), np.float32(np.nan), -1),
        (np.int32([]), np.int32([1]), [-1]),
        (np.int32([1]), np.int32([]), []),
    ],
)
def test_lookup_gives_the_value_of_the_last_equal_key_or_the_default(keys, query, expected):
    with fx.Graph() as g:
        x = fx.placeholder(query.dtype, query.shape)
        y = lookup(x, keys, np.arange(len(keys), dtype="int32"), -1)
    assert fx.Session(g).run(y, {x: query}).tolist() == expected


def test_values_may_be_rows_and_a_lookup_may_be_batched():
    @fx.function(inputs=["x: int32[n]"])
    def f(x):
        return fx.batched(lambda x: lookup(x, [7, 8], [[1, 2], [3, 4]], [0, 9]), [x], max_size=4)

    with f:
        assert f([8, 0]).tolist() == [[3, 4], [0, 9]]


def test_constant_keys_are_indexed_once_and_the_index_is_freed_with_them(monkeypatch):
    built, new_index = [], tables._new_index
    monkeypatch.setattr(tables, "_new_index", lambda keys: built.append(1) or new_index(keys))
    gc.collect()
    before = len(tables._INDEXES)

    @fx.function(inputs=["x: string[n]"])
    def f(x):
        return lookup(x, objects(["a", "b"]), [1, 2], 0)

    with f:
        assert [f([x]).item() for x in "abc"] == [1, 2, 0]
    assert (len(built), len(tables._INDEXES)) == (1, before + 1)
    del f
    gc.collect()
    assert len(tables._INDEXES) == before


def test_fed_keys_may_change_between_steps():
    @fx.function(inputs=["x: int32[n]", "keys: int32[2]"])
    def f(x, keys):
        return lookup(x, keys, [1, 2], 0)

    keys = np.int32([5, 6])
    view = keys.view()
    view.setflags(write=False)
    with f:
        assert f([5], view).tolist() == [1]
        keys[:] = 6, 5
        assert f([5], view).tolist() == [2]


def test_a_table_needs_a_value_for_each_key():
    with fx.Graph(), pytest.raises(fx.InvalidArgumentError, match="2 keys, but 3 values"):
        lookup(fx.placeholder("int32", ["n"]), [1, 2], [1, 2, 3], 0)
