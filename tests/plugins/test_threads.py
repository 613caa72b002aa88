"""C++ ops on the device's worker threads, with and without Eigen."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import threads as compiled_threads
from flowexec.core.system.cores import BUSY, thread_budget
from support.plugins import SOURCES, STRICT
from support.processes import run_python

needs_two_threads = pytest.mark.skipif(thread_budget() < 2, reason="needs two cores")

LOOPS = [("Spread", how) for how in ["shard", "parallel for", "blocks", "worker ids", "nested"]]
LOOPS += [("Spread", "readers")]
LOOPS += [("SpreadLater", "shard"), ("EigenSpread", ""), ("EigenSpread", "nested")]
TASKS = [("Spread", how) for how in ["schedule", "schedule in a task", "own pool"]]
TASKS += [("Spread", "condition variable")]
OWN_THREAD = [("Spread", f"{how} on its own thread") for how in ["shard", "schedule"]]


@pytest.fixture(scope="session")
def ops(eigen):
    return fx.load_op_library(SOURCES / "threads.cc", flags=STRICT)


@pytest.fixture
def spread(ops, graph):
    def spread(op, how, size=7, **attrs):
        x = fx.constant(np.arange(size, dtype=np.int64))
        return graph.create_node(op, [x], {"how": how, **attrs}).outputs

    return spread


def in_a_process(program, threads):
    """Run a program that has `spread(...)`, which gives a step's values and its threads."""
    prelude = f"""
        import os
        os.environ["OMP_NUM_THREADS"] = "{threads}"
        ops = fx.load_op_library({str(SOURCES / "threads.cc")!r}, flags={STRICT})
        def spread(how, **attrs):
            with fx.Graph() as g:
                y, threads = fx.Session(g).run(ops.spread(np.arange(4), how=how, **attrs))
            return y.tolist(), int(threads)
    """
    return run_python(prelude + program)


@needs_two_threads
@pytest.mark.parametrize(("op", "how"), LOOPS + TASKS + OWN_THREAD)
def test_pieces_run_at_the_same_time(spread, session, op, how):
    y, threads = session.run(spread(op, how, meet=2))
    assert y.tolist() == [0, 2, 4, 6, 8, 10, 12]
    assert threads >= 2


@pytest.mark.parametrize(("op", "how"), LOOPS)
@pytest.mark.parametrize("size", [0, 1, 2, 1001])
def test_a_loop_does_each_item_once(spread, session, op, how, size):
    np.testing.assert_array_equal(session.run(spread(op, how, size))[0], 2 * np.arange(size))


@pytest.mark.parametrize("how", ["cheap", "shard on one"])
def test_work_that_is_small_or_limited_stays_on_one_thread(spread, session, how):
    assert session.run(spread("Spread", how, 1000))[1] == 1


FAILURES = [
    ("throw", fx.UnknownError, "thrown by a piece"),
    ("throw from libstdc++", fx.UnknownError, "substr"),
    ("check", fx.InternalError, "Check failed: .* in a piece"),
    ("stray", fx.OutOfRangeError, "no element 2 among"),
    ("require", fx.DataLossError, "required by a piece"),
]


@needs_two_threads
@pytest.mark.parametrize(("act", "error", "why"), FAILURES)
@pytest.mark.parametrize("actor", ["helper", "caller"])
@pytest.mark.parametrize(
    ("op", "how"),
    [
        *[("Spread", how) for how in ["shard", "schedule", "own pool", "condition variable"]],
        *[("SpreadLater", "shard"), ("EigenSpread", "")],
    ],
)
def test_a_failure_in_a_piece_fails_the_step(spread, session, op, how, actor, act, error, why):
    """The other piece is still running, and aborts the process if its stack is unwound."""
    with pytest.raises(error, match=why) as caught:
        session.run(spread(op, how, 2, meet=2, act=act, actor=actor))
    assert caught.value.node_name == op
    assert session.run(spread(op, how, 2, meet=2))[0].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("op", "how"), [("Spread", "schedule in a task"), ("Spread", "shard on its own thread")]
)
@needs_two_threads
def test_a_failure_ends_every_wait_above_it(spread, session, op, how):
    with pytest.raises(fx.UnknownError, match="thrown by a piece"):
        session.run(spread(op, how, 50, meet=2, act="throw"))


@needs_two_threads
def test_a_failed_check_waits_for_the_tasks_though_the_kernel_catches_it(spread, session):
    with pytest.raises(fx.InternalError, match="in a piece"):
        session.run(spread("Spread", "catching all", 2, meet=2, act="check", actor="caller"))


def test_a_failure_waits_for_no_lock_of_its_own_and_no_lasting_thread(ops, graph, capfd):
    with fx.Session(graph) as session:
        with pytest.raises(fx.UnknownError, match="with a lock held"):
            session.run(ops.entangled())
        assert not capfd.readouterr().err
    assert capfd.readouterr().err == "the server has closed\n"


def test_a_failure_in_a_constructors_task_fails_the_construction(ops, session):
    with pytest.raises(fx.InternalError, match="in a constructor's task") as caught:
        session.run(ops.pool_size(fails_when_made=True))
    assert caught.value.phase == "construction"


async def test_a_failure_spares_a_step_that_is_running(ops, spread, session, new_gate, capfd):
    gate, late = new_gate(), new_gate()
    await session.run_async(ops.straggler(gate=late.descriptor))
    waiting = asyncio.ensure_future(
        session.run_async(spread("SpreadLater", "closure", gate=gate.descriptor))
    )
    await asyncio.to_thread(gate.arrival)
    with pytest.raises(fx.UnknownError):
        await session.run_async(spread("SpreadLater", "cheap", act="throw", actor="caller"))
    late.open()
    assert [late.arrival(), late.arrival()] == [b"a", b"d"]
    assert "thrown too late" in capfd.readouterr().err
    gate.open()
    assert (await waiting)[0].tolist() == [0, 2, 4, 6, 8, 10, 12]


async def test_closures_that_block_each_get_a_thread(spread, session, new_gate):
    gate, count = new_gate(), thread_budget() + 3
    nodes = [spread("SpreadLater", "closure", 2, gate=gate.descriptor)[0] for _ in range(count)]
    step = asyncio.ensure_future(session.run_async(nodes))
    for _ in range(count):
        await asyncio.to_thread(gate.arrival)
    gate.close()
    assert [y.tolist() for y in await step] == [[0, 2]] * count


@pytest.mark.parametrize(("op", "how"), [("Spread", "shard"), ("EigenSpread", "nested")])
async def test_a_loop_runs_alone_while_tasks_of_any_library_fill_the_budget(
    spread, session, new_gate, op, how
):
    gate, count = new_gate(), thread_budget()
    tasks = [spread("SpreadLater", "cheap", gate=gate.descriptor)[0] for _ in range(count + 1)]
    step = asyncio.ensure_future(session.run_async(tasks))
    for _ in range(count):
        await asyncio.to_thread(gate.arrival)
    y, threads = await session.run_async(spread(op, how, 100))
    assert (y.tolist(), threads, BUSY.plugins) == (list(range(0, 200, 2)), 1, count)
    gate.close()
    await step


@needs_two_threads
def test_a_loop_gets_its_helper_once_compiled_code_has_left_the_core(
    spread, session, new_gate, monkeypatch
):
    gate = new_gate()
    outputs = spread("Spread", "shard", 2, gate=gate.descriptor)
    monkeypatch.setattr(BUSY, "compiled", thread_budget())
    assert session.run(spread("Spread", "shard", 1000))[1] == 1
    assert session.run(spread("Spread", "schedule", 2))[0].tolist() == [0, 2]
    with ThreadPoolExecutor(1) as caller:
        step = caller.submit(session.run, outputs)
        gate.arrival()
        BUSY.compiled = 0
        gate.arrival()
        gate.close()
        assert step.result()[1] == 2


@needs_two_threads
def test_compiled_code_counts_its_threads_and_leaves_room_for_an_ops(monkeypatch, graph, session):
    seen, wake = [], compiled_threads._helpers.wake
    monkeypatch.setattr(
        compiled_threads._helpers, "wake", lambda n: seen.append((n, BUSY.compiled)) or wake(n)
    )
    x = fx.placeholder("float32", [None])
    f, data = session.compile(fx.tanh(x) * x, [x]), np.ones(2**22, np.float32)
    f(data)
    helpers, count = seen[-1]
    assert (helpers > 0, count, BUSY.compiled) == (True, helpers + 1, 0)
    monkeypatch.setattr(BUSY, "plugins", thread_budget())
    f(data)
    assert seen[-1] == (0, 1)


def test_the_device_has_the_budgets_threads(ops, session):
    assert session.run(ops.pool_size()) == thread_budget()


def test_the_device_keeps_the_budget_that_compiled_code_has_read(ops):
    program = f"""
        import os
        from flowexec.backends.cpu.threads import THREADS
        os.environ["OMP_NUM_THREADS"] = "1"
        ops = fx.load_op_library({str(SOURCES / "threads.cc")!r}, flags={STRICT})
        with fx.Graph() as g:
            print(THREADS, fx.Session(g).run(ops.pool_size()))
    """
    assert run_python(program).split() == [str(thread_budget())] * 2


def test_with_a_budget_of_one_thread_all_still_runs(ops):
    hows = [how for op, how in LOOPS + TASKS + OWN_THREAD if op == "Spread"]
    program = f"""
        results = {{how: spread(how) for how in {hows}}}
        print({{str(y) for y, _ in results.values()}}, results["shard"][1], results["nested"][1])
    """
    assert in_a_process(program, threads=1) == "{'[0, 2, 4, 6]'} 1 1"


@needs_two_threads
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_threads_of_its_own(ops):
    program = """
        spread("shard", meet=2)
        if (child := os.fork()) == 0:
            print(spread("shard", meet=2), spread("schedule")[0], flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert in_a_process(program, threads=2) == "([0, 2, 4, 6], 2) [0, 2, 4, 6]"
