"""Watch one step, in order to trace it or to check its numbers.

Policy. A watched step runs the same plan as any other. Its regions are generated again with calls
to a `Watch`, and its kernels are wrapped, so a step that is not watched pays for neither.

State. Each span is written by the thread that runs its node, until the driver closes the watch.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from flowexec.compiler.plan import Plan
from flowexec.core.errors import OpError, describe_error
from flowexec.core.types.dtypes import Array
from flowexec.graph.node import Node
from flowexec.scheduler.watching.numerics import check_outputs
from flowexec.scheduler.watching.spans import STOPPED, Recorder, Span, TracedStep


class OpenSpan(NamedTuple):
    """A span that has begun, with what is needed to end it."""

    span: Span
    nodes: Sequence[Node]
    inputs: Sequence[Array]  # The inputs are kept only if numbers are checked.


class StepWatch:
    """The collector of one step's spans, from all of its frames."""

    def __init__(self, recorder: Recorder | None, checks_numerics: bool) -> None:
        self.step_id = 0
        self.checks_numerics = checks_numerics
        self.is_closed = False
        self._recorder = recorder
        self._start = time.perf_counter()
        self._spans: list[Span] = []
        self._dropped = 0
        self._graph_id: int | None = None

    def of_frame(self, step_id: int, plan: Plan) -> FrameWatch:
        """Return the watch for the step's outermost frame."""
        self.step_id = step_id
        self._graph_id = id(plan.instructions[0].node.graph) if plan.instructions else None
        return FrameWatch(self, plan, None)

    def keep(self, span: Span) -> bool:
        """Keep a span if the step is being traced and the trace has room. Return whether it did."""
        if self._recorder is None or self.is_closed:
            return False
        if self._recorder._room <= 0:
            self._dropped += 1
            return False
        self._recorder._room -= 1
        self._spans.append(span)
        return True

    def close(self, error: BaseException | None) -> None:
        """Hand the step to the recorder. Kernels that are still running record nothing more."""
        self.is_closed, end = True, time.perf_counter()
        if self._recorder is None:
            return
        failed_node, step_id, text = (
            None,
            self.step_id,
            None if error is None else describe_error(error),
        )
        if isinstance(error, OpError):
            failed_node, step_id = error.node_name, error.step_id or step_id
        spans = sorted(self._spans, key=lambda span: span.start)
        for span in spans:
            if not span.end:
                finish(span, end)
                span.error = STOPPED
        suspects = [span for span in spans if span.error and failed_node in span.nodes]
        failed = [span for span in suspects if span.error != STOPPED] or suspects[:1]
        if failed:
            failed[0].error = text
        _mark_critical(max(failed or spans, key=lambda span: span.end, default=None))
        self._recorder.steps.append(
            TracedStep(step_id, self._start, end, spans, text, self._dropped, self._graph_id)
        )


class FrameWatch:
    """The `Watch` of one run of one plan. For a subgraph, `holder` is the span of its node."""

    def __init__(self, step: StepWatch, plan: Plan, holder: Span | None) -> None:
        self._step, self._needs, self._holder = step, plan.needs, holder
        self.checks_numerics = step.checks_numerics
        self._start = time.perf_counter()
        self._cause = holder and (holder._last_inside or holder._cause)
        self._spans: dict[Node, Span] = {}

    def begin(
        self, nodes: Sequence[Node], inputs: Sequence[Array], main: Node | None = None
    ) -> OpenSpan:
        needed = [self._spans.get(other) for node in nodes for other in self._needs[node]]
        before = list(filter(None, needed))
        ready = max([span.end for span in before], default=self._start)
        # The last input to end will not do, as it may be a cheap node that was run just before its
        # use.
        cause = max(before, key=_chain_length, default=None)
        span = Span(
            nodes=tuple([node.name for node in nodes]),
            ops=tuple([node.op for node in nodes]),
            step_id=self._step.step_id,
            thread=threading.current_thread().name,
            input_shapes=[array.shape for array in inputs],
            _main=None if main is None else nodes.index(main),
            _slices=[] if nodes[0]._def.function_attrs else None,
            start=(start := time.perf_counter()),
            queued=max(start - ready, 0.0),
        )
        if self._step.keep(span):
            span._cause = cause or self._cause
            span._lead = _chain_length(cause) if cause else 0.0
            self._spans.update(dict.fromkeys(nodes, span))
        return OpenSpan(span, nodes, inputs if self._step.checks_numerics else ())

    def end(self, open_span: OpenSpan, outputs: Sequence[Array]) -> None:
        now, span = time.perf_counter(), open_span.span
        if self._step.checks_numerics:
            check_outputs(open_span.nodes[-1], open_span.inputs, outputs)
        if not self._step.is_closed:
            finish(span, now)
            span.output_shapes = [array.shape for array in outputs]
            if self._holder is not None and open_span.nodes[-1] in self._spans:
                self._holder._last_inside = span

    def fail(self, open_span: OpenSpan, error: BaseException) -> None:
        if not self._step.is_closed and not open_span.span.end:
            finish(open_span.span, time.perf_counter())
            open_span.span.error = (
                STOPPED if isinstance(error, asyncio.CancelledError) else describe_error(error)
            )

    def inside(self, open_span: OpenSpan, plan: Plan) -> FrameWatch:
        """Return the watch for a run of a subgraph within the given span."""
        return FrameWatch(self._step, plan, open_span.span)


def finish(span: Span, end: float) -> None:
    span.end = end
    if span._slices is None:
        span.running = end - span.start
    else:  # A slice that is still open ends here.
        span._slices = [(start, stop or end) for start, stop in span._slices]
        span.running = sum(stop - start for start, stop in span._slices)


def _chain_length(span: Span) -> float:
    return span._lead + span.end - span.start


def _mark_critical(last: Span | None) -> None:
    """Mark the critical path, going back from `last` along the longest chain of inputs."""
    pending = [last]
    while pending:
        if (span := pending.pop()) is not None and not span.is_critical:
            span.is_critical = True
            pending += [span._cause, span._last_inside]
