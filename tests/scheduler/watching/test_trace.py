import asyncio
import gc
import itertools
import json
import threading
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest

import flowexec as fx
from flowexec.scheduler.watching.spans import STOPPED
from support.gates import STYLES, Gate
from support.plugins import SOURCES


@pytest.fixture
def clock(monkeypatch):
    """The traces' clock, which moves only when the test or a kernel adds to it."""
    now = [1.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    return now


def by_name(trace):
    return {span.name: span for span in trace.spans}


def model():
    x = fx.placeholder("float32", ["n", 2], name="x")
    hidden = fx.tanh(fx.async_identity(x, name="fetch") * 2 + 1, name="hidden")
    return x, fx.sum(hidden, axis=1, name="y")


async def test_every_way_to_run_records_nodes_shapes_and_step_ids(session):
    (x, y), trace, feed = model(), fx.Trace(), np.ones((3, 2))
    f = session.compile(y, [x])
    plan, expected = f.explain(), f(feed)
    results = [f(feed, trace=trace), await f.run_async(feed, trace=trace)]
    session.run(y, {x: feed}, trace=trace), await session.run_async(y, {x: feed}, trace=trace)
    assert ([x.tobytes() for x in results], f.explain()) == ([expected.tobytes()] * 2, plan)
    fused = ["TestAsyncIdentity", "Mul AddV2 Tanh Sum"]
    unfused = ["TestAsyncIdentity", "Mul", "AddV2", "Tanh", "Sum"]
    ops = [[span.op for span in step.spans] for step in trace.steps]
    assert ops == [fused, fused, unfused, unfused]
    for step in trace.steps:
        last = step.spans[-1]
        assert (last.name, last.input_shapes[0], last.output_shapes) == ("y", (3, 2), [(3,)])
        assert {span.step_id for span in step.spans} == {step.step_id}
    assert len({step.step_id for step in trace.steps}) == 4


def test_a_graph_that_needs_no_scheduler_is_traced_too(session):
    x, trace = fx.placeholder("float32", [2]), fx.Trace()
    f = session.compile(fx.sum(x, name="y"), [x])
    feed = np.ones(2, np.float32)
    f(feed), f(feed, trace=trace), f(feed)
    assert [(x.name, x.thread) for x in trace.spans] == [("y", threading.current_thread().name)]


async def test_time_is_split_into_queued_running_and_waiting(session, clock):
    @fx.op(outputs=["y: int32[]"])
    async def remote():
        clock[0] += 1
        waiter = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_soon(waiter.set_result, None)
        await waiter
        clock[0] += 2
        return 1

    @fx.op(inputs=["seconds: int32[]"], outputs=["y: int32[]"])
    def work(seconds):
        clock[0] += seconds
        return seconds

    trace = fx.Trace()
    first, second = work(10, name="first"), work(20, name="second")
    await session.run_async([work(remote(name="remote"), name="last"), first, second], trace=trace)
    times = {x.name: (x.queued, x.running, x.waiting, x.is_critical) for x in trace.spans}
    assert times == {
        "remote": (0, 3, 30, True),
        "first": (1, 10, 0, False),
        "second": (11, 20, 0, False),
        "last": (0, 1, 0, True),
    }
    ranked = [line.split()[0] for line in repr(trace.summary()).splitlines()]
    assert [name for name in ranked if name in times] == ["remote", "second", "first", "last"]


@pytest.mark.parametrize("style", STYLES)
async def test_a_failed_step_shows_who_failed_and_who_was_stopped(session, clock, style):
    slow, bad, trace = Gate(style), Gate(style), fx.Trace()
    fetches = [fx.negative(slow(1.0, name="slow")), bad(1.0, name="bad")]
    step = asyncio.create_task(session.run_async(fetches, trace=trace))
    await slow.started, await bad.started
    clock[0] += 5
    bad.fail(OSError("disk full"))
    with pytest.raises(fx.OpError) as caught:
        await step
    clock[0] += 100
    slow.finish()
    await slow.ended
    spans = by_name(trace)
    assert (set(spans), spans["slow"].error) == ({"slow", "bad"}, STOPPED)
    assert "disk full" in spans["bad"].error
    assert [x.end - x.start for x in spans.values()] == [5, 5]
    assert (spans["bad"].is_critical, spans["bad"].step_id) == (True, caught.value.step_id)
    assert ("worker" in spans["bad"].thread) == (style == "thread")


def test_failures_of_built_in_nodes_feeds_and_deadlines(session):
    x, trace = fx.placeholder("float32", [None]), fx.Trace()
    clash, gate = fx.add(x, [1.0, 2.0], name="clash"), Gate("coroutine")
    for fetch, feed, timeout in [
        (clash, [1, 2, 3], None),
        (clash, [[1]], None),
        (gate(x, "stuck"), [1], 0.2),
    ]:
        with pytest.raises(fx.OpError) as caught:
            session.run(fetch, {x: feed}, timeout=timeout, trace=trace)
        assert trace.steps[-1].step_id == caught.value.step_id
        assert str(caught.value) in trace.steps[-1].error
    gate.finish()
    errors = [(span.name, span.error.partition(":")[0]) for span in trace.spans]
    assert errors == [("clash", "InvalidArgumentError"), ("stuck", "DeadlineExceededError")]
    assert trace.spans[0].input_shapes == [(3,), (2,)]


@pytest.mark.parametrize("through", [fx.negative, fx.async_identity])
def test_subgraphs_are_traced_run_by_run(session, through):
    def body(i, x):
        return i + 1, fx.map_fn(lambda row: through(row, name="inner"), x, name="map")

    trace = fx.Trace()
    session.run(fx.while_loop(lambda i, x: i < 3, body, [0, [1.0, 2.0]], name="loop"), trace=trace)
    inner = [x for x in trace.spans if x.name == "loop/body/map/body/inner"]
    loop = by_name(trace)["loop"]
    assert len(inner) == 6
    assert all(loop.start <= x.start <= x.end <= loop.end for x in inner)
    assert (loop.is_critical, loop.running, loop.output_shapes) == (True, 0, [(), (2,)])


def test_a_cheap_input_that_is_made_late_is_not_critical(session, clock):
    @fx.op(inputs=["seconds: int32[]"], outputs=["y: int32[]"])
    def work(seconds):
        clock[0] += seconds
        return seconds

    trace = fx.Trace()
    total = fx.add(work(20, name="slow"), work(1, name="late"), name="sum")
    session.run(work(total, name="last"), trace=trace)
    marks = [(x.name, x.is_critical) for x in trace.spans]
    assert marks == [("slow", True), ("late", False), ("sum", True), ("last", True)]


def test_each_node_of_a_plugin_chain_has_its_span(session):
    acts, trace = fx.load_op_library(SOURCES / "acts.c"), fx.Trace()
    session.run(acts.c_act(acts.c_act([1], name="a"), name="b"), trace=trace)
    assert [(x.name, x.output_shapes) for x in trace.spans] == [("a", [(1,)]), ("b", [(1,)])]


def test_a_full_trace_says_so_and_the_step_goes_on(session, monkeypatch):
    monkeypatch.setattr("flowexec.scheduler.watching.spans.MAX_SPANS", 10)
    trace = fx.Trace()
    assert session.run(fx.while_loop(lambda i: i < 50, lambda i: i + 1, 0), trace=trace) == 50
    assert (len(trace.spans), trace.steps[0].dropped) == (10, 92)
    assert "left out 92 spans" in repr(trace.summary())
    assert "left out 92 spans" in trace._repr_html_()


def test_a_trace_keeps_no_array_alive(session):
    (x, y), trace, feed = model(), fx.Trace(), np.ones((3, 2), np.float32)
    alive = weakref.ref(feed)
    asyncio.run(session.run_async(y, {x: feed}, trace=trace))
    del feed
    gc.collect()
    assert alive() is None


def test_only_a_trace_is_taken(session):
    with pytest.raises(
        fx.InvalidArgumentError, match=r"trace is an fx\.Trace\(\) or None, not True"
    ):
        session.run(fx.constant(1), trace=True)


async def test_a_saved_trace_has_no_overlap_on_any_track(session, tmp_path):
    gates, trace = [Gate("callback") for _ in range(3)], fx.Trace()
    step = asyncio.create_task(session.run_async([-gate(1.0) for gate in gates], trace=trace))
    for gate in gates:
        await gate.started
    for gate in gates:
        gate.finish()
    await step
    trace.save(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_bytes())["traceEvents"]
    spans = [x for x in events if x["ph"] == "X"]
    assert sorted(x["name"] for x in spans) == sorted(x.name for x in trace.spans)
    assert {x["tid"] for x in spans} == {x["tid"] for x in events if x["name"] == "thread_name"}
    assert len({x["tid"] for x in spans}) == 4
    for a, b in itertools.combinations(spans, 2):
        assert (
            a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] or b["ts"] + b["dur"] <= a["ts"]
        )
    with pytest.raises(fx.NotFoundError, match=r"absent.t\.json"):
        trace.save(tmp_path / "absent" / "t.json")


def test_the_timeline_keeps_names_as_text_and_stays_small(session):
    name, trace = '<script>"&\x00', fx.Trace()
    assert trace._repr_html_() is None
    y = fx.negative(fx.placeholder_with_default(1.0, None), name=name)
    for _ in range(500):
        y = fx.sum(y[None], axis=0)
    with pytest.raises(fx.OpError):
        session.run(
            fx.check_numerics(y / 0, name=name + "!"), {"PlaceholderWithDefault": 1}, trace=trace
        )
    page = trace._repr_html_()
    texts = [x.text for x in ElementTree.fromstring(page).iter() if x.tag.endswith("text")]
    assert any(text.startswith(r'<script>"&\x00!') for text in texts)
    assert any(text.endswith("quicker nodes") for text in texts)
    assert len(page) < 50_000
    assert "<script>" not in trace.summary()._repr_html_()
