"""Queue the requests that wait to be batched, and choose the next batch among them.

Policy. A batch always has the oldest request, so that none starves. With padding, its other members
are the requests of the nearest lengths. Under overload, a request that could not be served in time
is *shed*, which is to fail it early.

State. The batcher's lock guards a queue. The queue ends no request itself, but returns those that
the batcher must end.
"""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from flowexec.core.errors import OpError
from flowexec.scheduler.policies.durations import Durations
from flowexec.scheduler.policies.failures import shed
from flowexec.scheduler.policies.request import Outcome, Request, Stage
from flowexec.scheduler.policies.rows import Extent, RowLayout
from flowexec.scheduler.policies.sharing import wanted_until

# Members are chosen among this many batches' worth of the oldest requests, which bounds overtaking.
_LOOK_AHEAD = 2
# The search ends once this many of the nearest requests have been rejected.
_MAX_REJECTED = 8
# A batch may have this share of padding, however cheap another call would be.
_TOLERATED_PADDING = 1 / 32
# When others are waiting, a request must have more than the expected time left. When none is, there
# is little to lose by trying, so somewhat less will do.
_BUSY_MARGIN, _IDLE_MARGIN = 1.25, 0.8


class BatchSite(NamedTuple):
    """The settings with which one node makes a batched call.

    Nodes that may share a batch have equivalent sites.
    """

    layout: RowLayout
    inner: Stage
    uses_a_loop: bool
    # This says whether a batch that is not full waits for the one that is running.
    waits_for_running: bool
    # If batches do wait, this many full ones may still run at once.
    most_at_once: float
    # This says whether a batch that fails may run again in halves.
    may_repeat: bool
    # This says whether each request is a call of its own, whatever its size.
    runs_alone: bool
    # This many parts of a large request may be in flight.
    most_parts: int


class Entry:
    """A request in a batcher.

    If it is a part of a larger request, `on_taken` is called when it is chosen for a batch.
    """

    __slots__ = ("arrived", "batch", "due", "extent", "on_taken", "request", "site", "size")

    def __init__(
        self,
        request: Request,
        extent: Extent,
        site: BatchSite,
        max_wait: float,
        on_taken: Callable[[], object] | None,
    ) -> None:
        self.request, self.extent, self.site, self.on_taken = request, extent, site, on_taken
        self.size = extent.rows * extent.row_size(extent.lengths) if extent.padded else extent.rows
        self.arrived = time.monotonic()
        self.due = self.arrived + max_wait  # After this time, it waits no longer for others.
        self.batch: Any = None


class Choice(NamedTuple):
    """The next batch, and the requests that were shed while it was chosen."""

    members: list[Entry]  # They are in order of arrival.
    size: int  # This includes the padding.
    shed: list[tuple[Request, Outcome]]


class BatchQueue:
    """The waiting requests of one group, in order of arrival."""

    def __init__(self, max_size: int, durations: Durations) -> None:
        self.entries: dict[Request, Entry] = {}
        self.rows = 0
        self.durations = durations
        self._max_size = max_size
        # This is the size of the waiting requests, plus that of the requests that have overtaken
        # the oldest. A newcomer can expect to be overtaken by as much, so both count towards its
        # wait.
        self._ahead = 0
        # This is a heap of the arrival times and sizes of those overtakers.
        self._overtakers: list[tuple[float, int]] = []
        # This is true from when a request has waited too long until the queue is empty.
        self.is_overloaded = False

    @property
    def oldest(self) -> Entry:
        return next(iter(self.entries.values()))

    def refusal(self, entry: Entry) -> OpError | None:
        """Return an error if the queue is overloaded, and would not serve the request in time."""
        if not self.is_overloaded:
            return None
        seconds = self.durations.time_to_clear(self._ahead) + self.durations.expected(entry.size)
        needed_by = wanted_until(entry.request)
        return shed(needed_by) if needed_by < entry.arrived + _BUSY_MARGIN * seconds else None

    def add(self, entry: Entry) -> None:
        self.entries[entry.request] = entry
        self.rows += entry.extent.rows
        self._ahead += entry.size

    def remove(self, entry: Entry) -> None:
        if self.entries.pop(entry.request, None) is not None:
            self.rows -= entry.extent.rows
            self._ahead -= entry.size
            if not self.entries:
                self.is_overloaded, self._ahead, self._overtakers = False, 0, []

    def take(self, is_busy: bool) -> Choice:
        """Remove the next batch, and shed any requests that it could not have served in time.

        A request is shed only if it has been delayed, or if the node `is_busy`. A request to an
        idle node therefore always runs, and corrects an estimate that is too high.
        """
        members: list[Entry] = []
        dropped: list[tuple[Request, Outcome]] = []
        size, now = 0, time.monotonic()
        while self.entries:
            members, size = self._choose(now)
            late, needed_by = self._late_among(members, size, now, is_busy)
            if late is None:
                break
            self.is_overloaded = True
            self.remove(late)
            dropped.append((late.request, shed(needed_by)))
            members = []
        for entry in members:
            self.remove(entry)
        if self.entries and members and members[0].extent.padded:
            self._note_overtakers(members)
        return Choice(members, size, dropped)

    def _choose(self, now: float) -> tuple[list[Entry], int]:
        """Return the members of the next batch, and its size with any padding."""
        first = list(self._oldest_within(self._max_size))
        if not first[0].extent.padded:
            return first, sum([entry.size for entry in first])
        if self.rows >= self._max_size:
            # These requests would fill a batch, so none waits longer, even if it is not in the next
            # batch.
            for entry in first:
                entry.due = min(entry.due, now)
        return self._of_like_length(first[0])

    def _oldest_within(self, rows: int) -> Iterator[Entry]:
        """Yield the oldest entries, for as long as their total fits in `rows`."""
        for entry in self.entries.values():
            if (rows := rows - entry.extent.rows) < 0:
                return
            yield entry

    def _of_like_length(self, oldest: Entry) -> tuple[list[Entry], int]:
        """Return a batch of the oldest request and those nearest to it in length, with its size.

        A request is added only if the padding costs less than running it in another call.
        """
        extent = oldest.extent
        lengths, rows = extent.lengths, extent.rows
        own = extent.row_size(lengths)

        def distance(entry: Entry) -> float:
            return abs(math.log(max(entry.size, 1) / max(entry.extent.rows, 1) / own))

        others = itertools.islice(self._oldest_within(_LOOK_AHEAD * self._max_size), 1, None)
        members, rejected = [oldest], 0
        size = useful = oldest.size
        worth_a_call = self.durations.padding_worth_a_call()
        for entry in sorted(others, key=distance):
            longest = {name: max(x, entry.extent.lengths[name]) for name, x in lengths.items()}
            more_rows, more_useful = rows + entry.extent.rows, useful + entry.size
            more = more_rows * extent.row_size(longest)
            allowed = min(more_useful, max(worth_a_call, _TOLERATED_PADDING * more_useful))
            if more_rows <= self._max_size and more - more_useful <= allowed:
                members.append(entry)
                lengths, rows, useful, size = longest, more_rows, more_useful, more
            elif (rejected := rejected + 1) == _MAX_REJECTED:
                break
        return sorted(members, key=lambda entry: entry.arrived), size

    def _late_among(
        self, members: list[Entry], size: int, now: float, is_busy: bool
    ) -> tuple[Entry | None, float]:
        """Return the member whose deadline the batch would miss by most, or None, and that time."""
        seconds = self.durations.expected(size)
        ends = now + seconds * (_BUSY_MARGIN if len(members) < len(self.entries) else _IDLE_MARGIN)
        late, soonest = None, ends
        for entry in members:
            is_delayed = is_busy or now - entry.due > seconds / 4
            if is_delayed and (needed_by := wanted_until(entry.request)) < soonest:
                late, soonest = entry, needed_by
        return late, soonest

    def _note_overtakers(self, members: list[Entry]) -> None:
        for entry in members:
            heapq.heappush(self._overtakers, (entry.arrived, entry.size))
            self._ahead += entry.size
        while self._overtakers and self._overtakers[0][0] <= self.oldest.arrived:
            self._ahead -= heapq.heappop(self._overtakers)[1]
