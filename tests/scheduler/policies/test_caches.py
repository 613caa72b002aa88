import asyncio
import time

import numpy as np
import pytest

import flowexec as fx
from support.gates import Signal, in_thread, start_step
from support.policies import LONG, Held, begun, cancel, op_from, user, wait_until_past


def recording(seen):
    return lambda x: seen.append(x.tolist()) or x + 1


async def test_the_least_recently_used_result_is_dropped(session, x, style, mode):
    seen = []
    y = op_from(style, recording(seen), pure=True, cache=2)(x)
    for value in [1, 2, 1, 3, 1, 2]:
        assert await start_step(mode, session, y, {x: [value]}) == value + 1
    assert seen == [[1], [2], [3], [2]]
    assert session.stats()["cache_hits"] == 2


def test_a_result_expires(session, x):
    brief, lasting = [], []
    caches = [(brief, fx.Cache(4, ttl=0.01)), (lasting, fx.Cache(4, ttl=LONG))]
    ys = [op_from("inline", recording(seen), cache=cache)(x) for seen, cache in caches]
    session.run(ys, {x: [1]})
    wait_until_past(time.monotonic() + 0.01)
    session.run(ys, {x: [1]})
    assert (len(brief), len(lasting)) == (2, 1)


def test_keys_are_contents_whatever_the_layout(session):
    seen = []
    op = fx.op(inputs=["x: T"], outputs=["y: T"], pure=True, cache=16)(recording(seen))
    x = fx.placeholder("float32", None)
    f = session.compile(op(x), [x])
    large = np.arange(400, dtype="float32").reshape(20, 20)
    feeds = [large, np.asfortranarray(large), large.tolist(), large.T, large.ravel(), 0.0, -0.0]
    for feed in feeds:
        np.testing.assert_array_equal(f(feed), np.add(feed, 1))
    assert len(seen) == 5


def test_nodes_share_results_only_if_their_attrs_are_equal(session, x):
    seen = []

    @fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"], pure=True, cache=8)
    def scaled(x, *, by: float):
        seen.append(by)
        return x * by

    assert [session.run(scaled(x, by=by), {x: [1]}) for by in (2, 3, 2)] == [2, 3, 2]
    assert seen == [2, 3]


def test_documents_are_told_apart_by_contents_and_type(session):
    class Opaque:
        text = "before"

        def __repr__(self):
            return self.text

    op = fx.op(inputs=["x: object[]"], outputs=["y: object[]"], pure=True, cache=16)(
        lambda x: repr(x)
    )
    document, opaque = fx.placeholder("object", []), Opaque()
    f = session.compile(op(document), [document])
    for item in [1, 1.0, True, "a", b"a", {"k": [1]}, {"k": [1]}, {"k": (1,)}, opaque]:
        assert f(item) == repr(item)
    opaque.text = "after"
    assert f(opaque) == "after"
    assert session.stats()["cache_hits"] == 1


def test_nothing_that_is_written_later_changes_a_kept_result(session, x):
    buffer = np.zeros(1, "float32")
    y = op_from("inline", lambda x: np.add(x, 1, out=buffer), pure=True, cache=4)(x)
    result = session.run(y, {x: [1]})
    with pytest.raises(ValueError, match="read-only"):
        result[0] = 9
    result.resize(())
    session.run(y, {x: [5]})
    assert session.run(y, {x: [1]}).tolist() == [2]


async def test_equal_calls_in_flight_share_one_that_is_nobodys(session, x, waiting_style):
    op = Held(waiting_style, pure=True, cache=4)
    y, trace = op(x), fx.Trace()
    user.set("ann")
    steps = [await begun(session, y, {x: [1]}, timeout=LONG, trace=trace) for _ in range(3)]
    call = await op.call(0)
    call.finish()
    assert await asyncio.gather(*steps) == [2, 2, 2]
    assert (len(op.calls), call.user, call.deadline) == (1, None, None)
    assert len({call.step_id, *(step.step_id for step in trace.steps)}) == 4


async def test_a_failure_reaches_each_caller_as_its_own_and_is_not_kept(session, x):
    op = Held("coroutine", pure=True, cache=4)
    y = op(x)
    steps = [await begun(session, y, {x: [1]}) for _ in range(2)]
    (await op.call(0)).fail(fx.NotFoundError("no such row"))
    errors = await asyncio.gather(*steps, return_exceptions=True)
    assert [type(error) for error in errors] == [fx.NotFoundError] * 2
    assert errors[0].step_id != errors[1].step_id
    again = await begun(session, y, {x: [1]})
    (await op.call(1)).finish()
    assert await again == 2


async def test_a_shared_call_outlives_its_first_caller_its_loop_and_its_feed(
    session, x, waiting_style
):
    op = Held(waiting_style, pure=True, cache=4)
    y, feed, may_leave = op(x), np.ones(1, "float32"), Signal()

    async def first_caller():
        await begun(session, y, {x: feed})
        await may_leave

    first = in_thread(asyncio.run, first_caller())
    call = await op.call(0)
    second = await begun(session, y, {x: [1]})
    may_leave.set()
    await first
    feed[0] = 100
    assert not call.told.done()
    call.finish()
    assert await second == 2


async def test_a_shared_call_is_cancelled_when_its_last_caller_leaves(session, x, waiting_style):
    op = Held(waiting_style, pure=True, cache=4)
    y = op(x)
    steps = [await begun(session, y, {x: [1]}) for _ in range(2)]
    call = await op.call(0)
    for step in steps:
        await cancel(step)
    await call.told
    later = await begun(session, y, {x: [1]})
    (await op.call(1)).finish()
    assert await later == 2
    call.finish()


async def test_retries_are_made_once_for_all_callers(session, x):
    op = Held("coroutine", pure=True, cache=4, retries=1)
    y = op(x)
    steps = [await begun(session, y, {x: [1]}) for _ in range(5)]
    (await op.call(0)).fail(OSError())
    (await op.call(1)).finish()
    assert await asyncio.gather(*steps) == [2] * 5
    assert (len(op.calls), session.stats()["retries"]) == (2, 1)


async def test_a_cached_op_may_run_itself(session, x, style, mode):
    def fibonacci(n):
        return n if n < 2 else session.run(y, {x: n - 1}) + session.run(y, {x: n - 2})

    y = op_from(style, fibonacci, pure=True, cache=16, limit=1)(x)
    assert await start_step(mode, session, y, {x: [8]}) == 21
