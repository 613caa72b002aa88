import asyncio

import numpy as np
import pytest

import flowexec as fx
from support.gates import start_step
from support.policies import LONG, Held, begun, op_from, user


def failing(times=np.inf, style="coroutine"):
    calls = []

    def call(x):
        calls.append(x)
        if len(calls) <= times:
            raise KeyError("no such row")
        return x + 1

    return op_from(style, call), calls


@pytest.mark.parametrize("optimize", [True, False])
def test_it_gives_what_the_function_does_with_the_same_shapes(graph, x, optimize):
    scale, weights = fx.placeholder("float32", []), np.arange(3, dtype="float32")

    def fn(x):
        kept = x[x > 0]
        return {"outer": x[:, None] * weights * scale, "rest": (kept, kept * 2, x.sum())}

    results = fx.guarded(fn, [x], timeout=LONG, name="part")
    assert results["outer"].node.name == "part"
    assert str(results["outer"].shape) == "[n, 3]"
    assert results["rest"][0].shape == results["rest"][1].shape
    with fx.Session(graph, optimize=optimize) as session:
        got, wanted = session.run([results, fn(x)], {x: [1, -2, 3], scale: 2})
    np.testing.assert_equal(got, wanted)


async def test_the_whole_part_is_retried(session, x, style, mode):
    (first, firsts), (second, _) = failing(0, style), failing(2, style)
    y = fx.guarded(lambda x: second(first(x) * 2), [x], retries=2, retry_on=KeyError, name="part")
    assert await start_step(mode, session, y, {x: [1]}) == 5
    assert (len(firsts), session.stats()["nodes"]["part"]["retries"]) == (3, 2)


async def test_a_failure_names_the_node_inside(session, x, style, mode):
    op, _ = failing(style=style)
    y = fx.guarded(lambda x: op(x, name="inner"), [x], limit=1, name="part")
    with pytest.raises(fx.UnknownError) as caught:
        await start_step(mode, session, y, {x: [1]})
    assert caught.value.node_name == "part/body/inner"
    assert isinstance(caught.value.__cause__, KeyError)


async def test_a_budget_stops_the_part_and_its_fallback_answers(session, x, waiting_style, mode):
    held, count = Held(waiting_style), fx.placeholder("int32", [])
    results = fx.guarded(
        lambda x, count: {"y": held(x), "flags": (True, count)},
        [x, count],
        budget=0.2,
        fallback=lambda x, count: {"flags": [False, type(count) is int], "y": [0] * len(x)},
    )
    session.compile(results, [x, count])
    got = await start_step(mode, session, results, {x: [1, 2], count: 5})
    np.testing.assert_equal(got, {"y": [0, 0], "flags": (False, 1)})
    for call in held.calls:
        await call.told
        call.finish()


def test_a_budget_stops_built_in_ops(session, x):
    def endless(x):
        return fx.while_loop(lambda x: x[0] > 0, lambda x: [x * 1.0], [x])[0]

    y = fx.guarded(endless, [x], budget=0.05, fallback=lambda x: -x, limit=1)
    assert [session.run(y, {x: [value]}) for value in (1, 2)] == [-1, -2]


@pytest.mark.parametrize(
    ("fallback", "saying"),
    [
        (lambda x: x, "must return a dict with the keys"),
        (lambda x: {"y": (x,)}, "a list or a tuple of 2"),
        (lambda x: {"y": (x, x[1:])}, "does not fit"),
        (lambda x: {"y": (x, ["a", "b"])}, "output 1"),
    ],
)
def test_a_fallback_is_held_to_the_results(session, x, fallback, saying):
    op, _ = failing()
    results = fx.guarded(lambda x: {"y": (op(x), x)}, [x], fallback=fallback, name="part")
    with pytest.raises(fx.OpError, match=f"(?s)node 'part'.*{saying}"):
        session.run(results, {x: [1, 2]})


def test_a_name_inside_means_the_same_size_as_outside(session, x):
    other = fx.placeholder("float32", [None])
    y = fx.guarded(lambda v: fx.ensure_shape(v, ["n"]), [other], retries=1) + x
    with pytest.raises(fx.InvalidArgumentError, match="n is 3"):
        session.run(y, {x: [1, 2, 3], other: [1]})


async def test_its_kernels_have_the_steps_id_deadline_variables_and_loop(session, x):
    seen = []

    @fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
    async def note(x):
        context = fx.current_context()
        seen.append((context.step_id, context.deadline, user.get(), asyncio.get_running_loop()))
        return x

    user.set("ann")
    await session.run_async(fx.guarded(note, [note(x)], retries=1), {x: [1]}, timeout=LONG)
    assert seen[0] == seen[1]


async def test_a_slot_is_kept_until_the_kernels_inside_have_really_ended(session, x):
    held = Held("thread")
    y = fx.guarded(held, [x], limit=1)
    first = await begun(session, y, {x: [1]})
    call = await held.call(0)
    first.cancel()
    await asyncio.wait([first])
    second = await begun(session, y, {x: [2]})
    for _ in range(10):
        await asyncio.sleep(0)
    assert session.stats()["nodes"][y.node.name]["calls"] == 2
    assert len(held.calls) == 1
    call.finish()
    (await held.call(1)).finish()
    assert await second == 3


@pytest.mark.parametrize("batch", [None, fx.Batch(2, 0)])
async def test_an_op_inside_may_have_the_same_limit(session, x, style, mode, batch):
    limit = fx.Limit(1)
    y = fx.guarded(op_from(style, lambda x: x + 1, limit=limit, batch=batch), [x], limit=limit)
    steps = [start_step(mode, session, y, {x: [i]}) for i in range(4)]
    assert await asyncio.gather(*steps) == [1, 2, 3, 4]


async def test_ops_inside_share_batches_across_steps(session, x):
    y = fx.guarded(op_from("coroutine", lambda x: x, batch=fx.Batch(3, LONG)), [x], limit=3)
    assert await asyncio.gather(*(session.run_async(y, {x: [i]}) for i in range(3))) == [0, 1, 2]


def test_one_worker_is_enough(graph):
    x = fx.placeholder("float32", [None, None])
    y = fx.guarded(lambda x: fx.guarded(lambda x: x @ x, [x], retries=1) @ x, [x], timeout=LONG)
    with fx.Session(graph, threads=1) as session:
        assert session.run(y, {x: np.eye(400)}, timeout=LONG).trace() == 400


def test_a_cache_is_keyed_by_what_the_function_captures_too(session, x):
    scale, calls = fx.placeholder("float32", []), []
    op = op_from("inline", lambda x: calls.append(x) or x, pure=True)
    y = fx.guarded(lambda x: op(x) * scale * np.ones(50_000, "float32")[:1], [x], cache=8)
    assert [session.run(y, {x: [3], scale: s}) for s in (1, 2, 1)] == [3, 6, 3]
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["op", "random", "variable"])
def test_a_bare_cache_size_needs_a_pure_function(graph, x, kind):
    variable = fx.Variable(1.0)
    fn = {
        "op": failing()[0],
        "random": lambda x: x + fx.random_uniform([]),
        "variable": lambda x: x * variable.read(),
    }[kind]
    with pytest.raises(fx.InvalidArgumentError, match="is not pure"):
        fx.guarded(fn, [x], cache=8)


async def test_batched_takes_the_other_policies_and_falls_back_for_one_request_alone(session, x):
    def checked(x):
        with x.graph.control_dependencies([fx.assert_that(fx.all(x >= 0), "negative")]):
            return fx.sqrt(x)

    y = fx.batched(checked, [x], 3, LONG, fallback=lambda x: x * 0, limit=1, timeout=LONG)
    steps = [session.run_async(y, {x: [value]}) for value in (4, -1, 9)]
    assert await asyncio.gather(*steps) == [2, 0, 3]


def test_a_function_that_has_it_can_be_inlined_and_batched():
    op, _ = failing()

    @fx.function(inputs=["x: float32[n]"])
    def inner(x):
        return fx.guarded(op, [x], fallback=lambda x: -x) * 2

    @fx.function(inputs=["x: float32[rows]"])
    def outer(x):
        return fx.batched(inner, [inner(x)], retries=1), fx.map_fn(lambda r: inner(r[None])[0], x)

    with outer:
        np.testing.assert_equal(outer([1, 2]), ([4, 8], [-2, -4]))
    with fx.Graph(), pytest.raises(fx.InvalidArgumentError, match="Softmax"):
        fx.batched(lambda x: fx.guarded(fx.softmax, [x]), [fx.placeholder("float32", ["n"])])


def test_effects_inside_run_though_they_are_unused():
    @fx.function()
    def count():
        total = fx.Variable(0)
        fx.guarded(lambda: [total.assign_add(1)], [], retries=1)
        return total.read()

    with count:
        assert [count(), count()] == [1, 2]


def test_a_trace_shows_the_nodes_inside_and_numbers_are_checked_there(graph, x):
    y = fx.guarded(lambda x: fx.log(x, name="log"), [x], retries=1, name="part")
    with fx.Session(graph, optimize=False) as session:
        session.run(y, {x: [1]}, trace=(trace := fx.Trace()))
    assert {"part", "part/body/log"} <= {span.name for span in trace.steps[0].spans}
    with fx.Session(graph, check_numerics=True) as session:
        with pytest.raises(fx.OpError, match="part/body/log"):
            session.run(y, {x: [-1]})
        assert session.stats()["retries"] == 0


def test_a_saved_graph_keeps_the_policies_that_are_plain_data(graph, x, tmp_path):
    cache = fx.Cache(4, ttl=LONG, by_row=True)
    y = fx.guarded(fx.exp, [x], limit=2, retries=1, timeout=5, cache=3, name="a")
    fx.batched(fx.negative, [y], cache=cache, name="b")
    graph.save(tmp_path / "graph.pb")
    loaded = fx.load(tmp_path / "graph.pb")
    for name in "ab":
        assert loaded.node(name)._attrs["policies"] == graph.node(name)._attrs["policies"]
    with fx.Session(loaded) as session:
        assert [session.run("b", {"x": [0]}) for _ in range(2)] == [-1, -1]
        assert session.stats()["cache_hits"] == 2


@pytest.mark.parametrize("policy", [{"fallback": lambda x: x}, {"limit": fx.Limit(1)}])
def test_a_policy_that_is_a_python_object_is_not_lost_in_silence(graph, x, tmp_path, policy):
    fx.guarded(fx.exp, [x], name="part", **policy)
    with pytest.raises(fx.InvalidArgumentError, match=f"'part': its {next(iter(policy))} is a"):
        graph.save(tmp_path / "graph.pb")


@pytest.mark.parametrize(
    ("policies", "saying"),
    [
        ({"retrys": 1}, "retries"),
        ({"budget": 1}, "without a fallback"),
        ({"batch": 8}, "fx.Batch"),
        ({"limit": 0}, "a limit"),
        ({"fallback": lambda: 0}, "one argument for each of the 1 inputs"),
    ],
)
def test_bad_policies_are_refused_and_leave_no_node(graph, x, policies, saying):
    with pytest.raises(fx.InvalidArgumentError, match=saying):
        fx.guarded(fx.exp, [x], **policies)
    assert len(graph.nodes) == 1


async def test_closing_waits_for_a_kernel_inside(graph, x):
    held = Held("thread")
    y = fx.guarded(held, [x], budget=0.2, fallback=lambda x: x)
    async with fx.Session(graph) as session:
        step = await begun(session, y, {x: [1]})
        call = await held.call(0)
        await step
    assert not held.closed.done()
    call.finish()
    await held.closed
