"""What a session tells of each node that waits or has a policy: its counts, and its log."""

import asyncio
import time
import types

import pytest

import flowexec as fx
from flowexec.scheduler.policies import fallback_log
from support.gates import start_step
from support.policies import Held, begun, op_from, wait_until_past


def counts_of(session):
    nodes = session.stats()["nodes"]
    return {
        name: [x[key] for key in ("calls", "failures", "retries", "fallbacks")]
        for name, x in nodes.items()
    }


def fails_below_zero(x):
    if x[0] < 0:
        raise ConnectionError("down")
    return x


async def test_nodes_that_wait_are_counted_and_others_are_not(session, x, waiting_style, mode):
    y = op_from(waiting_style, fails_below_zero)(op_from("inline", abs)(x) * 0 + x, name="waits")
    for value in 1, -1, 2:
        await asyncio.gather(start_step(mode, session, y, {x: [value]}), return_exceptions=True)
    assert counts_of(session) == {"waits": [3, 1, 0, 0]}


@pytest.mark.parametrize(("fallback", "steps_failed"), [(abs, 0), (fails_below_zero, 1)])
async def test_each_node_of_an_op_has_its_own_counts(session, x, style, fallback, steps_failed):
    op = op_from(style, fails_below_zero, retries=2, fallback=lambda x: fallback(x))
    y = op(-op(x, name="good"), name="bad")
    await asyncio.gather(session.run_async(y, {x: [1]}), return_exceptions=True)
    assert counts_of(session) == {"good": [1, 0, 0, 0], "bad": [1, 1, 2, 1]}
    assert session.stats()["failures"] == steps_failed


def test_a_batched_node_counts_requests_and_those_inside_it_count_batches(session, x):
    inner = op_from("coroutine", abs)
    session.run(fx.batched(lambda x: inner(x, name="inner"), x, 2, 0, name="all"), {x: [1, 2, 3]})
    assert counts_of(session) == {"all": [1, 0, 0, 0], "all/body/inner": [2, 0, 0, 0]}


@pytest.mark.parametrize("policies", [{}, {"limit": 1}])
async def test_seconds_run_from_the_start_of_a_call_to_its_end(session, x, policies):
    held = Held("coroutine", **policies)
    step = await begun(session, held(x, name="held"), {x: [1]})
    call = await held.call(0)
    wait_until_past(time.monotonic() + 0.002)
    before = session.stats()["nodes"]["held"]
    call.finish()
    await step
    assert before["seconds"] == 0 < 0.002 <= session.stats()["nodes"]["held"]["seconds"]


def test_a_fallback_logs_each_kind_of_failure_and_then_counts_it(session, x, caplog, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(fallback_log, "time", clock)

    def buggy(x):
        return {}["price"] if x[0] else 1 // 0

    op = op_from("inline", buggy, fallback=lambda x: x)
    first, second = op(x, name="first"), op(x, name="second")
    for y, value in [(first, 1)] * 3 + [(first, 0), (second, 1)]:
        session.run(y, {x: [value]})
    clock.monotonic = lambda: 60.0
    session.run(first, {x: [1]})
    assert [(x.name, x.levelname) for x in caplog.records] == [("flowexec", "WARNING")] * 4
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "node 'first' used its fallback after KeyError",
        "node 'first' used its fallback after ZeroDivisionError",
        "node 'second' used its fallback after KeyError",
        "node 'first' used its fallback after KeyError",
    ]
    assert "and 2 more times" in caplog.messages[-1]
    assert 'return {}["price"]' in caplog.text
