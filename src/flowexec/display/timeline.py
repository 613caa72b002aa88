"""This module draws traced steps as an SVG timeline, with a row for each node.

Text and rules are in `currentColor`, and the fills are mid-tones, so that it suits any theme.
"""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence

from flowexec.display.picture import Picture
from flowexec.display.trace_events import lanes
from flowexec.display.trace_summary import by_node, cost, duration, op_label
from flowexec.display.wording import printable
from flowexec.scheduler.watching.spans import STOPPED, Span, TracedStep

_LABELS, _BARS, _TOTALS = 270, 520, 70  # the widths of the three columns
_ROW, _BAR, _LANE_GAP, _MARGIN = 18, 12, 2, 4
_LABEL_CHARACTERS = 38
_MAX_STEPS, _MAX_ROWS, _MAX_LANES, _MAX_BARS_IN_A_ROW = 4, 40, 8, 200

_PLAIN, _CRITICAL, _FAILED = "#4c8dd6", "#e8890c", "#e5484d"
_WAITING, _QUEUED = 'fill-opacity=".35"', 'fill="currentColor" fill-opacity=".35"'


def timeline(steps: Sequence[TracedStep]) -> Picture:
    """Return a timeline of the last few steps, with time running to the right."""
    shown = steps[-_MAX_STEPS:]
    canvas = _Canvas(max(step.end - step.start for step in shown))
    canvas.legend()
    if len(shown) < len(steps):
        canvas.note(f"the last {len(shown)} of {len(steps)} steps")
    for step in shown:
        canvas.step(step)
    body = f'<g transform="translate({_MARGIN} {_MARGIN})">{"".join(canvas.parts)}</g>'
    width, height = _LABELS + _BARS + _TOTALS + 2 * _MARGIN, canvas.y + 2 * _MARGIN
    return Picture(body, width, height, "A timeline of steps", "sans-serif", 12)


class _Canvas:
    """A list of SVG elements that grows downward from `y`.

    All steps are drawn at one scale, and each is measured from its own start.
    """

    def __init__(self, longest: float) -> None:
        self.parts: list[str] = []
        self.y = 0
        self._longest = max(longest, 1e-6)

    def legend(self) -> None:
        x = _LABELS
        for label, paint in [
            ("queued", _QUEUED),
            ("running", f'fill="{_PLAIN}"'),
            ("waiting", f'fill="{_PLAIN}" {_WAITING}'),
            ("critical path", f'fill="{_CRITICAL}"'),
            ("failed", f'fill="{_FAILED}"'),
        ]:
            height = 2 if paint == _QUEUED else _BAR
            self.parts.append(_rect(x, (_ROW - height) / 2, 16, height, paint))
            self._text(x + 20, label)
            x += 40 + 7 * len(label)
        self.y += _ROW

    def note(self, text: str) -> None:
        self._text(0, text, 'opacity=".7" font-style="italic"')
        self.y += _ROW

    def step(self, step: TracedStep) -> None:
        self.y += _ROW // 2
        outcome = "failed after" if step.error else "took"
        title = f"step {step.step_id} {outcome} {duration(step.end - step.start)}"
        self._text(0, title, 'font-weight="bold"', hover=step.error or "")
        for tick in self._ticks():
            self._text(self._x(tick), duration(tick), 'opacity=".7" text-anchor="middle"')
        self.y += _ROW
        top, rows = self.y, by_node(step.spans)
        kept = sorted(rows, key=_importance, reverse=True)[:_MAX_ROWS]
        for row in sorted(kept, key=lambda row: row[0].start):
            self._row(row, step.start)
        for tick in self._ticks():
            self.parts.append(_rect(self._x(tick), top, 1, self.y - top, 'opacity=".15"'))
        if len(kept) < len(rows):
            self.note(f"and {len(rows) - len(kept):,} quicker nodes")
        if step.dropped:
            self.note(f"the trace was full, and left out {step.dropped:,} spans")

    def _row(self, spans: list[Span], origin: float) -> None:
        """Draw the runs of one node. Runs that overlap in time go in separate lanes."""
        first = spans[0]
        name, op = printable(first.name), printable(op_label(first))
        label = name if name.endswith(op) else f"{name} · {op}"
        if len(name) > _LABEL_CHARACTERS:
            label = f"…{name[1 - _LABEL_CHARACTERS :]}"
        elif len(label) > _LABEL_CHARACTERS:
            label = f"{label[: _LABEL_CHARACTERS - 1]}…"
        self._text(_LABELS - 12, label, 'text-anchor="end"', hover=f"{first.name}\n{first.op}")
        self._text(_LABELS + _BARS + _TOTALS, duration(cost(spans)), 'text-anchor="end"')
        # If there are many runs, an even sample is drawn. It includes the last, which may have
        # failed.
        stride = math.ceil(len(spans) / _MAX_BARS_IN_A_ROW)
        placed = list(lanes(spans[(len(spans) - 1) % stride :: stride]))
        count = min(1 + max(lane for _, lane in placed), _MAX_LANES)
        height = _BAR if count == 1 else _BAR // 2
        for span, lane in placed:
            y = self.y + (_ROW - _BAR) // 2 + lane % count * (height + _LANE_GAP)
            shapes = "".join(self._bar(span, origin, y, height))
            self.parts.append(f"<g><title>{_escaped(_details(span))}</title>{shapes}</g>")
        self.y += max(_ROW, count * (height + _LANE_GAP) + _ROW - _BAR)

    def _bar(self, span: Span, origin: float, y: int, height: int) -> Iterator[str]:
        """Yield the rectangles that show when a span was queued, waiting and running."""

        def between(start: float, end: float, top: float, thickness: int, paint: str) -> str:
            left, right = self._x(start - origin), self._x(end - origin)
            return _rect(left, top, max(right - left, 1), thickness, paint)

        is_fault = span.error not in (None, STOPPED)
        paint = f'fill="{_FAILED if is_fault else _CRITICAL if span.is_critical else _PLAIN}"'
        yield between(span.start - span.queued, span.start, y + height / 2 - 1, 2, _QUEUED)
        if span._slices is not None:
            yield between(span.start, span.end, y, height, f"{paint} {_WAITING}")
        for start, end in ([(span.start, span.end)] if span._slices is None else span._slices)[:20]:
            yield between(start, end, y, height, paint)

    def _ticks(self) -> list[float]:
        """Return the times of the grid lines, which are a round number of seconds apart."""
        power = 10 ** math.floor(math.log10(self._longest / 5))
        gap = next(power * x for x in (1, 2, 5, 10) if self._longest / (power * x) <= 7)
        return [gap * index for index in range(int(self._longest / gap) + 1)]

    def _x(self, seconds: float) -> float:
        return _LABELS + _BARS * seconds / self._longest

    def _text(self, x: float, text: str, style: str = "", hover: str = "") -> None:
        title = f"<title>{_escaped(hover)}</title>" if hover else ""
        self.parts.append(
            f'<text x="{x:.0f}" y="{self.y + 13}" {style}>{_escaped(text)}{title}</text>'
        )


def _importance(spans: list[Span]) -> tuple[bool, float]:
    """Return the key that chooses the rows to keep: failed nodes first, then the slowest."""
    return any(span.error for span in spans), cost(spans)


def _rect(x: float, y: float, width: float, height: float, paint: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:g}" width="{width:.1f}" height="{height:g}" {paint}/>'


def _details(span: Span) -> str:
    times = {"queued": span.queued, "running": span.running, "waiting": span.waiting}
    lines = [
        f"{span.name}: {op_label(span)}, on {span.thread}",
        ", ".join(f"{what} {duration(seconds)}" for what, seconds in times.items()),
        " → ".join(
            " ".join(map(str, map(list, x))) for x in (span.input_shapes, span.output_shapes)
        ),
    ]
    return "\n".join([*lines, *filter(None, [span.error])])


def _escaped(text: str) -> str:
    return html.escape("\n".join(map(printable, text.split("\n"))))
