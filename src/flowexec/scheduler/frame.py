"""Keep the dataflow state of a step: which values exist, and which units are ready.

A *frame* is one run of one plan. A step has a frame for its own plan, and another for each run of a
subgraph that is under way.

Policy. A unit is ready when its count of unfinished predecessors reaches zero. A ready unit is
either *launched*, so that it runs alongside the driver, or run *inline* by the driver. A value is
dropped as soon as its last reader has taken it.

State. Only the step's driver changes a frame or the agenda, so nothing here takes a lock. The
exceptions are marked beside their fields.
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
    """A plan joined to a session's kernels. `Binder.bind` makes it once, for all of its steps."""

    plan: Plan
    # For each unit, this has the class of its calls and the kernel or subgraphs to give that class.
    calls: list[tuple[Any, Any]]
    # These three fields cover the plan's subgraphs too.
    kernel_nodes: Collection[Node]
    has_launches: bool
    needs_a_loop: bool


class Bindings:
    """The part of a frame that a call needs: its symbolic sizes and its watch."""

    __slots__ = ("sizes", "watch")

    def __init__(self, sizes: Sizes, watch: FrameWatch | None) -> None:
        # A call adds to `sizes` on its own thread, as it checks the shapes of its outputs.
        self.sizes, self.watch = sizes, watch

    def run_region(
        self, unit: Unit, inputs: list[Array], failures: Sequence[object]
    ) -> list[Array]:
        """Run a unit's region, and return its outputs. Any thread may call this."""
        assert unit.region is not None
        if self.watch is None:
            return unit.region.run(inputs, self.sizes, failures)
        return unit.region.run_watched(inputs, self.sizes, failures, self.watch)


class Agenda:
    """The queues of work that is ready for a step's driver."""

    __slots__ = ("deferred_launches", "deferred_work", "finished", "inner", "launching", "working")

    def __init__(self) -> None:
        # These frames have units that are ready to launch.
        self.launching: list[Frame] = []
        # These frames have inline work. They take turns, so that an endless loop starves nothing.
        self.working: deque[Frame] = deque()
        # These are the live frames of subgraphs, each with the node that it runs for.
        self.inner: dict[Frame, Node] = {}
        # These frames of subgraphs have finished, but have yet to hand over their results.
        self.finished: list[Frame] = []
        # These are the deferred calls that policies ask the driver to make. Any thread may append
        # to the two lists.
        self.deferred_launches: list[Callable[[], object]] = []
        self.deferred_work: list[Callable[[], object]] = []

    def has_work(self) -> bool:
        has_deferred = self.deferred_launches or self.deferred_work
        return bool(self.launching or self.working or self.finished or has_deferred)

    def clear(self) -> None:
        """Drop all work and all values, because the step has stopped."""
        for frame in self.inner:
            frame.abandon()
        for name in self.__slots__:
            getattr(self, name).clear()


class Frame(Bindings):
    """One run of one plan, which puts itself on the agenda when it is made.

    The frame of a subgraph passes its results to `on_end`.
    """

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
        # This is a heap of unit indexes. The plan numbers first the units that lead to a launch.
        self._inline = plan.first_inline.copy()
        # These count each unit's unfinished predecessors, and each value's remaining readers.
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
        """Pop the next inline unit, and put the frame back in `agenda.working` if it has more."""
        index = heapq.heappop(self._inline)
        if self._inline:
            self.agenda.working.append(self)
        return self.plan.units[index]

    def take_inputs(self, unit: Unit) -> list[Array]:
        """Return the unit's inputs, and drop the values that no other unit will read."""
        inputs = unit.read(self.values)
        for slot in unit.releases:
            self._readers[slot] -= 1
            if not self._readers[slot]:
                self.values[slot] = None
        return inputs

    def finish(self, unit: Unit, outputs: Sequence[Array]) -> None:
        """Store the unit's outputs, and queue the units that are now ready."""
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
        """Give the results of a finished subgraph to the node that it ran for."""
        del self.agenda.inner[self]
        results, on_end = self.plan.read_fetches(self.values), self.on_end
        self.abandon()
        assert on_end is not None
        on_end(results)

    def abandon(self) -> None:
        """Drop every value, since a call that is still running would keep them alive."""
        self.values, self.on_end = [], None
