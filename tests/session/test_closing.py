"""Draining, Ctrl-C and the process's exit."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest

import flowexec as fx
from support.gates import STYLES, Gate, in_thread, until
from support.processes import run_python


@pytest.fixture(params=["close", "aclose"])
def close(request):
    async def begin(session, drain):
        """Give something to await for the end of the closing, once it has begun."""
        if request.param == "close":
            closing = in_thread(session.close, drain)
        else:
            closing = asyncio.ensure_future(session.aclose(drain))
        await until(lambda: session._runtime.closed)
        return closing

    return begin


async def test_running_and_queued_steps_finish_within_the_drain(graph, start, close):
    first, second, one = Gate("coroutine"), Gate("thread").finish(), fx.constant(1)
    session = fx.Session(graph, max_steps=1)
    steps = [start(session, first(one))]
    await first.started
    steps.append(start(session, second(one)))
    await until(lambda: session.stats()["queued"])
    closing = await close(session, 60)
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        await start(session, one)
    assert not closing.done()
    first.finish()
    await closing
    assert (first.closes, second.closes) == (1, 1)
    assert await asyncio.gather(*steps) == [2, 2]


@pytest.mark.parametrize("style", STYLES)
async def test_steps_that_outlast_the_drain_are_cancelled(graph, start, close, style):
    gate, one = Gate(style), fx.constant(1)
    session = fx.Session(graph, max_steps=1)
    steps = [start(session, gate(one), timeout=600)]  # With a deadline, none runs inline.
    await gate.started
    steps.append(start(session, one))
    await until(lambda: session.stats()["queued"])
    await (await close(session, 0.01))
    await gate.told
    assert gate.closes == (style == "coroutine")
    for step in steps:
        with pytest.raises(fx.CancelledError, match="session was closed"):
            await step
    gate.finish()
    await gate.closed
    assert gate.closes == 1


@pytest.mark.parametrize("way", ["shortcut", "run"])
async def test_an_endless_loop_of_built_in_ops_is_cancelled(session, close, way):
    x = fx.placeholder("float32", [])
    y = fx.while_loop(lambda x: x > 0, lambda x: x * 1, x)
    function, one = session.compile(y, [x]), np.ones((), np.float32)
    function(-one)
    session.run(y, {x: -1})
    step = in_thread(function, one) if way == "shortcut" else in_thread(session.run, y, {x: one})
    await until(lambda: session.stats()["running"])
    await (await close(session, 0.01))
    with pytest.raises(fx.CancelledError, match="session was closed"):
        await step


async def test_callers_that_retry_do_not_hold_up_the_drain(session, close):
    function, stop = session.compile(fx.constant(1) + 1), threading.Event()

    def insist():
        calls = 0
        while not stop.is_set():
            calls += 1
            with contextlib.suppress(fx.OpError):
                function()
        return calls

    callers = [in_thread(insist) for _ in range(4)]
    try:
        await (await close(session, 600))
        await until(lambda: session.stats()["failures"] > 100)
        assert session.stats()["running"] == 0
    finally:
        stop.set()
    assert sum(await asyncio.gather(*callers)) == session.stats()["steps"]


async def test_a_draining_step_can_still_make_nested_runs(session, start, close):
    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def outer(x):
        return x + await session.run_async(child)

    gate, inner, one = Gate("coroutine"), Gate("coroutine").finish(), fx.constant(1)
    session.run(child := inner(one))
    step = start(session, outer(gate(one)))
    await gate.started
    closing = await close(session, 60)
    assert inner.closes == 0
    gate.finish()
    assert await step == 4
    await closing
    assert inner.closes == 1


@pytest.mark.parametrize("expensive", [False, True])
async def test_a_kernel_can_close_its_own_session(session, start, expensive):
    @fx.op(outputs=["y: int32[]"], expensive=expensive)
    def last_job():
        session.close(drain=600)
        return 1

    gate = Gate("coroutine").finish()
    assert await start(session, gate(last_job())) == 2
    await gate.closed


async def test_a_blocking_close_on_the_loop_of_a_step_drains_without_waiting(session):
    gate = Gate("coroutine")
    step = asyncio.ensure_future(session.run_async(gate(fx.constant(1))))
    await gate.started
    session.close(drain=0.01)
    with pytest.raises(fx.CancelledError, match="session was closed"):
        await step
    assert gate.closes == 1


async def test_cancelling_aclose_ends_the_drain_and_still_closes(session, start):
    gate = Gate("coroutine")
    step = start(session, gate(fx.constant(1)))
    await gate.started
    closing = asyncio.ensure_future(session.aclose(drain=600))
    await asyncio.sleep(0)
    closing.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await closing
    assert (closing.cancelled(), gate.closes) == (True, 1)
    with pytest.raises(fx.CancelledError):
        await step


@pytest.mark.parametrize("closing", ["close", "aclose"])
async def test_no_idle_thread_is_left(session, closing):
    before, three = set(threading.enumerate()), threading.Barrier(3)

    @fx.op(expensive=True)
    def meet():
        three.wait(60)

    gate = Gate("coroutine").finish()
    session.run([meet(), meet(), meet(), gate(fx.constant(1))])
    assert len(set(threading.enumerate()) - before) == 4
    session.close() if closing == "close" else await session.aclose()
    assert set(threading.enumerate()) <= before


async def test_a_stuck_kernel_keeps_only_its_own_worker(session):
    before, one = set(threading.enumerate()), fx.constant(1)
    stuck, bad = Gate("thread"), Gate("thread")
    step = asyncio.ensure_future(session.run_async([stuck(one), bad(one)]))
    await asyncio.gather(stuck.started, bad.started)
    bad.fail(OSError())
    with pytest.raises(fx.UnknownError):
        await step
    await session.aclose()
    assert len(set(threading.enumerate()) - before) == 1
    stuck.finish()
    await stuck.closed


@pytest.mark.parametrize("drain", [-1, None, float("nan"), "5"])
def test_a_bad_drain_is_refused_and_closes_nothing(session, drain):
    with pytest.raises(fx.InvalidArgumentError, match="drain must be a number of seconds"):
        session.close(drain)
    assert session.run(fx.constant(1)) == 1


@pytest.mark.parametrize(
    "interrupt",
    [
        "signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)",
        "_thread.interrupt_main()",
    ],
)
@pytest.mark.parametrize("work", ["s.run(y)", "list(s.compile(y).map([(), ()], window=1))"])
def test_ctrl_c_stops_a_blocking_caller_and_skips_the_drain(interrupt, work):
    output = run_python(f"""
        import _thread, signal, threading
        from flowexec.session import session

        session._DRAIN_SECONDS = 600
        started = threading.Event()

        @fx.op(expensive=True)
        def stuck(*, interrupts: bool):
            started.set()
            if interrupts:
                {interrupt}
            threading.Event().wait()

        def elsewhere():
            try:
                s.run(other, timeout=600)
            except fx.CancelledError:
                print("cancelled")

        with fx.Graph() as g:
            other, y = stuck(interrupts=False), [stuck(interrupts=x) for x in (False, True)]
        try:
            with fx.Session(g) as s:
                (thread := threading.Thread(target=elsewhere)).start()
                started.wait()
                {work}
        except KeyboardInterrupt:
            thread.join()
            print("interrupted")
    """)
    assert output.split() == ["cancelled", "interrupted"]


@pytest.mark.parametrize("ending", ["pass", "s.close()", "del s"])
def test_exit_waits_a_moment_to_close_a_busy_kernel(ending):
    output = run_python(f"""
        import atexit, threading, time

        started, exiting = threading.Event(), threading.Event()
        slow = fx.register_op("Slow")

        @fx.register_kernel("Slow")
        class Slow(fx.OpKernel):
            expensive = True

            def compute(self, ctx):
                started.set()
                exiting.wait()
                time.sleep(0.05)

            def close(self):
                print("closed", flush=True)

        @fx.op(expensive=True)
        def fails():
            started.wait()
            raise OSError

        with fx.Graph() as g:
            s = fx.Session(g)
            try:
                s.run([slow(), fails()])
            except fx.OpError:
                atexit.register(exiting.set)
        {ending}
    """)
    assert output == "closed"


def test_a_signals_handler_can_close_the_session_under_an_idle_loop():
    script = """
        import asyncio, selectors, signal

        class Signalled(selectors.DefaultSelector):
            def select(self, timeout=None):
                if timeout is None:  # The loop has nothing more to do.
                    signal.raise_signal(signal.SIGTERM)
                    assert (events := super().select(0)), "it would sleep for ever"
                    return events
                return super().select(timeout)

        @fx.op()
        async def endless():
            await asyncio.Event().wait()

        with fx.Graph() as g:
            node, session = endless(), fx.Session(g)
        signal.signal(signal.SIGTERM, lambda *_: session.close(drain=0))
        try:
            asyncio.SelectorEventLoop(Signalled()).run_until_complete(session.run_async(node))
        except fx.OpError as error:
            print(error.code.name)
    """
    assert run_python(script).split() == ["CANCELLED"]


def test_a_callback_kernel_may_end_after_its_callers_loop_has_closed(graph):
    gate, loop = Gate("callback"), asyncio.new_event_loop()
    session = fx.Session(graph)
    step = session.compile(gate(fx.constant(1))).run_async()

    async def begin():
        while (wait := step.send(None)) is None:
            pass
        wait.add_done_callback(print)  # As a task does, when it waits.

    loop.run_until_complete(begin())
    loop.close()
    gate.finish()
    assert gate.ended.done()
    step.close()
    session.close()
    assert gate.closes == 1
