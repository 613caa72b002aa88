"""Sync kernels run inline; an expensive one moves to a thread when that buys something."""

import itertools
import threading
import time

import numpy as np
import pytest

import flowexec as fx
from flowexec.compiler.region import Region
from flowexec.scheduler.calls import call
from support.gates import Gate


@pytest.fixture
def threads(monkeypatch):
    """The thread that each region has run on."""
    threads, run = [], Region.run
    monkeypatch.setattr(Region, "run", lambda *a: threads.append(threading.get_ident()) or run(*a))
    return threads


def thread_id(expensive):
    return fx.op(outputs=["id: uint64[]"], expensive=expensive)(lambda: threading.get_ident())()


async def test_a_sync_kernel_runs_on_the_callers_thread_whatever_else_goes_on(session, one):
    fetches = [thread_id(False), fx.async_identity(one)]
    here = threading.get_ident()
    assert session.run(fetches, timeout=60)[0] == (await session.run_async(fetches))[0] == here


async def test_an_expensive_kernel_moves_only_for_a_reason(session, one):
    where, here = thread_id(True), threading.get_ident()
    assert session.run(where) == here
    assert session.run(where, timeout=60) != here
    assert await session.run_async(where) != here
    assert session.run([where, fx.async_identity(one)])[0] != here


@pytest.mark.parametrize("shape", [None, ["n", 1]])
async def test_built_ins_are_judged_by_the_work_that_their_shapes_imply(session, threads, shape):
    column = fx.placeholder("float32", shape)
    outer_sum = fx.sum(column * fx.reshape(column, [-1]), [0, 1])
    for size in (10, 2000):
        assert await session.run_async(outer_sum, {column: np.ones((size, 1))}) == size**2
    session.run(outer_sum, {column: np.ones((2000, 1))})
    assert [thread == threading.get_ident() for thread in threads] == [True, False, True]


def test_an_inline_kernel_is_not_interrupted_by_its_deadline(session, clock):
    later, seen = Gate("callback"), []

    @fx.op(outputs=["y: float32"])
    def outlasts():
        context = fx.current_context()
        seen.append(context.cancelled)
        clock.skipped += context.deadline - time.monotonic() + 1
        seen.append(context.cancelled)
        return 1

    with pytest.raises(fx.DeadlineExceededError, match="still running: 'slow'"):
        session.run(later(outlasts(name="slow")), timeout=60)
    assert (seen, later.calls) == ([False, True], 0)


@pytest.mark.filterwarnings("error")
async def test_holding_the_loop_earns_one_warning_with_the_cure(session, monkeypatch):
    class SlowClock:
        monotonic = itertools.count(step=0.1 + 1e-9).__next__

    hog = fx.op()(lambda: None)(name="hog")
    await session.run_async(hog)
    monkeypatch.setattr(call, "time", SlowClock)
    session.run(hog)
    with pytest.warns(
        RuntimeWarning, match=r"'hog'.*held the event loop.*expensive=True"
    ) as caught:
        await session.run_async(hog)
    assert caught[0].filename == __file__
    await session.run_async(hog)


async def test_a_shape_that_is_fed_does_not_hide_the_work(session, threads):
    x, shape = fx.placeholder("float32", [None]), fx.placeholder("int32", [2])
    for size in (10, 2000):
        await session.run_async(fx.reshape(x, shape) * x, {x: np.ones(size), shape: [size, 1]})
    assert [thread == threading.get_ident() for thread in threads] == [True, False]
