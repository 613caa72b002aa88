"""Workers die, join late or never come, and clients close."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import Client

import flowexec as fx
from support.clusters import compiled, held_op, local_cluster
from support.gates import until
from support.processes import run_python


@pytest.mark.parametrize(("pure", "rerun"), [(True, False), (False, True)])
def test_every_item_comes_back_once_when_a_worker_is_killed(function_of, desk, pure, rerun):
    f = function_of(held_op(desk.port, only=[30], pure=pure), rerun=rerun)
    with ThreadPoolExecutor() as pool:
        results = pool.submit(list, f.map(range(60), ordered=False))
        victim = desk.next()
        os.kill(victim.pid, signal.SIGKILL)
        successor = desk.next()
        successor.let_go()
        assert sorted(results.result()) == [2 * x for x in range(60)]
    assert successor.pid != victim.pid


def test_a_step_with_effects_is_not_run_again_and_the_new_worker_joins_in(client, desk):
    held = held_op(desk.port, only=[1])

    @fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"], pure=True)
    def process(x):
        return os.getpid()

    f, session = compiled(client, lambda x, name: process(held(x)))
    with session, ThreadPoolExecutor() as pool:
        step = pool.submit(f, 1)
        os.kill(victim := desk.next().pid, signal.SIGKILL)
        with pytest.raises(fx.UnavailableError, match=r"may or may not.*rerun=True") as caught:
            step.result()
        assert caught.value.step_id is not None
        assert desk.rest() == []
        client.wait_for_workers(2, timeout=60)
        workers = set(client.run(os.getpid).values())
        assert victim not in workers
        seen = set()
        while seen != workers:
            seen.update(map(int, f.map([0] * 8)))


def test_closing_the_client_fails_the_steps_in_flight_and_those_that_follow(client, desk):
    own = Client(client.scheduler.address, set_as_default=False)
    f, session = compiled(own, held_op(desk.port))
    with session, ThreadPoolExecutor() as pool:
        step = pool.submit(f, 1)
        desk.next()
        own.close()
        with pytest.raises(fx.UnavailableError):
            step.result()
        assert desk.next().says == "unwound 1"
        with pytest.raises(fx.UnavailableError, match="client has closed"):
            f(1)


def test_a_cluster_with_no_workers_is_an_error_rather_than_a_hang(graph):
    with local_cluster(0) as client:
        with dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}):
            session = fx.Session(graph, cluster=client)
        with session:
            with pytest.raises(fx.UnavailableError, match="no workers"):
                session.run(fx.constant(1))
            with pytest.raises(fx.DeadlineExceededError):
                session.run(fx.constant(1), timeout=0.2)


def test_ctrl_c_stops_the_step_and_a_forked_child_is_refused(client):
    program = f"""
        import asyncio, os, signal
        from distributed import Client

        @fx.op(inputs=["caller: int64[]"], outputs=["y: int64[]"])
        async def interrupt(caller):
            if caller:
                os.kill(caller, signal.SIGINT)
                await asyncio.Event().wait()
            return 7

        with fx.Graph() as graph:
            session = fx.Session(graph, cluster=Client({client.scheduler.address!r}))
            try:
                session.run(interrupt(os.getpid()))
            except KeyboardInterrupt:
                print("interrupted", flush=True)
            if not os.fork():
                try:
                    session.run(interrupt(0))
                except fx.UnavailableError as error:
                    session.close()
                    print("parent process" in str(error), flush=True)
                os._exit(0)
            os.wait()
            print(session.run(interrupt(0)))
    """
    assert run_python(program).split() == ["interrupted", "True", "7"]


def test_a_step_that_kills_every_worker_is_given_up(function_of):
    @fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"], pure=True)
    def poison(x):
        return os._exit(1) if x else x

    f = function_of(poison)
    with pytest.raises(fx.UnavailableError, match="2 workers in turn died"):
        f(1)
    assert f(0) == 0


def test_a_kernel_that_exits_fails_its_step_and_spares_the_worker(client, function_of):
    @fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"])
    def leave(x):
        raise SystemExit(3)

    f, workers = function_of(leave), client.run(os.getpid)
    for error in f.map(range(20), return_exceptions=True):
        assert (type(error), type(error.__cause__)) == (fx.UnknownError, SystemExit)
    assert client.run(os.getpid) == workers


async def test_a_frozen_worker_holds_up_no_step_of_another(client, function_of, desk):
    f = function_of(held_op(desk.port, only=[1, 2], pure=True))
    steps, visitors = [], {}
    while len(visitors) < 2:  # So that both workers have the session.
        steps.append(asyncio.ensure_future(f.run_async(1)))
        visitor = await asyncio.to_thread(desk.next)
        visitors.setdefault(visitor.pid, steps[-1])
    (frozen, _), (_, healthy) = visitors.items()
    os.kill(frozen, signal.SIGSTOP)
    try:
        for step in steps:
            step.cancel()
        await asyncio.wait(steps)
        assert healthy.cancelled()
        assert (await asyncio.to_thread(desk.next)).says == "unwound 1"
        await until(lambda: not client.rpc.active)  # No stop still waits for the frozen one.
        assert await f.run_async(3, timeout=60) == 6
    finally:
        os.kill(frozen, signal.SIGCONT)


def test_a_worker_that_is_retired_finishes_its_steps(desk):
    with local_cluster(2) as client, ThreadPoolExecutor() as pool:
        f, session = compiled(client, held_op(desk.port, only=[1]))
        with session:
            step, visitor = pool.submit(f, 1), desk.next()
            (address,) = [x for x, pid in client.run(os.getpid).items() if pid == visitor.pid]
            state = client.cluster.scheduler.workers[address]
            retirement = pool.submit(client.retire_workers, [address])
            asyncio.run(until(lambda: state.status.name == "closing_gracefully"))
            assert f(2) == 4
            assert not retirement.done()
            visitor.let_go()
            assert step.result() == 2
            assert address in retirement.result()
            assert desk.rest() == []
