import collections
import inspect

import numpy as np
import pytest

import flowexec as fx

Pair = collections.namedtuple("Pair", ["left", "right"])


async def test_results_come_in_the_structure_of_the_fetches(session):
    x = fx.placeholder("int32", [], name="x")
    y, nothing = fx.add(x, 1, name="y"), fx.no_op(name="nothing")
    fetches = {"a": [y, ("y:0", "y", y.node)], "b": Pair("nothing", x), "c": [], "d": nothing}
    want = {"a": [2, (2, 2, None)], "b": Pair(None, 1), "c": [], "d": None}
    function = session.compile(fetches, ["x"])
    for got in (
        session.run(fetches, {"x": 1}),
        await session.run_async(fetches, {"x:0": 1}),
        function(1),
        await function.run_async(1),
    ):
        assert got == want
        assert type(got["b"]) is Pair
        assert (type(got["a"][0]), got["a"][0].shape) == (np.ndarray, ())


def test_run_async_returns_a_coroutine(session):
    step = session.run_async([])
    assert inspect.iscoroutine(step)
    step.close()


def test_a_session_sees_nodes_added_later(graph, session):
    x = fx.constant(1)
    assert session.run(x) == 1
    assert session.run(x + 1) == 2
    assert session.graph is graph


def test_one_output_of_a_node_may_be_fed_while_another_is_computed(session):
    first, second = fx.op(outputs=["a: int32", "b: int32"])(lambda: (1, 2))()
    assert session.run([first * 10, second * 10], {first: 5}) == [50, 20]


def test_an_unfed_placeholder_is_named(session):
    x = fx.placeholder("float32", ["n", 3], name="features")
    with pytest.raises(fx.InvalidArgumentError, match=r"'features'.*float32\[n, 3\]") as caught:
        session.run(x + 1)
    assert caught.value.phase == "feed"


@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ((2, 4), (4,), r"\[2, 4\] does not fit \[n, 3\]"),
        ((3,), (2,), r"\[3\] does not fit \[n, 3\]"),
        ((2, 3), (5,), r"2\*n cannot be 5 when n is 2"),
    ],
)
def test_feeds_must_fit_their_shapes_and_each_other(session, first, second, complaint):
    a, b = fx.placeholder("float32", ["n", 3]), fx.placeholder("float32", ["2*n"])
    function = session.compile(a, [a, b])
    assert function(np.ones((2, 3)), np.ones(4)).shape == (2, 3)
    with pytest.raises(fx.InvalidArgumentError, match=complaint):
        function(np.ones(first), np.ones(second))


def test_a_name_is_bound_for_one_step_only(session):
    x, y = fx.placeholder("float32", [2]), fx.placeholder("int32", [None])
    function = session.compile(fx.ensure_shape(fx.reshape(x, y), ["a", "b"]), [x, y])
    assert [function([1, 2], shape).shape for shape in ([1, 2], [2, 1])] == [(1, 2), (2, 1)]


def test_a_tensor_that_a_shape_was_inferred_from_cannot_be_fed(session):
    rows, unrelated = fx.constant(2), fx.constant(2)
    y = fx.reshape(np.zeros(6), [rows + 0, -1], name="reshaped")
    with pytest.raises(fx.InvalidArgumentError, match="'reshaped' was inferred from its value"):
        session.run(y, {rows: 3})
    assert session.run(unrelated + 1, {unrelated: 5}) == 6


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda s, x, alien: s.run(3), "cannot fetch 3"),
        (lambda s, x, alien: s.run([alien]), "not in this session's graph"),
        (lambda s, x, alien: s.run(x, {alien: 1}), "not in this session's graph"),
        (lambda s, x, alien: s.run("input:0"), "did you mean 'inputs'"),
        (lambda s, x, alien: s.run(x, [1]), "feeds is a dict"),
        (lambda s, x, alien: s.run(x, {x.node: 1}), "feed a tensor or its name"),
        (lambda s, x, alien: s.run(x, {x: 1, "inputs": 2}), "fed twice"),
        (lambda s, x, alien: s.run(x, {x: 1}, timeout="1"), "number of seconds"),
        (lambda s, x, alien: s.compile(x, [x], timeout=float("nan")), "number of seconds"),
        (lambda s, x, alien: s.compile(x, [x])(1, 2), r"each of \['inputs:0'\], but got 2"),
        (lambda s, x, alien: fx.Session(x), "runs an fx.Graph"),
    ],
)
def test_misuse_is_explained(session, call, complaint):
    x = fx.placeholder("int32", name="inputs")
    with fx.Graph():
        alien = fx.constant(1)
    with pytest.raises(fx.OpError, match=complaint):
        call(session, x, alien)


def test_a_closed_session_refuses_everything(session):
    x = fx.constant(1)
    function = session.compile(x)
    session.close()
    for call in (function, lambda: session.run(x), lambda: session.compile(x)):
        with pytest.raises(fx.FailedPreconditionError, match="closed"):
            call()


def test_a_compiled_function_checks_every_call_however_many_have_passed(session):
    x, data = fx.placeholder("int32", [2], name="x"), np.array([1, 2], np.int32)
    function = session.compile(fx.reshape(x, x * 1, name="picky"), [x])
    for _ in range(2):
        assert function(data).tolist() == [[1, 2]]
    assert function(data.astype(">i4")).tolist() == [[1, 2]]
    for bad, phase in [(data.astype("f4"), "feed"), (data[:1], "feed"), (data + 1, "compute")]:
        with pytest.raises(fx.InvalidArgumentError) as caught:
            function(bad)
        assert (caught.value.phase, caught.value.step_id > 0) == (phase, True)
    with pytest.raises(fx.DeadlineExceededError):
        function(data, timeout=0)
    session.close()
    with pytest.raises(fx.FailedPreconditionError):
        function(data)


def test_sessions_and_functions_say_what_they_are(session):
    x = fx.placeholder("float32", ["n", 2], name="x")
    assert repr(session.compile(-x, [x])) == "<CompiledFunction of ('x:0' float32[n, 2])>"
    assert repr(session) == "<Session of <Graph of 2 nodes>>"
    session.close()
    assert repr(session).startswith("<Closed session")
