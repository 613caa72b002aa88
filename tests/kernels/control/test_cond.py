from collections import namedtuple

import numpy as np
import pytest

import flowexec as fx


@pytest.fixture
def flag(graph):
    return fx.placeholder("bool", [], name="flag")


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["batch", 2], name="x")


async def test_each_branch_gives_its_own_results(session, flag, x, through):
    doubled = x * 2
    y = fx.cond(flag, lambda: through(x) + doubled, lambda: -x)
    assert str(y.shape) == "[batch, 2]"
    f = session.compile(y, [flag, x])
    assert session.run(y, {flag: True, x: [[1, 2]]}).tolist() == [[3, 6]]
    assert f(False, [[1, 2]]).tolist() == [[-1, -2]]
    assert (await f.run_async(True, [[2, 0]])).tolist() == [[6, 0]]


def test_the_branch_not_taken_runs_nothing(session, flag, calls):
    def otherwise():
        with session.graph.control_dependencies([fx.assert_that(False)]):
            return calls.note(2)

    y = fx.cond(flag, lambda: calls.note(1), otherwise)
    assert (session.run(y, {flag: True}), calls) == (1, [1])
    with pytest.raises(fx.InvalidArgumentError, match="node 'If/else/Assert'"):
        session.run(y, {flag: False})
    assert calls == [1]


def test_results_keep_their_structure(session, flag, x):
    pair = namedtuple("pair", "a b")
    result = fx.cond(
        flag,
        lambda: {"p": pair(x, 0), "q": [1, "yes"]},
        lambda: {"q": (2.5, "no"), "p": [np.ones((3, 2)), fx.sum(x)]},
    )
    assert (type(result["p"]), str(result["p"].a.shape)) == (pair, "[?, 2]")
    got = session.run(result, {flag: False, x: [[1, 2]]})
    assert (got["p"].a.shape, got["p"].b, got["q"]) == ((3, 2), 3, [2.5, "no"])


def test_a_branch_may_be_run_for_its_effects(session, flag, calls):
    node = fx.cond(flag, lambda: calls.note(7).node, lambda: None)
    assert [session.run(node, {flag: value}) for value in (False, True)] == [None, None]
    assert calls == [7]


def test_a_branch_may_wait_for_a_node_outside(session, flag, calls):
    before = calls.note(1)

    def then():
        with session.graph.control_dependencies([before]):
            return calls.note(2)

    session.run(fx.cond(flag, lambda: fx.cond(True, then, lambda: 0), lambda: 0), {flag: True})
    assert calls == [1, 2]


def test_the_outer_graph_stands_for_the_branch_inside_it(session, graph, flag, calls):
    def then():
        with graph:
            return graph.create_node("Neg", [calls.note(3)]).outputs[0]

    y = fx.cond(flag, then, lambda: 0)
    assert (session.run(y, {flag: False}), calls) == (0, [])
    assert (session.run(y, {flag: True}), calls) == (-3, [3])


def test_it_can_be_built_outside_a_with_block():
    with fx.Graph() as graph:
        n = fx.placeholder("int32", [])
    assert fx.Session(graph).run(fx.cond(n > 0, lambda: n + 1, lambda: 0), {n: 4}) == 5


@pytest.mark.parametrize(
    ("then", "otherwise", "why"),
    [
        (lambda x: x, lambda x: fx.cast(x, "int32"), r"float32\[batch, 2\] in then_fn but int32\["),
        (
            lambda x: x,
            lambda x: x[:, :1],
            r"\[batch, 2\] in then_fn but float32\[batch, 1\] in else",
        ),
        (lambda x: x, lambda x: x[0], r"\[batch, 2\] in then_fn but float32\[2\] in else_fn"),
        (lambda x: [x, x], lambda x: [x], "must return one structure"),
        (lambda x: {"a": x}, lambda x: {"b": x}, "must return one structure"),
        (lambda x: x, lambda x: None, "must return one structure.* gives None"),
        (lambda x: fx.placeholder("float32"), lambda x: x, "make it outside"),
    ],
)
def test_branches_that_do_not_fit_are_refused_and_add_nothing(graph, flag, x, then, otherwise, why):
    with pytest.raises(fx.InvalidArgumentError, match=f"node 'choice' .*{why}") as caught:
        fx.cond(flag, lambda: then(x), lambda: otherwise(x), name="choice")
    assert (caught.value.phase, len(graph.nodes)) == ("build", 2)
    assert "test_cond.py" in str(caught.value)


def test_shapes_may_differ_on_request(session, flag, x):
    y = fx.cond(flag, lambda: x, lambda: x[:, :1], same_shapes=False)
    assert str(y.shape) == "[batch, ?]"
    assert session.run(y, {flag: False, x: [[1, 2]]}).tolist() == [[1]]


def test_the_predicate_must_be_one_bool(session, x):
    for pred, why in [(x > 0, r"bool\[batch, 2\]"), (1, r"int32\[\]")]:
        with pytest.raises(fx.InvalidArgumentError, match=f"pred must be one bool, but is {why}"):
            fx.cond(pred, lambda: 1, lambda: 2)
    with pytest.raises(fx.InvalidArgumentError, match="then_fn must be a function"):
        fx.cond(True, x, lambda: x)
    unranked = fx.placeholder("bool")
    with pytest.raises(fx.InvalidArgumentError, match=r"\[2\]"):
        session.run(fx.cond(unranked, lambda: 1, lambda: 2), {unranked: [False, False]})


def test_a_tensor_cannot_leave_its_branch(graph, flag, x):
    inner = []
    fx.cond(flag, lambda: inner.append(x + 1) or x, lambda: x, name="choice")
    for use in (lambda: inner[0] * 2, lambda: x * inner[0], lambda: fx.sum(inner[0])):
        with pytest.raises(fx.InvalidArgumentError, match="only inside 'choice/then'"):
            use()


def test_a_captured_constant_can_be_fed_unless_a_shape_relies_on_it(session, flag, x):
    scale, dims = fx.constant(2.0), fx.constant([-1])
    y = fx.cond(flag, lambda: fx.reshape(x * scale, dims), lambda: x[:, 0], same_shapes=False)
    feeds = {flag: True, x: [[1, 2]]}
    assert session.run(y, feeds).tolist() == [2, 4]
    assert session.run(y, {**feeds, scale: 3}).tolist() == [3, 6]
    with pytest.raises(fx.InvalidArgumentError, match="inferred from its value"):
        session.run(y, {**feeds, dims: [2]})


def test_writing_to_a_result_changes_nothing_else(session, flag, x, calls):
    a, b = session.run(
        fx.cond(flag, lambda: (x + 1, x + 1), lambda: (x, x)), {flag: 1, x: [[0, 0]]}
    )
    assert not np.shares_memory(a, b)
    made = x + 1
    fetches = [fx.cond(flag, lambda: made, lambda: x), calls.note(made)]
    assert not session.run(fetches, {flag: True, x: [[0, 0]]})[0].flags.writeable
    constant = fx.cond(flag, lambda: np.ones(2), lambda: np.zeros(2))
    assert not session.run(constant, {flag: True}).flags.writeable


def test_only_a_costly_branch_leaves_the_event_loop(session, flag):
    x = fx.placeholder("float32", [None, None])
    f = session.compile(fx.cond(flag, lambda: x @ x, lambda: x), [flag, x])
    region = f._executable.plan.direct
    costs = [region.is_expensive([np.array(True), np.empty((n, n))]) for n in (8, 512)]
    assert costs == [False, True]
