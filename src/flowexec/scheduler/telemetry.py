"""Report spans and metrics through OpenTelemetry's API, for `telemetry=True`.

Only a session that asks for telemetry imports this module. It reports names, codes, times and
counts. It never reports an error's text, which may quote the value of a tensor.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Literal

from opentelemetry import context as otel_context
from opentelemetry import metrics, trace
from opentelemetry.trace import Span

from flowexec.core.errors import Code, OpError, code_of
from flowexec.graph.node import Node

# The SDK's default buckets suit milliseconds, and these times are in seconds.
_SECONDS = [factor * 10.0**power for power in range(-4, 2) for factor in (1, 2.5, 5)]
_ROWS = [2.0**power for power in range(13)]

Queue = Literal["batch", "limit"]
Event = Literal["retries", "fallbacks", "cache_hits"]


class _Instruments:
    """The histograms and counters that flowexec records to."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = metrics.get_meter("flowexec", meter_provider=provider)

        def histogram(name: str, unit: str, buckets: list[float], text: str) -> metrics.Histogram:
            return meter.create_histogram(
                f"flowexec.{name}", unit, text, explicit_bucket_boundaries_advisory=buckets
            )

        def counter(name: str, text: str) -> metrics.Counter:
            return meter.create_counter(f"flowexec.{name}", description=text)

        self.step_seconds = histogram("step.duration", "s", _SECONDS, "The time of each step")
        self.node_seconds = histogram("node.duration", "s", _SECONDS, "The time of each call")
        self.queue_seconds = histogram("queue.duration", "s", _SECONDS, "The time in a queue")
        self.batch_rows = histogram("batch.size", "{row}", _ROWS, "The rows of each batch")
        self.step_failures = counter("step.failures", "The steps that gave no result")
        self.node_failures = counter("node.failures", "The calls that ended in an error")
        self.events = {
            "retries": counter("node.retries", "The calls that were made again"),
            "fallbacks": counter("node.fallbacks", "The calls that a fallback answered"),
            "cache_hits": counter("node.cache_hits", "The lookups that needed no call"),
        }


@functools.lru_cache(maxsize=1)
def _instruments_of(provider: metrics.MeterProvider) -> _Instruments:
    """Return the instruments that all sessions share.

    Until a provider is set, OpenTelemetry's proxy keeps every meter that it has handed out, so a
    meter for each session would leak.
    """
    return _Instruments(provider)


class Telemetry:
    """A session's reporter of spans and metrics, which uses the global providers."""

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("flowexec")
        self._metrics = _instruments_of(metrics.get_meter_provider())

    @contextlib.contextmanager
    def step(self, function: str | None) -> Iterator[None]:
        """Run a step in a span, which is a child of the caller's, and is named after `function`."""
        name = function or "step"
        began, labels = time.perf_counter(), {"flowexec.function": name}
        span = self._tracer.start_span(name, attributes=labels)
        token = otel_context.attach(trace.set_span_in_context(span))
        try:
            yield
        except BaseException as error:
            at_fault = error.node_name if isinstance(error, OpError) else None
            failure = _mark_failed(span, error) | ({"flowexec.node": at_fault} if at_fault else {})
            self._metrics.step_failures.add(1, labels | failure)
            span.set_attributes(failure)
            if isinstance(error, GeneratorExit):  # A dropped coroutine closes in another context.
                token = None  # type: ignore[assignment]
            raise
        finally:
            self._metrics.step_seconds.record(time.perf_counter() - began, labels)
            if token is not None:
                otel_context.detach(token)
            span.end()

    def begin_node(self, node: Node, step_id: int, context: contextvars.Context) -> Span:
        """Start a node's span, under the one that is current in `context`."""
        attributes = {
            "flowexec.node": node.name,
            "flowexec.op": node.op,
            "flowexec.step_id": step_id,
        }
        parent = context.copy().run(otel_context.get_current)
        return self._tracer.start_span(node.name, parent, attributes=attributes)  # type: ignore[arg-type]

    def end_node(
        self, span: Span, node: Node, seconds: float, error: BaseException | None, is_own: bool
    ) -> None:
        """End a node's span, and record its time.

        An `error` counts as a failure of the node only if it `is_own`. Otherwise the node was
        stopped with its step.
        """
        if error is not None:
            _mark_failed(span, error)
            if is_own:
                self.note_failure(node, error, span)
        self._metrics.node_seconds.record(seconds, {"flowexec.node": node.name}, _context_of(span))
        span.end()

    def begin_batch(self, node: Node, rows: int, requests: Iterable[Span | None]) -> Span:
        """Start a batch's span. It belongs to no request's trace, and links to them all."""
        labels = {"flowexec.node": node.name}
        links = [trace.Link(span.get_span_context()) for span in dict.fromkeys(requests) if span]
        batch = self._tracer.start_span(
            f"batch of {node.name}",
            otel_context.Context(),
            attributes={**labels, "flowexec.batch.size": rows},
            links=links,
        )
        self._metrics.batch_rows.record(rows, labels, _context_of(batch))
        return batch

    def end_batch(self, span: Span, error: BaseException | None) -> None:
        if error is not None:
            _mark_failed(span, error)
        span.end()

    def within(self, span: Span, context: contextvars.Context) -> contextvars.Context:
        """Return a copy of `context` in which `span` is current."""
        context = context.copy()
        context.run(lambda: otel_context.attach(trace.set_span_in_context(span)))
        return context

    def note_failure(self, node: Node, error: BaseException, span: Span | None) -> None:
        labels = {"flowexec.node": node.name, "flowexec.code": code_of(error).name}
        self._metrics.node_failures.add(1, labels, _context_of(span))

    def note_step_wait(self, seconds: float) -> None:
        """Record how long the current step waited for a `max_steps` permit."""
        self._metrics.queue_seconds.record(seconds, {"flowexec.queue": "steps"})

    def note_wait(self, queue: Queue, node: Node, span: Span | None, seconds: float) -> None:
        """Record how long a node's request waited for a batch or for a slot."""
        labels = {"flowexec.queue": queue, "flowexec.node": node.name}
        self._metrics.queue_seconds.record(seconds, labels, _context_of(span))

    def note(self, event: Event, node: Node, span: Span | None, count: int = 1) -> None:
        """Count an event of a node, and add it to the node's span."""
        self._metrics.events[event].add(count, {"flowexec.node": node.name}, _context_of(span))
        if span is not None and span.is_recording():  # A cached call may outlast its first caller.
            span.add_event(event, {"count": count})


def _context_of(span: Span | None) -> otel_context.Context:
    """Return the context to record a measurement in, so that its exemplar points to `span`.

    The current context will not do, since a request may end on a thread or task that is working for
    another trace. Nor will an empty one, which the SDK replaces with the current context.
    """
    return trace.set_span_in_context(span or trace.INVALID_SPAN, otel_context.Context())


def _mark_failed(span: Span, error: BaseException) -> dict[str, str]:
    """Mark a span as failed, and return the metric label for the error's code."""
    code = code_of(error)
    cause = error.__cause__ if code is Code.UNKNOWN and isinstance(error, OpError) else None
    span.set_status(trace.StatusCode.ERROR, code.name)
    span.set_attributes({"flowexec.code": code.name, "error.type": type(cause or error).__name__})
    return {"flowexec.code": code.name}
