"""Threads that are stuck, and threads that cannot be started."""

import contextlib
import threading

import numpy as np
import pytest

import flowexec as fx
from support.gates import in_thread, start_step, until
from support.policies import Held, begun, cancel, op_from


@pytest.mark.parametrize("policies", [{}, {"timeout": 600}, {"batch": fx.Batch(1)}])
async def test_abandoned_calls_have_a_ceiling_past_which_the_stuck_node_is_named(
    graph, x, policies, monkeypatch
):
    monkeypatch.setattr("flowexec.core.system.workers.STALL_SECONDS", 0.05)
    stuck = Held("thread", **policies)
    y, healthy = stuck(x, name="stuck"), op_from("thread", abs)(x)
    async with fx.Session(graph, threads=2) as session:
        for index in range(8):
            step = await begun(session, y, {x: [1]})
            await stuck.call(index)
            await cancel(step)
        for fetch in y, healthy:
            with pytest.raises(fx.ResourceExhaustedError, match="stuck in node 'stuck'"):
                await session.run_async(fetch, {x: [1]})
        assert len(stuck.calls) == 8
        for call in stuck.calls:
            call.finish()
        await until(lambda: len(session._runtime.workers.live_threads()) <= 2)
        assert await session.run_async(healthy, {x: [-1]}) == 1


async def test_at_the_ceiling_a_call_waits_for_one_that_is_only_slow(graph, x, monkeypatch):
    monkeypatch.setattr("flowexec.core.system.workers.STALL_SECONDS", 600)
    slow = Held("thread")
    y = slow(x)
    async with fx.Session(graph, threads=1) as session:
        for index in range(4):
            step = await begun(session, y, {x: [1]})
            await slow.call(index)
            await cancel(step)
        for _ in range(3):  # Those that give up in the queue never begin.
            await cancel(await begun(session, y, {x: [2]}))
        step = await begun(session, y, {x: [3]})
        for call in slow.calls[:4]:
            call.finish()
        (await slow.call(4)).finish()
        assert (await step, len(slow.calls)) == (4, 5)


@contextlib.contextmanager
def no_new_threads():
    threading.stack_size(2**60)  # The system refuses so large a stack.
    try:
        yield
    finally:
        threading.stack_size(0)


NEEDS_A_THREAD = {
    "a kernel": lambda x: op_from("thread", abs)(x),
    "an attempt": lambda x: op_from("inline", abs, timeout=600)(x),
    "a cached call": lambda x: op_from("coroutine", abs, pure=True, cache=1)(x),
    "a batch's timer": lambda x: op_from("thread", abs, batch=fx.Batch(2, 0))(x),
    "a batched body": lambda x: fx.batched(fx.abs, [x], max_size=1),
    "a body that waits": lambda x: fx.batched(op_from("coroutine", abs), [x], max_size=1),
    "a region": lambda x: fx.while_loop(lambda x: x[0] < 1, lambda x: x + 1, x),
}


@pytest.mark.parametrize("build", NEEDS_A_THREAD.values(), ids=NEEDS_A_THREAD)
async def test_a_thread_that_cannot_start_fails_the_step_and_no_other(graph, x, build):
    # Made on this loop, it would need no thread for a shared coroutine.
    with contextlib.closing(await in_thread(fx.Session, graph, optimize=False)) as session:
        f = session.compile(build(x), [x])
        with no_new_threads():
            with pytest.raises(fx.ResourceExhaustedError, match="cannot start"):
                await f.run_async([-1])
            with pytest.raises(fx.ResourceExhaustedError, match="cannot start"):
                f([-1], timeout=600)
        assert await f.run_async([-1]) == 1


async def test_so_does_one_for_a_loop_a_plan_or_a_feed(session, x):
    y = op_from("coroutine", abs)(x)
    f = session.compile(y, [x])
    with no_new_threads():
        with pytest.raises(fx.ResourceExhaustedError, match="flowexec-loop"):
            f([1])
        with pytest.raises(fx.ResourceExhaustedError, match="flowexec-planner"):
            await session.run_async(y, {x: [1]})
        with pytest.raises(fx.ResourceExhaustedError, match="flowexec-helper"):
            await f.run_async(np.ones(10**6))
    for mode in "blocking", "awaited":
        assert await start_step(mode, session, y, {x: [-1]}) == 1
