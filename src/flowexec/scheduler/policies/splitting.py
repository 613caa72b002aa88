"""A request with more rows than a batch holds, served in parts."""

from __future__ import annotations

import functools

from flowexec.core.bulk import is_large
from flowexec.core.dtypes import Array
from flowexec.scheduler.policies.request import Outcome, Request, Stage
from flowexec.scheduler.policies.rows import RowLayout, rejoin

# To start them all at once would hold an event loop, and waste the rest after a timeout.
_PARTS_IN_FLIGHT = 64


class SplitRequest:
    """Each part that ends starts the next. Parts end on any thread, so each change is atomic."""

    def __init__(
        self, request: Request, layout: RowLayout, rows: int, part_rows: int, serve: Stage
    ) -> None:
        self._request, self._layout, self._serve = request, layout, serve
        self._starts = range(0, rows, part_rows)
        self._unstarted = iter(self._starts)
        # Both are by the part's first row.
        self._in_flight: dict[int, Request] = {}
        self._results: dict[int, list[Array]] = {}

    def start(self, keeps_order: bool) -> None:
        self._request.when_over(self._withdraw)
        for _ in self._starts[: 1 if keeps_order else _PARTS_IN_FLIGHT]:
            self._start_next()

    def _start_next(self) -> None:
        request = self._request
        if request.is_abandoned() or (start := next(self._unstarted, None)) is None:
            return
        inputs = self._layout.part(request.inputs, start, start + self._starts.step)
        part = self._in_flight[start] = request.like(functools.partial(self._end, start), inputs)
        if request.is_over:
            self._withdraw()
        else:
            self._serve(part)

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
            self._start_next()
        elif len(self._starts) > _PARTS_IN_FLIGHT or is_large(self._results.values()):
            self._request.offload(self._rejoin)
        else:
            self._rejoin()

    def _rejoin(self) -> None:
        try:
            if not self._request.is_over:
                self._request.settle(rejoin([self._results[start] for start in self._starts]))
        except Exception as error:
            self._request.settle(error)
