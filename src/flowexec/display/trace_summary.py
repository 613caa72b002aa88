"""This module ranks the nodes of traced steps by the time that they took."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from flowexec.display.table import Table
from flowexec.display.wording import counted
from flowexec.scheduler.watching.spans import Span, TracedStep

_FIGURES = ("runs", "running", "waiting", "queued")
_HEADER = ("node", "op", *_FIGURES, "critical", "error")
_MAX_ROWS = 50
_OPS_SHOWN = 4


def duration(seconds: float) -> str:
    """Format a time with three significant digits, in s, ms or µs."""
    scale, unit = next(p for p in [(1, "s"), (1e-3, "ms"), (0, "µs")] if seconds >= p[0] * 0.9995)
    return f"{seconds / (scale or 1e-6):.3g} {unit}" if seconds >= 5e-8 else "0"


def op_label(span: Span) -> str:
    """Return a span's op, or for fused nodes the main op and the first few of the others."""
    if len(span.ops) == 1:
        return span.op.rpartition(".")[2]
    ops, words = list(span.ops), ["fused"]
    if span._main is not None:
        words = [ops.pop(span._main).rpartition(".")[2], "fused with"]
    most = _OPS_SHOWN - (span._main is not None)
    return " ".join([*words, *ops[:most], *["…"] * (len(ops) > most)])


def by_node(spans: Iterable[Span]) -> list[list[Span]]:
    """Group spans by the node, or the fused nodes, that they ran."""
    groups: defaultdict[tuple[str, ...], list[Span]] = defaultdict(list)
    for span in spans:
        groups[span.nodes].append(span)
    return [*groups.values()]


def cost(spans: Iterable[Span]) -> float:
    """Return the total time of the spans, including the time that they spent waiting."""
    return sum(span.end - span.start for span in spans)


def trace_summary(steps: Sequence[TracedStep]) -> Table:
    groups = sorted(by_node(x for step in steps for x in step.spans), key=cost, reverse=True)
    notes = [f"{counted(len(steps), 'step')} took {duration(sum(x.end - x.start for x in steps))}"]
    if rest := groups[_MAX_ROWS:]:
        notes.append(f"{counted(len(rest), 'more node')} took {duration(sum(map(cost, rest)))}")
    if dropped := sum(step.dropped for step in steps):
        notes.append(f"the trace was full, and left out {dropped:,} spans")
    return Table(_HEADER, map(_row, groups[:_MAX_ROWS]), notes, flush_right=_FIGURES)


def _row(spans: list[Span]) -> tuple[str, ...]:
    errors = [span.error for span in spans if span.error]
    return (
        spans[0].name,
        op_label(spans[0]),
        str(len(spans)),
        duration(sum(span.running for span in spans)),
        duration(sum(span.waiting for span in spans)),
        duration(sum(span.queued for span in spans)),
        "yes" * any(span.is_critical for span in spans),
        errors[0].partition(":")[0] if errors else "",
    )
