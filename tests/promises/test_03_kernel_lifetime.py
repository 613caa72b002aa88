"""Kernels are constructed once per session, and closed once, after their last call."""

import asyncio
import gc
import threading

import anyio
import pytest

import flowexec as fx
from support.gates import Gate, Signal, in_thread

tracked = fx.register_op(
    "Tracked", inputs=["x: float32"], outputs=["y: float32"], attrs=["fault: string = ''"]
)


@pytest.fixture
def log():
    events = []

    @fx.register_kernel("Tracked")
    class Tracked(fx.OpKernel):
        def __init__(self, ctx):
            self.name, self.fault = ctx.node_name, ctx.get_attr("fault")
            events.append(f"construct {self.name}")
            if self.fault == "raise":
                raise OSError("no driver")
            if self.fault == "fail":
                ctx.fail(fx.UnavailableError("no server"))

        def compute(self, ctx):
            events.append(f"compute {self.name}")
            ctx.set_output(0, ctx.input(0))

        def close(self):
            events.append(f"close {self.name}")
            if self.fault == "close":
                raise OSError("cannot flush")

    return events


def test_all_are_constructed_first_and_once_and_closed_once(log, graph, one):
    a = tracked(one, name="a")
    b = tracked(a, name="b")
    tracked(one, name="unneeded")
    with fx.Session(graph) as session:
        session.run(b)
        session.compile(a)()
    session.close()
    assert log == [
        *("construct a", "construct b", "compute a", "compute b", "compute a"),
        *("close b", "close a"),
    ]


async def test_racing_first_steps_construct_once(log, session, one):
    y, barrier = tracked(one, name="y"), threading.Barrier(8)
    await asyncio.gather(*(in_thread(lambda: (barrier.wait(), session.run(y))) for _ in range(8)))
    assert log.count("construct y") == 1


def test_each_session_has_its_own(log, graph, one):
    y = tracked(one, name="y")
    for _ in range(2):
        with fx.Session(graph) as session:
            session.run(y)
    assert log == ["construct y", "compute y", "close y"] * 2


@pytest.mark.parametrize(("fault", "code"), [("raise", "UNKNOWN"), ("fail", "UNAVAILABLE")])
async def test_a_construction_failure_fails_only_runs_that_need_it(
    log, session, one, start, fault, code
):
    good = tracked(one, name="good")
    with pytest.raises(fx.OpError) as caught:
        await start(session, tracked(good, fault=fault, name="bad"))
    error = caught.value
    assert (error.phase, error.node_name, error.code.name) == ("construction", "bad", code)
    assert "compute good" not in log
    assert await start(session, good) == 1
    session.close()
    assert [event for event in log if "close" in event] == ["close good"]


async def test_closing_lets_a_step_in_flight_finish(log, session, one, start, style):
    gate = Gate(style)
    step = start(session, tracked(gate(one), name="later"))
    await gate.started
    closing = asyncio.ensure_future(session.aclose(drain=60))
    await asyncio.sleep(0)
    assert (gate.closes, log) == (0, ["construct later"])
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        await start(session, one)
    gate.finish()
    assert await step == 2
    await closing
    assert (gate.closes, log[1:]) == (1, ["compute later", "close later"])


@pytest.mark.parametrize("style", ["callback", "thread"])
async def test_a_kernel_that_outlives_its_step_is_closed_when_it_ends(
    log, session, one, start, style
):
    slow, bad = Gate(style), Gate("callback")
    step = start(session, [slow(one), bad(one), tracked(one, name="idle")])
    await asyncio.gather(slow.started, bad.started)
    bad.fail(OSError())
    with pytest.raises(fx.OpError):
        await step
    session.close()
    assert (slow.closes, bad.closes, log[-1]) == (0, 1, "close idle")
    slow.finish()
    await slow.closed
    assert slow.closes == 1


@pytest.mark.parametrize("closing", ["close", "aclose"])
async def test_an_async_close_runs_on_the_loop_of_the_kernel(graph, closing):
    loops = []
    connect = fx.register_op("Connect")

    @fx.register_kernel("Connect")
    class Connect(fx.OpKernel):
        async def compute(self, ctx):
            loops.append(asyncio.get_running_loop())

        async def close(self):
            await asyncio.sleep(0)
            loops.append(asyncio.get_running_loop())

    node, session = connect(), fx.Session(graph)
    session.run(node)
    session.close() if closing == "close" else await session.aclose()
    async with fx.Session(graph) as session:
        await session.run_async(node)
    assert loops[0] is loops[1] is not asyncio.get_running_loop()
    assert loops[2:] == [asyncio.get_running_loop()] * 2


def test_a_failing_close_is_reported_and_the_rest_are_closed(log, graph, one):
    session = fx.Session(graph)
    session.run(tracked(tracked(one, name="a"), fault="close", name="b"))
    with pytest.raises(fx.OpError, match=r"node 'b'.*close\(\) failed.*cannot flush"):
        session.close()
    assert log[-2:] == ["close b", "close a"]


def test_a_compiled_function_keeps_its_session_until_it_is_collected(log, graph, one):
    function = fx.Session(graph).compile(tracked(one, name="y"))
    gc.collect()
    assert function() == 1
    assert "close y" not in log
    del function
    gc.collect()
    assert log.count("close y") == 1


async def test_closing_ends_the_threads_of_a_session(graph):
    threads = [Signal(), Signal()]

    @fx.op()
    async def on_loop():
        threads[0].set(threading.current_thread())

    @fx.op(expensive=True)
    def on_worker():
        threads[1].set(threading.current_thread())

    with fx.Session(graph) as session:
        session.run([on_loop(), on_worker()])
    for signal in threads:
        (thread := await signal).join(10)
        assert not thread.is_alive()


def pooled(gate, closed):
    """A node that waits for `gate`, and whose async `close` gives its loop to `closed`."""
    build = fx.register_op("Pooled")

    @fx.register_kernel("Pooled")
    class Pooled(fx.OpKernel):
        async def compute(self, ctx):
            gate.started.set()
            await gate.outcome

        async def close(self):
            for _ in range(5):
                await asyncio.sleep(0)
            closed.set(asyncio.get_running_loop())

    return build()


async def test_a_cancelled_caller_still_closes_its_kernels(graph):
    closed = Signal()
    with anyio.CancelScope() as scope:
        async with fx.Session(graph) as session:
            await session.run_async(pooled(Gate("coroutine").finish(), closed))
            scope.cancel()
    assert closed.done()


async def test_a_busy_kernel_is_closed_later_on_its_own_loop(graph):
    gate, closed = Gate("coroutine"), Signal()
    with fx.Session(graph) as session:  # Leaving cannot wait for a step on this very loop.
        step = asyncio.ensure_future(session.run_async(pooled(gate, closed)))
        await gate.started
    gate.finish()
    await step
    assert await closed is asyncio.get_running_loop()


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(asyncio.CancelledError, fx.UnknownError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_no_exception_from_close_keeps_other_kernels_or_the_loop(log, graph, one, raised, seen):
    threads = []

    class Rude(fx.OpKernel):
        async def compute(self, ctx):
            threads.append(threading.current_thread())

        def close(self):
            raise raised

    rude = fx.op()(lambda: None)
    session = fx.Session(graph, overrides={rude: Rude})
    session.run(tracked(one, name="a"))
    session.run(rude())
    with pytest.raises(seen):
        session.close()
    if seen is KeyboardInterrupt:  # It stops the closing at once.
        session.close()
    assert log.count("close a") == 1
    assert not threads[0].is_alive()
