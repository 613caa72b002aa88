import asyncio
import threading

import pytest

import flowexec as fx
from support.gates import in_thread, start_step
from support.policies import Held, begun, cancel, op_from


async def test_calls_beyond_the_limit_start_in_the_order_that_they_came(session, x, waiting_style):
    op = Held(waiting_style, limit=2)
    y = op(x)
    steps = [await begun(session, y, {x: [i]}) for i in range(6)]
    await op.call(1)
    for i in range(2, 6):
        assert len(op.calls) == i
        op.calls[i - 2].finish()
        assert (await op.call(i)).x == i
    for call in op.calls:
        call.finish()
    assert await asyncio.gather(*steps) == [1, 2, 3, 4, 5, 6]


async def test_ops_that_share_a_limit_wait_for_each_other(session, x, mode):
    limit = fx.Limit(1)
    first, second = Held("coroutine", limit=limit), Held("thread", limit=limit)
    holder = start_step(mode, session, first(x), {x: [1]})
    await first.call(0)
    waiter = await begun(session, second(x), {x: [2]})
    with pytest.raises(fx.DeadlineExceededError, match="still running: 'late'"):
        await start_step(mode, session, second(x, name="late"), {x: [3]}, timeout=0.3)
    assert not second.calls
    first.calls[0].finish()
    (await second.call(0)).finish()
    assert [await holder, await waiter] == [2, 3]
    assert len(second.calls) == 1


async def test_each_session_has_its_own_slots(graph, session, x):
    op = Held("coroutine", limit=1)
    y = op(x)
    async with fx.Session(graph) as other:
        steps = [await begun(s, y, {x: [1]}) for s in (session, other)]
        assert len(op.calls) == 2
        for step in steps:
            await cancel(step)


@pytest.mark.parametrize("style", ["thread", "callback"])
async def test_a_cancelled_kernel_keeps_its_slot_until_it_has_ended(session, x, style):
    op = Held(style, limit=1)
    y = op(x)
    first = await begun(session, y, {x: [1]})
    call = await op.call(0)
    await cancel(first)
    await call.told
    second = await begun(session, y, {x: [2]})
    with pytest.raises(fx.DeadlineExceededError):
        await session.run_async(y, {x: [3]}, timeout=0.02)
    assert len(op.calls) == 1
    call.finish()
    (await op.call(1)).finish()
    assert await second == 3


async def test_a_cancelled_coroutine_has_unwound_before_its_caller_goes_on(session, x, mode):
    op = Held("coroutine", limit=1)
    y = op(x)
    for _ in range(2):
        with pytest.raises(fx.DeadlineExceededError):
            await start_step(mode, session, y, {x: [1]}, timeout=0.05)
        assert all(call.ended.done() for call in op.calls)
    step = await begun(session, y, {x: [1]})
    op.calls[-1].finish()
    assert await step == 2


async def test_the_limit_holds_for_the_rows_of_many_steps_on_many_threads(session, style):
    lock, counts = threading.Lock(), [0]

    def count(x):
        for change in (1, -1):
            with lock:
                counts.append(counts[-1] + change)
            threading.Event().wait(0.0002)  # Lets the other threads in.
        return x + 1

    rows = fx.placeholder("float32", [None, 1])
    f = session.compile(fx.map_fn(op_from(style, count, limit=2), rows), [rows])
    feed = [[float(i)] for i in range(20)]
    steps = [in_thread(f, feed) for _ in range(3)]
    steps += [in_thread(lambda: asyncio.run(f.run_async(feed))) for _ in range(3)]
    for step in steps:
        assert (await step).ravel().tolist() == list(range(1, 21))
    assert len(counts) == 1 + 2 * 120
    assert max(counts) <= 2


def test_an_inline_kernel_stays_on_its_callers_thread(session, x):
    threads = []
    op = op_from("inline", lambda x: threads.append(threading.current_thread()) or x, limit=1)
    session.run([op(x), op(x)], {x: [1]})
    assert threads == [threading.current_thread()] * 2


async def test_a_nested_run_uses_the_slot_of_its_kernel(session, x, style, mode):
    def count_down(value):
        return value if value == 0 else session.run(y, {x: value - 1}) + 10

    y = op_from(style, count_down, limit=1)(x)
    assert await start_step(mode, session, y, {x: [3]}) == 30


async def test_a_blocking_run_does_not_wait_for_the_loop_that_it_blocks(session, x):
    limit = fx.Limit(1)
    held = Held("coroutine", limit=limit)
    steps = [await begun(session, held(x), {x: [1]}) for _ in range(2)]
    f = session.compile(op_from("inline", lambda x: -x, limit=limit)(x), [x])
    assert f([1]) == -1
    assert list(f.map([[2], [3]])) == [-2, -3]
    assert len(held.calls) == 1
    for index, step in enumerate(steps):
        (await held.call(index)).finish()
        assert await step == 2


@pytest.mark.parametrize("style", ["inline", "coroutine"])
async def test_a_nested_run_does_not_wait_for_its_kernels_neighbour(session, x, style, mode):
    limited = op_from(style, lambda x: x + 1, limit=1)
    inner = limited(x)
    nesting = op_from(style, lambda value: session.run(inner, {x: value}), retries=1)
    assert await start_step(mode, session, [nesting(x), limited(x)], {x: [1]}) == [2, 2]


async def test_ops_made_by_one_decorator_share_nothing(session, x):
    decorator = fx.op(inputs=["x: T"], outputs=["y: T"], pure=True, cache=4, limit=1)
    both_run = asyncio.Barrier(2)

    async def plus(x):
        await both_run.wait()
        return x + 1

    async def minus(x):
        await both_run.wait()
        return x - 1

    assert await session.run_async([decorator(plus)(x), decorator(minus)(x)], {x: [1]}) == [2, 0]
