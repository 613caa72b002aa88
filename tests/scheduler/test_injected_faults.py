"""A failure, a timeout or a cancellation at any point of a step ends it cleanly.

A *point* is a call or a return in flowexec's own code, on the driver's thread. Each test counts
the points of a step, and then runs it again for each, with a fault injected exactly there. What
runs on that thread is ordered by the loop's turns alone, which a seed decides.
"""

import asyncio
import gc
import itertools
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
from flowexec.scheduler.lifecycle import Step
from support.gates import until
from support.ops import unique_op_name

SOURCE = str(Path(fx.__file__).parent)
ONE_ROW = {"inputs": ["x: float32[n]"], "outputs": ["y: float32[n]"]}
FEED = np.ones(1, np.float32)


class Kernels:
    """Ops that add one after a seeded number of turns, and note what they do."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.starts = self.alive = 0

    def coroutine(self, **policies):
        turns = self._random.randrange(4)

        async def wait(x):
            self.starts += 1
            self.alive += 1
            try:
                for _ in range(turns):
                    await asyncio.sleep(0)
                return x + 1
            finally:
                try:
                    await asyncio.sleep(0)
                finally:
                    self.alive -= 1

        return fx.op(name=unique_op_name(), **ONE_ROW, **policies)(wait)

    def callback(self, **policies):
        kernels, turns, name = self, self._random.randrange(3), unique_op_name()
        builder = fx.register_op(name, **ONE_ROW)

        @fx.register_kernel(name, **policies)
        class Later(fx.AsyncOpKernel):
            def compute_async(self, ctx, done):
                def count_down(left):
                    if left:
                        asyncio.get_running_loop().call_soon(count_down, left - 1)
                    else:
                        done()

                kernels.starts += 1
                ctx.set_output(0, ctx.input(0) + 1)
                count_down(turns)

        return builder

    def inline(self, **policies):
        def add(x):
            self.starts += 1
            return x + 1

        return fx.op(name=unique_op_name(), **ONE_ROW, **policies)(add)


def in_waves(k, x):
    return k.coroutine()(k.coroutine()(x * 2) + k.callback()(x * 2)) * 2, 14


def uneven(k, x):
    return k.coroutine()(k.inline()(k.callback()(x))) + k.coroutine()(x) * 2, 8


def in_a_loop(k, x):
    body = k.coroutine()
    return fx.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, body(x)), [0, x])[1], 3


def with_policies(k, x):
    limit = fx.Limit(1)

    async def broken(x):
        raise ConnectionError

    outage = fx.op(**ONE_ROW, limit=limit, fallback=lambda x: x + 1)(broken)
    ops = [k.coroutine(limit=limit, timeout=600), k.callback(limit=limit), k.inline(limit=limit)]
    return sum(op(x) for op in [*ops, outage]), 8


def shared(k, x):
    cached = k.inline(pure=True, cache=fx.Cache(1, ttl=1e-9))
    return fx.batched(k.inline(limit=1), [cached(x)], max_size=1), 3


class Injector:
    """Calls `fault(step)` at one point. With no point, it only counts them."""

    def __init__(self, session, fault=None, point=None):
        self._session, self._fault, self._point = session, fault, point
        self.points = 0

    def __enter__(self):
        gc.disable()  # Finalizers would add points of their own.
        sys.setprofile(self._observe)
        return self

    def __exit__(self, *exc_info):
        sys.setprofile(None)
        gc.enable()

    def _observe(self, frame, event, argument):
        if event in ("call", "return") and frame.f_code.co_filename.startswith((SOURCE, "<flow")):
            self.points += 1
            if self.points == self._point:
                for step in self._session._runtime.unfinished_steps():
                    self._fault(step)


def fail(step):
    step.fail(fx.AbortedError("injected"))


def time_out(step):
    step.deadline = time.monotonic()
    step.check_deadline()


ERRORS = {
    "failure": fx.AbortedError,
    "timeout": fx.DeadlineExceededError,
    "cancellation": asyncio.CancelledError,
}


@pytest.mark.parametrize("build", [in_waves, uneven, in_a_loop, with_policies, shared])
@pytest.mark.parametrize(
    ("mode", "fault"),
    [*itertools.product(["awaited"], ERRORS), ("blocking", "failure"), ("blocking", "timeout")],
)
async def test_a_fault_at_any_point_leaves_nothing_behind(graph, x, build, mode, fault, caplog):
    caplog.set_level("ERROR", "flowexec")
    kernels = Kernels(seed=len(fault))
    y, expected = build(kernels, x)
    session = fx.Session(graph, max_steps=1)
    f, runtime, outcomes = session.compile(y, [x]), session._runtime, set()
    assert (f._executable.straight is not None) == (build is in_waves)

    async def call():
        try:
            return f(FEED, timeout=600) if mode == "blocking" else await f.run_async(FEED)
        finally:
            left_running.append(kernels.alive)

    def inject(step: Step):
        before = kernels.starts
        {"failure": fail, "timeout": time_out, "cancellation": lambda _: task.cancel()}[fault](step)
        # A blocking step's loop is another thread, which starts kernels until the fault is there.
        starts_at_fault.append(kernels.starts if mode == "blocking" else before)

    left_running = []
    await call()
    with Injector(session) as counter:
        await call()
    for point in range(1, counter.points + 1):
        left_running, starts_at_fault = [], []
        with Injector(session, inject, point):
            await asyncio.wait([task := asyncio.create_task(call())])
        try:
            assert task.result() == expected
            outcomes.add("result")
        except ERRORS[fault]:
            assert starts_at_fault
            outcomes.add("error")
        assert left_running == [0], point
        await until(lambda: not runtime.scopes)
        if starts_at_fault and fault != "cancellation" and build is not shared:
            # One kernel may be past the check that it makes as it begins.
            assert kernels.starts <= starts_at_fault[0] + 1, point
        assert len(asyncio.all_tasks()) == 1, point
    assert outcomes == {"result", "error"}
    assert await f.run_async(FEED, timeout=60) == expected  # Every slot and place is free.
    assert session.stats()["running"] == 0
    await session.aclose()
    assert not caplog.records
