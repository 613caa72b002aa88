"""`map` and `map_async` on a session with `max_steps`."""

import asyncio
import itertools

import pytest

import flowexec as fx
from flowexec.testing import ManualKernel
from support.gates import in_thread, until

SCALAR = {"inputs": ["x: int32[]"], "outputs": ["y: int32[]"]}


@pytest.fixture(params=["map", "map_async", "async source"])
def start_map(request):
    """Start to collect a stream's results, and give something to await for them."""

    async def collect(function, items, **options):
        async def source():
            for item in items:
                yield item

        if request.param == "map":
            return await in_thread(lambda: list(function.map(items, **options)))
        given = source() if request.param == "async source" else items
        return [x async for x in function.map_async(given, **options)]

    return lambda *args, **options: asyncio.ensure_future(collect(*args, **options))


def served(kernel, **options):
    op = fx.op(**SCALAR)(kernel)
    return fx.function(lambda x: op(x), inputs=["x: int32[]"]).with_options(**options)


async def finish(manual, count):
    """End the next calls with their own inputs, and return those."""
    inputs = []
    for _ in range(count):
        call = await manual.next_call_async(60)
        call.finish(*call.inputs)
        inputs += call.inputs
    return inputs


@pytest.mark.parametrize("max_queued", [0, 3, None])
async def test_wide_streams_lose_no_item_and_keep_to_max_steps(start_map, max_queued):
    running, counts = set(), []

    async def echo(x):
        running.add(x)
        counts.append(len(running))
        await asyncio.sleep(0)
        running.remove(x)
        return x

    async with served(echo, max_steps=2, max_queued=max_queued) as f:
        sources = range(100), range(100, 200)
        results = await asyncio.gather(*(start_map(f, x, window=32) for x in sources))
    assert results == list(map(list, sources))
    assert max(counts) <= 2


@pytest.mark.parametrize("max_queued", [0, 1])
async def test_a_stream_waits_for_a_session_that_others_have_filled(start_map, max_queued):
    async with served(manual := ManualKernel(), max_steps=1, max_queued=max_queued) as f:
        f.warm_up()
        others = asyncio.gather(*(f.run_async(-1) for _ in range(1 + max_queued)))
        await until(lambda: f.session.stats()["running"])
        results = start_map(f, range(5))
        await until(lambda: f.session.stats()["queued"] > max_queued)
        await finish(manual, 6 + max_queued)
        assert (await results, set(map(int, await others))) == (list(range(5)), {-1})


async def test_waiting_items_leave_the_whole_queue_to_other_callers(start_map):
    async with served(manual := ManualKernel(), max_steps=1, max_queued=2) as f:
        first = asyncio.ensure_future(f.run_async(-1))
        held = await manual.next_call_async(60)
        results = start_map(f, range(20), window=20)
        await until(lambda: f.session.stats()["queued"] == 1)
        others = asyncio.gather(f.run_async(-2), f.run_async(-3))
        await until(lambda: f.session.stats()["queued"] == 3)
        with pytest.raises(fx.ResourceExhaustedError):
            await f.run_async(-4)
        held.finish(-1)
        assert (await finish(manual, 22))[:4] == [0, -2, -3, 1]
        assert [await first, await others, await results] == [-1, [-2, -3], list(range(20))]


async def test_a_timeout_leaves_out_the_wait_behind_the_streams_own_items(start_map):
    deadlines = []

    async def note(x):
        deadlines.append((fx.current_context().deadline, asyncio.get_running_loop().time()))
        await asyncio.sleep(0)
        return x

    async with served(note, max_steps=1) as f:
        await start_map(f, range(8), timeout=60)
    for (_, began), (deadline, _) in itertools.pairwise(deadlines):
        assert deadline >= began + 60


async def test_an_item_times_out_behind_other_callers(start_map):
    async with served(manual := ManualKernel(), max_steps=1, max_queued=0) as f:
        other = asyncio.ensure_future(f.run_async(-1))
        held = await manual.next_call_async(60)
        errors = await start_map(f, range(3), timeout=0.01, return_exceptions=True)
        assert [x.code.name for x in errors] == ["DEADLINE_EXCEEDED"] * 3
        held.finish(0)
        await other


async def test_a_run_within_an_items_kernel_is_refused_like_any_other(start_map):
    async with served(manual := ManualKernel(), max_steps=1, max_queued=0) as full:
        other = asyncio.ensure_future(full.run_async(-1))
        held = await manual.next_call_async(60)

        async def nested(x):
            return await full.run_async(x)

        async with served(nested, max_steps=1, max_queued=0) as f:
            errors = await start_map(f, range(3), return_exceptions=True)
        assert [x.code.name for x in errors] == ["RESOURCE_EXHAUSTED"] * 3
        held.finish(0)
        await other


async def test_closing_the_stream_cancels_the_items_that_wait():
    async with served(manual := ManualKernel(), max_steps=1, max_queued=0) as f:
        async with f.map_async(range(9)) as results:
            assert (await asyncio.gather(anext(results), finish(manual, 1)))[0] == 0
        assert f.session.stats()["steps"] <= 2
        assert f.session._runtime.is_idle()


async def test_closing_the_session_drains_the_items_that_wait():
    f = served(manual := ManualKernel(), max_steps=1, max_queued=0)
    results = f.map_async(range(4))
    await asyncio.gather(anext(results), finish(manual, 1))
    await asyncio.gather(f.aclose(drain=60), finish(manual, 3))
    assert [x async for x in results] == [1, 2, 3]
