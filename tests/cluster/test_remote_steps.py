import asyncio
import gc
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from distributed import Client, get_worker

import flowexec as fx
from support.clusters import compiled, held_op, tell, visit
from support.gates import until

SCALAR = {"inputs": ["x: int64[]"], "outputs": ["y: int64[]"]}


async def test_every_way_to_run_uses_the_workers(client, function_of):
    @fx.op(**SCALAR)
    def process(x):
        return os.getpid()

    f = function_of(process)
    pids = [f(0), await f.run_async(0), await asyncio.to_thread(trio.run, f.run_async, 0)]
    pids += [*f.map(range(3)), *[pid async for pid in f.map_async(range(3))]]
    assert set(map(int, pids)) <= set(client.run(os.getpid).values())
    assert "process" in f.explain()


def test_an_error_keeps_its_node_its_step_its_line_and_its_cause(session):
    @fx.op(**SCALAR)
    def broken(x):
        raise KeyError(fx.current_context().step_id)

    y = broken(1, name="culprit")
    with pytest.raises(fx.UnknownError, match=r'y = broken\(1, name="culprit"\)') as caught:
        session.run(y, trace=(trace := fx.Trace()))
    error, (step,) = caught.value, trace.steps
    assert (error.node_name, error.phase) == ("culprit", "compute")
    assert (type(error.__cause__), error.__cause__.args) == (KeyError, (error.step_id,))
    assert "in broken" in error.__cause__.__notes__[0]
    assert step.step_id == step.spans[0].step_id == error.step_id
    assert session.stats()["failures_by_code"] == {"UNKNOWN": 1}


def test_errors_that_cannot_be_pickled_keep_their_code_and_their_words(function_of):
    @fx.op(**SCALAR)
    def broken(x):
        error, cause = fx.NotFoundError("no such row"), OSError("disk")
        error.lock = cause.lock = threading.Lock()
        raise error from cause

    with pytest.raises(fx.NotFoundError, match=r"node 'it'.*no such row") as caught:
        function_of(broken)(1)
    assert str(caught.value.__cause__) == "OSError: disk"


def test_compile_raises_what_a_worker_finds(session):
    op = fx.register_op("ClusterUnbuildable", outputs=["y: int32"])

    @fx.register_kernel("ClusterUnbuildable")
    class Unbuildable(fx.OpKernel):
        def __init__(self, ctx):
            raise fx.PermissionDeniedError("no key")

        def compute(self, ctx):
            pass

    with pytest.raises(fx.PermissionDeniedError, match="no key") as caught:
        session.compile(op())
    assert caught.value.phase == "construction"
    with pytest.raises(fx.InvalidArgumentError, match="needs a feed"):
        session.run(fx.placeholder("int32", []) + 1)


def test_a_kernel_that_fails_to_close_is_reported(session):
    op = fx.register_op("ClusterUnclosable", outputs=[])

    @fx.register_kernel("ClusterUnclosable")
    class Unclosable(fx.OpKernel):
        def compute(self, ctx):
            pass

        async def close(self):
            raise OSError("stuck")

    session.run(op())
    with pytest.raises(fx.UnknownError, match=r"close\(\) failed.*stuck"):
        session.close()


def test_a_trace_is_on_the_callers_clock_and_names_the_worker(client, function_of):
    f, trace = function_of(held_op(None, only=())), fx.Trace()
    before = time.perf_counter()
    f(1, trace=trace)
    (step,), (span,) = trace.steps, trace.spans
    assert before <= step.start <= span.start <= span.end <= step.end <= time.perf_counter()
    assert span.name == "it"
    assert span.thread.split()[0] in client.nthreads()


def test_the_deadline_reaches_the_kernel(function_of):
    @fx.op(**SCALAR)
    def seconds_left(x):
        return round(fx.current_context().deadline - time.monotonic())

    assert 900 < function_of(seconds_left)(0, timeout=1000) <= 1000


def test_a_timeout_names_the_node_and_unwinds_it_first(function_of, desk):
    f = function_of(held_op(desk.port, only=[1]))
    assert [f(0), f(0)] == [0, 0]
    with pytest.raises(fx.DeadlineExceededError, match="still running: 'it'"):
        f(1, timeout=1)
    assert desk.rest() == ["1", "unwound 1"]


async def test_cancelling_unwinds_a_coroutine_before_the_caller_goes_on(function_of, desk):
    step = asyncio.ensure_future(function_of(held_op(desk.port)).run_async(1))
    await asyncio.to_thread(desk.next)
    step.cancel()
    with pytest.raises(asyncio.CancelledError):
        await step
    assert desk.rest() == ["unwound 1"]


async def test_cancelling_tells_a_thread_kernel(function_of, desk):
    port = desk.port

    @fx.op(**SCALAR, expensive=True)
    def blocked(x):
        fx.current_context().on_cancel(lambda: tell(port, "told"))
        tell(port, "begun", wait=True)
        return x

    step = asyncio.ensure_future(function_of(blocked).run_async(1))
    await asyncio.to_thread(desk.next)
    step.cancel()
    assert (await asyncio.to_thread(desk.next)).says == "told"
    await asyncio.wait([step])
    assert step.cancelled()


def test_a_timeout_frees_the_worker_from_an_endless_loop(session):
    x = fx.placeholder("int32", [])
    (end,) = fx.while_loop(lambda i: i > 0, lambda i: [i * 1], [x])
    f = session.compile(end, [x])
    for _ in range(3):  # More often than the cluster has threads.
        with pytest.raises(fx.DeadlineExceededError):
            f(1, timeout=0.1)
    assert f(0) == 0


def test_a_step_that_times_out_in_dasks_queue_never_runs(client, function_of, desk):
    port = desk.port
    f = function_of(held_op(port, only=[1]))
    busy = [client.submit(tell, port, x, wait=True, workers=x) for x in client.nthreads()]
    visitors = [desk.next() for _ in busy]
    with pytest.raises(fx.DeadlineExceededError, match="timed out on the cluster"):
        f(1, timeout=0.1)
    for visitor in visitors:
        visitor.let_go()
    assert [f(2) for _ in range(4)] == [4] * 4
    assert desk.rest() == []


def test_more_steps_wait_at_once_than_the_cluster_has_threads(function_of, desk):
    f = function_of(held_op(desk.port))
    with ThreadPoolExecutor() as pool:
        results = pool.submit(list, f.map(range(12), window=12))
        for visitor in [desk.next() for _ in range(12)]:
            visitor.let_go()
        assert results.result() == [2 * x for x in range(12)]


async def test_the_cluster_forgets_finished_steps_and_the_last_one_too(client, function_of):
    @fx.op(**SCALAR)
    def same(x):
        return x

    f = function_of(same)
    assert [f(x) for x in range(3)] == [0, 1, 2]
    await until(lambda: not client.cluster.scheduler.tasks)


def test_short_steps_share_tasks_and_fail_alone(function_of):
    @fx.op(inputs=["x: int64[]"], outputs=["y: int64[]", "tasks: int64[]"])
    def short(x):
        if x == 150:
            raise fx.NotFoundError("missing")
        return x, get_worker().state.executed_count * 2**32 + os.getpid()

    results = list(function_of(short).map(range(400), window=100, return_exceptions=True))
    error = results.pop(150)
    assert (type(error), error.item_index) == (fx.NotFoundError, 150)
    assert [y for y, _ in results] == [x for x in range(400) if x != 150]
    assert len({int(task) for _, task in results}) < 300


async def test_a_slow_step_does_not_hold_up_those_that_share_its_task(function_of, desk):
    f = function_of(held_op(desk.port, only=[0]))
    plan = f._executable._remote_plan
    while plan.steps_per_task < 4:
        await f.run_async(1)
    slow, *quick = [asyncio.ensure_future(f.run_async(x)) for x in range(4)]
    assert await asyncio.gather(*quick) == [2, 4, 6]
    (await asyncio.to_thread(desk.next)).let_go()
    assert await slow == 0


def test_closing_a_stream_unwinds_its_steps(function_of, desk):
    f = function_of(held_op(desk.port, only=[1, 2]))
    with f.map(range(3)) as results:
        assert next(results) == 0
        assert {desk.next().says, desk.next().says} == {"1", "2"}
    assert {desk.next().says, desk.next().says} == {"unwound 1", "unwound 2"}


def test_closing_the_session_cancels_its_steps(client, desk):
    f, session = compiled(client, held_op(desk.port))
    with ThreadPoolExecutor() as pool:
        step = pool.submit(f, 1)
        desk.next()
        session.close(drain=0)
        with pytest.raises(fx.CancelledError, match="session was closed"):
            step.result()
    assert desk.next().says == "unwound 1"
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        f(1)


def test_a_session_that_is_collected_closes_its_kernels(client, desk):
    port = desk.port
    op = fx.register_op("ClusterCollected", inputs=["x: int64"], outputs=[])

    @fx.register_kernel("ClusterCollected")
    class Collected(fx.OpKernel):
        def compute(self, ctx):
            pass

        def close(self):
            tell(port, "closed")

    compiled(client, op)
    gc.collect()
    assert desk.next().says == "closed"


def test_max_steps_holds_across_the_cluster(function_of, desk):
    f = function_of(held_op(desk.port), max_steps=1, max_queued=0)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(f, 1)
        visitor = desk.next()
        with pytest.raises(fx.ResourceExhaustedError):
            f(2)
        visitor.let_go()
        assert first.result() == 2


def test_a_shared_limit_is_one_limit_on_a_worker_even_for_nodes_added_later(session, desk):
    port, limit = desk.port, fx.Limit(1)

    def define():
        @fx.op(outputs=["y: int64[]"], limit=limit)
        async def limited():
            await visit(port, "in")
            return 1

        return limited

    first = define()()
    session.compile(first)
    with pytest.raises(fx.DeadlineExceededError):
        session.run([first, define()()], timeout=1)
    assert desk.rest() == ["in"]


def test_policies_work_on_the_workers_and_are_counted_by_the_caller(client):
    def otherwise(x):
        return -x

    @fx.op(**SCALAR, retries=1, fallback=otherwise)
    async def down(x):
        raise ConnectionError

    f, session = compiled(client, down)
    with session:
        assert [f(1), f(2)] == [-1, -2]
        assert (session.stats()["retries"], session.stats()["fallbacks"]) == (2, 2)
        (counts,) = session.stats()["nodes"].values()
        assert counts.pop("seconds") > 0
        assert counts == {"calls": 2, "failures": 2, "retries": 2, "fallbacks": 2}


def test_steps_on_one_worker_share_a_batch(session):
    x = fx.placeholder("int64", ["n"])
    f = session.compile(fx.batched(lambda x: x * 2, [x], max_size=4, max_wait=0.5), [x])
    assert [y.item() for y in f.map([[n] for n in range(8)])] == [2 * n for n in range(8)]
    assert max(session.stats()["batch_sizes"]) > 1


async def test_an_asynchronous_client_serves_awaited_runs_and_refuses_to_block(client):
    async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as own:
        f, session = compiled(own, held_op(None, only=()))
        async with session:
            assert await f.run_async(2) == 4
            with pytest.raises(fx.FailedPreconditionError, match="use run_async"):
                f(2)
            with pytest.raises(fx.FailedPreconditionError, match="use map_async"):
                f.map([2])


async def test_a_close_that_cannot_wait_still_lets_steps_drain(client, desk):
    f, session = compiled(client, held_op(desk.port))
    step = asyncio.ensure_future(f.run_async(1))
    visitor = await asyncio.to_thread(desk.next)
    session.close(drain=60)  # On the thread that drives the step.
    visitor.let_go()
    assert await step == 2


async def test_no_step_gets_anothers_value_amid_timeouts_and_cancellations(function_of):
    @fx.op(**SCALAR)
    async def echo(x):
        if x % 7 == 0:
            await asyncio.Event().wait()
        return x

    f, rng = function_of(echo), random.Random(0)

    async def caller(first):
        for x in range(first, first + 15):
            if x % 7 == 0:
                with pytest.raises(TimeoutError):
                    await rng.choice([timed_out, cancelled])(x, rng.uniform(0, 0.03))
            else:
                assert await f.run_async(x) == x

    def timed_out(x, seconds):
        return f.run_async(x, timeout=seconds)

    def cancelled(x, seconds):
        return asyncio.wait_for(f.run_async(x), seconds)

    await asyncio.gather(*map(caller, range(0, 300, 15)))
