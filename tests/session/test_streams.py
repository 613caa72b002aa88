"""`map` and `map_async`."""

import asyncio
import contextvars
import gc
import itertools
import threading
import weakref

import numpy as np
import pytest

import flowexec as fx
from flowexec.testing import ManualKernel
from support.gates import Gate, in_thread, until
from support.processes import run_python


@fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
async def doubled(x):
    for _ in range(x % 3):
        await asyncio.sleep(0)
    if x < 0:
        raise fx.OutOfRangeError("it is negative")
    return 2 * x


async def as_async(items):
    for item in items:
        yield item


class Blocking:
    """A stream of `map`, used from another thread as if it were one of `map_async`."""

    def __init__(self, stream):
        self.stream = stream

    def __aiter__(self):
        return self

    async def __anext__(self):
        # In a list that is emptied: on Python 3.14 the future lasts until a collection.
        if (result := (await in_thread(lambda: [next(self.stream, None)])).pop()) is None:
            raise StopAsyncIteration
        return result

    async def aclose(self):
        await in_thread(self.stream.close)


@pytest.fixture(params=["map", "map_async", "async source"])
def stream(request):
    def make(function, items, **options):
        if request.param == "map":
            return Blocking(function.map(items, **options))
        is_async = request.param == "async source"
        return function.map_async(as_async(items) if is_async else items, **options)

    return make


@pytest.fixture
def double(session):
    x = fx.placeholder("int32", [])
    return session.compile(doubled(x), [x])


@pytest.fixture
def manual():
    return ManualKernel()


@pytest.fixture
def by_hand(session, manual):
    x = fx.placeholder("int32", [])
    return session.compile(fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])(manual)(x), [x])


async def collect(results):
    return [result async for result in results]


async def calls(manual, count):
    return [await manual.next_call_async(60) for _ in range(count)]


@pytest.mark.parametrize("count", [0, 1, 100])
@pytest.mark.parametrize("window", [1, 8])
async def test_each_item_gives_its_result_in_order(double, stream, count, window):
    assert await collect(stream(double, range(count), window=window)) == [*range(0, 2 * count, 2)]


@pytest.mark.parametrize(("ordered", "expected"), [(True, [0, 1, 2]), (False, [2, 1, 0])])
async def test_steps_overlap_and_may_end_in_any_order(
    session, by_hand, manual, stream, ordered, expected
):
    results = asyncio.ensure_future(collect(stream(by_hand, range(3), ordered=ordered)))
    for call in reversed(await calls(manual, 3)):
        call.finish(*call.inputs)
        await until(lambda: session.stats()["running"] == call.inputs[0])  # noqa: B023
    assert await results == expected


async def test_an_endless_source_is_read_no_further_than_the_window(by_hand, manual, stream):
    source = itertools.count()
    results = stream(by_hand, source, window=3)
    first = asyncio.ensure_future(anext(results))
    started = await calls(manual, 3)
    started[1].finish(11)  # It is still alive, until its result has been taken.
    started[0].finish(10)
    assert await first == 10
    await results.aclose()
    assert next(source) <= 4
    assert started[2].cancelled
    assert await collect(results) == []


async def test_items_and_results_are_freed_as_it_goes(session, stream):
    x, alive = fx.placeholder("float32", [4]), weakref.WeakValueDictionary()
    function, count = session.compile(fx.async_identity(x) + 1, [x]), 0
    items = (alive.setdefault(("item", i), np.zeros(4, np.float32)) for i in range(100))
    async for result in stream(function, items, window=4):
        alive["result", (count := count + 1)] = result
        assert len(alive) <= 6
    assert count == 100


async def test_a_source_may_reuse_its_buffer(session, stream):
    x = fx.placeholder("int32", [1])

    def items(buffer):
        for index in range(50):
            buffer[0] = index
            yield buffer

    for buffer in ([0], np.zeros(1, np.int32)):
        results = await collect(stream(session.compile(x, [x]), items(buffer)))
        assert np.concatenate(results).tolist() == list(range(50))


async def test_a_bad_item_fails_though_the_source_then_refills_it(session, stream):
    x = fx.placeholder("int32", [1])

    def items(buffer):
        for value in (0.5, 1):
            buffer[0] = value
            yield buffer

    bad, good = await collect(stream(session.compile(x, [x]), items([0]), return_exceptions=True))
    assert (bad.phase, bad.item_index, good) == ("feed", 0, 1)
    assert (session.stats()["steps"], session.stats()["failures"]) == (2, 1)


async def test_a_tuple_holds_several_inputs_or_is_the_value_of_one(session, stream):
    a, b = fx.placeholder("int32"), fx.placeholder("int32")
    both, one = session.compile({"sum": a + b}, [a, b]), session.compile(fx.sum(a, 0), [a])
    assert await collect(stream(both, [(1, 2), [3, 4]])) == [{"sum": 3}, {"sum": 7}]
    assert await collect(stream(one, [(1, 2)])) == [3]
    with pytest.raises(fx.InvalidArgumentError, match=r"(?s)a value for each.*for item 1"):
        await collect(stream(both, [(1, 2), 3]))


async def test_a_failure_comes_in_its_turn_names_its_item_and_cancels_the_rest(
    by_hand, manual, stream
):
    results = stream(by_hand, itertools.count(), window=3)
    first = asyncio.ensure_future(anext(results))
    good, bad, later = await calls(manual, 3)
    bad.fail(cause := OSError("disk full"))
    good.finish(7)
    assert await first == 7
    with pytest.raises(fx.UnknownError, match=r"(?s)disk full.*for item 1$") as caught:
        await anext(results)
    assert (caught.value.item_index, caught.value.__cause__, later.cancelled) == (1, cause, True)
    assert await collect(results) == []


async def test_failures_can_be_results(double, stream):
    results = await collect(stream(double, [1, -1, "text", 4], return_exceptions=True))
    assert results[::3] == [2, 8]
    failures = [(error.code.name, error.item_index) for error in results[1:3]]
    assert failures == [("OUT_OF_RANGE", 1), ("INVALID_ARGUMENT", 2)]


async def test_each_item_has_its_own_timeout(by_hand, stream):
    results = await collect(stream(by_hand, [1, 2], timeout=0.01, return_exceptions=True))
    assert [error.code.name for error in results] == ["DEADLINE_EXCEEDED"] * 2


async def test_a_failing_source_loses_none_of_the_items_it_gave(double, stream):
    def source():
        yield from range(5)
        raise KeyError("no more")

    results = stream(double, source(), return_exceptions=True)
    assert [await anext(results) for _ in range(5)] == [0, 2, 4, 6, 8]
    with pytest.raises(KeyError, match="no more"):
        await anext(results)


async def test_dropping_it_cancels_the_rest(session, by_hand, manual, stream):
    results = stream(by_hand, itertools.count(), window=2)
    first = asyncio.ensure_future(anext(results))
    done, pending = await calls(manual, 2)
    done.finish(0)
    await first
    gc.disable()
    try:
        del results, first
        await until(lambda: pending.cancelled and len(asyncio.all_tasks()) == 1)
    finally:
        gc.enable()
    await until(lambda: not session.stats()["running"])


async def test_closing_the_session_ends_an_endless_stream(session, double, stream):
    before = set(threading.enumerate())
    results = stream(double, itertools.count(), return_exceptions=True)
    assert await anext(results) == 0
    await session.aclose()
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        await collect(results)
    await until(lambda: set(threading.enumerate()) <= before)


def test_leaving_with_waits_for_coroutines_to_unwind(session):
    gate, x = Gate("coroutine"), fx.placeholder("int32", [])

    def items():
        yield 1
        gate.started.result()
        yield 0

    function = session.compile(fx.cond(x > 0, lambda: gate(x), lambda: x), [x])
    with function.map(items(), ordered=False) as results:
        assert next(results) == 0
    assert gate.ended.done()


async def test_a_cancelled_wait_loses_nothing(by_hand, manual):
    async with by_hand.map_async([1]) as results:
        waiting = asyncio.ensure_future(anext(results))
        call = await manual.next_call_async()
        with pytest.raises(fx.FailedPreconditionError, match="another task"):
            await anext(results)
        waiting.cancel()
        await asyncio.wait([waiting])
        call.finish(5)
        assert await collect(results) == [5]


async def test_kernels_run_on_the_loop_of_a_plain_step_with_the_callers_context(graph):
    user, closed_on = contextvars.ContextVar("user"), []
    where = fx.register_op("Whereabouts", outputs=["seen: object[]"])

    @fx.register_kernel("Whereabouts")
    class Whereabouts(fx.OpKernel):
        async def compute(self, ctx):
            ctx.set_output(0, np.array({user.get(): asyncio.get_running_loop()}))

        async def close(self):
            closed_on.append(asyncio.get_running_loop())

    user.set("me")
    async with fx.Session(graph) as session:
        function = session.compile(where())
        assert await collect(function.map_async([()])) == [await function.run_async()]
        lasting = function().item()
        assert list(function.map([()])) == [lasting]
    assert closed_on == [lasting["me"]]


async def test_a_kernel_can_use_a_blocking_stream(graph, start):
    @fx.op(outputs=["y: int32[]"])
    async def total():
        return sum(double.map(range(5)))

    with fx.Session(graph, max_steps=1) as session:
        x = fx.placeholder("int32", [])
        double = session.compile(doubled(x), [x])
        assert await start(session, total()) == 20


def test_progress_shows_a_bar(double, capsys):
    assert list(double.map([1, 2, 3], progress=True)) == [2, 4, 6]
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["map", "map_async"])
@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([], {"window": 0}, "window must be a whole number, 1 or more"),
        ([], {"timeout": "1"}, "timeout must be a number"),
        (5, {}, "cannot map over 5"),
    ],
)
def test_bad_arguments_are_refused_at_once(double, method, items, options, message):
    with pytest.raises(fx.InvalidArgumentError, match=message):
        getattr(double, method)(items, **options)


def test_map_points_an_async_source_to_map_async(double):
    with pytest.raises(fx.InvalidArgumentError, match="use map_async"):
        double.map(as_async([]))


def test_a_forked_child_cannot_wait_for_its_parents_steps():
    script = """
        import asyncio, os, signal, warnings

        @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
        async def endless_at_zero(x):
            return x or await asyncio.Event().wait()

        with fx.Graph() as g:
            x = fx.placeholder("int32", [])
            f = fx.Session(g).compile(endless_at_zero(x), [x])
        begun, fresh = f.map([0, 1], ordered=False), f.map([2])
        next(begun)
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            signal.alarm(5)
            try:
                next(begun)
            except fx.FailedPreconditionError:
                print("refused", *fresh, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).split() == ["refused", "2"]
