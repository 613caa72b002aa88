"""A user's typed script. Under `mypy --strict` it also checks what builders are said to return."""

from typing import NamedTuple, assert_type

import numpy as np

import flowexec as fx
from flowexec import Node, Tensor


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


def both(a: Tensor, b: Tensor) -> Pair:
    return Pair(a + b, a - b)


def test_results_have_their_declared_types(graph: fx.Graph) -> None:
    x = fx.placeholder("float32", ["batch", 4])
    flag, total = fx.sum(x) > 0, fx.Variable(np.zeros(4, "float32"))
    tensors = [
        assert_type(fx.cond(flag, lambda: x, lambda: -x), Tensor),
        assert_type(fx.cond(flag, lambda: 1, lambda: 2.5), Tensor),
        assert_type(fx.while_loop(lambda i: i < 3, lambda i: i + 1, 0), Tensor),
        assert_type(fx.while_loop(lambda v: flag, lambda v: v, x, [None, 4]), Tensor),
        assert_type(fx.map_fn(fx.sum, x), Tensor),
        assert_type(fx.map_fn(lambda row: row * 2, [[1, 2]], limit=2), Tensor),
        assert_type(fx.batched(lambda rows: rows + 1, x, max_size=8), Tensor),
        assert_type(fx.batched(lambda rows: rows + 1, [x], max_wait=1), Tensor),
        fx.map_fn(lambda a, b, c: a + b * c, (x, x, x)),
        assert_type(total.assign_add([1, 2, 3, 4]), Tensor),
        assert_type(fx.unique(x), Tensor),
        assert_type(x.astype(np.int8).reshape(-1, 2).sum(axis=(0, 1), keepdims=True), Tensor),
        assert_type(x.transpose(1, 0).clip(0, x.max()).std(ddof=1).real, Tensor),
        assert_type(fx.concat([x, [[1.0] * 4]], axis=fx.rank(x) - 2), Tensor),
    ]
    assert {type(result) for result in tensors} == {Tensor}
    tuples = [
        assert_type(fx.cond(flag, lambda: (x, x), lambda: (x, -x)), tuple[Tensor, Tensor]),
        assert_type(fx.while_loop(lambda a, b: flag, both, (x, x)), tuple[Tensor, Tensor]),
        assert_type(
            fx.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v), (0, x)), tuple[Tensor, ...]
        ),
        assert_type(fx.map_fn(lambda row: fx.top_k(row, 2), x), tuple[Tensor, Tensor]),
        assert_type(fx.unique(x, return_inverse=True), tuple[Tensor, Tensor]),
    ]
    assert {tuple(map(type, result)) for result in tuples} == {(Tensor, Tensor)}
    pairs = [
        assert_type(fx.cond(flag, lambda: both(x, x), lambda: (x, x)), Pair),
        assert_type(fx.while_loop(lambda a, b: flag, both, Pair(x, x)), Pair),
        assert_type(fx.map_fn(both, (x, x)), Pair),
        assert_type(fx.batched(both, [x, x]), Pair),
    ]
    assert {type(result) for result in pairs} == {Pair}
    lists = [
        assert_type(fx.while_loop(lambda a, b: flag, both, [x, x]), list[Tensor]),
        assert_type(fx.split(x, 2, axis=1), list[Tensor]),
    ]
    assert {type(result) for result in lists} == {list}
    named = assert_type(fx.map_fn(lambda row: {"sum": fx.sum(row)}, x), dict[str, Tensor])
    node = assert_type(fx.cond(flag, lambda: total.assign(x[0]).node, lambda: None), Node)
    assert (type(named), type(node)) == (dict, Node)
