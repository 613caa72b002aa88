"""Which event loop runs the calls that steps share."""

import asyncio

import pytest

import flowexec as fx
from support.gates import in_thread, until
from support.policies import LONG, Held, begun, cancel

SHARED = {"batch": {"batch": fx.Batch(4, 0)}, "cache": {"cache": fx.Cache(4, ttl=LONG)}}


@pytest.fixture(params=[(kind, place) for kind in SHARED for place in ("op", "subgraph")], ids=str)
def probe(request):
    """A function with one shared node, and the loops that its kernel has run on."""
    (kind, place), loops = request.param, []

    async def note(x):
        loops.append(asyncio.get_running_loop())
        return x

    own = SHARED[kind] if place == "op" else {}
    op = fx.op(inputs=["x: int32[n]"], outputs=["y: int32[n]"], **own)(note)

    @fx.function(inputs=["x: int32[n]"])
    def function(x):
        return op(x) if own else fx.guarded(op, [x], **SHARED[kind])

    yield function, loops
    function.close()


async def test_the_loop_that_made_the_session_runs_the_calls_of_its_own_steps(probe):
    function, loops = probe
    await function.run_async([1])
    function([2])
    await in_thread(asyncio.run, function.run_async([3]))
    assert loops[0] is asyncio.get_running_loop() is not loops[1]
    assert loops[1] is loops[2]


@pytest.mark.parametrize("entered", ["function", "session"])
async def test_so_does_a_loop_that_entered_it(probe, entered):
    function, loops = probe
    session = await in_thread(lambda: function.session)
    await function.run_async([1])
    async with function if entered == "function" else session:
        await function.run_async([2])
    assert loops[0] is not asyncio.get_running_loop() is loops[1]


def test_the_session_goes_on_once_that_loop_has_closed(probe):
    function, loops = probe
    assert [asyncio.run(function.run_async([i])) for i in range(3)] == [0, 1, 2]
    assert loops[0].is_closed()
    assert loops[1] is loops[2]


@pytest.mark.parametrize("kind", SHARED)
async def test_a_call_on_the_home_loop_outlives_the_caller_that_began_it(graph, x, kind):
    held = Held("coroutine", **(SHARED[kind] if kind == "cache" else {"batch": fx.Batch(2, LONG)}))
    y = held(x)
    async with fx.Session(graph) as session:
        first, second = [await begun(session, y, {x: [1]}) for _ in range(2)]
        call = await held.call(0)
        await cancel(first)
        call.finish()
        assert await second == 2


async def test_a_blocking_run_on_the_home_loop_borrows_the_slot_of_a_call_that_it_holds_up(
    graph, x
):
    held = Held("coroutine", batch=fx.Batch(1), limit=1)
    y = held(x)
    async with fx.Session(graph) as session:
        first = await begun(session, y, {x: [1]})
        call = await held.call(0)
        held.call(1).add_done_callback(lambda started: started.result().finish())
        assert session.run(y, {x: [2]}) == 3
        call.finish()
        assert await first == 2


def test_a_call_left_on_a_closed_loop_gives_up_its_slot(graph, x):
    held = Held("callback", cache=fx.Cache(4, finish_within=LONG), limit=1)
    y = held(x)

    async def abandon():
        session = fx.Session(graph)
        step = await begun(session, y, {x: [1]})
        await until(lambda: held.calls)
        await cancel(step)
        return session

    with asyncio.run(abandon()) as session:
        held.calls[0].told.add_done_callback(lambda _: held.calls[0].finish())
        held.call(1).add_done_callback(lambda started: started.result().finish())
        assert session.run(y, {x: [1]}) == 2
