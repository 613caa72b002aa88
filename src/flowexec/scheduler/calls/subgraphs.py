"""A node that holds subgraphs, while it runs them as frames of its step. For the driver only."""

from __future__ import annotations

import functools
import itertools

from flowexec.compiler.plan import Unit
from flowexec.core.dtypes import Array
from flowexec.core.ownership import read_only
from flowexec.devices import CPU, device_of
from flowexec.graph.node import node_error
from flowexec.scheduler.frame import Frame


class SubgraphRun:
    """Making one starts it. It raises an `OpError` that names its node if it fails."""

    def __init__(self, parent: Frame, unit: Unit, inputs: list[Array]) -> None:
        assert unit.nested is not None
        self._parent, self._unit, self._plans = parent, unit, unit.nested.plans
        self._shapes = [array.shape for array in inputs]
        self._begun = parent.watch and parent.watch.begin(unit.nodes, inputs)
        self._schedule = unit.nested.kernel.schedule(inputs, parent.sizes)
        self._resume(None)

    def _resume(self, results: list[list[Array]] | None) -> None:
        try:
            runs = self._schedule.send(results)  # type: ignore[arg-type]
        except StopIteration as returned:
            if self._parent.watch and self._begun:
                self._parent.watch.end(self._begun, returned.value)
            # A kernel inside may have kept any of them. CuPy has no read-only arrays.
            outputs = [read_only(x) if device_of(x) == CPU else x for x in returned.value]
            self._parent.finish(self._unit, outputs)
            return
        except Exception as error:
            raise node_error(self._unit.nodes[0], error, "compute", self._shapes) from None
        self._plan, self._jobs = self._plans[runs.attr], iter(runs.jobs)
        self._results: list[list[Array]] = []
        self._unfinished = 0
        self._start(runs.limit)

    def _start(self, count: int) -> None:
        parent, holder = self._parent, self._unit.nodes[0]
        for arguments, sizes in itertools.islice(self._jobs, count):
            on_end = functools.partial(self._end, len(self._results))
            self._results.append([])
            self._unfinished += 1
            watch = parent.watch and self._begun and parent.watch.inside(self._begun, self._plan)
            Frame(parent.agenda, self._plan, arguments, sizes, watch or None, holder, on_end)
        if not self._unfinished:
            self._resume(self._results)

    def _end(self, index: int, results: list[Array]) -> None:
        self._results[index] = results
        self._unfinished -= 1
        self._start(1)
