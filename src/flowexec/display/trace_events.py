"""This module converts traced steps to Chrome's trace format."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flowexec.scheduler.watching.spans import Span, TracedStep

_MICROSECONDS = 1e6


def lanes(spans: Iterable[Span]) -> Iterator[tuple[Span, int]]:
    """Yield each span with the lowest lane that is free at its start.

    `spans` are sorted by start.
    """
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for span in spans:
        while busy and busy[0][0] <= span.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (span.end, lane))
        yield span, lane


def trace_events(steps: Sequence[TracedStep]) -> list[dict[str, Any]]:
    """Return the events of the steps, with each step shown as a process.

    Events on one track may not overlap, so a thread can need several tracks.
    """
    origin, events = min((step.start for step in steps), default=0.0), []
    for step in steps:
        title = f"step {step.step_id}" + (f", failed: {step.error}" if step.error else "")
        events.append(_label("process_name", step, 0, title))
        tracks: dict[tuple[str, int], int] = {}
        for thread, spans in itertools.groupby(sorted(step.spans, key=_track), _track):
            for span, lane in lanes(spans):
                track = tracks.setdefault((thread, lane), len(tracks) + 1)
                events.append(_event(span, track, origin))
        for (thread, lane), track in tracks.items():
            events.append(
                _label("thread_name", step, track, thread + f" ({lane + 1})" * bool(lane))
            )
    return events


def _track(span: Span) -> str:
    """Return the name of a span's track.

    Spans that can wait share a track, whatever their thread.
    """
    return span.thread if span._slices is None else "waits"


def _label(kind: str, step: TracedStep, track: int, text: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": step.step_id, "tid": track, "args": {"name": text}}


def _event(span: Span, track: int, origin: float) -> dict[str, Any]:
    details = {
        "nodes": span.nodes,
        "op": span.op,
        "step_id": span.step_id,
        "thread": span.thread,
        "queued_us": span.queued * _MICROSECONDS,
        "running_us": span.running * _MICROSECONDS,
        "waiting_us": span.waiting * _MICROSECONDS,
        "input_shapes": span.input_shapes,
        "output_shapes": span.output_shapes,
        "is_critical": span.is_critical,
    }
    return {
        "ph": "X",
        "name": span.name,
        "cat": "critical" if span.is_critical else "node",
        "pid": span.step_id,
        "tid": track,
        "ts": (span.start - origin) * _MICROSECONDS,
        "dur": (span.end - span.start) * _MICROSECONDS,
        "args": details | ({"error": span.error} if span.error else {}),
    }
