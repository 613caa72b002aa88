"""Every step has its own positive id, which its kernels and its error carry."""

import asyncio

import pytest

import flowexec as fx
from support.gates import STYLES, Gate


@fx.op(outputs=["id: int64[]"])
def step_id():
    return fx.current_context().step_id


async def test_kernels_of_every_kind_and_the_error_share_the_id(session, one, start):
    gates = [Gate(style) for style in STYLES]
    step = start(session, [gate(one) for gate in gates])
    ids = await asyncio.gather(*(gate.started for gate in gates))
    for gate in gates:
        gate.fail(OSError())
    with pytest.raises(fx.OpError) as caught:
        await step
    assert ids == [caught.value.step_id] * 3
    assert f"in step {ids[0]}" in str(caught.value)


async def test_concurrent_steps_have_distinct_positive_ids(session, start):
    fetch = step_id()
    ids = [int(x) for x in await asyncio.gather(*(start(session, fetch) for _ in range(50)))]
    assert len(set(ids)) == 50
    assert min(ids) > 0


def test_errors_of_steps_with_no_scheduler_have_ids_too(session):
    x = fx.placeholder("float32", name="x")
    y = x + [1.0, 2.0]  # noqa: RUF005
    errors = []
    for feeds in ({x: [1, 2, 3]}, {x: "text"}, {}):
        with pytest.raises(fx.InvalidArgumentError) as caught:
            session.run(y, feeds)
        errors.append(caught.value)
    assert [error.phase for error in errors] == ["compute", "feed", "feed"]
    assert 0 < errors[0].step_id < errors[1].step_id < errors[2].step_id
