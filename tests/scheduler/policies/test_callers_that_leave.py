"""A caller whose step has ended may reuse its arrays, and no other step sees that."""

import asyncio
import threading
from collections import OrderedDict

import numpy as np
import pytest

import flowexec as fx
from flowexec.kernels.state import variables
from flowexec.scheduler.policies.rows import RowLayout
from support.gates import Signal
from support.policies import LONG, Held, begun, cancel, op_from


@pytest.mark.parametrize("is_captured", [True, False])
async def test_a_batch_has_its_own_copy_of_what_its_callers_have_in_common(session, x, is_captured):
    held, scale = Held("coroutine"), fx.placeholder("float32", [1] if is_captured else [])
    inputs = [x] if is_captured else [x, scale]
    y = fx.batched(lambda x, scale=scale: held(x) * scale, inputs, 2, LONG)
    mine, yours = (np.full(scale.shape.as_list(), 2, "float32") for _ in "ab")
    first = await begun(session, y, {x: [1], scale: mine})
    second = await begun(session, y, {x: [4], scale: yours})
    call = await held.call(0)
    await cancel(first)
    mine[...] = 1000
    call.finish()
    assert await second == 10


async def test_a_batch_has_its_own_copy_of_plain_objects(session):
    started, may_end = Signal(), Signal()

    @fx.op(
        inputs=["rows: object[n]", "config: object[]"],
        outputs=["y: int64[n]"],
        batch=fx.Batch(2, LONG),
    )
    async def weigh(rows, config):
        started.set()
        await may_end
        return [row["size"][0] * config["scale"] for row in rows]

    rows, config = fx.placeholder("object", ["n"]), fx.placeholder("object", [])
    y, my_row, my_config = weigh(rows, config), OrderedDict(size=np.array([1])), {"scale": 2}
    first = await begun(session, y, {rows: [my_row], config: my_config})
    second = await begun(session, y, {rows: [{"size": np.array([5])}], config: {"scale": 2}})
    await started
    await cancel(first)
    my_row.clear()
    my_config["scale"] = 1000
    may_end.set()
    assert await second == 10


async def test_documents_that_are_very_deep_or_cyclic_can_be_joined(session):
    @fx.op(inputs=["rows: object[n]"], outputs=["y: int64[n]"], batch=fx.Batch(2, LONG))
    def lengths(rows):
        return list(map(len, rows))

    deep, cyclic, rows = {}, {"other": 1}, fx.placeholder("object", ["n"])
    cyclic["self"] = cyclic
    for _ in range(2000):
        deep = {"inner": deep}
    y = lengths(rows)
    assert await asyncio.gather(*(session.run_async(y, {rows: [x]}) for x in (deep, cyclic))) == [
        1,
        2,
    ]


async def test_a_caller_that_leaves_while_its_batch_is_joined_is_left_out(session, x, monkeypatch):
    is_joining, has_left, join = Signal(), threading.Event(), RowLayout.join

    def slow_join(layout, calls):
        if len(calls) == 2:
            is_joining.set()
            has_left.wait()
        return join(layout, calls)

    monkeypatch.setattr(RowLayout, "join", slow_join)
    seen, mine = [], np.ones(1, "float32")
    y = op_from("thread", lambda x: seen.append(x.tolist()) or x, batch=fx.Batch(2, LONG))(x)
    first = await begun(session, y, {x: mine})
    second = asyncio.ensure_future(asyncio.to_thread(session.run, y, {x: [5]}))
    await is_joining
    await cancel(first)
    mine[...] = 1000
    has_left.set()
    assert (await second, seen) == (5, [[5]])


async def test_a_call_of_one_request_reads_a_copy_too(session, x):
    held, mine = Held("thread", batch=fx.Batch(1)), np.ones(1, "float32")
    step = await begun(session, held(x), {x: mine})
    call = await held.call(0)
    await cancel(step)
    mine[...] = 1000
    call.finish()
    assert call.x == 1


@pytest.mark.parametrize("method", ["assign", "assign_add"])
async def test_a_variable_takes_nothing_from_a_step_that_has_ended(graph, monkeypatch, method):
    is_running, has_left, has_ended = Signal(), threading.Event(), Signal()
    name = method.removeprefix("assign_")
    write = getattr(variables.Cell, name)

    def slow_write(*arguments):
        is_running.set()
        has_left.wait()
        try:
            return write(*arguments)
        finally:
            has_ended.set()

    monkeypatch.setattr(variables.Cell, name, slow_write)
    mine = np.ones(2**20, "float32")  # So large a write runs on a worker.
    variable, value = fx.Variable(0 * mine), fx.placeholder("float32", mine.shape)
    async with fx.Session(graph) as session:
        step = await begun(session, getattr(variable, method)(value), {value: mine})
        await is_running
        await cancel(step)
        mine[...] = 1000
        has_left.set()
        await has_ended
        assert not session.run(variable.read()).any()
