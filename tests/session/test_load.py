"""`max_steps`, `max_queued`, `threads` and `stats`."""

import asyncio
import contextlib
import json
import threading

import numpy as np
import pytest

import flowexec as fx
from support.gates import Gate, in_thread, until


async def queued(session, count):
    await until(lambda: session.stats()["queued"] == count)


async def test_steps_take_turns_in_order_and_one_too_many_is_refused(graph, start):
    gates, one = [Gate("coroutine") for _ in range(3)], fx.constant(1)
    async with fx.Session(graph, max_steps=1, max_queued=2) as session:
        steps = [start(session, gates[0](one))]
        await gates[0].started
        for count in (1, 2):
            steps.append(start(session, gates[count](one)))
            await queued(session, count)
        with pytest.raises(fx.ResourceExhaustedError, match=r"max_steps=1 .* 2 are queued"):
            await start(session, one)
        assert session.stats()["running"] == 1
        for index, gate in enumerate(gates):
            await gate.started
            assert [x.calls for x in gates[index + 1 :]] == [0] * (2 - index)
            gate.finish()
        assert await asyncio.gather(*steps) == [2, 2, 2]


async def test_a_step_that_gives_up_leaves_the_queue(graph, start):
    gate, never, one = Gate("callback"), Gate("callback"), fx.constant(1)
    async with fx.Session(graph, max_steps=1, max_queued=1) as session:
        first = start(session, gate(one))
        await gate.started
        with pytest.raises(fx.DeadlineExceededError, match="before it could start"):
            await start(session, never(one), timeout=0.3)
        cancelled = asyncio.ensure_future(session.run_async(never(one)))
        await queued(session, 1)
        cancelled.cancel()
        await queued(session, 0)
        gate.fail(OSError())
        with pytest.raises(fx.UnknownError):
            await first
        assert (await start(session, one), never.calls) == (1, 0)


async def test_a_compiled_function_of_built_in_ops_is_limited_too(graph):
    gate, x = Gate("coroutine"), fx.placeholder("float32", [])
    async with fx.Session(graph, max_steps=1, max_queued=0) as session:
        function, value = session.compile(x + 1, [x]), np.ones((), np.float32)
        assert function(value) == function(value) == 2
        step = in_thread(session.run, gate(x), {x: 1})
        await gate.started
        with pytest.raises(fx.ResourceExhaustedError):
            function(value)
        gate.finish()
        await step


async def test_the_limit_holds_across_threads_and_loops(graph):
    inside, most = [], []

    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def crowded(x):
        inside.append(x)
        most.append(len(inside))
        await asyncio.sleep(0)
        inside.remove(x)
        return x

    x = fx.placeholder("int32", [])
    async with fx.Session(graph, max_steps=3) as session:
        function = session.compile(crowded(x), [x])

        async def awaited():
            return await asyncio.gather(*map(function.run_async, range(100)))

        work = [in_thread(lambda: list(map(function, range(100)))) for _ in range(3)]
        work += [in_thread(asyncio.run, awaited()) for _ in range(3)]
        assert await asyncio.gather(*work) == [list(range(100))] * 6
    assert max(most) <= 3


@pytest.mark.parametrize("expensive", [False, True])
async def test_a_nested_run_does_not_wait_for_its_parents_place(graph, start, expensive):
    @fx.op(outputs=["y: int32[]"], expensive=expensive)
    def through_another_session():
        return other.run(back)

    @fx.op(outputs=["y: int32[]"], expensive=expensive)
    def back_again():
        return session.run(one, timeout=60)

    one, back = fx.constant(1), back_again()
    with fx.Session(graph, max_steps=1) as session, fx.Session(graph) as other:
        assert await start(session, through_another_session()) == 1


async def test_a_blocking_run_does_not_wait_for_the_loop_that_it_blocks(graph):
    gate, one = Gate("coroutine"), fx.constant(1)
    async with fx.Session(graph, max_steps=1) as session:
        step = asyncio.ensure_future(session.run_async(gate(one)))
        await gate.started
        assert session.run(one, timeout=60) == 1
        assert list(session.compile(one).map([()], timeout=60)) == [1]
        gate.finish()
        await step


async def test_threads_bounds_the_workers(graph):
    pair = threading.Barrier(2)

    @fx.op(outputs=["thread: object[]"], expensive=True)
    def work():
        pair.wait(60)
        return threading.current_thread()

    async with fx.Session(graph, threads=2) as session:
        assert len({x.item() for x in await session.run_async([work() for _ in range(20)])}) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 0}, "max_steps must be a whole number, 1 or more, not 0"),
        ({"max_steps": True}, "max_steps must be a whole number"),
        ({"max_steps": 1, "max_queued": -1}, "max_queued must be a whole number, 0 or more"),
        ({"max_queued": 1}, "max_queued needs max_steps"),
        ({"threads": 1.5}, "threads must be a whole number"),
    ],
)
def test_a_bad_limit_is_refused(graph, options, message):
    with pytest.raises(fx.InvalidArgumentError, match=message):
        fx.Session(graph, **options)


async def test_stats_count_every_way_into_a_step_and_out_of_it(session):
    x, gate = fx.placeholder("float32", []), Gate("coroutine")
    y, value = x + 1, np.ones((), np.float32)
    function = session.compile(y, [x])
    await asyncio.gather(*(in_thread(lambda: [function(value) for _ in range(500)]) for _ in "ab"))
    await function.run_async(value)
    session.run(y, {x: 1})
    for failing in (lambda: function([1, 2]), lambda: function(value, timeout=0)):
        with pytest.raises(fx.OpError):
            failing()
    step = asyncio.ensure_future(session.run_async(gate(x), {x: 1}))
    await gate.started
    assert session.stats()["running"] == 1
    step.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await step
    session.close()
    stats = json.loads(json.dumps(session.stats()))
    assert stats["nodes"]["Gated_coroutine"].pop("seconds") > 0
    assert stats == {
        "steps": 1005,
        "running": 0,
        "queued": 0,
        "failures": 3,
        "failures_by_code": {"CANCELLED": 1, "INVALID_ARGUMENT": 1, "DEADLINE_EXCEEDED": 1},
        "retries": 0,
        "fallbacks": 0,
        "cache_hits": 0,
        "batch_sizes": {},
        "nodes": {"Gated_coroutine": {"calls": 1, "failures": 0, "retries": 0, "fallbacks": 0}},
    }


async def test_the_worker_that_a_nested_run_adds_is_its_own(graph):
    """The only worker, and the next kernel in line, need the loop that the nested run blocks."""
    blocks_the_loop, has_a_worker = threading.Event(), threading.Event()

    @fx.op()
    async def on_loop():
        pass

    @fx.op(expensive=True)
    def on_worker():
        pass

    @fx.op(expensive=True)
    def needs_the_loop():
        has_a_worker.set()
        blocks_the_loop.wait()
        session.run(inner_on_loop)

    @fx.op()
    async def needs_a_worker():
        has_a_worker.wait()
        blocks_the_loop.set()
        session.run(inner_on_worker, timeout=5)

    inner_on_loop, inner_on_worker = on_loop(), on_worker()
    async with fx.Session(graph, threads=1) as session:
        nodes = [needs_the_loop(), needs_the_loop(), needs_a_worker()]
        assert await in_thread(session.run, nodes) == [None] * 3
