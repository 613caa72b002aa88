"""The dataflow state of a step: which values exist, and which units are ready.

A frame is one run of one plan. A step has one for its own plan, and one for each run of a subgraph
that is under way. Only the step's driver changes any of this, so nothing here takes a lock.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flowexec.compiler.plan import Plan, Unit
from flowexec.core.dtypes import Array
from flowexec.core.ownership import read_only
from flowexec.core.sizes import Sizes
from flowexec.graph.node import Node

if TYPE_CHECKING:
    from flowexec.scheduler.watching.watches import FrameWatch


class Agenda:
    """The frames of a step, by what they need from the driver."""

    __slots__ = ("errands", "finished", "launch_errands", "launching", "live", "working")

    def __init__(self) -> None:
        self.live: dict[Frame, Node | None] = {}  # each with the node whose subgraph it runs
        self.launching: list[Frame] = []
        # Those with inline work. They take turns, so that an endless loop starves nothing.
        self.working: deque[Frame] = deque()
        self.finished: list[Frame] = []  # of subgraphs
        # The calls that policies have the driver make. Any thread may append to these alone.
        self.errands: list[Callable[[], None]] = []
        self.launch_errands: list[Callable[[], None]] = []

    def has_work(self) -> bool:
        return bool(self.launching or self.working or self.finished or self.has_errands())

    def has_errands(self) -> bool:
        return bool(self.errands or self.launch_errands)

    def abandon(self) -> None:
        """Let go of every value, though calls that are still running hold their frames."""
        for frame in self.live:
            frame._values.clear()
            frame._on_end = None
        for frames in (self.live, self.launching, self.working, self.finished):
            frames.clear()
        self.errands.clear()
        self.launch_errands.clear()


class Frame:
    """Making one puts it on the agenda."""

    __slots__ = (
        "_inline",
        "_on_end",
        "_readers",
        "_values",
        "_waits",
        "agenda",
        "launches",
        "plan",
        "sizes",
        "unfinished",
        "watch",
    )

    def __init__(
        self,
        agenda: Agenda,
        plan: Plan,
        feeds: Sequence[Array],
        sizes: Sizes,
        watch: FrameWatch | None,
        holder: Node | None = None,
        on_end: Callable[[list[Array]], None] | None = None,
    ) -> None:
        self.agenda = agenda
        self.plan = plan
        self.sizes = sizes
        self.watch = watch
        self.unfinished = len(plan.units)
        self.launches = plan.first_launches.copy()
        # A heap of unit indexes: the plan lists first what leads to a launch.
        self._inline = plan.first_inline.copy()
        self._on_end = on_end
        self._waits = plan.waits.copy()
        self._readers = plan.readers.copy()
        self._values: list[Any] = [*feeds, *plan.values[len(feeds) :]]
        for slot in plan.sealed_feeds:
            self._values[slot] = read_only(feeds[slot])
        agenda.live[self] = holder
        if self.launches:
            agenda.launching.append(self)
        if self._inline:
            agenda.working.append(self)

    def next_inline(self) -> Unit:
        """For a frame that has just left `agenda.working`."""
        index = heapq.heappop(self._inline)
        if self._inline:
            self.agenda.working.append(self)
        return self.plan.units[index]

    def run_region(
        self, unit: Unit, inputs: list[Array], failures: Sequence[object]
    ) -> list[Array]:
        """Any thread may call this."""
        assert unit.region is not None
        if self.watch is None:
            return unit.region.run(inputs, self.sizes, failures)
        return unit.region.run_watched(inputs, self.sizes, failures, self.watch)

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
                if not self.launches:
                    self.agenda.launching.append(self)
                self.launches.append(successor)
            else:
                if not self._inline:
                    self.agenda.working.append(self)
                heapq.heappush(self._inline, successor.index)
        if not self.unfinished and self._on_end is not None:
            self.agenda.finished.append(self)

    def end(self) -> list[Array]:
        """Take the results of a frame that has finished, and tell the node that it ran for."""
        del self.agenda.live[self]
        results, on_end = self.plan.read_fetches(self._values), self._on_end
        self._values, self._on_end = [], None
        if on_end is not None:
            on_end(results)
        return results
