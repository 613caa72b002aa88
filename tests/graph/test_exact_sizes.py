"""Sizes through whole graphs: unknown ones, broadcasts, reshapes and very large expressions."""

import itertools
import random

import numpy as np
import pytest

import flowexec as fx
from support.ops import define, refused, run
from support.sizes import assert_fits


def test_an_unknown_size_is_equal_to_itself(graph):
    x = fx.placeholder("float32", [None, 2, 4])
    same_rows = define(["x: float[n, 2, 4]"], ["y: float[n, 3, 5]"])(fx.tanh(x) + x)
    flat = [fx.reshape(y, [fx.shape(x)[0], -1]) for y in (x, same_rows)]
    assert [y.shape for y in flat] == [[None, 8], [None, 15]]
    assert flat[0].shape[0] is None
    assert flat[0].shape.names == set()
    assert run(flat[0], {x: np.zeros((0, 2, 4))}).shape == (0, 8)


def test_two_unknown_sizes_are_not_taken_to_be_equal(graph):
    x, y = (fx.placeholder("float32", [None, 4]) for _ in range(2))
    assert fx.reshape(x, [fx.shape(y)[0], -1]).shape == [None, None]
    assert fx.reshape(x + y, [fx.shape(y)[0], -1]).shape == [None, None]


def test_a_users_shape_function_sees_none_for_an_unknown_size(graph):
    seen = []
    op = define(
        ["x: float", "sizes: int32"],
        ["y: float"],
        shape_fn=lambda c: seen.extend([c.input(0)[0], *c.input_dims(1)]),
    )
    x = fx.placeholder("float32", [None, 3])
    op(x, fx.shape(x))
    assert seen == [None, None, 3]


def test_a_clash_between_unknown_sizes_is_left_to_the_run(graph):
    x = fx.placeholder("float32", [None])
    both = fx.stack([x, fx.concat([x, [1.0]], axis=0)])
    with pytest.raises(fx.InvalidArgumentError, match=r"shapes \[2\] and \[3\]"):
        run(both, {x: [1, 2]})


def test_feeds_that_share_an_unknown_size_must_agree_only_if_a_shape_relies_on_it(graph):
    x = fx.placeholder("float32", [None, 2, 4])
    y = fx.tanh(x)
    joined = fx.concat([x, y], axis=0)
    feeds = {x: np.ones((1, 2, 4)), y: np.ones((2, 2, 4))}
    assert run(joined, feeds).shape == (3, 2, 4)
    flat = fx.reshape(y, [rows := fx.shape(x)[0], -1], name="flat")
    assert run(flat, {**feeds, x: np.ones((2, 2, 4))}).shape == (2, 8)
    with refused("the size that inference took it to share is 1 elsewhere"):
        run(flat, feeds)
    with refused("the shape of node 'flat' was inferred from its value"):
        run(flat, {x: feeds[x], rows: 2})


def test_a_table_of_positions_that_is_cut_to_a_length_adds_to_that_length(graph):
    x = fx.placeholder("float32", ["batch", "seq", 4])
    positions = fx.constant(np.ones((3, 4), "float32"))[: fx.shape(x)[1]]
    assert str(positions.shape) == "[min(seq, 3), 4]"
    assert (x + positions).shape == (positions + x).shape == ["batch", "seq", 4]
    shifted = fx.constant(np.ones((3, 4), "float32"))[: fx.shape(x)[1] - 1]
    assert (x[:, 1:] + shifted).shape == ["batch", "max(seq-1, 0)", 4]


SIZES = ["n", "m", "min(n, 3)", "min(n, 1)", "max(n-1, 0)", "n//2", "(n+1)//2", "n+2", "n*m", "1"]


@pytest.mark.parametrize("first", SIZES)
def test_a_broadcast_never_states_what_a_run_contradicts(graph, first):
    for second in SIZES:
        try:
            shape = (fx.placeholder("int8", [first]) + fx.placeholder("int8", [second])).shape
        except fx.InvalidArgumentError:
            shape = None
        for n, m in itertools.product(range(7), range(4)):
            a, b = (eval(size, {"n": n, "m": m}) for size in (first, second))
            if a == b or 1 in (a, b):
                assert_fits(shape, np.broadcast_shapes(a, b), {"n": n, "m": m})


@pytest.mark.parametrize("seed", range(4))
def test_a_reshape_never_states_what_a_run_contradicts(seed):
    rng, runs = random.Random(seed), 0
    for _ in range(40):
        with fx.Graph():
            a, b = (fx.placeholder("int8", [rng.choice([name, name, None])]) for name in "nm")
            n, m = fx.shape(a)[0], fx.shape(b)[0]
            sizes = [n, m, n * m, n + 1, n // 2, 2, 4]
            x = fx.broadcast_to(0.0, rng.choices(sizes, k=rng.randint(1, 3)))
            target = [*rng.choices(sizes, k=rng.randint(0, 2)), rng.choice([-1, -1, n - 1, m])]
            try:
                y = fx.reshape(x, rng.sample(target, len(target)))
            except fx.InvalidArgumentError:
                continue
            # This shows what inference holds of the sizes that print as unknown.
            again = fx.reshape(y, [*(fx.shape(x)[i] for i in range(x.shape.rank - 1)), -1])
        with fx.Session(y.graph, optimize=seed % 2 == 0) as session:
            for tensor, i, j in itertools.product((y, again), (0, 1, 2, 4), (0, 1, 3)):
                try:
                    real = session.run(tensor, {a: np.zeros(i, "int8"), b: np.zeros(j, "int8")})
                except fx.InvalidArgumentError:
                    continue
                runs += 1
                assert_fits(tensor.shape, real.shape, {"n": i, "m": j})
    assert runs > 300


def test_rows_that_were_flattened_come_back_with_their_width(graph):
    x = fx.placeholder("float32", ["batch", "seq", 6])
    back = fx.reshape(fx.reshape(x, [-1, 6]), [fx.shape(x)[0], fx.shape(x)[1], -1])
    assert back.shape == x.shape
    assert run(back, {x: np.zeros((0, 2, 6))}).shape == (0, 2, 6)


def test_a_name_from_ensure_shape_wins_over_an_expression_and_is_checked(graph):
    x = fx.placeholder("float32", ["n"])
    assert fx.ensure_shape(x[1:], ["rest"]).shape == ["rest"]
    pinned = fx.ensure_shape(x[1:], ["(n+1)//2"])
    assert run(pinned, {x: [1, 2, 3]}).tolist() == [2, 3]
    with refused("(n+1)//2 cannot be 3 when n is 4"):
        run(pinned, {x: [1, 2, 3, 4]})


def test_an_op_can_declare_its_sizes_as_expressions(graph):
    @fx.op(inputs=["x: float32[n]"], outputs=["y: float32[max(n-1, 0), 2]"])
    def pairs(x):
        return np.stack([x[:-1], x[1:]], axis=1)

    x = fx.placeholder("float32", ["size"])
    y = pairs(x[::2])
    assert y.shape == ["max((size-1)//2, 0)", 2]
    assert [run(y, {x: np.ones(size)}).shape[0] for size in (0, 1, 5)] == [0, 0, 2]


def test_an_expression_that_grows_too_large_gets_a_name(graph):
    x = y = fx.placeholder("int8", ["n"], name="x")
    for start in range(1, 300):
        y = fx.concat([y, x[start:]], axis=0)
        assert y.shape[0] is not None
        assert len(str(y.shape)) < 200
    named = next(x for node in graph.nodes for x in node.outputs if ".size" in str(x.shape))
    assert str(named.shape) == f"[{named.node.name}.size]"
    assert "where it got a name, as its expression grew too large" in fx.explain_shape(named)
    assert run(y, {x: np.zeros(4, "int8")}).shape == (10,)


def test_a_feed_keeps_a_relation_between_its_unknown_sizes_that_a_shape_relies_on(graph):
    x = fx.placeholder("float32", [None])
    square, twice = x[:, None] * x, fx.concat([x, x], axis=0)
    assert run(-square, {square: np.ones((3, 2))}).shape == (3, 2)
    assert run(-twice, {twice: np.ones(3)}).shape == (3,)
    gap = fx.zeros([fx.shape(square)[0] - fx.shape(square)[1]])
    odd = fx.zeros([fx.shape(twice)[0] % 2])
    assert gap.shape == odd.shape == [0]
    assert run(gap, {square: np.ones((2, 2))}).shape == (0,)
    with refused("the size that inference took it to share is 3 elsewhere"):
        run(gap, {square: np.ones((3, 2))})
    for feeds in {twice: np.ones(3)}, {x: np.ones(2), twice: np.ones(6)}:
        with refused("breaks a relation between sizes that a shape needs"):
            run(odd, feeds)


@pytest.mark.parametrize("place", ["branch", "loop", "row", "after a branch"])
def test_feeds_must_agree_if_a_shape_relies_on_it_through_a_subgraph(graph, place):
    x = fx.placeholder("float32", [None, 2, 4])
    y, rows = fx.tanh(x), fx.shape(x)[0]

    def width(y):
        flat = fx.reshape(y, [rows, -1])
        assert flat.shape == [None, 8]
        return fx.shape(flat)[1]

    result = {
        "branch": lambda: fx.cond(True, lambda: width(y), lambda: 0),
        "loop": lambda: fx.while_loop(lambda i: i < 1, lambda i: i + width(y), 0),
        "row": lambda: fx.map_fn(lambda _: width(y), [0])[0],
        "after a branch": lambda: width(fx.cond(True, lambda: y, lambda: -y)),
    }[place]()
    assert run(result, {x: np.ones((2, 2, 4)), y: np.ones((2, 2, 4))}) == 8
    with refused("the size that inference took it to share is 1 elsewhere"):
        run(result, {x: np.ones((1, 2, 4)), y: np.ones((2, 2, 4))})
    with refused("was inferred from its value"):
        run(result, {x: np.ones((1, 2, 4)), rows: 2})


def test_a_name_is_kept_over_an_expression_that_must_equal_it(graph):
    x = fx.placeholder("float32", ["seq", 4])
    positions = fx.constant(np.ones((9, 4), "float32"))[: fx.shape(x)[0]]
    both = define(["a: float[n, 4]", "b: float[n, 4]"], ["y: float[n]"])
    for pair in (x, positions), (positions, x):
        assert fx.concat(pair, axis=1).shape == ["seq", 8]
        assert fx.stack(pair).shape == [2, "seq", 4]
        assert both(*pair).shape == ["seq"]
    assert fx.ensure_shape(x, ["(k+1)//2", None]).shape == ["(k+1)//2", 4]


def test_a_reshape_to_a_size_that_the_tensor_has_keeps_it_though_it_could_be_negative():
    with fx.Graph():
        x, other = fx.placeholder("float32", ["b", "n-3"]), fx.placeholder("float32", ["n"])
        y = fx.reshape(x, [fx.shape(other)[0] - 3, fx.shape(x)[0]])
    assert str(y.shape) == "[n-3, b]"
