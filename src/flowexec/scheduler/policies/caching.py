"""`cache=`: the results of one op in one session, and its calls in flight."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from flowexec.core.bulk import is_large
from flowexec.core.dtypes import Array
from flowexec.core.forks import ForkAware
from flowexec.core.ownership import deep_copy, frozen, read_only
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


class _SharedCall:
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
        self._calls: dict[Hashable, _SharedCall] = {}

    def serve(self, kernel_key: Hashable, inner: Stage, request: Request) -> None:
        """Nodes with one `kernel_key` compute the same function."""
        if is_large(request.inputs):
            request.offload(functools.partial(self._look_up, kernel_key, inner, request))
        else:
            self._look_up(kernel_key, inner, request)

    def _look_up(self, kernel_key: Hashable, inner: Stage, request: Request) -> None:
        if request.is_over:
            return
        contents = tuple(map(content_key, request.inputs))
        key = None if None in contents else (kernel_key, contents)
        with self._lock:
            outputs = self._recall(key)
        if outputs is None:
            self._miss(key, inner, request)
        else:
            _hit(request, outputs)

    def _miss(self, key: Hashable | None, inner: Stage, request: Request) -> None:
        inputs = request.inputs
        try:
            if key is not None:  # The call may outlive this caller, who may then reuse its feeds.
                inputs = [frozen(deep_copy(array)) for array in inputs]
        except Exception as error:
            request.settle(error)
            return
        if request.is_abandoned():  # The key and the copies may be of different contents.
            return
        with self._lock:
            if (outputs := self._recall(key)) is None:  # A call may have ended during the copy.
                new = _SharedCall(key, lane_of(request.scope))
                shared = self._join(request, inputs, new)
        if outputs is not None:
            _hit(request, outputs)
            return
        request.when_over(functools.partial(self._leave, shared, request))
        if shared is new:
            inner(shared.call)
        else:
            request.scope.runtime.counters.add("cache_hits")
            note_joined(shared.call, request)

    def _recall(self, key: Hashable) -> list[Array] | None:
        if (entry := self._entries.get(key)) is None:
            return None
        if time.monotonic() >= entry.expires:
            del self._entries[key]
            return None
        self._entries.move_to_end(key)
        return entry.outputs

    def _join(self, request: Request, inputs: list[Array], new: _SharedCall) -> _SharedCall:
        shared = self._calls.setdefault(new.place, new)
        shared.waiting[request] = None
        if shared is new:
            on_end = functools.partial(self._end, shared)
            shared.call = shared_request(request, shared.waiting, inputs, on_end)
        return shared

    def _leave(self, shared: _SharedCall, request: Request) -> None:
        with self._lock:
            shared.waiting.pop(request, None)
            if shared.waiting or self._calls.get(shared.place) is not shared:
                return
            del self._calls[shared.place]
        shared.call.withdraw()

    def _end(self, shared: _SharedCall, outcome: Outcome) -> None:
        is_kept = shared.key is not None
        try:
            if isinstance(outcome, list) and is_kept:  # The kernel or a batch may still hold them.
                outcome = [frozen(deep_copy(array)) for array in outcome]
        except Exception as error:
            outcome = error
        with self._lock:
            if self._calls.get(shared.place) is shared:
                del self._calls[shared.place]
            if isinstance(outcome, list) and is_kept:
                self._entries[shared.key] = _Entry(outcome, time.monotonic() + self._ttl)
                self._entries.move_to_end(shared.key)
                if len(self._entries) > self._size:
                    self._entries.popitem(last=False)
            waiting = list(shared.waiting)
        if not (isinstance(outcome, list) and is_kept):
            settle_all((request, outcome) for request in waiting)
        elif _is_slow_to_copy(outcome):
            for request in waiting:
                _hand_out_on_a_helper(request, outcome)
        else:
            settle_all((request, _handed_out(outcome)) for request in waiting)


def _hit(request: Request, outputs: list[Array]) -> None:
    request.scope.runtime.counters.add("cache_hits")
    if _is_slow_to_copy(outputs):
        _hand_out_on_a_helper(request, outputs)
    else:
        request.settle(_handed_out(outputs))


def _is_slow_to_copy(outputs: list[Array]) -> bool:
    return is_large([array for array in outputs if array.dtype.hasobject])


def _hand_out_on_a_helper(request: Request, outputs: list[Array]) -> None:
    def hand_out() -> None:
        if not request.is_over:
            request.settle(_handed_out(outputs))

    request.offload(hand_out)


def _handed_out(outputs: list[Array]) -> list[Array]:
    """Return a caller's own view of each result, with its own copy of any objects."""
    return [read_only(deep_copy(array)) for array in outputs]
