"""Awaited steps and streams under Trio, in anyio's cancel scopes, and on uvloop."""

import asyncio
import functools
import itertools
import threading

import anyio
import pytest
import trio
import uvloop

import flowexec as fx
from support.gates import STYLES, Gate

RUNNERS = {
    "trio": trio.run,
    "anyio on trio": functools.partial(anyio.run, backend="trio"),
    "anyio on asyncio": anyio.run,
    "uvloop": lambda main: uvloop.run(main()),
}


@pytest.fixture(params=RUNNERS)
def run(request):
    return RUNNERS[request.param]


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.001)


@fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
async def doubled(x):
    await anyio.sleep(0)  # It has to know which library it is on.
    return 2 * x


@pytest.mark.parametrize("style", STYLES)
def test_steps_overlap_and_queue(graph, run, style):
    gates, results = [Gate(style) for _ in range(3)], []
    fetches = [doubled(gate(fx.constant(1))) for gate in gates]

    async def step(session, fetch):
        results.append(await session.run_async(fetch))

    async def main():
        async with fx.Session(graph, max_steps=2) as session, anyio.create_task_group() as group:
            for fetch in fetches:
                group.start_soon(step, session, fetch)
            await until(lambda: sum(x.calls for x in gates) == 2 and session.stats()["queued"])
            for gate in gates:
                gate.finish()

    run(main)
    assert (results, [gate.closes for gate in gates]) == ([4, 4, 4], [1, 1, 1])


def test_a_cancel_scope_stops_a_step_after_its_coroutines_unwind(graph, run):
    events = []

    @fx.op()
    async def slow_to_unwind():
        events.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(20):
                await asyncio.sleep(0)
            events.append("unwound")

    node, y = slow_to_unwind(), doubled(1)

    async def main():
        async with fx.Session(graph) as session:
            async with anyio.create_task_group() as group:
                group.start_soon(session.run_async, node)
                await until(lambda: events)
                group.cancel_scope.cancel()
            assert events == ["started", "unwound"]
            assert await session.run_async(y) == 2

    run(main)


@pytest.mark.parametrize("style", STYLES)
def test_timeouts_and_failures(graph, run, style):
    one, stuck, broken = fx.constant(1), Gate(style), Gate(style).fail(fx.NotFoundError("gone"))
    slow, bad = stuck(one), broken(one)

    async def main():
        async with fx.Session(graph) as session:
            with pytest.raises(fx.DeadlineExceededError):
                await session.run_async(slow, timeout=0.01)
            with pytest.raises(fx.NotFoundError, match="gone"):
                await session.run_async(bad)
            stuck.finish()

    run(main)


def test_the_loop_is_kept_free_of_expensive_and_endless_work(graph, run):
    @fx.op(outputs=["thread: object[]"], expensive=True)
    def where():
        return threading.current_thread()

    increment = fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"])(lambda x: x + 1)
    thread, endless = where(), fx.while_loop(lambda x: x > 0, increment, fx.constant(1, "int64"))

    async def main():
        async with fx.Session(graph) as session:
            assert (await session.run_async(thread)).item() is not threading.current_thread()
            with anyio.move_on_after(0.01) as scope:
                await session.run_async(endless)
            assert scope.cancelled_caught

    run(main)


def test_on_trio_even_the_smallest_step_can_be_cancelled(session):
    one = fx.constant(1)

    async def main():
        with trio.CancelScope() as scope:
            scope.cancel()
            await session.run_async(one)
        return scope.cancelled_caught

    assert trio.run(main)


def test_closing_in_a_cancelled_scope_cancels_steps_and_closes_kernels(graph, run):
    gate, errors = Gate("coroutine"), []
    y, session = gate(fx.constant(1)), fx.Session(graph)

    async def step():
        with pytest.raises(fx.CancelledError) as caught:
            await session.run_async(y)
        errors.append(caught.value)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(step)
            await until(gate.started.done)
            with anyio.CancelScope() as scope:
                scope.cancel()
                await session.aclose(drain=600)
            assert (gate.closes, len(errors)) == (1, 1)

    run(main)


def test_a_stream_gives_results_while_its_source_is_idle(session, run):
    x, events = fx.placeholder("int32", []), []
    function = session.compile(doubled(x), [x])

    async def source():
        try:
            yield 1
            yield 2
            await anyio.sleep_forever()
        finally:
            events.append("source ended")

    async def main():
        async with function.map_async(source()) as results:
            assert [await anext(results), await anext(results)] == [2, 4]
            with anyio.move_on_after(0.001) as scope:
                await anext(results)
            assert (scope.cancelled_caught, events) == (True, [])
        assert events == ["source ended"]

    run(main)


def test_a_cancel_scope_stops_an_endless_stream(session, run):
    x = fx.placeholder("int32", [])
    function = session.compile(doubled(x), [x])

    async def main():
        with anyio.CancelScope() as scope:
            async with function.map_async(itertools.count()) as results:
                async for result in results:
                    if result == 100:
                        scope.cancel()
        assert scope.cancelled_caught
        assert session.stats()["running"] == 0

    run(main)


def test_a_kernel_on_a_worker_can_run_a_loop_of_its_own(session, run):
    @fx.op(expensive=True)
    def plain():
        anyio.run(anyio.sleep, 0)
        asyncio.run(anyio.sleep(0))

    nodes = [plain(), fx.op(expensive=True, limit=1)(plain.fn)()]

    async def main():
        for node in nodes:
            assert await session.run_async(node) is None

    run(main)
