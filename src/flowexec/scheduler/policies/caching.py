"""`cache=`: the results of one op in one session, and its calls in flight."""

from __future__ import annotations

import copy
import functools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from flowexec.core.arrays import constant_array, read_only
from flowexec.core.dtypes import Array
from flowexec.core.forks import ForkAware
from flowexec.core.policies import Cache
from flowexec.scheduler.policies.keys import content_key
from flowexec.scheduler.policies.request import Outcome, Request, Stage
from flowexec.scheduler.policies.sharing import (
    Lane,
    lane_of,
    note_joined,
    settle_all,
    shared_request,
)


class _Entry(NamedTuple):
    outputs: list[Array]
    expires: float


class _Flight:
    """A call under way. It is withdrawn when the last of those who wait for it has left."""

    call: Request

    def __init__(self, key: Hashable | None, lane: Lane) -> None:
        self.key = key  # None if the result cannot be kept
        self.place = self if key is None else (key, lane)
        self.waiting: dict[Request, None] = {}


class ResultCache(ForkAware):
    def __init__(self, cache: Cache) -> None:
        self._size, self._ttl = cache.size, math.inf if cache.ttl is None else float(cache.ttl)
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # the last used comes last
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._flights: dict[Hashable, _Flight] = {}

    def serve(self, kernel_key: Hashable, inner: Stage, request: Request) -> None:
        """Nodes with one `kernel_key` compute the same function."""
        contents = tuple(map(content_key, request.inputs))
        key = None if None in contents else (kernel_key, contents)
        with self._lock:
            outputs = self._recall(key)
            if outputs is None:
                flight, is_new = self._board(request, _Flight(key, lane_of(request.step)))
        if outputs is not None:
            request.step.runtime.counters.add("cache_hits")
            request.settle(list(map(read_only, outputs)))
            return
        request.when_over(functools.partial(self._leave, flight, request))
        if not is_new:
            request.step.runtime.counters.add("cache_hits")
            note_joined(flight.call, request)
            return
        try:
            if key is not None:  # The call may outlive this caller, who may then reuse its feeds.
                flight.call.inputs = [read_only(copy.deepcopy(array)) for array in request.inputs]
        except Exception as error:
            flight.call.settle(error)
        else:
            inner(flight.call)

    def _recall(self, key: Hashable) -> list[Array] | None:
        if (entry := self._entries.get(key)) is None:
            return None
        if time.monotonic() >= entry.expires:
            del self._entries[key]
            return None
        self._entries.move_to_end(key)
        return entry.outputs

    def _board(self, request: Request, new: _Flight) -> tuple[_Flight, bool]:
        flight = self._flights.setdefault(new.place, new)
        flight.waiting[request] = None
        if flight is new:
            on_end = functools.partial(self._land, flight)
            flight.call = shared_request(request, flight.waiting, request.inputs, on_end)
        return flight, flight is new

    def _leave(self, flight: _Flight, request: Request) -> None:
        with self._lock:
            flight.waiting.pop(request, None)
            if flight.waiting or self._flights.get(flight.place) is not flight:
                return
            del self._flights[flight.place]
        flight.call.withdraw()

    def _land(self, flight: _Flight, outcome: Outcome) -> None:
        try:
            if isinstance(outcome, list):  # They may be views of a batch, or of a reused buffer.
                outcome = list(map(constant_array, outcome))
        except Exception as error:
            outcome = error
        with self._lock:
            if self._flights.get(flight.place) is flight:
                del self._flights[flight.place]
            if isinstance(outcome, list) and flight.key is not None:
                self._entries[flight.key] = _Entry(outcome, time.monotonic() + self._ttl)
                self._entries.move_to_end(flight.key)
                if len(self._entries) > self._size:
                    self._entries.popitem(last=False)
            waiting = list(flight.waiting)
        settle_all(
            (request, list(map(read_only, outcome)) if isinstance(outcome, list) else outcome)
            for request in waiting
        )
