"""Decide when a batch starts, and hand out its results, for `batch=` and `fx.batched`.

Policy. Requests that could share a call wait in one *group*. When a group may start a batch, it
sends a request to the next stage. The batch's members are chosen only as the call begins, so a
batch goes on filling while it waits for a slot. A batch that fails runs again in halves, if that is
safe, so that one bad request fails alone.

State. Any thread may call a batcher. Its lock guards the groups, their queues, and who is waiting
for each batch. The next stage is called without it.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING

from flowexec.core.errors import CancelledError, OpError
from flowexec.core.ops.policies import Batch
from flowexec.core.system.forks import ForkAware
from flowexec.core.system.memo import Memo
from flowexec.core.types.bulk import is_large
from flowexec.devices.arrays import any_on_a_gpu
from flowexec.scheduler.policies.batch_queue import BatchQueue, BatchSite, Entry
from flowexec.scheduler.policies.durations import Durations
from flowexec.scheduler.policies.failures import is_outage
from flowexec.scheduler.policies.keys import sameness_key
from flowexec.scheduler.policies.request import Outcome, Request, Timer
from flowexec.scheduler.policies.sharing import (
    SharingKey,
    note_joined,
    scope_of,
    settle_all,
    shared_request,
    sharing_key_of,
)
from flowexec.scheduler.policies.splitting import SplitRequest
from flowexec.scheduler.scope import take_once

if TYPE_CHECKING:
    from opentelemetry.trace import Span

# A batch may be stuck once it has taken this many seconds, and this many times its expected time.
# The next batch then no longer waits for it.
STUCK_SECONDS, _STUCK_FACTOR = 2.0, 4


class _Group:
    """The requests that could share a call, and their batches. The batcher's lock guards it."""

    def __init__(self, key: Hashable, sharing_key: SharingKey, queue: BatchQueue) -> None:
        self.key, self.sharing_key, self.queue = key, sharing_key, queue
        # This batch has been sent to the next stage, but has no members yet.
        self.pending: _Batch | None = None
        # Each running batch has the time at which it will count as stuck.
        self.running: dict[_Batch, float] = {}
        # This is true while a thread is in `_advance` for the group.
        self.is_advancing = False
        self.timer: Timer | None = None
        self.timer_due = math.inf


class _Batch:
    """One batched call. `waiting` has those of its `members` whose callers have not left."""

    call: Request

    def __init__(self, group: _Group, site: BatchSite) -> None:
        self.group, self.site = group, site
        self.members: list[Entry] = []
        self.waiting: dict[Request, Entry] = {}
        self.size, self.started = 0, 0.0
        self.is_part = self.had_a_full_queue = False
        self.open_spans: list[Span] = []  # The batch's span is here until it ends, for `take_once`.

    def set_members(self, members: Iterable[Entry]) -> None:
        self.members = list(members)
        for entry in self.members:
            entry.batch, self.waiting[entry.request] = self, entry


class Batcher(ForkAware):
    """The batching stage of one op or node, in one session."""

    def __init__(self, batch: Batch) -> None:
        self._max_size, self._max_wait = int(batch.max_size), float(batch.max_wait)
        self._durations: Memo[Durations] = Memo()
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._groups: dict[Hashable, _Group] = {}

    def serve(
        self,
        kernel_key: Hashable,
        site: BatchSite,
        request: Request,
        on_taken: Callable[[], object] | None = None,
    ) -> None:
        """Queue a request for a batch, which it may share with those of an equal `kernel_key`."""
        try:
            extent = site.layout.extent(request.inputs)
        except OpError as error:
            request.settle(error)
            return
        if extent.rows > self._max_size and not site.runs_alone:
            serve = functools.partial(self.serve, kernel_key, site)
            parts = SplitRequest(request, site.layout, extent.rows, self._max_size, serve)
            parts.start(site.most_parts)
            return
        whole = [sameness_key(request.inputs[i]) for i in extent.whole] if extent.whole else ()
        kind, sharing_key = (
            (kernel_key, extent.kind, *whole),
            sharing_key_of(request.scope, site.uses_a_loop),
        )
        entry, key = Entry(request, extent, site, self._max_wait, on_taken), (kind, sharing_key)
        with self._lock:
            if (group := self._groups.get(key)) is None:
                durations = self._durations.get(kind) or self._durations.keep(kind, Durations())
                group = self._groups[key] = _Group(
                    key, sharing_key, BatchQueue(self._max_size, durations)
                )
            if not site.runs_alone and (refusal := group.queue.refusal(entry)) is None:
                group.queue.add(entry)
            pending = group.pending
        request.when_over(functools.partial(self._leave, group, entry))
        if site.runs_alone:
            self._run_apart(group, [entry])
        elif refusal is not None:
            request.settle(refusal)
        elif pending is not None:
            note_joined(pending.call, request)
        else:
            self._advance(group)

    def _leave(self, group: _Group, entry: Entry) -> None:
        """Remove a request that has ended, and withdraw its batch if no one else wants it."""
        with self._lock:
            if entry.request.is_overdue() and group.queue.entries:
                group.queue.is_overloaded = True
            batch, entry.batch = entry.batch, None
            if batch is not None:
                batch.waiting.pop(entry.request, None)
                if batch.waiting:
                    return
            else:
                group.queue.remove(entry)
                if group.queue.entries:
                    return
                batch, group.pending = group.pending, None
        if batch is None:
            self._advance(group)
        elif batch.call.withdraw():
            self._end(batch, None)

    # Starting

    def _advance(self, group: _Group) -> None:
        """Send each batch that is due to the next stage, and set a timer for the following one.

        Only one thread advances a group at a time, so this does not recurse.
        """
        with self._lock:
            if group.is_advancing:
                return
            batch = self._next_batch(group)
        try:
            while isinstance(batch, _Batch):
                batch.site.inner(batch.call)
                with self._lock:
                    batch = self._next_batch(group)
        except BaseException:
            group.is_advancing = False
            raise
        if batch is not None:
            self._wake_at(group, batch)

    def _next_batch(self, group: _Group) -> _Batch | float | None:
        """Return the batch that is due, or the time to set a timer for, or else None."""
        group.is_advancing, queue = False, group.queue
        if group.pending is not None:
            return None
        if not queue.entries:
            if not group.running and self._groups.get(group.key) is group:
                del self._groups[group.key]
            if group.timer is not None:
                group.timer.cancel()
                group.timer, group.timer_due = None, math.inf
            return None
        if (starts := self._start_time(group)) > time.monotonic():
            return starts if starts < group.timer_due else None
        oldest = queue.oldest
        group.is_advancing, group.pending = True, (batch := _Batch(group, oldest.site))
        self._make_call(batch, oldest.request, queue.entries)
        batch.call.prepare = functools.partial(self._begin, batch)
        return batch

    def _start_time(self, group: _Group) -> float:
        """Return when the group may start a batch, if no request comes and no batch ends first."""
        oldest, is_full = group.queue.oldest, group.queue.rows >= self._max_size
        times = [0.0 if is_full else oldest.due]
        if oldest.site.waits_for_running and group.running:
            if len(group.running) >= oldest.site.most_at_once:
                times.append(sorted(group.running.values())[-int(oldest.site.most_at_once)])
            # No batch waits for the parts of a large request, since that would be to wait for them
            # all.
            if not is_full and oldest.on_taken is None:
                times += [stuck for batch, stuck in group.running.items() if not batch.is_part]
        return max(times)

    def _wake_at(self, group: _Group, due: float) -> None:
        def wake() -> None:
            with self._lock:
                group.timer, group.timer_due = None, math.inf
            self._advance(group)

        try:
            # The timer is not put on just any caller's loop, which may end while others are still
            # waiting.
            loop = group.sharing_key.home or group.sharing_key.session.loops.at_level(
                group.sharing_key.level
            )
        except OpError as error:
            settle_all((request, error) for request in list(group.queue.entries))
            return
        with self._lock:
            if due < group.timer_due and group.queue.entries:
                if group.timer is not None:
                    group.timer.cancel()
                group.timer, group.timer_due = Timer(loop, due - time.monotonic(), wake), due

    def _make_call(self, batch: _Batch, first: Request, callers: dict[Request, Entry]) -> None:
        on_end = functools.partial(self._deliver, batch)
        batch.call = shared_request(first, batch.group.sharing_key, callers, [], on_end)

    def _take(self, batch: _Batch) -> None:
        """Choose the members of the group's pending batch, if `batch` is that one."""
        group = batch.group
        with self._lock:
            if group.pending is not batch:
                return
            batch.had_a_full_queue = group.queue.rows >= self._max_size
            is_busy = batch.site.waits_for_running and bool(group.running)
            members, batch.size, too_late = group.queue.take(is_busy)
            batch.set_members(members)
            group.pending, scope_of(batch.call).callers = None, batch.waiting
            if members:
                batch.started, batch.is_part = time.monotonic(), members[0].on_taken is not None
                slow = _STUCK_FACTOR * group.queue.durations.expected(batch.size)
                group.running[batch] = batch.started + max(STUCK_SECONDS, slow)
        settle_all(too_late)

    def _begin(self, batch: _Batch, call: Request, proceed: Callable[[], object]) -> None:
        """Choose the batch's members and join their inputs, just before the kernel is called."""

        def join() -> None:
            if not call.is_over:
                self._join(batch)
            proceed()

        self._take(batch)
        members, layout = batch.members, batch.site.layout
        rows = [array for entry in members for array in layout.with_rows(entry.request.inputs)]
        call.offload(join) if is_large(rows) or any_on_a_gpu(rows) else join()
        for entry in members:
            if entry.on_taken is not None:
                entry.on_taken()
        self._advance(batch.group)

    def _join(self, batch: _Batch) -> None:
        """Join the members' inputs into those of the call, leaving out any caller that has left."""
        call = batch.call
        while members := batch.members:
            inputs: Outcome
            try:
                inputs = batch.site.layout.join([entry.request.inputs for entry in members])
            except Exception as error:
                inputs = error
            # A caller that left during the copy may have written to its arrays already.
            batch.members = [entry for entry in members if not entry.request.is_abandoned()]
            if len(batch.members) < len(members):
                continue
            if isinstance(inputs, list):
                call.inputs = inputs
                _report_start(batch)
            else:
                call.settle(inputs)
            return
        if call.withdraw():
            self._end(batch, None)

    # Ending

    def _end(self, batch: _Batch, outcome: Outcome | None) -> None:
        """Record a batch's time, and let the next start. A withdrawn batch has no `outcome`."""
        group, seconds = batch.group, time.monotonic() - batch.started
        with self._lock:
            if batch in group.running:
                durations = group.queue.durations
                # A call that was cut short would have taken at least as long.
                if isinstance(outcome, list) or seconds > durations.expected(batch.size):
                    durations.note(batch.size, seconds)
                    if batch.had_a_full_queue:
                        useful = sum([entry.size for entry in batch.members])
                        durations.note_throughput(useful, seconds / len(group.running))
                del group.running[batch]
        _report_end(batch, outcome)
        self._advance(group)

    def _deliver(self, batch: _Batch, outcome: Outcome) -> None:
        """Give each member its rows or the error, or run a failed batch again in halves."""
        self._take(batch)  # The call may have failed while it waited for a slot.
        self._end(batch, outcome)
        members, site = batch.members, batch.site
        requests = [entry.request for entry in members]
        if isinstance(outcome, list):
            try:
                results = site.layout.cut(outcome, [entry.extent for entry in members])
            except Exception as error:
                outcome = error
            else:
                settle_all(zip(requests, results, strict=True))
                return
        if len(members) == 1 or not site.may_repeat or is_outage(outcome):
            settle_all((request, outcome) for request in requests)
            return
        # The batch is halved until each request that fails has failed alone.
        left = [entry for entry in members if not entry.request.is_over]
        for half in left[: len(left) // 2], left[len(left) // 2 :]:
            self._run_apart(batch.group, half)

    def _run_apart(self, group: _Group, members: list[Entry]) -> None:
        """Make a call for just these requests, which no other may join."""
        with self._lock:
            if not (members := [entry for entry in members if not entry.request.is_over]):
                return
            batch = _Batch(group, members[0].site)
            batch.set_members(members)
            self._make_call(batch, members[0].request, batch.waiting)
        batch.call.prepare = functools.partial(self._begin, batch)
        batch.site.inner(batch.call)


def _report_start(batch: _Batch) -> None:
    call, rows = batch.call, sum([entry.extent.rows for entry in batch.members])
    runtime = call.scope.runtime
    runtime.counters.add_batch(rows)
    if telemetry := runtime.telemetry:
        spans = [entry.request.span for entry in batch.members]
        call.span = telemetry.begin_batch(call.node, rows, spans)
        for entry in batch.members if batch.started else ():
            request, seconds = entry.request, batch.started - entry.arrived
            telemetry.note_wait("batch", request.node, request.span, seconds)
        batch.open_spans.append(call.span)
        if call.is_over:  # Its last caller has left meanwhile.
            _report_end(batch, None)


def _report_end(batch: _Batch, outcome: Outcome | None) -> None:
    telemetry = batch.group.sharing_key.session.telemetry
    if telemetry and (span := take_once(batch.open_spans)) is not None:
        error = CancelledError("its callers have left") if outcome is None else outcome
        telemetry.end_batch(span, None if isinstance(error, list) else error)
