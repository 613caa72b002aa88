"""The dataflow state of a step: which values exist, and which units are ready.

A frame is one run of one plan. A step has one for its own plan, and one for each run of a subgraph
that is under way. Only the step's driver changes any of this, so nothing here takes a lock.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from flowexec.compiler.plan import Plan, Unit
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import read_only
from flowexec.core.types.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.scheduler.watching.watches import FrameWatch


@dataclass(eq=False, slots=True)
class BoundPlan:
    """A plan with a session's kernels. `binding.bind` makes it, once for all the plan's steps."""

    plan: Plan
    # By unit: the class of its calls, and the kernel or the subgraphs that they are given.
    calls: list[tuple[Any, Any]]
    # These three cover its subgraphs too.
    kernel_nodes: Collection[Node]
    has_launches: bool
    needs_a_loop: bool


class Bindings:
    """What a call needs of the run that it is part of: the sizes of names, and any watch."""

    __slots__ = ("sizes", "watch")

    def __init__(self, sizes: Sizes, watch: FrameWatch | None) -> None:
        self.sizes, self.watch = sizes, watch

    def run_region(
        self, unit: Unit, inputs: list[Array], failures: Sequence[object]
    ) -> list[Array]:
        """Any thread may call this."""
        assert unit.region is not None
        if self.watch is None:
            return unit.region.run(inputs, self.sizes, failures)
        return unit.region.run_watched(inputs, self.sizes, failures, self.watch)


class Agenda:
    """What a step's driver has to do."""

    __slots__ = ("deferred_launches", "deferred_work", "finished", "inner", "launching", "working")

    def __init__(self) -> None:
        self.launching: list[Frame] = []
        # The frames with inline work. They take turns, so that an endless loop starves nothing.
        self.working: deque[Frame] = deque()
        # The live frames of subgraphs, each with its node; and those that have finished.
        self.inner: dict[Frame, Node] = {}
        self.finished: list[Frame] = []
        # The calls that policies have the driver make. Any thread may append to these two.
        self.deferred_launches: list[Callable[[], object]] = []
        self.deferred_work: list[Callable[[], object]] = []

    def has_work(self) -> bool:
        has_deferred = self.deferred_launches or self.deferred_work
        return bool(self.launching or self.working or self.finished or has_deferred)

    def clear(self) -> None:
        for frame in self.inner:
            frame.abandon()
        for name in self.__slots__:
            getattr(self, name).clear()


class Frame(Bindings):
    """Making one puts it on the agenda. `on_end` is for the frame of a subgraph."""

    __slots__ = (
        "_inline",
        "_readers",
        "_waits",
        "agenda",
        "calls",
        "launches",
        "on_end",
        "plan",
        "unfinished",
        "values",
    )

    def __init__(
        self,
        agenda: Agenda,
        bound: BoundPlan,
        feeds: Sequence[Array],
        sizes: Sizes,
        watch: FrameWatch | None,
        on_end: Callable[[list[Array]], None] | None = None,
    ) -> None:
        self.agenda, self.sizes, self.watch, self.on_end = agenda, sizes, watch, on_end
        self.calls, self.plan = bound.calls, (plan := bound.plan)
        self.unfinished = len(plan.units)
        self.launches = plan.first_launches.copy()
        # A heap of unit indexes: the plan lists first what leads to a launch.
        self._inline = plan.first_inline.copy()
        self._waits = plan.waits.copy()
        self._readers = plan.readers.copy()
        self.values: list[Any] = plan.values.copy()
        self.values[: len(feeds)] = feeds
        for slot in plan.sealed_feeds:
            self.values[slot] = read_only(feeds[slot])
        if self.launches:
            agenda.launching.append(self)
        if self._inline:
            agenda.working.append(self)

    def next_inline(self) -> Unit:
        """Return the next inline unit of a frame that has just left `agenda.working`."""
        index = heapq.heappop(self._inline)
        if self._inline:
            self.agenda.working.append(self)
        return self.plan.units[index]

    def take_inputs(self, unit: Unit) -> list[Array]:
        """Return the unit's inputs, and let go of those that nothing else will read."""
        inputs = unit.read(self.values)
        for slot in unit.releases:
            self._readers[slot] -= 1
            if not self._readers[slot]:
                self.values[slot] = None
        return inputs

    def finish(self, unit: Unit, outputs: Sequence[Array]) -> None:
        """Take the unit's outputs, and note the units that this makes ready."""
        self.unfinished -= 1
        for index, slot in unit.writes:
            self.values[slot] = outputs[index]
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
        if self.on_end is not None and not self.unfinished:
            self.agenda.finished.append(self)

    def end(self) -> None:
        """Give the results of a subgraph that has finished to the node that it ran for."""
        del self.agenda.inner[self]
        results, on_end = self.plan.read_fetches(self.values), self.on_end
        self.abandon()
        assert on_end is not None
        on_end(results)

    def abandon(self) -> None:
        """Let go of every value, since calls that are still running hold their frames."""
        self.values, self.on_end = [], None
