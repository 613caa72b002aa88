"""An `async def` kernel is an ordinary task, whichever way its plan runs."""

import asyncio
import contextlib
import contextvars
import gc
import weakref

import anyio
import numpy as np
import pytest
import trio

import flowexec as fx
from support.gates import Gate, Signal
from support.ops import unique_op_name

tag = contextvars.ContextVar("tag", default=None)


@pytest.fixture(params=["in waves", "in a frame"])
def run(request, session):
    """Awaits some nodes. An inline kernel beside them keeps the plan from being written out."""

    async def run(nodes, factory=None):
        others = [] if request.param == "in waves" else [fx.op()(lambda: None)()]
        f = session.compile([*nodes, *others])
        assert (f._executable.straight is None) == bool(others)
        (loop := asyncio.get_running_loop()).set_task_factory(factory)
        try:
            return (await f.run_async(timeout=60))[: len(nodes)]
        finally:
            loop.set_task_factory(None)

    return run


@fx.op(outputs=["tag: object[]"])
async def read_tag():
    await asyncio.sleep(0)
    return tag.get()


async def test_the_loops_task_factory_wraps_each_kernel(run):
    numbers = iter(range(2))

    async def tagged(coroutine):
        tag.set(next(numbers))
        return await coroutine

    def factory(loop, coroutine):
        return asyncio.Task(tagged(coroutine), loop=loop)

    assert await run([read_tag(), read_tag()], factory) == [0, 1]


# Python 3.12 adds one that runs a task up to its first wait as it makes it.
@pytest.mark.parametrize(
    "factory", dict.fromkeys([None, getattr(asyncio, "eager_task_factory", None)])
)
async def test_a_kernel_that_never_waits_may_end_or_fail_beside_one_that_does(run, factory):
    waiting = Gate("coroutine")

    @fx.op(outputs=["y: int32[]"])
    async def instant(*, fails: bool):
        return 1 // (not fails)

    assert await run([instant(fails=False), read_tag()], factory) == [1, None]
    with pytest.raises(fx.UnknownError, match="ZeroDivisionError"):
        await run([waiting(fx.constant(1)), instant(fails=True)], factory)
    assert waiting.ended.done()


async def test_a_factory_that_fails_fails_the_step(run):
    def refuse(loop, coroutine):
        raise OSError("no more tasks")

    with pytest.raises(fx.UnknownError, match=r"'read_tag'.*no more tasks"):
        await run([read_tag()], refuse)


async def test_a_task_that_is_cancelled_before_it_begins_fails_its_step(run):
    def cancelled(loop, coroutine):
        (task := asyncio.Task(coroutine, loop=loop)).cancel()
        return task

    with pytest.raises(fx.CancelledError, match="'read_tag'"):
        await run([read_tag()], cancelled)


async def test_a_cancel_scope_does_not_take_a_value_that_has_arrived(run):
    waits = []

    @fx.op(outputs=["y: object[]"])
    async def receive():
        with anyio.CancelScope() as scope:
            waits.append((future := asyncio.Future(), scope))
            return await future

    @fx.op()
    async def send():
        future, scope = waits.pop()
        future.set_result("arrived")
        scope.cancel()

    assert await run([receive(), send()]) == ["arrived", None]


@pytest.mark.parametrize("turns", [0, 1, 2, 3, 10])
async def test_waits_of_any_length_end_whether_or_not_the_driver_polls(session, x, turns):
    @fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
    async def wait(x):
        for _ in range(turns if x[0] % 100 else 0):
            await asyncio.sleep(0)
        return x + 1

    f = session.compile(wait(x) * wait(x), [x])
    assert [await f.run_async([i]) for i in range(200)] == [(i + 1) ** 2 for i in range(200)]


async def test_waves_are_not_used_where_one_call_would_hold_up_anothers_reader(session, x):
    slow, quick, reader = Gate("coroutine"), Gate("coroutine").finish(), Gate("callback")
    step = asyncio.ensure_future(session.compile([slow(x), reader(quick(x))], [x]).run_async([1]))
    await reader.started
    reader.finish()
    slow.finish()
    assert await step == [2, 3]


def doubled_on_asyncio():
    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def doubled(x):
        await asyncio.sleep(0)
        return 2 * x

    return doubled(21)


async def use_from_trio(session, y):
    results = [await session.run_async(y, timeout=60), await session.run_async(fx.constant(1))]
    async with session.compile(y).map_async([(), ()]) as stream:
        results += [result async for result in stream]
    await session.aclose()
    return results


async def test_trio_works_inside_a_running_asyncio_loop(session):
    assert trio.run(use_from_trio, session, doubled_on_asyncio()) == [42, 1, 42, 42]


async def test_trio_works_as_a_guest_of_asyncio(session):
    loop, ended = asyncio.get_running_loop(), Signal()
    trio.lowlevel.start_guest_run(
        use_from_trio,
        session,
        doubled_on_asyncio(),
        run_sync_soon_threadsafe=loop.call_soon_threadsafe,
        done_callback=ended.set,
        host_uses_signal_set_wakeup_fd=True,
    )
    assert (await ended).unwrap() == [42, 1, 42, 42]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_context_that_is_kept_holds_no_output(run, fails):
    kept, made = [], []

    @fx.op(outputs=["y: float32[4]"])
    async def make():
        kept.append(contextvars.copy_context())  # A timer or a pooled connection does this.
        made.append(weakref.ref(array := np.ones(4, np.float32)))
        return array

    @fx.op()
    async def beside():
        await asyncio.sleep(0)
        if fails:
            raise OSError

    with pytest.raises(fx.UnknownError) if fails else contextlib.nullcontext():
        await run([make(), beside()])
    gc.collect()
    assert made[0]() is None


def test_ctrl_c_in_one_kernel_of_a_wave_lets_all_of_them_close(graph, x):
    name, gates = unique_op_name(), [Gate("callback") for _ in range(2)]
    interrupted = fx.register_op(name, inputs=["x: float32[n]"])

    @fx.register_kernel(name)
    class Interrupted(fx.AsyncOpKernel):
        def compute_async(self, ctx, done):
            raise KeyboardInterrupt

    async def main():
        with pytest.raises(KeyboardInterrupt):
            await f.run_async([1])

    with fx.Session(graph) as session:
        first = interrupted(x)
        f = session.compile([first, *(gate(x) for gate in gates)], [x])
        asyncio.run(main())
        for gate in gates:
            gate.finish()
    assert [gate.closes for gate in gates] == [1, 1]
