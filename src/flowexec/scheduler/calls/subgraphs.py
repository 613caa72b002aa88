"""Run the subgraphs of a control-flow node as further frames of its step.

The op's `schedule` generator says which subgraph to run next and on which inputs, and is sent the
results. Only the driver uses this module.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

from flowexec.compiler.plan import Unit
from flowexec.core.errors import OpError
from flowexec.core.types.dtypes import Array
from flowexec.devices.arrays import sealed
from flowexec.graph.node import node_error
from flowexec.scheduler.frame import BoundPlan, Frame
from flowexec.scheduler.scope import Scope


class SubgraphRun:
    """One run of a node that holds subgraphs. `bodies` has those subgraphs, by attr name."""

    runs_on_loop = False

    def __init__(
        self,
        scope: Scope,
        parent: Frame,
        unit: Unit,
        bodies: Mapping[str, BoundPlan],
        inputs: list[Array],
        began: float,
    ) -> None:
        assert unit.nested is not None
        self._scope, self._parent, self._unit, self._bodies = scope, parent, unit, bodies
        self._shapes = [array.shape for array in inputs]
        self._open_span = parent.watch and parent.watch.begin(unit.nodes, inputs)
        self._schedule = unit.nested.kernel.schedule(inputs, parent.sizes)

    def start(self) -> None:
        try:
            self._resume(None)
        except OpError as error:
            self._scope.fail(error.with_traceback(None))

    def _resume(self, results: list[list[Array]] | None) -> None:
        """Send results to the op's schedule, and then start its next frames or finish the node."""
        try:
            runs = self._schedule.send(results)  # type: ignore[arg-type]
        except StopIteration as returned:
            if self._parent.watch and self._open_span:
                self._parent.watch.end(self._open_span, returned.value)
            # A kernel in the subgraph may have kept any of the results.
            self._parent.finish(self._unit, list(map(sealed, returned.value)))
            return
        except Exception as error:
            raise node_error(self._unit.nodes[0], error, "compute", self._shapes) from None
        self._body, self._jobs = self._bodies[runs.attr], iter(runs.jobs)
        self._results: list[list[Array]] = []
        self._unfinished = 0
        self._start_frames(runs.limit)

    def _start_frames(self, count: int) -> None:
        parent, body = self._parent, self._body
        for arguments, sizes in itertools.islice(self._jobs, count):
            on_end = functools.partial(self._end_frame, len(self._results))
            self._results.append([])
            self._unfinished += 1
            watch = (
                parent.watch and self._open_span and parent.watch.inside(self._open_span, body.plan)
            )
            frame = Frame(parent.agenda, body, arguments, sizes, watch or None, on_end)
            parent.agenda.inner[frame] = self._unit.nodes[0]
        if not self._unfinished:
            self._resume(self._results)

    def _end_frame(self, index: int, results: list[Array]) -> None:
        self._results[index] = results
        self._unfinished -= 1
        try:
            self._start_frames(1)
        except OpError as error:
            self._scope.fail(error.with_traceback(None))
