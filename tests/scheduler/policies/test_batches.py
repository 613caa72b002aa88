import asyncio

import numpy as np
import pytest

import flowexec as fx
from support.gates import Signal, in_thread, start_step, until
from support.policies import LONG, Held, begun, cancel, op_from, user


def when_full(rows, **options):
    return fx.Batch(max_size=rows, max_wait=LONG, **options)


def lists(results):
    return [result.tolist() for result in results]


async def test_steps_share_a_call_and_each_gets_its_own_rows(session, x, style, mode):
    y = op_from(style, lambda x: x * 10, batch=when_full(6))(x)
    steps = [start_step(mode, session, y, {x: rows}) for rows in ([1], [2, 3], [4, 5, 6])]
    assert lists(await asyncio.gather(*steps)) == [[10], [20, 30], [40, 50, 60]]
    assert session.stats()["batch_sizes"] == {6: 1}


@pytest.mark.parametrize("rows", [[], [1]])
async def test_a_call_goes_alone_when_its_wait_is_up(session, x, mode, rows):
    y = op_from("inline", lambda x: x, batch=fx.Batch(8, max_wait=0.001))(x)
    assert (await start_step(mode, session, y, {x: rows})).tolist() == rows


async def test_a_node_whose_own_shape_is_static_is_joined_too(session):
    row = fx.placeholder("float32", [1])
    y = op_from("inline", lambda x: x + len(x), batch=when_full(2))(row)
    assert await asyncio.gather(*(session.run_async(y, {row: [i]}) for i in (0, 5))) == [2, 7]


async def test_no_call_has_more_rows_than_max_size(session, x):
    y = op_from("inline", lambda x: -x, batch=when_full(4))(x)
    feeds = [[1, 2, 3], list(range(10)), [7, 8]]
    steps = [await begun(session, y, {x: feed}) for feed in feeds[:2]]
    # Any sooner, the last call could take its turn between the parts, and not join the remainder.
    await until(lambda: session.stats()["batch_sizes"] == {3: 1, 4: 2})
    steps.append(await begun(session, y, {x: feeds[2]}))
    assert lists(await asyncio.gather(*steps)) == [[-i for i in feed] for feed in feeds]
    assert session.stats()["batch_sizes"] == {3: 1, 4: 3}


async def test_only_calls_whose_other_dimensions_and_scalars_agree_are_joined(session):
    seen = []

    @fx.op(inputs=["x: int32[n, d]", "k: int32[]"], outputs=["y: int32[n, d]"], batch=when_full(2))
    def times(x, k):
        seen.append((x.shape, k))
        return x * k

    x, k = fx.placeholder("int32", [None, None]), fx.placeholder("int32", [])
    f = session.compile(times(x, k), [x, k])
    calls = [([[1]], 2), ([[1, 2]], 2), ([[1]], 3)] * 2
    results = await asyncio.gather(*(f.run_async(*call) for call in calls))
    assert lists(results) == [[[2]], [[2, 4]], [[3]]] * 2
    assert sorted(seen) == [((2, 1), 2), ((2, 1), 3), ((2, 2), 2)]


async def test_a_padded_dimension_is_trimmed_from_the_results(session):
    seen = []

    @fx.op(
        inputs=["ids: int64[n, seq]"],
        outputs=["pairs: int64[n, seq, ..., seq]", "lengths: int64[n]"],
        shape_fn=lambda c: None,
        batch=when_full(3, pad={"seq": -1}),
    )
    def encode(ids):
        seen.append(ids.tolist())
        return ids[:, :, None] * ids[:, None, :], (ids >= 0).sum(axis=1)

    ids = fx.placeholder("int64", [None, None])
    f = session.compile(encode(ids), [ids])
    short, long = await asyncio.gather(f.run_async([[2], [3]]), f.run_async([[1, 2]]))
    assert seen == [[[2, -1], [3, -1], [1, 2]]]
    assert lists(short) == [[[[4]], [[9]]], [1, 1]]
    assert lists(long) == [[[[1, 2], [2, 4]]], [2]]


async def test_only_the_requests_at_fault_fail(session, x, style, mode):
    def root(x):
        if (x < 0).any():
            raise fx.InvalidArgumentError(f"no root of {x.min():g}")
        return np.sqrt(x)

    y = op_from(style, root, pure=True, batch=when_full(7))(x)
    steps = [start_step(mode, session, y, {x: [value]}) for value in (1, -4, 9, 16, 25, -36, 49)]
    results = await asyncio.gather(*steps, return_exceptions=True)
    assert "no root of -36" in str(results.pop(5))
    assert "no root of -4" in str(results.pop(1))
    assert results == [1, 3, 4, 5, 7]


async def test_a_kernel_that_loses_rows_gives_an_error(session):
    op = fx.op(inputs=["x: float32"], outputs=["y: float32"], batch=when_full(2))(lambda x: x[1:])
    with pytest.raises(fx.InternalError, match="a row for each of the 2"):
        await session.run_async(op([1.0, 2.0]))


def test_inputs_with_different_numbers_of_rows_are_refused(session):
    op = fx.op(inputs=["a: T", "b: T"], outputs=["y: T"], batch=when_full(2))(lambda a, b: a)
    with pytest.raises(fx.InvalidArgumentError, match=r"one number of rows.*\[2\], \[1\]"):
        session.run(op([1, 2], [3]))


async def test_a_caller_that_cancels_does_not_hurt_the_rest(session, x, waiting_style):
    op = Held(waiting_style, batch=when_full(3))
    y = op(x)
    user.set("ann")
    early, during = [await begun(session, y, {x: [i]}, timeout=LONG) for i in (1, 2)]
    await cancel(early)
    others = [await begun(session, y, {x: [i]}) for i in (3, 4)]
    call = await op.call(0)
    await cancel(during)
    assert (call.x.tolist(), call.user, call.deadline) == ([2, 3, 4], None, None)
    assert not call.told.done()
    call.finish()
    assert await asyncio.gather(*others) == [4, 5]


async def test_a_batch_is_cancelled_when_its_last_caller_leaves(session, x, waiting_style):
    op = Held(waiting_style, batch=when_full(2))
    y = op(x)
    steps = [await begun(session, y, {x: [i]}) for i in (1, 2)]
    call = await op.call(0)
    for step in steps:
        await cancel(step)
    await call.told
    if waiting_style != "coroutine":
        await session.aclose(drain=0)
        assert not op.closed.done()
        call.finish()
        await op.closed


async def test_a_batch_outlives_the_loop_of_the_step_that_opened_it(session, x):
    y = op_from("coroutine", lambda x: x + 1, batch=fx.Batch(8, max_wait=0.2))(x)
    has_opened, may_leave = Signal(), Signal()

    async def opener():
        await begun(session, y, {x: [1]})
        has_opened.set()
        await may_leave

    first = in_thread(asyncio.run, opener())
    await has_opened
    second = await begun(session, y, {x: [2]})
    may_leave.set()
    await first
    assert await second == 3


async def test_a_batch_takes_one_slot(session, x):
    op = Held("coroutine", batch=when_full(2), limit=1)
    y = op(x)
    steps = [await begun(session, y, {x: [i]}) for i in range(4)]
    for index in range(2):
        call = await op.call(index)
        assert len(op.calls) == index + 1
        call.finish()
    assert await asyncio.gather(*steps) == [1, 2, 3, 4]


async def test_a_cache_keeps_each_callers_rows_and_a_fallback_covers_only_the_culprit(session, x):
    def checked(x):
        assert 13 not in x
        return x + 1

    policies = {"batch": when_full(3), "cache": 8, "retries": 0, "fallback": lambda x: -x}
    f = session.compile(op_from("thread", checked, pure=True, **policies)(x), [x])
    assert await asyncio.gather(*(f.run_async([i]) for i in (1, 1, 13, 2))) == [2, 2, -13, 3]
    assert [f([1]), f([2])] == [2, 3]


async def test_the_rows_of_one_map_share_a_batch(session, mode):
    rows = fx.placeholder("float32", [4, 1])
    y = fx.map_fn(op_from("inline", lambda x: x + len(x), batch=when_full(4)), rows)
    assert (await start_step(mode, session, y, {rows: np.zeros((4, 1))})).tolist() == [[4]] * 4


async def test_closing_lets_a_waiting_batch_run(session, x):
    y = op_from("coroutine", lambda x: x + 1, batch=fx.Batch(8, max_wait=0.02))(x)
    step = await begun(session, y, {x: [1]})
    await session.aclose(drain=LONG)
    assert await step == 2


async def test_a_batch_goes_on_filling_while_it_waits_for_a_slot(session, x):
    op = Held("thread", batch=fx.Batch(8, max_wait=0), limit=1)
    y = op(x)
    steps = [await begun(session, y, {x: [0]})]
    first = await op.call(0)
    for i in range(1, 4):
        steps.append(await begun(session, y, {x: [i]}))
        with pytest.raises(fx.DeadlineExceededError):  # By when the others' waits are up.
            await session.run_async(y, {x: [-1]}, timeout=0.01)
    first.finish()
    second = await op.call(1)
    second.finish()
    assert second.x.tolist() == [1, 2, 3]
    assert await asyncio.gather(*steps) == [1, 2, 3, 4]
