"""Values are freed after their last use, and a session does not grow with use."""

import asyncio
import contextlib
import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import flowexec as fx
from support.gates import Gate

MEGABYTE = np.ones(2**20, np.uint8)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("with_kernels", [False, True])
def test_a_long_chain_holds_only_its_live_values(session, with_kernels):
    increment = fx.op(inputs=["x: uint8"], outputs=["y: uint8"])(lambda x: x + 1)
    y = x = fx.placeholder("uint8")
    for _ in range(20):
        y = fx.async_identity(increment(y + 1)) + 1 + 1 if with_kernels else y + 1
    function = session.compile(y, [x])
    assert peak_bytes(lambda: function(MEGABYTE)) < 2.5 * MEGABYTE.nbytes


async def test_a_value_is_freed_while_the_step_still_waits(session, start, style):
    made, gate = [], Gate(style)

    @fx.op(outputs=["used: float32", "unused: float32"])
    async def make():
        arrays = np.ones(4, np.float32), np.ones(4, np.float32)
        made.extend(map(weakref.ref, arrays))
        return arrays

    step = start(session, gate(fx.sum(make()[0], 0)), timeout=60)
    await gate.started
    assert [ref() for ref in made] == [None, None]
    gate.finish()
    assert await step == 5


async def test_steps_leave_nothing_behind(session):
    @fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
    async def picky(x):
        fx.current_context().on_cancel(list)
        await asyncio.sleep(0)
        if len(x) % 5 == 0:
            raise OSError
        return x

    x = fx.placeholder("float32", ["n"])
    function = session.compile(picky(fx.async_identity(x * 2)) + 1, [x])

    async def blocks_after(steps):
        for step in range(steps):
            with contextlib.suppress(fx.OpError):
                function(np.ones(step % 20), timeout=60)
            with contextlib.suppress(fx.OpError):
                await function.run_async(np.ones(step % 20), timeout=60)
        await asyncio.sleep(0)
        gc.collect()
        return sys.getallocatedblocks()

    warm = await blocks_after(300)
    assert await blocks_after(2000) - warm < 500
    assert len(asyncio.all_tasks()) == 1


async def test_a_coroutine_that_never_waits_leaves_no_task(session):
    @fx.op()
    async def instant():
        pass

    node = instant()
    for _ in range(10):
        await session.run_async(node)
    assert len(asyncio.all_tasks()) == 1


def test_the_plan_cache_is_bounded(graph):
    x = fx.placeholder("float32")
    fetches, session = [x + i for i in range(1200)], fx.Session(graph)

    def blocks_after(batch):
        for fetch in batch:
            session.run(fetch, {x: 1})
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(fetches[:200])
    assert blocks_after(fetches[200:]) - warm < 500


def test_a_graph_that_grows_on_every_run_earns_one_warning_with_the_line(session, one):
    def grow():
        for i in range(100):
            session.run(one + i)

    with pytest.warns(
        RuntimeWarning, match=r"grows on every run.*session.run\(one \+ i\)"
    ) as caught:
        grow()
    assert len(caught) == 1


@pytest.mark.parametrize("kind", ["built-in", "inline", "coroutine"])
async def test_a_failed_step_frees_its_values_without_a_collection(session, kind):
    def refuse(x):
        raise OSError

    async def refuse_later(x):
        await asyncio.sleep(0)
        raise OSError

    x = fx.placeholder("float32")
    fn = refuse if kind == "inline" else refuse_later
    function = session.compile(
        fx.reshape(x, [3]) if kind == "built-in" else fx.op(inputs=["x: float32"])(fn)(x), [x]
    )
    gc.disable()
    try:
        feed = np.ones(4, np.float32)
        ref = weakref.ref(feed)
        with contextlib.suppress(fx.OpError):
            await function.run_async(feed)
        if kind != "coroutine":  # The session's loop would let go of it a moment later.
            with contextlib.suppress(fx.OpError):
                function(feed)
        del feed
        assert ref() is None
    finally:
        gc.enable()
