"""Report a node as a whole to a trace or to OpenTelemetry, in stages of its pipeline."""

from __future__ import annotations

import time

from flowexec.core.errors import CancelledError, DeadlineExceededError, OpError
from flowexec.scheduler.policies.request import Outcome, Request, Stage


def as_one_span(inner: Stage, request: Request) -> None:
    """Serve a request within one span of its step's trace.

    A shared call is in no step's trace, so each step that waits for it records the wait instead.
    """
    if (watch := request.watch) is None:
        inner(request)
        return
    open_span = watch.begin(request.unit.nodes, request.inputs)
    open_span.span._slices = []

    def on_end(outcome: Outcome) -> None:
        try:
            if isinstance(outcome, list):
                watch.end(open_span, outcome)
        except OpError as error:
            outcome = error
        if not isinstance(outcome, list):
            watch.fail(open_span, outcome)
        request.settle(outcome)

    inner(request.child(on_end))


def with_telemetry(inner: Stage, request: Request) -> None:
    """Serve a request within an OpenTelemetry span, which ends before the step goes on."""
    scope, node, began = request.scope, request.node, time.perf_counter()
    telemetry = scope.runtime.telemetry
    assert telemetry is not None
    request.span = span = telemetry.begin_node(node, scope.id, scope.context)
    outcomes: list[Outcome] = []

    def end_span() -> None:
        error: BaseException | None
        if outcomes:
            error = None if isinstance(outcomes[0], list) else outcomes[0]
        else:
            error = DeadlineExceededError("") if request.is_overdue() else CancelledError("")
        is_own = bool(outcomes) and not scope.failures
        telemetry.end_node(span, node, time.perf_counter() - began, error, is_own)
        outcomes.clear()

    def on_end(outcome: Outcome) -> None:
        outcomes.append(outcome)
        request.settle(outcome)

    request.when_over(end_span)
    inner(request.child(on_end))
