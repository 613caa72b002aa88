"""Only the nodes that the fetches need run, each once, and independent waits overlap."""

import asyncio
import threading

import flowexec as fx
from support.gates import Gate, Signal


def recorder(log):
    @fx.op(inputs=["x: float32"], outputs=["y: float32"])
    def record(x):
        log.append(fx.current_context().node_name)
        return x

    return record


async def test_a_shared_node_runs_once_and_an_unneeded_one_never(session, one, start):
    record = recorder(log := [])
    shared = record(one, name="shared")
    record(shared, name="unneeded")
    assert await start(session, [shared + 1, shared * 3, shared]) == [2, 3, 1]
    assert log == ["shared"]


def test_a_feed_cuts_off_what_is_above_it(session, one):
    record = recorder(log := [])
    above = record(one, name="above")
    assert session.run(record(above, name="below"), {above: 5}) == 5
    assert log == ["below"]


async def test_independent_waits_overlap(session, one, start, style):
    gates = [Gate(style) for _ in range(20)]
    step = start(session, [gate(one) for gate in gates])
    await asyncio.gather(*(gate.started for gate in gates))
    for gate in gates:
        gate.finish()
    assert await step == [2] * 20


async def test_a_slow_branch_is_no_barrier_to_a_deep_one(session, one, start, style):
    """one -> slow -> *3 ------------------> sum
    one -> first -> *2 -> second -> +1 -> third -^
    """
    slow, first, second, third = (Gate(style) for _ in range(4))
    step = start(session, slow(one) * 3 + third(second(first(one) * 2) + 1))
    for gate in (first, second, third):
        await gate.started
        gate.finish()
    slow.finish()
    assert await step == 13


async def test_a_wait_begins_before_unrelated_inline_work(session, one, start):
    sent = threading.Event()

    @fx.op(outputs=["was_sent: bool[]"])
    def inline_work():
        return sent.wait(30)

    @fx.op(inputs=["x: float32"])
    async def request(x):
        sent.set()

    x = fx.placeholder("float32")
    assert await start(session, [inline_work(), request(x * 2)], {x: 1}) == [True, None]


async def test_kernels_may_await_one_future(session):
    shared = asyncio.get_running_loop().create_future()
    waiting = [Signal(), Signal()]

    @fx.op(outputs=["y: int32[]"])
    async def wait(*, index: int):
        waiting[index].set()
        return await shared + index

    step = asyncio.ensure_future(session.run_async([wait(index=0), wait(index=1)]))
    await asyncio.gather(*waiting)
    shared.set_result(10)
    assert await step == [10, 11]


async def test_control_dependencies_order_effects(graph, session, one, start, style):
    gate, record = Gate(style), recorder(log := [])
    with graph.control_dependencies([gate(one)]):
        via_identity = fx.identity(one)
        via_constant = fx.constant(2.0)
    with graph.control_dependencies(
        [record(via_identity, name="a"), record(via_constant, name="b")]
    ):
        group = fx.no_op()
    step = start(session, group, timeout=60)
    await gate.started
    assert log == []
    gate.finish()
    assert await step is None
    assert sorted(log) == ["a", "b"]
