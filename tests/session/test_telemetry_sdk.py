"""Behaviour that depends on the details of OpenTelemetry's API and SDK."""

import asyncio
import gc

import pytest
from opentelemetry import metrics, trace
from opentelemetry.metrics._internal import _ProxyMeterProvider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import flowexec as fx
from support.policies import LONG, op_from


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter


@pytest.fixture
def reader(monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", MeterProvider([reader]))
    return reader


def exemplars(reader, spans):
    """Return, for each metric, the names of the spans that its exemplars point to."""
    names = {span.context.span_id: span.name for span in spans.get_finished_spans()}
    (resource,) = reader.get_metrics_data().resource_metrics
    return {
        metric.name.removeprefix("flowexec."): {
            names[exemplar.span_id]
            for point in metric.data.data_points
            for exemplar in point.exemplars
        }
        for metric in resource.scope_metrics[0].metrics
    }


async def test_the_exemplars_of_a_batch_point_to_the_spans_that_they_measure(graph, spans, reader):
    x = fx.placeholder("float32", ["n"])
    y = fx.batched(fx.abs, [x], 2, LONG, name="model")
    async with fx.Session(graph, telemetry=True) as session:
        await asyncio.gather(session.run_async(y, {x: [1]}), session.run_async(y, {x: [2]}))
    assert exemplars(reader, spans) == {
        "step.duration": {"step"},
        "node.duration": {"model"},
        "queue.duration": {"model"},
        "batch.size": {"batch of model"},
    }


def test_the_exemplars_of_policies_point_to_their_node(graph, spans, reader):
    def broken(x):
        raise OSError("down")

    op = op_from("coroutine", broken, limit=1, retries=1, fallback=lambda x: x)
    y = op(fx.constant([1.0]), name="lookup")
    with fx.Session(graph, telemetry=True) as session:
        session.run(y)
    measured = "node.duration", "node.failures", "node.retries", "node.fallbacks", "queue.duration"
    expected = {"step.duration": {"step"}} | {name: {"lookup"} for name in measured}
    assert exemplars(reader, spans) == expected


def test_sessions_leave_no_instruments_behind_while_no_meter_provider_is_set(graph, monkeypatch):
    proxy = _ProxyMeterProvider()
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", None)
    monkeypatch.setattr(metrics._internal, "_PROXY_METER_PROVIDER", proxy)
    y = fx.constant(1) + 1

    def histograms_after_a_session():
        fx.Session(graph, telemetry=True).close()
        gc.collect()
        return sum(metrics.Histogram in type(x).__mro__ for x in gc.get_objects())

    assert histograms_after_a_session() == histograms_after_a_session()

    # The shared instruments still follow a provider that is set later.
    with fx.Session(graph, telemetry=True) as session:
        proxy.on_set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
        session.run(y)
    (resource,) = reader.get_metrics_data().resource_metrics
    assert [x.name for x in resource.scope_metrics[0].metrics] == ["flowexec.step.duration"]
