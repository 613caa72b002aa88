import asyncio

import numpy as np
import pytest

import flowexec as fx
from support.gates import start_step
from support.policies import LONG, Held, begun, op_from

ROWS = {"inputs": ["x: float32[n]"], "outputs": ["y: float32[n]"]}


def down(x):
    raise ConnectionError("down")


def negated(x):
    return -x


async def test_the_step_goes_on_with_the_fallback_once_retries_are_spent(session, x, style, mode):
    y = op_from(style, down, retries=2, fallback=negated)(x) * 2
    assert await start_step(mode, session, y, {x: [3]}) == -6
    stats = session.stats()
    assert (stats["retries"], stats["fallbacks"], stats["failures"]) == (2, 1, 0)


def test_other_errors_still_fail_the_step(session, x):
    with pytest.raises(fx.UnknownError, match="down"):
        session.run(op_from("inline", down, fallback=negated, fallback_on=KeyError)(x), {x: [1]})
    assert session.stats()["fallbacks"] == 0


async def test_a_fallback_is_called_as_the_op_is_and_may_be_async(session, x, mode):
    async def guess(x, times, *, offset):
        await asyncio.sleep(0)
        return [float(times + offset)] * len(x), fx.current_context().node_name

    specs = {"inputs": ["x: float32[n]", "k: int32[]"], "outputs": ["y: float32[n]", "z: string[]"]}

    @fx.op(**specs, fallback=guess)
    def lookup(x, times, *, offset: int, unused: int = 0):
        raise OSError

    fetches = lookup(x, 2, offset=5, name="lookup")
    values, name = await start_step(mode, session, fetches, {x: [0, 0]})
    assert (values.tolist(), name) == ([7, 7], "lookup")


def test_a_fallback_is_held_to_the_ops_shapes(session, x):
    with pytest.raises(fx.InternalError, match=r"shape \[2\] does not fit \[1\]"):
        session.run(op_from("inline", down, fallback=lambda x: [1, 2])(x), {x: [1]})


def test_a_fallback_that_fails_fails_the_node(session, x):
    with pytest.raises(fx.UnknownError, match=r"node 'both' .*ZeroDivisionError"):
        session.run(op_from("inline", down, fallback=lambda x: 1 / 0)(x, name="both"), {x: [1]})


async def test_a_node_that_uses_up_its_budget_is_left_behind(session, x, waiting_style, mode):
    op = Held(waiting_style, budget=0.3, fallback=negated, fallback_on=KeyError)
    assert await start_step(mode, session, op(x), {x: [3]}) == -3
    (call,) = op.calls
    await call.told
    if waiting_style == "coroutine":
        assert call.ended.done()
    else:
        await session.aclose(drain=0)
        assert not op.closed.done()
        call.finish()
        await op.closed


async def test_the_budget_covers_the_wait_for_a_slot(session, x):
    limit = fx.Limit(1)
    holder = Held("coroutine", limit=limit)
    optional = Held("coroutine", limit=limit, budget=0.01, fallback=negated)
    step = await begun(session, holder(x), {x: [1]})
    assert await session.run_async(optional(x), {x: [3]}) == -3
    holder.calls[0].finish()
    await step
    assert not optional.calls


def test_the_budget_covers_retries(session, x):
    y = op_from("inline", down, retries=10**6, budget=0.05, fallback=negated)(x)
    assert session.run(y, {x: [3]}) == -3


async def test_a_step_that_has_timed_out_gets_no_fallback(session, x, mode):
    op = Held("coroutine", budget=LONG, fallback=negated)
    with pytest.raises(fx.DeadlineExceededError, match="the step timed out"):
        await start_step(mode, session, op(x), {x: [1]}, timeout=0.02)
    assert session.stats()["fallbacks"] == 0


def test_a_fallback_is_neither_cached_nor_folded(session):
    outcomes = [down, np.square]
    op = fx.op(**ROWS, pure=True, cache=4, fallback=negated)(lambda x: outcomes.pop(0)(x))
    f = session.compile(op([3.0]))
    assert [f(), f(), f()] == [-3, 9, 9]
