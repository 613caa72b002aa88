"""The first call plans once, and `warm_up` does its work ahead of time."""

import asyncio
import os
import threading
import types

import numpy as np
import pytest
import trio

import flowexec as fx
from flowexec.backends.cpu.backend import CpuBackend
from support.gates import Signal, in_thread, until
from support.processes import run_python

_slow = fx.register_op(
    "SlowToConstruct", inputs=["x: int32[]"], outputs=["y: int32[]"], shape_fn=fx.unchanged_shape
)


@fx.register_kernel("SlowToConstruct")
class _Slow(fx.OpKernel):
    def __init__(self, ctx):
        gate = ctx.resources["gate"]
        gate.threads.append(threading.get_ident())
        gate.entered.set()
        gate.opened.result(60)
        if gate.errors:
            raise gate.errors.pop()

    def compute(self, ctx):
        ctx.set_output(0, ctx.input(0) + 1)


@pytest.fixture
def gate():
    gate = types.SimpleNamespace(entered=Signal(), opened=Signal(), threads=[], errors=[])
    yield gate
    gate.opened.set()


@pytest.fixture
def f(gate):
    function = fx.function(inputs=["x: int32[]"])(lambda x: _slow(x))
    return function.with_options(resources={"gate": gate})


@pytest.fixture
def compiled(monkeypatch):
    """The thread on which each segment was compiled, in order."""
    pytest.importorskip("llvmlite", reason="compiled code needs llvmlite")
    threads, real = [], CpuBackend.compile
    monkeypatch.setattr(
        CpuBackend, "compile", lambda *x: threads.append(threading.get_ident()) or real(*x)
    )
    return threads


def all_waiting(f, count):
    return until(lambda: len(f.session._runtime.unfinished_steps()) == count)


async def test_many_callers_wait_for_one_planning_off_the_loop(f, gate):
    calls = [asyncio.ensure_future(f.run_async(i)) for i in range(20)]
    await gate.entered
    calls += [in_thread(f, i) for i in range(20, 24)]
    await all_waiting(f, 24)
    gate.opened.set()
    assert [await x for x in calls] == list(range(1, 25))
    assert len(gate.threads) == 1
    assert threading.get_ident() not in gate.threads


async def test_racing_threads_share_one_session():
    f = fx.function(lambda: fx.Variable(0).assign_add(1))
    barrier = threading.Barrier(8)
    calls = [in_thread(lambda: (barrier.wait(), f())[1]) for _ in range(8)]
    assert sorted([await x for x in calls]) == list(range(1, 9))


async def test_a_caller_that_leaves_takes_the_planning_from_no_other(f, gate):
    first = asyncio.ensure_future(f.run_async(1))
    await gate.entered
    second = asyncio.ensure_future(f.run_async(2))
    first.cancel()
    with pytest.raises(asyncio.CancelledError):
        await first
    for late in (f.run_async(3, timeout=0.2), in_thread(f, 3, timeout=0.2)):
        with pytest.raises(fx.DeadlineExceededError, match="being planned"):
            await late
    gate.opened.set()
    assert (await second, len(gate.threads)) == (3, 1)
    assert f.session.stats()["failures_by_code"] == {"CANCELLED": 1, "DEADLINE_EXCEEDED": 2}


async def test_an_input_is_read_once_and_never_after_its_caller_has_left(f, gate):
    readers = []

    class Input:
        def __array__(self, dtype=None, copy=None):
            readers.append(threading.get_ident())
            return np.array(1, "int32")

    leaving, staying = (asyncio.create_task(f.run_async(Input())) for _ in range(2))
    await all_waiting(f, 2)
    leaving.cancel()
    await asyncio.wait([leaving])
    before = list(readers)
    gate.opened.set()
    assert await staying == 2
    assert readers == before == [threading.get_ident()] * 2


async def test_a_failed_planning_fails_those_who_waited_and_is_tried_again(f, gate):
    gate.errors.append(OSError("no disk"))
    calls = [asyncio.ensure_future(f.run_async(i)) for i in range(3)]
    await all_waiting(f, 3)
    gate.opened.set()
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [(type(x.__cause__), x.phase) for x in errors] == [(OSError, "construction")] * 3
    assert len({x.step_id for x in errors}) == 3
    assert await f.run_async(1) == 2


async def test_an_interrupt_of_the_planning_caller_reaches_no_other(f, gate):
    class Interrupt(BaseException):
        pass

    gate.errors.append(Interrupt())
    first = in_thread(f, 1)
    await gate.entered
    second = asyncio.ensure_future(f.run_async(2))
    await all_waiting(f, 2)
    gate.opened.set()
    assert await second == 3
    assert type(first.exception(60)) is Interrupt


async def test_closing_drains_a_call_that_is_being_planned(f, gate):
    first = asyncio.ensure_future(f.run_async(1))
    await gate.entered
    closing = asyncio.ensure_future(f.aclose(drain=60))
    await until(lambda: f.session._runtime.closed)
    with pytest.raises(fx.FailedPreconditionError):
        await f.run_async(2)
    gate.opened.set()
    assert await first == 2
    await closing


async def test_closing_with_no_drain_cancels_it(f, gate):
    first = asyncio.ensure_future(f.run_async(1))
    await gate.entered
    await f.aclose(drain=0)
    with pytest.raises(fx.CancelledError, match="closed"):
        await first


async def test_a_stream_is_planned_off_the_loop_too(f, gate):
    gate.opened.set()
    assert [x async for x in f.map_async(range(3))] == [1, 2, 3]
    assert threading.get_ident() not in gate.threads


def test_callers_on_trio_wait_and_can_be_cancelled(f, gate):
    async def main():
        with trio.move_on_after(0.01) as scope:
            await f.run_async(1)
        gate.opened.set()
        return scope.cancelled_caught, await f.run_async(1)

    assert trio.run(main) == (True, 2)
    assert len(gate.threads) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_the_planning_plans_for_itself():
    program = """
        import os, threading
        entered, opened, parent = threading.Event(), threading.Event(), os.getpid()
        slow = fx.register_op("Slow", inputs=[], outputs=["y: int32[]"])

        @fx.register_kernel("Slow")
        class Slow(fx.OpKernel):
            def __init__(self, ctx):
                entered.set()
                assert os.getpid() != parent or opened.wait(60)

            def compute(self, ctx):
                ctx.set_output(0, 7)

        f = fx.function(lambda: slow())
        threading.Thread(target=f).start()
        entered.wait(60)
        if (child := os.fork()) == 0:
            os._exit(int(f(timeout=60)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        opened.set()
    """
    assert run_python(program) == "7"


async def test_an_awaited_first_call_compiles_off_the_loop(compiled):
    f = fx.function(inputs=["x: float32[?]"])(lambda x: fx.tanh(x * 2))
    assert await f.run_async([0, 0]) == pytest.approx([0, 0])
    assert len(compiled) == 1
    assert threading.get_ident() not in compiled


def test_warm_up_compiles_all_that_a_call_of_any_size_needs(compiled):
    @fx.op(inputs=["ids: int64[n]"], outputs=["rows: float32[n, 8]"])
    async def lookup(ids):
        return np.ones((len(ids), 8))

    @fx.function(inputs=["ids: int64[n]", "k: float32[m]"])
    def f(ids, k=(1, 2)):
        rows = fx.tanh(lookup(ids * 2 + 1) @ np.ones((8, 4)))
        flat = fx.reshape(rows, [fx.shape(ids)[0] * 2, 2]) * k + 1
        mapped = fx.map_fn(lambda row: fx.exp(row) * 3, flat)
        return fx.batched(lambda x: fx.sigmoid(x) + 2, [mapped], max_wait=0)

    f.warm_up(n=5)
    count, threads = len(compiled), set(threading.enumerate())
    assert count >= 4
    assert f(np.arange(5)).shape == (10, 2)
    assert len(compiled) == count
    assert "flowexec-loop" not in {x.name for x in set(threading.enumerate()) - threads}
    f(np.arange(6))
    assert len(compiled) == count
    f.close()


def test_warm_up_runs_nothing_and_changes_nothing():
    calls = []

    @fx.op(inputs=["x: float32[2]"], outputs=["y: float32[2]"], pure=True)
    def noted(x):
        calls.append(x)
        return x

    @fx.function(inputs=["x: float32[2]"])
    def f(x):
        draw = fx.random_uniform([2], seed=1)
        return noted(x) + noted([1, 2]) + draw, fx.Variable(0).assign_add(1)

    f.warm_up()
    assert (calls, f.session.stats()["steps"]) == ([], 0)
    (total, count), _ = f([0, 0]), f([0, 0])
    assert len(calls) == 3, "the op on a constant is still folded"
    assert (total.tolist(), count) == (f.with_options()([0, 0])[0].tolist(), 1)


def test_warm_up_constructs_the_kernels(f, gate):
    gate.opened.set()
    f.warm_up()
    assert len(gate.threads) == 1
    assert (f(1), len(gate.threads)) == (2, 1)


def test_warm_up_takes_sizes_that_depend_on_data(compiled):
    f = fx.function(inputs=["x: float32[self]"])(
        lambda x: fx.tanh(fx.ensure_shape(x[x > 0], ["kept"]) * 2)
    )
    f.warm_up(self=3, kept=2)
    count = len(compiled)
    assert f([1, -1, 1]).shape == (2,)
    assert len(compiled) == count > 0


@pytest.mark.parametrize(
    ("sizes", "complaint"),
    [
        ({"bacth": 1, "seq": 1}, "no size named 'bacth'; did you mean 'batch'"),
        ({"batch": -1, "seq": 1}, "the size batch must be a whole number"),
        ({"batch": 1.5, "seq": 1}, "the size batch must be a whole number"),
    ],
)
def test_warm_up_refuses_bad_sizes(sizes, complaint):
    f = fx.function(inputs=["x: float32[batch, seq]"])(lambda x: x + 1)
    with pytest.raises(fx.InvalidArgumentError, match=complaint):
        f.warm_up(**sizes)
    f.warm_up(batch=0, seq=np.int64(2))


def test_warm_up_plans_without_a_size_for_each_name():
    f = fx.function(inputs=["x: float32[batch, seq]"])(lambda x: fx.tanh(x) + 1)
    f.warm_up()
    plan = f._executable
    f.warm_up(batch=2)
    assert plan is not None
    assert f(np.zeros((1, 2))).tolist() == [[1, 1]]
    assert f._executable is plan
