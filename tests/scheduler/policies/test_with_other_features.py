import asyncio
import gc
import weakref

import numpy as np
import pytest
import trio

import flowexec as fx
from support.gates import start_step
from support.policies import LONG, Held, begun, op_from
from support.processes import run_python

EVERYTHING = {
    "limit": 1,
    "retries": 1,
    "timeout": LONG,
    "budget": LONG,
    "fallback": lambda x: -x,
    "batch": fx.Batch(4, 0),
    "cache": fx.Cache(1),
}
ALONE = [{key: EVERYTHING[key]} for key in ("limit", "timeout", "batch", "cache")]


async def test_a_trace_has_a_span_for_each_attempt(session, x, style, mode):
    def down(x):
        raise OSError("down")

    y, trace = op_from(style, down, retries=1, fallback=lambda x: x)(x, name="y"), fx.Trace()
    await start_step(mode, session, y, {x: [1]}, trace=trace)
    errors = [span.error for span in trace.steps[0].spans if span.name == "y"]
    assert errors == ["OSError: down", "OSError: down", None]


async def test_a_trace_has_one_span_for_a_shared_call(session, x, mode):
    op = op_from("inline", lambda x: x, **EVERYTHING)
    y, trace = fx.batched(op, [op(x, name="op")], 1, name="model"), fx.Trace()
    await start_step(mode, session, y, {x: [1]}, trace=trace)
    spans = [(span.name, span.running, span.output_shapes) for span in trace.steps[0].spans]
    assert spans == [("op", 0, [(1,)]), ("model", 0, [(1,)])]


@pytest.mark.parametrize("policies", [*ALONE, EVERYTHING])
def test_policies_work_under_trio(session, x, style, policies):
    f = session.compile(op_from(style, lambda x: x + 1, **policies)(x), [x])
    assert trio.run(f.run_async, [1]) == 2


async def test_an_endless_loop_of_cache_hits_leaves_the_event_loop_free(session, x):
    op = op_from("inline", lambda x: x, cache=fx.Cache(1))
    limited = op_from("inline", lambda x: x, limit=1)
    y = fx.while_loop(lambda x: x[0] > 0, lambda x: limited(op(x)), x)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.run_async(y, {x: [1]}), 0.05)


def test_an_override_keeps_the_ops_policies(graph):
    def down(x):
        raise OSError

    op = fx.op(inputs=["x: T"], outputs=["y: T"], fallback=lambda x: -x)(lambda x: x)
    with fx.Session(graph, overrides={op: down}) as session:
        assert session.run(op(1.0)) == -1


async def test_a_shared_call_needs_no_place_among_max_steps(graph, x):
    y = fx.batched(op_from("coroutine", lambda x: x + 1, **EVERYTHING), [x], 2, 0)
    async with fx.Session(graph, max_steps=1, threads=1) as session:
        assert await asyncio.gather(*(session.run_async(y, {x: [i]}) for i in (1, 2))) == [2, 3]
        assert session.stats()["steps"] == 2


@pytest.mark.parametrize("policies", [*ALONE, EVERYTHING])
async def test_closing_cancels_what_waits_and_closes_the_kernel(session, x, policies):
    op = Held("coroutine", **policies)
    y = op(x)
    steps = [await begun(session, y, {x: [i]}) for i in range(3)]
    await op.call(0)
    await session.aclose(drain=0)
    errors = await asyncio.gather(*steps, return_exceptions=True)
    assert [type(error) for error in errors] == [fx.CancelledError] * 3
    await op.closed


@pytest.mark.parametrize("policies", [{"retries": 1}, {"limit": 1}, {"fallback": lambda x: x}])
def test_a_step_lets_go_of_its_values_without_a_collection(session, x, policies):
    f = session.compile(op_from("inline", lambda x: x + 1, **policies)(x), [x])
    feed = np.ones(1, "float32")
    is_alive = weakref.ref(feed)
    gc.disable()
    try:
        f(feed)
        del feed
        assert is_alive() is None
    finally:
        gc.enable()


def test_a_forked_child_inherits_no_held_slot_and_no_call_in_flight():
    output = run_python("""
        import os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        parent, has_started = os.getpid(), threading.Event()

        @fx.op(
            inputs=["x: int32[n]"], outputs=["y: int32[n]"], pure=True,
            limit=1, cache=4, batch=fx.Batch(4, 0.001), timeout=600,
        )
        def stuck_in_the_parent(x):
            if os.getpid() == parent:
                has_started.set()
                threading.Event().wait()
            return x + 1

        with fx.Graph() as g:
            x = fx.placeholder("int32", [None])
            f = fx.Session(g).compile(stuck_in_the_parent(x), [x])
        threading.Thread(target=f, args=([1],), daemon=True).start()
        has_started.wait()
        if os.fork() == 0:
            print(f([1], timeout=60), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """)
    assert output.split() == ["[2]"]
