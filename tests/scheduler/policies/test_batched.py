import asyncio

import numpy as np
import pytest

import flowexec as fx
from support.gates import start_step
from support.ops import refused
from support.policies import LONG, Held, begun, cancel, op_from, user

WEIGHTS = np.arange(6, dtype="float32").reshape(2, 3)


async def test_a_model_runs_once_for_several_steps(session, mode):
    rows, weights = fx.placeholder("float32", ["batch", 2]), fx.constant(WEIGHTS)

    def model(x):
        return {"scores": fx.relu(x @ weights), "sums": [fx.sum(x, axis=1)]}

    y = fx.batched(model, [rows], max_size=4, max_wait=LONG)
    assert (str(y["scores"].shape), str(y["sums"][0].shape)) == ("[batch, 3]", "[batch]")
    feeds = [[[1, 2]], [[3, -4], [5, 6]], [[7, 8]]]
    results = await asyncio.gather(*(start_step(mode, session, y, {rows: x}) for x in feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result["scores"], np.maximum(feed @ WEIGHTS, 0))
        np.testing.assert_array_equal(result["sums"][0], np.sum(feed, axis=1))
    assert session.stats()["batch_sizes"] == {4: 1}


async def test_steps_of_different_plans_share_a_batch(session):
    row = fx.placeholder("float32", [1, 2])
    y = fx.batched(lambda x: x @ WEIGHTS, row, max_size=2, max_wait=LONG)
    f = session.compile(y + 1, [row])
    plain, more = await asyncio.gather(session.run_async(y, {row: [[1, 0]]}), f.run_async([[0, 1]]))
    assert (plain.tolist(), more.tolist()) == ([[0, 1, 2]], [[4, 5, 6]])


async def test_steps_share_only_if_what_the_function_captures_is_the_same(session, x):
    scale, shift = fx.placeholder("float32", []), fx.constant(np.float32(0))
    y = fx.batched(lambda x: x * scale + shift, [x], max_size=2, max_wait=LONG)
    feeds = [{scale: 2}, {scale: 3}, {scale: 2, shift: 0.5}] * 2
    steps = [session.run_async(y, {x: [i], **feed}) for i, feed in enumerate(feeds)]
    assert await asyncio.gather(*steps) == [0, 3, 4.5, 6, 12, 10.5]


async def test_kernels_inside_see_the_joined_rows_and_no_caller(session, x, waiting_style):
    op = Held(waiting_style)
    y = fx.batched(lambda x: op(x * 2) * 10, [x], max_size=3, max_wait=LONG)
    user.set("ann")
    leaver, *steps = [await begun(session, y, {x: [i]}) for i in range(3)]
    call = await op.call(0)
    await cancel(leaver)
    assert (call.x.tolist(), call.user, call.told.done()) == ([0, 2, 4], None, False)
    call.finish()
    assert await asyncio.gather(*steps) == [30, 50]


async def test_a_body_is_stopped_when_its_last_caller_leaves(session, x, waiting_style):
    first, second = Held(waiting_style), Held("coroutine")
    step = await begun(session, fx.batched(lambda x: second(first(x)), [x], 1), {x: [1]})
    call = await first.call(0)
    await cancel(step)
    await call.told
    call.finish()
    await session.aclose()
    await first.closed
    assert not second.calls


@pytest.mark.parametrize("has_kernel", [False, True])
async def test_a_failure_names_the_node_inside_for_the_step_at_fault(session, has_kernel):
    def model(ids):
        rows = fx.gather(fx.constant([10.0, 20.0, 30.0]), ids, name="rows")
        return op_from("inline", lambda x: x, retries=1)(rows) if has_kernel else rows

    ids = fx.placeholder("int32", [None])
    f = session.compile(fx.batched(model, [ids], 4, LONG, name="model"), [ids])
    results = await asyncio.gather(
        *(f.run_async([i]) for i in (0, 7, 1, 2)), return_exceptions=True
    )
    assert results.pop(1).node_name == "model/body/rows"
    assert results == [10, 20, 30]


async def test_padding_and_splitting(session):
    ids = fx.placeholder("int32", ["batch", "seq"])
    y = fx.batched(lambda x: (x * 2, fx.min(x, axis=1)), [ids], 2, LONG, pad={"seq": 99})
    f = session.compile(y, [ids])
    many, one = await asyncio.gather(f.run_async([[1], [2], [3]]), f.run_async([[5, 4]]))
    assert [x.tolist() for x in many] == [[[2], [4], [6]], [1, 2, 3]]
    assert [x.tolist() for x in one] == [[[10, 8]], [4]]


async def test_it_nests_with_itself_and_with_control_flow(session, x, mode):
    def twice(x):
        return fx.batched(lambda x: fx.cond(True, lambda: x * 2, lambda: x), [x], 2, 0)

    def step(i, x):
        return i + 1, fx.batched(twice, [x], 3, 0)

    _, y = fx.while_loop(lambda i, x: i < 3, step, [0, x])
    result = await start_step(mode, session, y, {x: [1, 2, 3, 4]})
    assert result.tolist() == [8, 16, 24, 32]


def test_a_result_with_other_rows_fails(session, x):
    with pytest.raises(fx.InternalError, match="a row for each of the 2"):
        session.run(fx.batched(lambda x: x[1:], [x], 2, allow_mixing=True), {x: [1, 2]})


def test_numerics_are_checked_inside(graph, x):
    y = fx.batched(lambda x: fx.log(x, name="log"), [x], 1, name="model")
    with fx.Session(graph, check_numerics=True) as session, refused("'model/body/log'"):
        session.run(y, {x: [-1]})


@pytest.mark.parametrize(
    ("build", "saying"),
    [
        (lambda x: fx.batched(fx.sum, [x]), "result 0 of shape [] must have"),
        (lambda x: fx.batched(lambda x: fx.concat([x, x], 0), [x]), "must have"),
        (lambda x: fx.batched(lambda x: x[:, None] * x, [x]), "would change with the calls"),
        (lambda x: fx.batched(lambda rows: rows + x, [x]), "make it one of the inputs"),
        (lambda x: fx.batched(lambda: x, []), "an input that has rows"),
        (lambda x: fx.batched(fx.relu, [x], max_size=0), "max_size must be"),
        (lambda x: fx.batched(fx.relu, [x], pad={"seq": 0}), "cannot pad 'seq'"),
        (lambda x: fx.batched(None, [x]), "fn must be a function"),
    ],
)
def test_what_cannot_be_batched_is_refused_and_adds_nothing(graph, x, build, saying):
    with refused(saying):
        build(x)
    assert len(graph.nodes) == 1


@pytest.mark.parametrize("pad", [None, {"seq": 0.1}])
async def test_it_is_saved_and_loaded_with_its_settings(graph, tmp_path, pad):
    rows, scale = fx.placeholder("float64", [1, "seq"], name="rows"), fx.constant(np.float64(2))
    fx.batched(lambda x: fx.min(x * scale, axis=1), [rows], 2, LONG + 0.1, pad=pad, name="model")
    graph.save(tmp_path / "model.pb")
    loaded = fx.load(tmp_path / "model.pb")
    assert loaded.node("model").attrs["max_wait"] == LONG + 0.1
    feeds = [[[1.0]], [[2.0, 3.0]] if pad else [[2.0]]]
    async with fx.Session(loaded) as session:
        steps = [session.run_async("model", {"rows": feed}) for feed in feeds]
        assert await asyncio.gather(*steps) == [0.2 if pad else 2, 4]
        assert session.stats()["batch_sizes"] == {2: 1}
