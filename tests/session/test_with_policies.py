"""What a session offers, combined with the policies of its ops."""

import asyncio

import anyio
import numpy as np
import pytest

import flowexec as fx
from flowexec.testing import ManualKernel
from support.gates import in_thread, until

ROWS = {"inputs": ["x: float32[n]"], "outputs": ["y: float32[n]"]}
SHARING = {"batch": fx.Batch(max_size=2, max_wait=600), "cache": fx.Cache(8, ttl=600)}


def real(x):
    raise AssertionError("the real kernel ran")


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["n"])


def test_an_override_keeps_the_ops_policies_and_stats_count_them(graph, x):
    calls = []

    def down(x):
        calls.append(x)
        raise ConnectionError

    remote = fx.op(**ROWS, retries=2, fallback=lambda x: -x)(real)
    with fx.Session(graph, overrides={remote: down}) as session:
        assert session.run(remote(x), {x: [1]}) == [-1]
        stats = session.stats()
    assert (len(calls), stats["retries"], stats["fallbacks"], stats["failures"]) == (3, 2, 1, 0)


@pytest.fixture(params=SHARING)
async def sharing(request, graph, x):
    """A session, a blocking and an awaited step, and the one call that they share."""
    manual, remote = ManualKernel(), fx.op(**ROWS, **{request.param: SHARING[request.param]})(real)
    # Made on this loop, it would keep the awaited step's call apart from the blocking one's.
    session = await in_thread(fx.Session, graph, overrides={remote: manual})
    function = session.compile(remote(x), [x])
    steps = [in_thread(function, [1]), asyncio.ensure_future(function.run_async([1]))]
    call = await manual.next_call_async()
    await until(lambda: session.stats()["cache_hits"] or session.stats()["batch_sizes"])
    return session, steps, call


async def test_a_shared_call_finishes_within_the_drain(sharing):
    session, steps, call = sharing
    closing = asyncio.ensure_future(session.aclose(drain=600))
    await asyncio.sleep(0)
    call.finish(call.inputs[0] * 2)
    assert await asyncio.gather(*steps) == [[2], [2]]
    await closing
    assert (session.stats()["steps"], session.stats()["failures"]) == (2, 0)


async def test_a_shared_call_is_cancelled_after_the_drain(sharing):
    session, steps, call = sharing
    await session.aclose(drain=0)
    for step in steps:
        with pytest.raises(fx.CancelledError, match="session was closed"):
            await step
    await until(lambda: call.cancelled)


async def test_a_step_that_close_cancels_gets_no_fallback(graph, x):
    manual = ManualKernel()
    remote = fx.op(**ROWS, fallback=lambda x: x, retries=3, cache=SHARING["cache"])(manual)
    session = fx.Session(graph)
    step = in_thread(session.run, remote(x), {x: [1]})
    await manual.next_call_async()
    await session.aclose(drain=0)
    with pytest.raises(fx.CancelledError, match="session was closed"):
        await step
    assert session.stats()["fallbacks"] == session.stats()["retries"] == 0


def test_a_nested_run_in_a_shared_call_does_not_wait_for_its_callers_place(graph, x):
    @fx.op(**ROWS, batch=fx.Batch(max_size=1))
    def nests(rows):
        return session.run(negated, {x: rows}, timeout=60)

    negated = -x
    with fx.Session(graph, max_steps=1) as session:
        assert session.run(nests(x), {x: [1]}) == [-1]


async def test_the_steps_of_a_stream_fill_batches(session, x):
    negated = fx.op(**ROWS, batch=fx.Batch(max_size=4, max_wait=600))(lambda x: -x)
    function, items = session.compile(negated(x), [x]), np.arange(8.0).reshape(8, 1)
    assert np.array_equal(list(function.map(items, window=8)), -items)
    assert np.array_equal([y async for y in function.map_async(items, window=8)], -items)
    assert session.stats()["batch_sizes"] == {4: 4}


@pytest.mark.parametrize("reads_inside", [False, True])
def test_steps_share_a_batch_that_reads_a_variable(session, x, reads_inside):
    scale = fx.Variable(np.full(100_000, 2, np.float32))
    outside = scale.read()

    def model(x):
        return x * (scale.read() if reads_inside else outside)[0]

    function = session.compile(fx.batched(model, [x], max_size=2, max_wait=600), [x])
    assert list(function.map([[1], [2]])) == [[2], [4]]
    session.run(scale.assign_add(1))
    assert list(function.map([[1], [2]])) == [[3], [6]]
    assert session.stats()["batch_sizes"] == {2: 2}


@pytest.mark.parametrize("is_async", [False, True])
def test_every_policy_works_from_trio(graph, x, is_async):
    outages, results = [ConnectionError()], {}

    def negate(x):
        return -x

    async def negate_later(x):
        await anyio.sleep(0)
        return -x

    def flaky(x):
        if outages:
            raise outages.pop()
        return x

    async def never(x):
        await anyio.sleep_forever()

    kernel = negate_later if is_async else negate
    y = fx.op(**ROWS, retries=1, limit=1)(flaky)(x)
    y = fx.op(**ROWS, batch=fx.Batch(max_size=4, max_wait=600))(kernel)(y)
    y = fx.op(**ROWS, cache=8, pure=True)(kernel)(y)
    y = fx.op(**ROWS, budget=0.001, fallback=kernel)(never)(y)

    async def step(session, value):
        results[value] = await session.run_async(y, {x: [value]})

    async def main():
        async with fx.Session(graph) as session, anyio.create_task_group() as group:
            for value in range(4):
                group.start_soon(step, session, value)
        return session.stats()

    stats = anyio.run(main, backend="trio")
    assert results == {value: [-value] for value in range(4)}
    assert (stats["retries"], stats["fallbacks"], stats["batch_sizes"]) == (1, 4, {4: 1})
