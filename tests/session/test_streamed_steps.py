"""`stream` and `stream_async`."""

import asyncio
import functools
import gc
import threading

import numpy as np
import pytest
import trio

import flowexec as fx
from flowexec.session import preparation
from flowexec.session.emissions import CAPACITY
from support.gates import Gate, in_thread, until

ENDLESS = 2**30


class Blocking:
    """A `Stream`, used from other threads as if it were an `AsyncStream`."""

    def __init__(self, stream):
        self.stream = stream

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (value := await in_thread(lambda: next(self.stream, None))) is None:
            raise StopAsyncIteration
        return value

    async def aclose(self):
        await in_thread(self.stream.close)

    @property
    def result(self):
        return self.stream.result


@pytest.fixture(params=["stream", "stream_async"])
def stream(request):
    def make(function, *inputs, **named):
        values = getattr(function, request.param)(*inputs, **named)
        return Blocking(values) if request.param == "stream" else values

    return make


@pytest.fixture
def turns():
    return []


@pytest.fixture
def count(turns):
    @fx.op(inputs=["i: int32[]"], outputs=["j: int32[]"])
    def note_turn(i):
        turns.append(i)
        return i

    @fx.function(inputs=["n: int32[]", "start: int32[]"])
    def count(n, start=0):
        return {"end": fx.while_loop(lambda i: i < n, lambda i: fx.emit(note_turn(i)) + 1, start)}

    with count:
        yield count


async def collect(values):
    return [value async for value in values]


async def test_it_takes_what_a_call_takes_and_ends_with_the_result(count, stream):
    values = stream(count, 100, start=2, timeout=60, trace=(trace := fx.Trace()))
    with pytest.raises(fx.FailedPreconditionError, match="no result yet"):
        _ = values.result
    assert await collect(values) == list(range(2, 100))
    await values.aclose()
    assert (values.result, await collect(values)) == ({"end": 100}, [])
    assert sum("fx.Emit" in span.ops for span in trace.spans) == 98
    stats = count.session.stats()
    assert (stats["steps"], stats["failures"], stats["running"]) == (1, 0, 0)


async def test_a_function_that_emits_nothing_has_only_a_result(stream):
    values = stream(fx.function(lambda x: x + 1, inputs=["x: int32[]"]), 1)
    assert (await collect(values), values.result) == ([], 2)


def test_a_stream_from_map_has_no_result(count):
    with pytest.raises(fx.FailedPreconditionError, match="from `map`"):
        _ = count.map([]).result


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((), {}, "no value for the input 'n'"),
        (("many",), {}, "cannot feed"),
        ((1,), {"timeout": "1"}, "timeout must be a number"),
    ],
)
def test_bad_arguments_are_refused_at_once(count, stream, inputs, named, message):
    with pytest.raises(fx.InvalidArgumentError, match=message):
        stream(count, *inputs, **named)


async def test_a_value_arrives_while_the_step_goes_on_and_closing_cancels_it(stream):
    gate = Gate("coroutine")
    f = fx.function(lambda x: gate(fx.emit(x)), inputs=["x: int32[]"])
    values = stream(f, 5)
    assert await anext(values) == 5
    await gate.started
    await values.aclose()
    assert gate.ended.done()
    assert f.session.stats()["failures_by_code"] == {"CANCELLED": 1}
    with pytest.raises(fx.FailedPreconditionError, match="closed early"):
        _ = values.result


async def test_the_step_waits_while_the_consumer_is_behind(count, turns, stream):
    values = stream(count, ENDLESS)
    for taken in range(1, 4):
        await anext(values)
        await until(lambda: len(turns) >= taken + CAPACITY)  # noqa: B023
    await values.aclose()
    assert len(turns) == 3 + CAPACITY
    assert await collect(values) == []


async def test_dropping_it_cancels_the_step(count, stream):
    values = stream(count, ENDLESS)
    await anext(values)
    gc.disable()
    try:
        del values
        await until(lambda: count.session.stats()["failures_by_code"] == {"CANCELLED": 1})
    finally:
        gc.enable()
    await until(lambda: not count.session._runtime.scopes)


async def test_one_that_is_never_asked_runs_nothing(count, stream):
    await (values := stream(count, 3)).aclose()
    assert (await collect(values), count.session.stats()["steps"]) == ([], 0)


async def test_a_failure_comes_after_the_values_before_it(stream):
    gate = Gate("coroutine").fail(cause := OSError("disk full"))
    f = fx.function(lambda x: gate(fx.emit(fx.emit(fx.emit(x) + 1) + 1)), inputs=["x: int32[]"])
    values = stream(f, 1)
    assert await anext(values) == 1
    await until(lambda: f.session.stats()["failures"])
    assert [await anext(values), await anext(values)] == [2, 3]
    with pytest.raises(fx.UnknownError, match="disk full") as caught:
        await anext(values)
    assert (caught.value.__cause__, caught.value.item_index) == (cause, None)
    assert await collect(values) == []


async def test_a_failure_does_not_overtake_emits_that_wait_for_room(stream):
    @fx.function(inputs=["x: int32[n]"])
    def f(x):
        for number in range(3 * CAPACITY):
            fx.cond(x[0] < 0, lambda: -1, functools.partial(fx.emit, x[0] + number))
        return x[5]

    values = stream(f, [0])
    assert [await anext(values) for _ in range(3 * CAPACITY)] == list(range(3 * CAPACITY))
    with pytest.raises(fx.InvalidArgumentError, match="5"):
        await anext(values)


async def test_a_timeout_ends_a_step_whose_consumer_is_behind(count, turns, stream):
    count.warm_up()
    values = stream(count, ENDLESS, timeout=0.5)
    await anext(values)
    await until(lambda: not count.session.stats()["running"])
    assert [await anext(values) for _ in range(CAPACITY)] == turns[1:]
    with pytest.raises(fx.DeadlineExceededError, match="Emit"):
        await anext(values)


async def test_the_timeout_of_compile_applies(session, stream):
    gate = Gate("coroutine")
    function = session.compile(gate(fx.emit(1)), timeout=0.01)
    with pytest.raises(fx.DeadlineExceededError):
        await collect(stream(function))


async def test_closing_the_session_cancels_a_step_that_outlasts_the_drain(count, turns, stream):
    before = set(threading.enumerate())
    values, unstarted = stream(count, ENDLESS), stream(count, 1)
    await anext(values)
    await until(lambda: len(turns) > CAPACITY)
    await count.aclose(drain=0)
    assert [await anext(values) for _ in range(CAPACITY)] == turns[1:]
    with pytest.raises(fx.CancelledError, match="session was closed"):
        await anext(values)
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        await anext(unstarted)
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        stream(count, 1)
    await until(lambda: set(threading.enumerate()) <= before)


async def test_a_stream_can_finish_while_its_session_drains(count, stream):
    values = stream(count, 50)
    await anext(values)
    closing = asyncio.ensure_future(count.aclose(drain=60))
    await until(lambda: count.session._runtime.closed)
    assert await collect(values) == list(range(1, 50))
    await closing


async def test_concurrent_streams_get_their_own_values(count, stream):
    starts = range(0, 1000, 100)
    found = await asyncio.gather(*(collect(stream(count, x + 40, x)) for x in starts))
    assert found == [list(range(x, x + 40)) for x in starts]


async def test_runs_within_kernels_do_not_emit_into_the_outer_stream(stream):
    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def nested(x):
        if x:
            return x
        inner = [*await collect(f.stream_async(10)), *f.stream(20)]
        assert inner == [10, 10, 20, 20]
        return f(1) + await f.run_async(2)

    f = fx.function(lambda x: fx.emit(nested(fx.emit(x))), inputs=["x: int32[]"])
    assert await collect(stream(f, 0)) == [0, 3]


async def test_a_cancelled_wait_loses_nothing():
    gate = Gate("coroutine")
    async with fx.function(lambda: fx.emit(gate(1))).stream_async() as values:
        waiting = asyncio.ensure_future(anext(values))
        await gate.started
        waiting.cancel()
        await asyncio.wait([waiting])
        gate.finish()
        assert await collect(values) == [2]


def test_trio_can_consume_a_stream_and_leave_it(count):
    async def main():
        async with count.with_options(max_steps=1) as served:
            values = served.stream_async(30)
            assert [(await served.run_async(x))["end"] async for x in values] == list(range(30))
            with trio.CancelScope() as scope:
                async with served.stream_async(ENDLESS) as endless:
                    async for _ in endless:
                        scope.cancel()
            return values.result, served.session.stats()["running"]

    assert trio.run(main) == ({"end": 30}, 0)


@pytest.fixture
def planners(monkeypatch):
    """The thread that made each plan for streams."""
    threads = []

    plan = preparation.Preparation._make_streaming_plan
    monkeypatch.setattr(
        preparation.Preparation,
        "_make_streaming_plan",
        lambda *a: threads.append(threading.get_ident()) or plan(*a),
    )
    return threads


async def test_first_streams_share_one_plan_made_off_the_loop(count, planners):
    await asyncio.gather(*(collect(count.stream_async(2)) for _ in range(5)))
    assert len(planners) == 1
    assert threading.get_ident() not in planners


async def test_warm_up_plans_for_streams_only_if_the_function_emits(count, turns, planners):
    fx.function(lambda x: x + 1, inputs=["x: int32[]"]).warm_up()
    assert not planners
    count.warm_up()
    assert (len(planners), turns) == (1, [])
    assert await collect(count.stream_async(2)) == [0, 1]
    assert len(planners) == 1


async def test_a_heavy_loop_computes_off_the_event_loop():
    @fx.function(inputs=["x: float32[n, n]"])
    def f(x):
        def body(i, y):
            fx.emit((y := fx.matmul(y, x))[0, 0])
            return i + 1, y

        fx.while_loop(lambda i, y: i < 3, body, (0, x))

    trace = fx.Trace()
    assert await collect(f.stream_async(2 * np.eye(256), trace=trace)) == [4, 8, 16]
    threads = [span.thread for span in trace.spans if "MatMul" in span.ops]
    assert len(threads) == 3
    assert all(name.startswith("flowexec-worker") for name in threads)


async def test_a_stream_keeps_its_place_and_is_refused_as_a_call_is(count, stream):
    async with count.with_options(max_steps=1, max_queued=0) as served:
        await anext(first := stream(served, ENDLESS))
        with pytest.raises(fx.ResourceExhaustedError):
            await anext(stream(served, 1))
        await first.aclose()
        assert await collect(stream(served, 1)) == [0]


async def test_a_consumer_does_not_wait_for_the_place_of_its_own_stream(count):
    async with count.with_options(max_steps=1) as served, served.stream_async(ENDLESS) as values:
        await anext(values)
        other = asyncio.ensure_future(served.run_async(4))
        await until(lambda: served.session.stats()["queued"])
        assert await served.run_async(2) == {"end": 2}
        assert await collect(served.stream_async(2)) == [0, 1]
        assert await collect(served.map_async([3])) == [{"end": 3}]
        assert not other.done()
        await values.aclose()
        assert await other == {"end": 4}


def test_nor_does_a_consumer_that_blocks(count):
    with count.with_options(max_steps=1) as served:
        pairs = zip(served.stream(30), served.stream(60, 30), strict=True)
        assert [served(a + b)["end"] for a, b in pairs] == list(range(30, 90, 2))
