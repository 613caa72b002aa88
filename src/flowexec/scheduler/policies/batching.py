"""`batch=` and `fx.batched`: the requests of one op in one session that wait to be joined."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from flowexec.core.bulk import is_large
from flowexec.core.errors import OpError
from flowexec.core.forks import ForkAware
from flowexec.core.policies import Batch
from flowexec.scheduler.policies.keys import sameness_key
from flowexec.scheduler.policies.request import Outcome, Request, Stage, Timer
from flowexec.scheduler.policies.rows import Extent, RowLayout
from flowexec.scheduler.policies.sharing import lane_of, note_joined, settle_all, shared_request
from flowexec.scheduler.policies.splitting import SplitRequest


class Site(NamedTuple):
    """How one node has a joined call made. Those of nodes that may share a batch are alike.

    If it `may_repeat` rows, a batch that fails is run again in halves. If it `runs_alone`, each
    request is a call of its own, whatever its size. If it `keeps_order`, the parts of a large
    request run one after another.
    """

    layout: RowLayout
    inner: Stage
    may_repeat: bool
    runs_alone: bool = False
    keeps_order: bool = False


_Members = dict[Request, tuple[Extent, Site]]


class _Group:
    """Requests that run as one call. The batcher's lock guards it.

    It is open to more until it is full or its call is made, so it grows while it waits for a slot.
    """

    __slots__ = ("call", "key", "members", "rows", "timer")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.members: _Members = {}
        self.rows = 0
        self.timer: Timer | None = None
        self.call: Request | None = None


class Batcher(ForkAware):
    def __init__(self, batch: Batch) -> None:
        self._max_size, self._max_wait = int(batch.max_size), float(batch.max_wait)
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._open: dict[Hashable, _Group] = {}

    def serve(self, kernel_key: Hashable, site: Site, request: Request) -> None:
        """Requests share a call only if they have one `kernel_key`."""
        try:
            extent = site.layout.extent(request.inputs)
        except OpError as error:
            request.settle(error)
            return
        if site.runs_alone:
            self._run_now({request: (extent, site)})
            return
        if extent.rows > self._max_size:
            serve = functools.partial(self.serve, kernel_key, site)
            SplitRequest(request, site.layout, extent.rows, self._max_size, serve).start(
                site.keeps_order
            )
            return
        try:
            # Not the caller's loop, which may end before the others' wait does.
            may_wait, scope = extent.rows < self._max_size, request.scope
            loop = scope.runtime.loops.at_level(scope.level) if may_wait else None
        except OpError as error:
            request.settle(error)
            return
        whole = [sameness_key(request.inputs[i]) for i in extent.whole] if extent.whole else ()
        key = kernel_key, lane_of(request.scope), extent.kind, *whole
        ready = []
        with self._lock:
            group = self._open.get(key)
            if group is not None and group.rows + extent.rows > self._max_size:
                ready.append(self._open.pop(key))
                group = None
            if is_new := group is None:
                group = self._open[key] = _Group(key)
            assert group is not None
            group.members[request] = extent, site
            group.rows += extent.rows
            if group.rows == self._max_size:
                ready.append(self._open.pop(key))
        if is_new and loop is not None:
            group.timer = Timer(loop, self._max_wait, functools.partial(self._run, group))
        request.when_over(functools.partial(self._leave, group, request))
        note_joined(group.call, request)
        for group in ready:
            self._run(group)

    def _leave(self, group: _Group, request: Request) -> None:
        with self._lock:
            if member := group.members.pop(request, None):
                group.rows -= member[0].rows
            if group.members:
                return
            if self._open.get(group.key) is group:
                del self._open[group.key]
            call, group.call = group.call, None
        if group.timer is not None:
            group.timer.cancel()
        if call is not None:
            call.withdraw()

    def _run(self, group: _Group) -> None:
        """Ask for the group's call, unless that has been done. If open, it stays so until then."""
        if group.timer is not None:
            group.timer.cancel()
        with self._lock:
            if group.call is not None or not group.members:
                return
            first, (_, site) = next(iter(group.members.items()))
            joined: _Members = {}
            on_end = functools.partial(self._deliver, group, joined, site)
            call = group.call = shared_request(first, group.members, [], on_end)
        call.prepare = functools.partial(self._prepare, group, joined, site.layout)
        site.inner(call)

    def _close(self, group: _Group, joined: _Members) -> None:
        """Settle who is in the group's call."""
        with self._lock:
            if self._open.get(group.key) is group:
                del self._open[group.key]
            joined.update(group.members)

    def _prepare(
        self,
        group: _Group,
        joined: _Members,
        layout: RowLayout,
        call: Request,
        proceed: Callable[[], object],
    ) -> None:
        """The call is about to be made, for those who are in the group now."""

        def join() -> None:
            if not call.is_over:
                self._join(joined, layout, call)
            proceed()

        self._close(group, joined)
        rows = [array for request in list(joined) for array in layout.with_rows(request.inputs)]
        call.offload(join) if is_large(rows) else join()

    def _join(self, joined: _Members, layout: RowLayout, call: Request) -> None:
        while joined:
            inputs: Outcome
            try:
                inputs = layout.join([request.inputs for request in joined])
            except Exception as error:
                inputs = error
            # A caller that left during the copy may have written to its arrays already.
            if gone := [request for request in joined if request.is_abandoned()]:
                for request in gone:
                    del joined[request]
            elif isinstance(inputs, list):
                call.inputs = inputs
                call.scope.runtime.counters.add_batch(sum([x.rows for x, _ in joined.values()]))
                return
            else:
                call.settle(inputs)
                return
        call.withdraw()

    def _deliver(self, group: _Group, members: _Members, site: Site, outcome: Outcome) -> None:
        if not members:  # The call has failed while it waited for a slot.
            self._close(group, members)
        if isinstance(outcome, list):
            try:
                results = site.layout.cut(outcome, [extent for extent, _ in members.values()])
            except Exception as error:
                outcome = error
            else:
                settle_all(zip(members, results, strict=True))
                return
        if len(members) == 1 or not site.may_repeat:
            settle_all((request, outcome) for request in members)
            return
        # Halves, until each request that fails has done so alone.
        waiting = [request for request in members if not request.is_over]
        for half in waiting[: len(waiting) // 2], waiting[len(waiting) // 2 :]:
            self._run_now({request: members[request] for request in half})

    def _run_now(self, members: _Members) -> None:
        """Make a call for just these requests, which no other may join."""
        group = _Group(None)
        group.members = members.copy()
        for request in members:
            request.when_over(functools.partial(self._leave, group, request))
        self._run(group)
