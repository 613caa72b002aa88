"""Serve a request that has more rows than a batch holds, by splitting it into parts."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

from flowexec.core.types.bulk import is_large
from flowexec.core.types.dtypes import Array
from flowexec.devices.arrays import any_on_a_gpu
from flowexec.scheduler.policies.request import Outcome, Request
from flowexec.scheduler.policies.rows import RowLayout, rejoin

# Starting all the parts at once would block an event loop, and waste work after a timeout.
MOST_PARTS = 64

# This serves a part, and calls its second argument when that part has left the queue.
_Serve = Callable[[Request, Callable[[], object]], None]


class SplitRequest:
    """A large request and its parts.

    Only one part waits in the queue at a time, so other requests take turns with the parts.
    """

    def __init__(
        self, request: Request, layout: RowLayout, rows: int, part_rows: int, serve: _Serve
    ) -> None:
        self._request, self._layout, self._serve = request, layout, serve
        self._starts = range(0, rows, part_rows)
        self._unstarted = iter(self._starts)
        self._lock, self._most_in_flight = threading.RLock(), MOST_PARTS
        # These three name a part by its first row. Parts start under the lock, and the thread that
        # ends a part moves it to `_results` without it.
        self._queued: int | None = None
        self._in_flight: dict[int, Request] = {}
        self._results: dict[int, list[Array]] = {}

    def start(self, most_in_flight: int) -> None:
        self._most_in_flight = most_in_flight
        self._request.when_over(self._withdraw)
        self._start_next(None)

    def _start_next(self, after: int | None) -> None:
        """Start another part if there is room, now that the part `after` has left the queue."""
        request = self._request
        with self._lock:
            if self._queued not in (None, after):
                return
            self._queued = None
            if len(self._in_flight) >= self._most_in_flight or request.is_abandoned():
                return
            if (start := next(self._unstarted, None)) is None:
                return
            inputs = self._layout.part(request.inputs, start, start + self._starts.step)
            part = request.like(functools.partial(self._end, start), inputs)
            self._queued, self._in_flight[start] = start, part
        if request.is_over:
            self._withdraw()
        else:
            self._serve(part, functools.partial(self._start_next, start))

    def _withdraw(self) -> None:
        for start, part in self._in_flight.copy().items():
            self._in_flight.pop(start, None)
            part.withdraw()

    def _end(self, start: int, outcome: Outcome) -> None:
        self._in_flight.pop(start, None)
        if not isinstance(outcome, list):
            self._request.settle(outcome)
            return
        self._results[start] = outcome
        if len(self._results) < len(self._starts):
            self._start_next(start)
        elif (
            len(self._starts) > MOST_PARTS
            or is_large(self._results.values())
            or any_on_a_gpu(outcome)
        ):
            self._request.offload(self._rejoin)
        else:
            self._rejoin()

    def _rejoin(self) -> None:
        try:
            if not self._request.is_over:
                self._request.settle(rejoin([self._results[start] for start in self._starts]))
        except Exception as error:
            self._request.settle(error)
