"""Spans and metrics, as OpenTelemetry's own SDK receives them."""

import asyncio
import subprocess
import sys

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import flowexec as fx
from support.gates import in_thread
from support.policies import LONG, MODES, STYLES, Held, begun, cancel, op_from


class Collected:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers, self.meters = TracerProvider(), MeterProvider([self.reader])
        self.tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.start = self.tracers.get_tracer("test").start_as_current_span

    def spans(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def parent_of(self, span):
        spans = self.exporter.get_finished_spans()
        return next(x.name for x in spans if x.context.span_id == span.parent.span_id)

    def points(self, name):
        """By the values of their labels: a counter's value, or a histogram's count."""
        (resource,) = self.reader.get_metrics_data().resource_metrics
        return {
            tuple(sorted(point.attributes.values())): getattr(point, "value", None) or point.count
            for metric in resource.scope_metrics[0].metrics
            if metric.name == f"flowexec.{name}"
            for point in metric.data.data_points
        }


@pytest.fixture
def otel(monkeypatch):
    """The global providers can be set only once, so each test puts its own in their place."""
    collected = Collected()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", collected.tracers)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", collected.meters)
    return collected


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["n"], name="x")


@pytest.fixture
def session(graph, otel):
    with fx.Session(graph, telemetry=True) as session:
        yield session


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("policies", [{}, {"retries": 1}, {"cache": 4}], ids=str)
@pytest.mark.parametrize("style", STYLES)
async def test_spans_nest_from_the_caller_to_the_kernel(otel, style, policies, mode):
    def query(x):
        with otel.start("query"):
            return x

    op = op_from(style, query, pure=True, **policies)

    @fx.function(inputs=["x: float32[n]"])
    def rank(x):
        return op(x, name="lookup") * 2

    with rank.with_options(telemetry=True).with_options(threads=2) as served, otel.start("request"):
        for row in range(3):
            result = served([row]) if mode == "blocking" else await served.run_async([row])
            assert result == 2 * row
    has_a_span = style != "inline" or bool(policies)
    assert [otel.parent_of(x) for x in otel.spans("rank")] == ["request"] * 3
    assert [otel.parent_of(x) for x in otel.spans("lookup")] == ["rank"] * 3 * has_a_span
    assert [otel.parent_of(x) for x in otel.spans("query")] == [
        "lookup" if has_a_span else "rank"
    ] * 3
    assert otel.points("step.duration") == {("rank",): 3}
    assert otel.points("node.duration") == ({("lookup",): 3} if has_a_span else {})


def test_each_call_of_a_function_with_nothing_to_wait_for_has_a_span(otel, session, x):
    f = session.compile(x * 2, [x])
    value = session.run(fx.constant([1.0]))
    assert [f(value) for _ in range(3)] == [2] * 3
    assert list(f.map([value])) == [2]
    assert len(otel.spans("step")) == 5


async def test_a_batch_has_a_span_of_its_own_with_a_link_to_each_request(otel, session, x):
    inner = op_from("coroutine", lambda x: x)
    y = fx.batched(lambda x: inner(x, name="inner"), [x], 3, LONG, name="model")

    async def request(rows):
        with otel.start("request"):
            return await session.run_async(y, {x: rows})

    await asyncio.gather(request([1]), request([2, 3]))
    (batch,), requests = otel.spans("batch of model"), otel.spans("model")
    assert (batch.parent, batch.attributes["flowexec.batch.size"]) == (None, 3)
    assert {link.context.span_id for link in batch.links} == {x.context.span_id for x in requests}
    assert len({span.context.trace_id for span in [batch, *requests]}) == 3
    assert otel.parent_of(*otel.spans("model/body/inner")) == "batch of model"
    assert otel.points("batch.size") == {("model",): 1}
    assert otel.points("queue.duration") == {("batch", "model"): 2}


def test_metrics_count_what_policies_do_and_no_value_is_reported(otel, session, x):
    def look_up(x):
        if x[0] == 12345:
            raise KeyError(f"no row {x[0]}")
        return x

    policies = {"retries": 2, "cache": 4, "limit": 1, "fallback": lambda x: x}
    optional = op_from("coroutine", look_up, pure=True, **policies)(x, name="optional")
    needed = op_from("thread", look_up)(x, name="needed")
    for row in 1, 1, 12345:
        session.run(optional, {x: [row]})
    with pytest.raises(fx.UnknownError, match="12345"):
        session.run(needed, {x: [12345]})
    assert otel.points("node.retries") == {("optional",): 2}
    assert otel.points("node.fallbacks") == otel.points("node.cache_hits") == {("optional",): 1}
    assert otel.points("node.failures") == {("UNKNOWN", "optional"): 1, ("UNKNOWN", "needed"): 1}
    assert otel.points("step.failures") == {("UNKNOWN", "needed", "step"): 1}
    assert otel.points("queue.duration") == {("limit", "optional"): 4}
    (failed,) = otel.spans("needed")
    assert (failed.status.is_ok, failed.attributes["error.type"]) == (False, "KeyError")
    for span in otel.exporter.get_finished_spans():
        said = [span.status.description, dict(span.attributes), *map(vars, span.events)]
        assert "no row" not in repr(said)


async def test_steps_that_wait_time_out_or_are_cancelled_end_their_spans(graph, otel, x):
    held = Held("coroutine")
    y = held(x, name="slow")
    async with fx.Session(graph, telemetry=True, max_steps=1) as session:
        first = await begun(session, y, {x: [1]})
        await held.call(0)
        with pytest.raises(fx.DeadlineExceededError):
            await in_thread(session.run, y, {x: [1]}, timeout=0.3)
        await cancel(first)
    assert otel.points("step.failures") == {
        ("CANCELLED", "step"): 1,
        ("DEADLINE_EXCEEDED", "step"): 1,
    }
    assert otel.points("queue.duration") == {("steps",): 1}
    assert [span.attributes["flowexec.code"] for span in otel.spans("slow")] == ["CANCELLED"]
    assert otel.points("node.failures") == {}


def test_off_it_imports_nothing_and_without_the_package_it_names_the_extra():
    program = """
import sys
import flowexec as fx
with fx.Graph() as g, fx.Session(g) as s:
    s.run(fx.batched(fx.exp, [fx.constant([1.0])], retries=1, cache=2))
assert not [name for name in sys.modules if "telemetry" in name]
sys.modules["opentelemetry"] = None
fx.Session(g, telemetry=True)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "install flowexec[otel]" in ended.stderr.splitlines()[-1]


async def test_a_streamed_step_has_one_span(otel):
    @fx.function(inputs=["x: int32[]"])
    def twice(x):
        return fx.emit(fx.emit(x) + 1)

    async with twice.with_options(telemetry=True) as served:
        with otel.start("request"):
            assert [value async for value in served.stream_async(1)] == [1, 2]
    assert [otel.parent_of(span) for span in otel.spans("twice")] == ["request"]
