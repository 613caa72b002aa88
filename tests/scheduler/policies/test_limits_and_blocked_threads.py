"""A run that holds up a call with a slot must not wait for that slot, however it came to."""

import asyncio
import contextvars
import threading

import pytest

import flowexec as fx
from support.gates import Signal, in_thread, until
from support.policies import Held, begun, cancel, op_from

# Only a run that would hang waits this long.
PATIENCE = 5


@pytest.mark.parametrize("style", ["thread", "coroutine"])
async def test_a_nested_run_knows_the_loop_that_its_parent_blocks(session, x, style):
    limit = fx.Limit(1)
    held, inner = Held("coroutine", limit=limit), op_from("inline", lambda x: -x, limit=limit)(x)
    outer = op_from(style, lambda value: session.run(inner, {x: value}, timeout=PATIENCE))
    holder = await begun(session, held(x), {x: [1]})
    assert session.run(outer(x), {x: [5]}, timeout=PATIENCE) == -5
    await cancel(holder)


@pytest.mark.parametrize(
    "sharing",
    [
        {"batch": fx.Batch(max_size=2, max_wait=600)},
        {"batch": fx.Batch(max_size=3, max_wait=0)},
        {"cache": 4},
        {"cache": 4, "batch": fx.Batch(max_size=1)},
    ],
)
async def test_a_blocking_run_joins_a_call_that_waits_for_its_loop(session, x, sharing):
    limit = fx.Limit(1)
    held = Held("coroutine", limit=limit)
    shared = op_from("coroutine", lambda x: -x, pure=True, limit=limit, **sharing)(x)
    on_session_loop = op_from("coroutine", lambda x: x)(x)
    holder = await begun(session, held(x), {x: [1]})
    opener = await begun(session, shared, {x: [2]})
    session.run(on_session_loop, {x: [0]})  # A batch that is due has now asked for its slot.
    assert session.run(shared, {x: [2]}, timeout=PATIENCE) == -2
    assert await opener == -2
    await cancel(holder)


async def test_a_blocking_run_joins_a_batched_body_that_waits_for_its_loop(session, x):
    limit = fx.Limit(1)
    held = Held("coroutine", limit=limit)
    y = fx.batched(op_from("inline", lambda x: -x, limit=limit), [x], max_size=2, max_wait=600)
    holder = await begun(session, held(x), {x: [1]})
    opener = await begun(session, y, {x: [2]})
    assert session.run(y, {x: [3]}, timeout=PATIENCE) == -3
    assert await opener == -2
    await cancel(holder)


async def test_a_slot_may_pass_to_a_call_that_a_waiting_run_holds_up(session, x):
    """The queue is: an awaited step; a run that blocks the session's loop; and one that blocks
    the first step's loop, and needs the session's."""
    limit = fx.Limit(1)
    held, limited = Held("thread", limit=limit), op_from("coroutine", lambda x: -x, limit=limit)(x)
    has_queued = Signal()
    # Launches come before inline work, so these run once `limited` is in the queue.
    tell = op_from("inline", lambda x: has_queued.set() or x)(x)
    release = op_from("inline", lambda x: held.calls[0].finish() or x)(x)
    nesting = op_from("coroutine", lambda value: session.run([limited, tell], {x: value})[0])(x)
    holder = await begun(session, held(x), {x: [1]})
    await held.call(0)
    first = await begun(session, limited, {x: [2]})
    second = in_thread(session.run, nesting, {x: [3]})
    await has_queued
    assert session.run([limited, release], {x: [4]}, timeout=PATIENCE)[0] == -4
    assert [await holder, await first, await second] == [2, -2, -3]


@pytest.mark.parametrize("sharing", [{}, {"batch": fx.Batch(max_size=8, max_wait=0)}])
async def test_nested_runs_do_not_keep_the_workers_from_a_call_with_a_slot(graph, x, sharing):
    limit, may_nest = fx.Limit(1), threading.Event()
    plain = op_from("thread", lambda x: -x, limit=limit)(x)
    inner = op_from("thread", lambda x: -x, limit=limit, **sharing)(x)

    def nest(value):
        may_nest.wait()
        return session.run(inner, {x: value}, timeout=PATIENCE)

    outer = op_from("thread", nest)(x)
    async with fx.Session(graph, threads=1) as session:
        steps = [await begun(session, y, {x: [1]}) for y in (outer, outer, outer, plain)]
        may_nest.set()
        assert await asyncio.gather(*steps) == [-1] * 4


async def test_a_borrowed_slot_stays_taken_when_its_lender_ends(session, x):
    limit = fx.Limit(1)
    held = Held("thread", limit=limit)
    inner, other = held(x), op_from("inline", lambda x: -x, limit=limit)(x)

    @fx.op(inputs=["value: float32[n]"], outputs=["y: float32[n]"], limit=limit)
    async def outer(value):
        return await session.run_async(inner, {x: value})

    lender = await begun(session, outer(x), {x: [1]})
    borrower = await held.call(0)
    await cancel(lender)
    try:
        with pytest.raises(fx.DeadlineExceededError):
            await session.run_async(other, {x: [2]}, timeout=0.02)
    finally:
        borrower.finish()
    assert await session.run_async(other, {x: [2]}) == -2


async def test_a_blocking_run_does_not_wait_for_a_coroutine_left_on_its_loop(
    session, x, monkeypatch
):
    monkeypatch.setattr("flowexec.scheduler.lifecycle.GRACE_SECONDS", 0)
    limit, may_end, ended = fx.Limit(1), asyncio.Event(), []

    @fx.op(limit=limit)
    async def slow_to_unwind():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(await may_end.wait())

    other = op_from("inline", lambda x: -x, limit=limit)(x)
    await cancel(await begun(session, slow_to_unwind()))
    try:
        assert session.run(other, {x: [2]}, timeout=PATIENCE) == -2
    finally:
        may_end.set()
    await until(lambda: ended)


@pytest.mark.parametrize("holder_is", ["on a blocked loop", "in a nested run"])
async def test_a_run_holds_up_whatever_waits_for_the_loop_that_it_blocks(session, x, holder_is):
    """A run that blocks the session's loop has queued. Then the slot's holder needs that loop."""
    limit, has_slot, has_queued = fx.Limit(1), Signal(), Signal()
    on_session_loop = op_from("coroutine", lambda x: x)(x)
    limited = op_from("inline", lambda x: -x, limit=limit)(x)
    tell = op_from("inline", lambda x: has_queued.set() or x)(x)
    nesting = op_from("coroutine", lambda value: session.run([limited, tell], {x: value})[0])(x)

    def use_the_loop(value):
        has_slot.set()
        has_queued.result()
        return session.run(on_session_loop, {x: value}, timeout=PATIENCE)

    async def await_the_loop(value):
        has_slot.set()
        await has_queued
        return await asyncio.get_running_loop().create_task(
            block(value), context=contextvars.Context()
        )

    async def block(value):
        return use_the_loop(value)

    specs = {"inputs": ["value: float32[n]"], "outputs": ["y: float32[n]"], "limit": limit}
    kernel = await_the_loop if holder_is == "on a blocked loop" else use_the_loop
    holding = fx.op(**specs, expensive=kernel is use_the_loop)(kernel)
    holder = await begun(session, holding(x), {x: [1]})
    await has_slot
    waiter = in_thread(session.run, nesting, {x: [2]})
    assert [await holder, await waiter] == [1, -2]
