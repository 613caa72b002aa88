"""Waits that nothing else would end: nested runs on plain threads, deadlocks and closed loops."""

import asyncio
import gc
import queue
import socket
import threading
from concurrent import futures
from multiprocessing.pool import ThreadPool

import pytest

import flowexec as fx
from support.gates import Signal, in_thread, start_step, until
from support.policies import Held, begun, cancel, op_from, wait_until_past

# Only a run that would hang waits this long.
PATIENCE = 30


def by_result(fn):
    with futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def by_map(fn):
    with futures.ThreadPoolExecutor(2) as pool:
        return min(pool.map(lambda _: fn(), range(2)))


def by_as_completed(fn):
    with futures.ThreadPoolExecutor(1) as pool:
        return next(futures.as_completed([pool.submit(fn)])).result()


def by_join(fn):
    results = []
    (thread := threading.Thread(target=lambda: results.append(by_result(fn)))).start()
    thread.join()
    return results[0]


def by_a_thread_pool(fn):
    with ThreadPool(1) as pool:
        return pool.apply(fn)


def by_a_queue(fn):
    results = queue.Queue()
    threading.Thread(target=lambda: results.put(fn())).start()
    return results.get()


@pytest.mark.parametrize(
    "hand_off", [by_result, by_map, by_as_completed, by_join, by_a_thread_pool]
)
@pytest.mark.parametrize("scarce", ["threads", "max_steps", "limit"])
@pytest.mark.parametrize("style", ["thread", "coroutine"])
async def test_a_nested_run_on_a_plain_thread_finishes(
    graph, x, hand_off, scarce, style, mode, monkeypatch
):
    # No timer can end the wait, so the deadlock has to be traced.
    monkeypatch.setattr(
        "flowexec.core.system.workers.STALL_SECONDS", 600
    )  # So it has to be traced.
    policies = {"limit": fx.Limit(1)} if scarce == "limit" else {}
    inner = op_from(style, lambda x: x + 1, **policies)(x)

    def nest(value):
        return hand_off(lambda: session.run(inner, {x: value}, timeout=PATIENCE))

    outer = op_from(style, nest, **policies)(x)
    async with fx.Session(graph, **{} if policies else {scarce: 1}) as session:
        assert await start_step(mode, session, outer, {x: [1]}, timeout=PATIENCE) == 2


def test_a_nested_run_on_a_plain_thread_is_not_refused_by_a_full_queue(graph, x, monkeypatch):
    monkeypatch.setattr("flowexec.scheduler.stalls._PARENT_SECONDS", 0.2)  # for a busy machine
    inner = op_from("inline", lambda x: x + 1)(x)
    outer = op_from("inline", lambda value: by_result(lambda: session.run(inner, {x: value})))(x)
    with fx.Session(graph, max_steps=1, max_queued=0) as session:
        assert session.run(outer, {x: [1]}) == 2


@pytest.mark.parametrize("scarce", ["max_steps", "limit"])
async def test_a_run_in_an_executor_of_the_callers_loop_finishes(graph, x, scarce):
    policies = {"limit": fx.Limit(1)} if scarce == "limit" else {}
    inner = op_from("inline", lambda x: x + 1, **policies)(x)

    @fx.op(inputs=["value: float32[n]"], outputs=["y: float32[n]"], **policies)
    async def outer(value):
        with futures.ThreadPoolExecutor(1) as pool:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(pool, session.run, inner, {x: value})

    async with fx.Session(graph, **{} if policies else {scarce: 1}) as session:
        assert await session.run_async(outer(x), {x: [1]}, timeout=PATIENCE) == 2


@pytest.mark.parametrize("style", ["thread", "coroutine"])
def test_a_hand_off_that_cannot_be_traced_still_finishes(graph, x, style, monkeypatch):
    monkeypatch.setattr("flowexec.core.system.workers.STALL_SECONDS", 0.05)
    inner = op_from(style, lambda x: x + 1)(x)
    outer = op_from(style, lambda v: by_a_queue(lambda: s.run(inner, {x: v}, timeout=PATIENCE)))(x)
    with fx.Session(graph, threads=1) as s:
        assert s.run(outer, {x: [1]}, timeout=PATIENCE) == 2


@pytest.mark.parametrize("scarce", ["threads", "max_steps", "limit"])
async def test_an_unrelated_thread_is_not_taken_to_be_nested(graph, x, scarce):
    held = Held("thread", **{"limit": 1} if scarce == "limit" else {})
    async with fx.Session(graph, **{} if scarce == "limit" else {scarce: 1}) as session:
        f = session.compile(held(x), [x])
        holder = asyncio.ensure_future(f.run_async([1]))
        call = await held.call(0)
        with pytest.raises(fx.DeadlineExceededError):
            await in_thread(by_result, lambda: f([2], timeout=0.2))
        assert len(held.calls) == 1
        call.finish()
        assert await holder == 2


async def test_slow_kernels_that_wait_for_no_thread_stay_within_threads(graph, x, monkeypatch):
    monkeypatch.setattr("flowexec.core.system.workers.STALL_SECONDS", 0)
    (reader, writer), calls = socket.socketpair(), []
    slow = op_from("thread", lambda x: [calls.append(x), reader.recv(1), x][-1])
    with reader, writer, fx.Session(graph, threads=1) as session:
        f = session.compile(slow(x), [x])
        holder = asyncio.ensure_future(f.run_async([1]))
        await until(lambda: calls)
        with pytest.raises(fx.DeadlineExceededError):
            await in_thread(f, [2], timeout=0.2)
        writer.send(b"go on")
        assert (await holder, len(calls)) == (1, 1)


def test_a_slot_passes_over_any_number_of_waiters_that_are_overdue(session, x):
    limit = fx.Limit(1)
    held, limited = Held("thread", limit=limit), op_from("thread", abs, limit=limit)
    holder = in_thread(session.run, held(x), {x: [1]})
    call = held.call(0).result(PATIENCE)

    def outlast(value):  # It holds the driver, which therefore cannot withdraw the waiters.
        wait_until_past(fx.current_context().deadline)
        call.finish()
        return holder.result(PATIENCE)

    late = session.compile([*(limited(x) for _ in range(400)), op_from("inline", outlast)(x)], [x])
    with pytest.raises(fx.DeadlineExceededError):
        late([1], timeout=0.3)
    call.finish()
    assert holder.result(PATIENCE) == 2
    assert session.run(limited(x), {x: [-3]}, timeout=PATIENCE) == 3


async def test_sessions_whose_places_are_taken_in_a_cycle_give_an_error(graph, x, monkeypatch):
    monkeypatch.setattr("flowexec.scheduler.deadlocks.DEADLOCK_SECONDS", 0.05)
    both_have_one, inner = asyncio.Barrier(2), op_from("inline", abs)(x)

    @fx.op(inputs=["value: float32[n]"], outputs=["y: float32[n]"])
    async def cross(value, *, to: int):
        await both_have_one.wait()
        return await sessions[to].run_async(inner, {x: value})

    async with fx.Session(graph, max_steps=1) as a, fx.Session(graph, max_steps=1) as b:
        sessions = [a, b]
        steps = [s.run_async(cross(x, to=1 - i), {x: [1]}) for i, s in enumerate(sessions)]
        outcomes = await asyncio.gather(*steps, return_exceptions=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert errors
    for error in errors:
        assert isinstance(error, fx.AbortedError)
        assert all(f"within node '{name}' waits" in str(error) for name in ("cross", "cross_1"))


@pytest.mark.parametrize("count", [2, 3])
async def test_limits_that_are_taken_in_a_cycle_give_an_error_that_names_them(
    session, x, mode, count, monkeypatch
):
    monkeypatch.setattr("flowexec.scheduler.deadlocks.DEADLOCK_SECONDS", 0.05)
    limits, all_have_one = [fx.Limit(1) for _ in range(count)], threading.Barrier(count)

    def crossing(index):
        wanted = limits[(index + 1) % count]
        inner = op_from("thread", lambda x: -x, limit=wanted)(x, name=f"wants{index}")

        def nest(value):
            all_have_one.wait()
            return session.run(inner, {x: value})

        return op_from("thread", nest, limit=limits[index])(x, name=f"has{index}")

    steps = [start_step(mode, session, crossing(i), {x: [1]}) for i in range(count)]
    outcomes = await asyncio.gather(*steps, return_exceptions=True)
    (error,) = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert isinstance(error, fx.AbortedError)
    for index in range(count):
        wait = f"'wants{index}' waits for the limit that node 'has{(index + 1) % count}' has"
        assert wait in str(error)


async def test_a_cycle_that_another_call_can_end_is_no_deadlock(session, x, monkeypatch):
    monkeypatch.setattr("flowexec.scheduler.deadlocks.DEADLOCK_SECONDS", 0)
    first, second, both_have_one = fx.Limit(1), fx.Limit(2), threading.Barrier(2)
    bystander = Held("coroutine", limit=second)

    def crossing(has, wants):
        inner = op_from("thread", lambda x: -x, limit=wants)(x)
        nest = op_from(
            "thread", lambda v: [both_have_one.wait(), session.run(inner, {x: v})][1], limit=has
        )
        return nest(x)

    other = await begun(session, bystander(x), {x: [1]})
    step = await begun(session, [crossing(first, second), crossing(second, first)], {x: [1]})
    with pytest.raises(fx.DeadlineExceededError):  # Meanwhile the watchdog looks several times.
        await session.run_async(bystander(x), {x: [1]}, timeout=0.2)
    await cancel(other)
    assert await step == [-1, -1]


@pytest.mark.parametrize("scarce", ["max_steps", "no queue", "limit"])
@pytest.mark.parametrize("style", ["coroutine", "callback"])
def test_a_step_that_is_stranded_on_a_closed_loop_gives_up_what_it_has(graph, x, scarce, style):
    held = Held(style, **{"limit": 1} if scarce == "limit" else {})
    options = {"max_steps": {"max_steps": 1}, "no queue": {"max_steps": 1, "max_queued": 0}}
    session, loop = fx.Session(graph, **options.get(scarce, {})), asyncio.new_event_loop()
    f = session.compile(held(x), [x])

    async def strand():
        steps = [asyncio.ensure_future(f.run_async([1])) for _ in range(1 + (scarce != "no queue"))]
        return await held.call(0), steps

    loop.set_exception_handler(lambda loop, context: None)  # It tells of the pending tasks.
    stranded = loop.run_until_complete(strand())[0]
    loop.close()
    later = in_thread(f, [2], timeout=PATIENCE)
    held.call(1).result(PATIENCE).finish()
    assert later.result() == 3
    assert stranded.told.done()
    assert session.stats()["running"] == session.stats()["queued"] == 0
    session.close(drain=600)
    assert held.closed.done()
    gc.collect()


def test_a_coroutine_that_is_left_behind_on_a_closed_loop_gives_up_its_slot(
    session, x, monkeypatch
):
    monkeypatch.setattr("flowexec.scheduler.lifecycle.GRACE_SECONDS", 0)
    limit, loop, started = fx.Limit(1), asyncio.new_event_loop(), Signal()

    @fx.op(limit=limit)
    async def stubborn():
        started.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    async def leave_it_behind():
        step = asyncio.ensure_future(session.run_async(stubborn()))
        await until(started.done)
        await cancel(step)

    loop.set_exception_handler(lambda loop, context: None)
    loop.run_until_complete(leave_it_behind())
    loop.close()
    assert session.run(op_from("inline", abs, limit=limit)(x), {x: [-1]}, timeout=PATIENCE) == 1
