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

    def take_inputs(self, unit: Unit) -> list[Array]:
        """The unit's inputs. The frame lets go of those that nothing else will read."""
        inputs = unit.read(self._values)
        for slot in unit.releases:
            self._readers[slot] -= 1
            if not self._readers[slot]:
                self._values[slot] = None
        return inputs

    def finish(self, unit: Unit, outputs: list[Array]) -> None:
        """Move the unit's outputs into the frame, and note the units that this makes ready."""
        self.unfinished -= 1
        for index, slot in unit.writes:
            self._values[slot] = outputs[index]
        outputs.clear()
        for successor in unit.successors:
            self._waits[successor.index] -= 1
            if self._waits[successor.index]:
                continue
            if successor.launched:
                self.launches.append(successor)
            else:
                heapq.heappush(self.inline, successor.index)

    def results(self) -> list[Array]:
        return self.plan.read_fetches(self._values)
