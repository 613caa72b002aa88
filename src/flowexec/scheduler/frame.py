"""The dataflow state of one run of a plan: which values exist, and which units are ready.

Only the step's driver touches a frame, so nothing here takes a lock.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

from flowexec.compiler.plan import Plan, Unit
from flowexec.core.arrays import read_only
from flowexec.core.dtypes import Array


class Frame:
    __slots__ = ("_readers", "_values", "_waits", "inline", "launches", "plan", "unfinished")

    def __init__(self, plan: Plan, feeds: Sequence[Array]) -> None:
        self.plan = plan
        self.unfinished = len(plan.units)
        self.launches = [unit for unit in plan.roots if unit.launched]
        # A heap of unit indexes: the plan lists first what leads to a launch.
        self.inline = [unit.index for unit in plan.roots if not unit.launched]
        self._waits = plan.waits.copy()
        self._readers = plan.readers.copy()
        self._values: list[Any] = [*feeds, *plan.values[len(feeds) :]]
        for slot in plan.sealed_feeds:
            self._values[slot] = read_only(feeds[slot])

    def next_inline(self) -> Unit:
        return self.plan.units[self.inline[0]]

    def take_inputs(self, unit: Unit) -> list[Array]:
        """The unit's inputs. The frame lets go of those that nothing else will read."""
        values, readers, inputs = self._values, self._readers, []
        for slot in unit.reads:
            inputs.append(values[slot])
            readers[slot] -= 1
            if not readers[slot]:
                values[slot] = None
        return inputs

    def finish(self, unit: Unit, outputs: Sequence[Array]) -> None:
        self.unfinished -= 1
        for index, slot in enumerate(unit.writes):
            if self._readers[slot]:
                self._values[slot] = outputs[index]
        for successor in unit.successors:
            self._waits[successor.index] -= 1
            if self._waits[successor.index]:
                continue
            if successor.launched:
                self.launches.append(successor)
            else:
                heapq.heappush(self.inline, successor.index)

    def results(self) -> list[Array]:
        return [self._values[slot] for slot in self.plan.fetches]
