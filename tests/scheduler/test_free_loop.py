"""Work that grows with the input is done off the event loop, and within the deadline."""

import asyncio
import threading

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types.bulk import is_large
from flowexec.scheduler import binding
from flowexec.scheduler.policies import caching, rows
from flowexec.session import feeds
from support.gates import Signal, start_step, until
from support.ops import unique_op_name
from support.policies import Held, begun, cancel, op_from

MANY = 300_000


@pytest.fixture
def threads_of(monkeypatch):
    """Notes the thread of each call of a function."""

    def watch(owner, name):
        threads, plain = [], getattr(owner, name)

        def noted(*arguments, **keywords):
            threads.append(threading.current_thread().name)
            return plain(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noted)
        return threads

    return watch


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.ones(1000), False),
        (np.ones(MANY), True),
        ([1.0] * 1000, False),
        ([[1] * 1000] * 300, True),
        (range(MANY), True),
        (np.array(["word"] * 20_000, object), True),
        (np.array([{"text": "a" * 10**7}]), True),
        (object(), False),
    ],
    ids=range(8),
)
def test_size_is_judged_through_containers(value, expected):
    assert is_large([value]) == expected


@pytest.mark.parametrize("value", [np.ones(MANY, np.int64), [1] * MANY], ids=["array", "list"])
async def test_a_large_feed_is_converted_on_a_helper(session, x, threads_of, value):
    f, threads = session.compile(fx.sum(x), [x]), threads_of(feeds, "convert")
    assert await f.run_async(value) == await session.run_async(fx.sum(x), {x: value}) == MANY
    assert [result async for result in f.map_async([value] * 3)] == [MANY] * 3
    assert threads == ["flowexec-helper"] * 5
    assert await f.run_async([1]) == 1
    assert threads[5:] == ["MainThread"]
    with pytest.raises(fx.InvalidArgumentError, match="cannot feed 'x:0'") as caught:
        await f.run_async([value])
    assert caught.value.phase == "feed"


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_source_may_refill_a_large_buffer(session, x, is_async):
    buffer = np.empty(MANY, np.float32)

    def items():
        for number in range(6):
            buffer[:] = number
            yield buffer

    async def async_items():
        for item in items():
            yield item

    stream = session.compile(fx.max(x), [x]).map_async(async_items() if is_async else items())
    assert [result async for result in stream] == list(range(6))


async def test_a_slow_conversion_obeys_the_deadline(session, x, mode):
    may_end = threading.Event()

    class Table:
        shape = (MANY,)

        def __array__(self, dtype=None, copy=None):
            may_end.wait()
            return np.ones(MANY, np.float32)

    y = x + 1
    session.run(y, {x: [1]})
    with pytest.raises(fx.DeadlineExceededError, match="feeds were being converted"):
        await start_step(mode, session, y, {x: Table()}, timeout=0.3)
    may_end.set()


async def test_planning_is_done_once_off_the_loop_and_obeys_the_deadline(session, mode):
    name, may_end, threads = unique_op_name(), threading.Event(), []
    builder = fx.register_op(name)

    @fx.register_kernel(name)
    class SlowToLoad(fx.OpKernel):
        def __init__(self, ctx):
            threads.append(threading.current_thread().name)
            may_end.wait()

        def compute(self, ctx):
            pass

    node = builder()
    patient = [asyncio.ensure_future(session.run_async(node)) for _ in range(3)]
    await until(lambda: threads)
    with pytest.raises(fx.DeadlineExceededError, match="being planned"):
        await start_step(mode, session, node, timeout=0.3)
    may_end.set()
    assert await asyncio.gather(*patient) == [None] * 3
    assert threads == ["flowexec-planner"]


async def test_planners_that_no_one_waits_for_have_a_ceiling(graph):
    name, may_end = unique_op_name(), threading.Event()
    builder = fx.register_op(name)

    @fx.register_kernel(name)
    class Stuck(fx.OpKernel):
        def __init__(self, ctx):
            may_end.wait()

        def compute(self, ctx):
            pass

    async with fx.Session(graph, threads=1) as session:
        for _ in range(4):
            with pytest.raises(fx.DeadlineExceededError):
                await session.run_async(builder(), timeout=0.1)
        with pytest.raises(fx.ResourceExhaustedError, match="__init__ may be stuck"):
            await session.run_async(builder())
        may_end.set()
        await until(lambda: not session._runtime.plannings)
        assert await session.run_async(builder()) is None


def test_a_blocking_run_constructs_kernels_on_its_own_thread(session, threads_of):
    threads = threads_of(binding, "construct")
    session.run(fx.op()(lambda: None)(), timeout=60)
    assert threads == ["MainThread"]


@pytest.mark.parametrize("dtype", [object, "float32"])
async def test_a_large_array_whose_dtype_is_only_equal_needs_no_helper(session, dtype, threads_of):
    fed, threads = fx.placeholder(dtype, ["n"]), threads_of(feeds, "convert")
    value = np.ones(MANY, np.dtype(dtype, metadata={"from": "a file"}))
    assert await session.compile(fx.size(fed), [fed]).run_async(value) == MANY
    assert set(threads) == {"MainThread"}


async def test_a_feed_does_not_wait_for_the_workers(graph, x):
    held = Held("thread")
    async with fx.Session(graph, threads=1) as session:
        step = await begun(session, held(x), {x: [1]})
        call = await held.call(0)
        assert await session.run_async(x[0], {x: [1] * 20_000}, timeout=60) == 1
        call.finish()
        await step


@pytest.mark.parametrize("ending", ["timeout", "close"])
async def test_an_item_that_is_being_copied_times_out_or_drains_like_any_step(session, x, ending):
    is_copying, may_end = Signal(), threading.Event()

    class Table:
        shape = (MANY,)

        def __array__(self, dtype=None, copy=None):
            is_copying.set()
            may_end.wait()
            return np.ones(MANY, np.float32)

    f = session.compile(fx.sum(x), [x])
    stream = f.map_async([Table()], timeout=0.3 if ending == "timeout" else None)
    result = asyncio.ensure_future(anext(stream))
    if ending == "timeout":
        with pytest.raises(fx.DeadlineExceededError, match="being copied"):
            await result
        may_end.set()
        return
    await is_copying
    closing = asyncio.ensure_future(session.aclose(drain=600))
    await until(lambda: session._runtime.closed)
    may_end.set()
    assert await result == MANY
    await closing


async def test_a_cache_goes_through_large_values_on_a_helper(session, threads_of):
    @fx.op(inputs=["rows: object[n]"], outputs=["y: object[n]"], pure=True, cache=2)
    async def wrap(rows):
        return [[row] for row in rows]

    words, fed = np.array(["word"] * 20_000, object), fx.placeholder("object", ["n"])
    f = session.compile(wrap(fed), [fed])
    keyed, handed_out = threads_of(caching, "contents_of"), threads_of(caching, "_outputs_of")
    miss, hit = [await f.run_async(words) for _ in range(2)]
    assert miss[-1] == hit[-1] == ["word"]
    assert miss[-1] is not hit[-1]
    assert keyed == handed_out == ["flowexec-helper"] * 2
    assert session.stats()["cache_hits"] == 1


async def test_a_large_batch_is_joined_on_a_helper(session, x, threads_of):
    y, threads = (
        op_from("coroutine", abs, batch=fx.Batch(MANY))(x),
        threads_of(rows.RowLayout, "join"),
    )
    assert (await session.run_async(y, {x: np.full(MANY, -1, np.float32)})).sum() == MANY
    assert threads == ["flowexec-helper"]


async def test_the_parts_of_a_huge_request_start_as_others_end(session, x):
    held = Held("coroutine", batch=fx.Batch(2))
    step = await begun(session, held(x), {x: np.arange(MANY, dtype=np.float32)})
    await held.call(63)
    assert session.stats()["batch_sizes"] == {2: 64}
    held.calls[0].finish()
    assert (await held.call(64)).x.tolist() == [128, 129]
    await cancel(step)
    assert session.stats()["batch_sizes"] == {2: 65}


async def test_the_results_of_many_parts_keep_their_order(session, x, mode):
    y, values = fx.batched(lambda x: x + 1, [x], max_size=3), np.arange(1000, dtype=np.float32)
    np.testing.assert_array_equal(await start_step(mode, session, y, {x: values}), values + 1)


@pytest.mark.parametrize("policies", [{}, {"limit": 2}])
@pytest.mark.parametrize("waits_too", [False, True])
async def test_a_def_kernel_in_a_batched_body_leaves_the_loops_free(
    session, x, policies, waits_too
):
    entered, may_end, wait = Signal(), threading.Event(), op_from("coroutine", abs)

    def block(x):
        entered.set(threading.current_thread().name)
        may_end.wait()
        return x

    blocking = op_from("inline", block, **policies)
    y = fx.batched(lambda x: blocking(wait(x) if waits_too else x), [x], max_size=1)
    step = await begun(session, y, {x: [1]})
    try:
        assert await entered == "flowexec-worker"
        assert session.run(wait(x), {x: [-2]}, timeout=30) == 2
    finally:
        may_end.set()
    assert await step == 1
