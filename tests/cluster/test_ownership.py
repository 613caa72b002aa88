"""A caller's feeds and results are its own, even where the workers share its process."""

import asyncio

import numpy as np
import pytest

import flowexec as fx
from support.clusters import local_cluster, tell


@pytest.fixture(scope="module", params=["processes", "threads"])
def client(request):
    with local_cluster(1, protocol="tcp://", processes=request.param == "processes") as client:
        yield client


async def test_a_source_may_refill_an_array_or_an_object_that_a_stream_has_taken(session):
    @fx.op(inputs=["document: object[]"], outputs=["y: int64[]"])
    def read(document):
        return document["n"]

    document, x = fx.placeholder("object", []), fx.placeholder("int64", [])
    for f, item, key in [
        (session.compile(read(document), [document]), {}, "n"),
        (session.compile(x + 0, [x]), np.array(0), ()),
    ]:

        def items(item=item, key=key):
            for number in range(40):
                item[key] = number
                yield item
            item[key] = -1

        assert list(f.map(items())) == list(range(40))
        assert [y async for y in f.map_async(items())] == list(range(40))


async def test_a_step_that_is_left_behind_does_not_see_its_feed_reused(session, desk):
    port = desk.port

    @fx.op(inputs=["x: int64[2]"], outputs=["y: int64[2]"], expensive=True)
    def slow(x):
        tell(port, "begun", wait=True)
        tell(port, x.tolist())
        return x

    x, feed = fx.placeholder("int64", [2]), np.array([1, 2])
    step = asyncio.create_task(session.run_async(slow(x), {x: feed}))
    visitor = await asyncio.to_thread(desk.next)
    step.cancel()
    await asyncio.wait([step])
    feed[:] = 9
    visitor.let_go()
    assert desk.next().says == "[1, 2]"


async def test_results_are_shared_with_no_feed_and_no_other_caller(session):
    @fx.op(inputs=["x: int64[]"], outputs=["y: object[]"], pure=True, cache=8)
    def document(x):
        return {"n": x}

    x, feed = fx.placeholder("int64", []), np.array(1)
    f = session.compile([document(x), fx.identity(x), fx.constant([1, 2])], [x])
    for _ in range(4):  # Later rounds share tasks.
        for found, passed, constant in await asyncio.gather(*map(f.run_async, [feed] * 8)):
            assert (found.item(), passed, constant.tolist()) == ({"n": 1}, 1, [1, 2])
            assert not np.shares_memory(passed, feed)
            found.item()["n"] = 0
            for array in passed, constant:
                if array.flags.writeable:
                    array[...] = 0
