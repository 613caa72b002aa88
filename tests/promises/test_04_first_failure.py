"""The first failure wins; a timeout or a cancellation stops a step the same way."""

import asyncio

import anyio
import pytest

import flowexec as fx
from flowexec.scheduler import lifecycle
from flowexec.scheduler.wakers import AsyncioWaker
from support.gates import STYLES, Gate, Signal
from support.processes import run_python


@pytest.mark.parametrize("slow_style", STYLES)
async def test_a_late_outcome_does_not_hide_the_first_failure(
    session, one, start, style, slow_style
):
    slow, bad, later = Gate(slow_style), Gate(style), Gate("callback")
    step = start(session, [later(slow(one)), bad(one, name="bad")])
    await asyncio.gather(slow.started, bad.started)
    cause = OSError("disk full")
    bad.fail(cause)
    with pytest.raises(fx.UnknownError, match=r"node 'bad'.*OSError: disk full") as caught:
        await step
    assert slow.told.done()
    assert slow.ended.done() == (slow_style == "coroutine")
    slow.finish()
    await slow.ended
    assert (caught.value.__cause__, caught.value.phase) == (cause, "compute")
    assert later.calls == 0


async def test_nothing_starts_after_a_failure(session, one, start):
    ran = []

    @fx.op()
    async def fails_at_once():
        raise fx.NotFoundError("no such row")

    @fx.op()
    async def beside_it():
        ran.append("coroutine")

    with pytest.raises(fx.NotFoundError, match="no such row"):
        await start(session, [fails_at_once(), beside_it()])
    assert ran == []


async def test_coroutines_unwind_before_the_caller_sees_the_error(session, one, start):
    started, unwinding, may_finish, bad = Signal(), Signal(), Signal(), Gate("callback")

    @fx.op()
    async def careful():
        try:
            started.set()
            await Signal()
        finally:
            unwinding.set()
            await may_finish

    step = start(session, [careful(), bad(one)])
    await started
    bad.fail(OSError())
    await unwinding
    assert not step.done()
    may_finish.set()
    with pytest.raises(fx.UnknownError):
        await step


async def test_a_coroutine_that_will_not_unwind_is_left_behind(session, one, start, monkeypatch):
    monkeypatch.setattr(lifecycle, "GRACE_SECONDS", 0.01)
    started, release, ended, bad = Signal(), Signal(), Signal(), Gate("callback")

    @fx.op()
    async def stubborn():
        started.set()
        try:
            await release
        except asyncio.CancelledError:
            await release
        ended.set()

    step = start(session, [stubborn(), bad(one)])
    await started
    bad.fail(OSError())
    with pytest.raises(fx.UnknownError):
        await step
    assert not ended.done()
    release.set()
    await ended


async def test_cancelling_a_kernel_in_its_first_wait_cancels_what_it_waits_for(session):
    child = asyncio.ensure_future(asyncio.Event().wait())

    @fx.op()
    async def parent():
        await child

    @fx.op()
    def fails_inline():
        raise OSError

    with pytest.raises(fx.UnknownError):
        await session.run_async([parent(), fails_inline()])
    assert child.cancelled()


async def test_a_timeout_stops_the_step(session, one, start, style):
    gate, later = Gate(style), Gate("callback")
    with pytest.raises(TimeoutError) as caught:
        await start(session, later(gate(one)), timeout=0.2)
    assert caught.value.code is fx.Code.DEADLINE_EXCEEDED
    assert gate.told.done() == gate.started.done()
    assert later.calls == 0
    gate.finish()


async def test_a_spent_timeout_starts_nothing(session, one, start, style):
    gate = Gate(style)
    with pytest.raises(fx.DeadlineExceededError):
        await start(session, gate(one), timeout=0)
    assert gate.calls == 0


async def test_a_compiled_function_has_a_default_timeout_that_a_call_may_replace(session, one):
    function = session.compile(one + 1, timeout=0)
    with pytest.raises(fx.DeadlineExceededError):
        function()
    with pytest.raises(fx.DeadlineExceededError):
        await function.run_async()
    assert function(timeout=60) == await function.run_async(timeout=float("inf")) == 2


async def test_cancelling_the_caller_stops_the_step(session, one, style):
    gate, later = Gate(style), Gate("callback")
    step = asyncio.ensure_future(session.run_async(later(gate(one))))
    await gate.started
    step.cancel()
    with pytest.raises(asyncio.CancelledError):
        await step
    assert gate.told.done()
    assert gate.ended.done() == (style == "coroutine")
    gate.finish()
    await gate.ended
    assert later.calls == 0


async def test_timeouts_and_cancel_scopes_inside_a_kernel_are_its_own(session, start):
    @fx.op(outputs=["caught: int32[]"])
    async def impatient():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anyio.sleep_forever()
        try:
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        except TimeoutError:
            return 1 + scope.cancelled_caught

    assert await start(session, [impatient(), impatient()]) == [2, 2]


async def test_a_kernel_cancelled_by_a_stranger_fails_its_step(session, start):
    @fx.op()
    async def victim():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    with pytest.raises(fx.CancelledError, match="victim"):
        await start(session, victim())


async def test_other_steps_and_the_session_are_unharmed(session, one, start, style):
    good, bad = Gate(style), Gate(style).fail(OSError())
    healthy = start(session, fetch := good(one))
    await good.started
    with pytest.raises(fx.OpError):
        await start(session, bad(one))
    good.finish()
    assert await healthy == await start(session, fetch) == 2
    assert not good.told.done()


async def test_stuck_thread_kernels_do_not_use_up_the_workers(session, one):
    gates = [Gate("thread") for _ in range(70)]
    for gate in gates:
        step = asyncio.ensure_future(session.compile(gate(one)).run_async())
        await gate.started
        step.cancel()
        await asyncio.wait([step])
    assert [gate.calls for gate in gates] == [1] * 70
    for gate in gates:
        gate.finish()


async def test_one_exception_raised_in_two_steps_is_not_shared(session, start):
    cached = fx.PermissionDeniedError("no")

    @fx.op()
    def deny():
        raise cached

    steps = [start(session, deny(name=name)) for name in "ab"]
    errors = await asyncio.gather(*steps, return_exceptions=True)
    assert [(type(e), e.node_name) for e in errors] == [(type(cached), "a"), (type(cached), "b")]
    assert str(cached) == "no"


def test_ctrl_c_stops_a_blocking_step():
    output = run_python("""
        import asyncio, signal, threading

        @fx.op()
        async def forever():
            try:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                await asyncio.Event().wait()
            finally:
                print("unwound")

        with fx.Graph() as g, fx.Session(g) as s:
            try:
                s.run(forever())
            except KeyboardInterrupt:
                print("interrupted")
    """)
    assert output.split() == ["unwound", "interrupted"]


@pytest.mark.parametrize("expensive", [False, True])
async def test_a_kernel_that_gives_up_at_the_deadline_is_not_blamed(
    session, start, clock, expensive
):
    @fx.op(outputs=["y: float32"], expensive=expensive)
    def obedient():
        clock.skipped += 60
        return None if fx.current_context().cancelled else 1

    with pytest.raises(fx.DeadlineExceededError):
        await start(session, obedient(), timeout=60)


async def test_the_caller_can_cancel_a_chain_of_inline_kernels(session, one, monkeypatch):
    calls = []

    class BusyClock:  # Each kernel seems to take a second.
        monotonic = calls.__len__

    @fx.op(inputs=["x: float32"], outputs=["y: float32"])
    def link(x):
        calls.append(asyncio.get_running_loop().call_soon(step.cancel))
        return x

    monkeypatch.setattr("flowexec.scheduler.step.time", BusyClock)
    step = asyncio.ensure_future(session.run_async(link(link(link(one)))))
    await asyncio.wait([step])
    assert (step.cancelled(), len(calls)) == (True, 1)


def test_a_failure_reaches_other_kernels_while_an_inline_one_holds_the_driver(session, one):
    sibling, bad, told = Gate("coroutine"), Gate("callback"), Signal()

    @fx.op()
    def holds_the_driver():
        fx.current_context().on_cancel(told.set)
        sibling.started.result(30)
        bad.started.result(30)
        bad.fail(OSError())
        sibling.ended.result(30)
        told.result(30)

    with pytest.raises(fx.UnknownError, match="OSError"):
        session.run([sibling(one), bad(one), holds_the_driver()])
    assert told.done()


async def test_unwinding_under_a_cancelled_anyio_scope_does_not_spin(session, monkeypatch):
    waits, wait = [], AsyncioWaker.wait
    monkeypatch.setattr(AsyncioWaker, "wait", lambda *a: waits.append(None) or wait(*a))

    @fx.op()
    async def slow_to_unwind():
        try:
            scope.cancel()
            await Signal()
        finally:
            for _ in range(50):
                await asyncio.sleep(0)

    with anyio.CancelScope() as scope:
        await session.run_async(slow_to_unwind())
    assert scope.cancelled_caught
    assert len(waits) < 5


async def test_an_on_cancel_callback_that_raises_hurts_nothing(session, one, start, caplog):
    @fx.op()
    async def rude():
        abandoned = asyncio.Future()
        abandoned.cancel()
        fx.current_context().on_cancel(abandoned.result)  # It raises asyncio's CancelledError.
        await asyncio.Event().wait()

    slow, bad = Gate("coroutine"), Gate("coroutine").fail(fx.NotFoundError("gone"))
    with pytest.raises(fx.NotFoundError):
        await start(session, [rude(), slow(one), bad(one)])
    assert slow.ended.done()
    assert "an on_cancel callback of node 'rude' raised" in caplog.text
