"""This module defines `fx.Trace`, which adds ways to show and save what a `Recorder` collects."""

from __future__ import annotations

import json
import os
from pathlib import Path

from flowexec.core.system.files import write_atomically
from flowexec.display.table import Table
from flowexec.display.timeline import timeline
from flowexec.display.trace_events import trace_events
from flowexec.display.trace_summary import trace_summary
from flowexec.display.wording import counted
from flowexec.scheduler.watching.spans import Recorder, Span


class Trace(Recorder):
    """A record of what each node did, and when. Pass it as `trace=` to any number of runs.

    In a notebook it draws a timeline of its latest steps.
    """

    @property
    def spans(self) -> list[Span]:
        """A record for each run of a node or a fused loop, ordered by step and then by start
        time.
        """
        return [span for step in self.steps for span in step.spans]

    def summary(self) -> Table:
        """Return a table of the nodes, costliest first.

        It is HTML in a notebook and text elsewhere.
        """
        return trace_summary(self.steps)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace in Chrome's trace format, which ui.perfetto.dev opens."""
        write_atomically(Path(path), json.dumps({"traceEvents": trace_events(self.steps)}).encode())

    def __repr__(self) -> str:
        return (
            f"<Trace of {counted(len(self.steps), 'step')} and {counted(len(self.spans), 'span')}>"
        )

    def _repr_html_(self) -> str | None:
        return timeline(self.steps).inline() if self.steps else None
