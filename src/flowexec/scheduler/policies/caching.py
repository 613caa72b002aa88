"""`cache=`: the lookups of one op or node, and the calls in flight that they share.

A lookup has one key, or in a cache by row, a key for each row. It takes what is kept, joins the
calls that are computing other keys, and starts one call for the rest.
"""

from __future__ import annotations

import functools
import itertools
import threading
import time
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from flowexec.core.errors import OpError
from flowexec.core.ops.policies import Cache
from flowexec.core.system.forks import ForkAware
from flowexec.core.types.bulk import is_large
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import deep_copy, frozen, read_only
from flowexec.scheduler.policies.cache_entries import Entries, Key, contents_of
from flowexec.scheduler.policies.failures import is_outage, was_shed_too_soon
from flowexec.scheduler.policies.keys import content_key
from flowexec.scheduler.policies.request import Outcome, Request, Stage
from flowexec.scheduler.policies.rows import RowLayout, check_row_count, rejoin
from flowexec.scheduler.policies.sharing import (
    SharingKey,
    note_fallback,
    note_joined,
    scope_of,
    settle_all,
    shared_request,
    sharing_key_of,
    wanted_until,
)

# To look up more rows than this would hold an event loop for milliseconds.
_MANY_ROWS = 1000


class CacheSite(NamedTuple):
    """How one node finds its keys, and has a call made."""

    kernel_key: Hashable  # Nodes with the same one compute the same function.
    own_inputs: int  # A subgraph has captured the inputs after these.
    varying: Sequence[int]  # those of the captured that are not constants
    layout: RowLayout | None  # if the cache is by row
    inner: Stage
    uses_a_loop: bool


class _Lookup:
    """A request, from when its keys are known. The cache's lock guards it."""

    __slots__ = ("calls", "found", "inputs", "keys", "request", "site")

    def __init__(self, site: CacheSite, request: Request, keys: list[Key], inputs: list[Array]):
        self.site, self.request, self.keys, self.inputs = site, request, keys, inputs
        self.found: dict[Key, list[Array]] = {}
        self.calls: dict[_Call, list[Key]] = {}  # those that it waits for, and for which keys


class _Call:
    """A call under way for some keys. It is withdrawn when no one wants it any more."""

    request: Request

    def __init__(self, keys: list[Key], sharing_key: SharingKey, starter: _Lookup) -> None:
        self.keys, self.sharing_key, self.layout = keys, sharing_key, starter.site.layout
        self.starter = weakref.ref(starter.request)
        self.waiting: dict[Request, _Lookup] = {starter.request: starter}
        self.stale: set[Key] = set()  # the keys that have been invalidated since it began


class ResultCache(ForkAware):
    def __init__(self, cache: Cache) -> None:
        self._entries, self._finish_within = Entries(cache), cache.finish_within
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._calls: set[_Call] = set()
        self._joinable: dict[tuple[Key, SharingKey], _Call] = {}

    def serve(self, site: CacheSite, request: Request) -> None:
        try:
            rows = site.layout.extent(request.inputs).rows if site.layout else None
        except OpError as error:
            request.settle(error)
            return
        keyed = [*request.inputs[: site.own_inputs], *(request.inputs[i] for i in site.varying)]
        if is_large(keyed) or (rows or 0) > _MANY_ROWS:
            request.offload(functools.partial(self._look_up, site, request, rows))
        else:
            self._look_up(site, request, rows)

    def invalidate(self, contents: Collection[Hashable] | None) -> None:
        """Forget the results for some inputs, or for all, and those that are being computed."""
        with self._lock:
            self._entries.forget(contents)
            for call in self._calls:
                stale = [key for key in call.keys if contents is None or key[1] in contents]
                call.stale.update(stale)
                self._stop_joins(call, stale)

    # Asking

    def _look_up(self, site: CacheSite, request: Request, rows: int | None) -> None:
        if request.is_over:
            return
        contents = contents_of(request.inputs[: site.own_inputs], rows)
        captured = tuple([content_key(request.inputs[index]) for index in site.varying])
        if not contents or None in captured:
            _call_uncached(site, request)
            return
        function = (site.kernel_key, *site.varying, captured)
        lookup = _Lookup(site, request, [(function, own) for own in contents], request.inputs)
        with self._lock:
            is_found = not self._fill_from_cache(lookup)
        if is_found:
            _count_hits(request, len(lookup.found))
            _answer([lookup], is_on_arrival=True)
            return
        try:  # The call may outlive this caller, who may then reuse its feeds.
            lookup.inputs = [
                frozen(deep_copy(x)) if index < site.own_inputs or index in site.varying else x
                for index, x in enumerate(request.inputs)
            ]
        except Exception as error:
            request.settle(error)
            return
        if not request.is_abandoned():  # Or the keys and the copies may be of different contents.
            self._join_or_start(lookup, may_join=True)
            request.when_over(functools.partial(self._leave, lookup))

    def _fill_from_cache(self, lookup: _Lookup) -> dict[Key, int]:
        """Give a lookup what is kept. Return the keys that it still lacks, each with a row."""
        missing: dict[Key, int] = {}
        for row, key in enumerate(lookup.keys):
            if key not in lookup.found and key not in missing:
                if (outputs := self._entries.get(key)) is None:
                    missing[key] = row
                else:
                    lookup.found[key] = outputs
        return missing

    def _join_or_start(self, lookup: _Lookup, may_join: bool) -> None:
        """Have a lookup wait for all that it lacks, which a call that has just ended may have."""
        request, new = lookup.request, None
        sharing_key = sharing_key_of(request.scope, lookup.site.uses_a_loop)
        with self._lock:
            if request.is_over:
                return
            missing = self._fill_from_cache(lookup)
            for key in list(missing) if may_join else ():
                if call := self._joinable.get((key, sharing_key)):
                    lookup.calls.setdefault(call, []).append(key)
                    call.waiting[request] = lookup
            for key in itertools.chain(*lookup.calls.values()):
                missing.pop(key, None)
            joined = list(lookup.calls) if may_join else []
            if missing:
                new = self._new_call(lookup, missing, sharing_key)
                lookup.calls[new] = new.keys
            is_found = not lookup.calls
        if may_join:
            _count_hits(request, len(set(lookup.keys)) - len(missing))
        for call in joined:
            note_joined(call.request, request)
        if new is not None:
            if self._finish_within is not None and not request.scope.runtime.cancellation:
                scope_of(new.request).lingers_until = time.monotonic() + self._finish_within
                new.request.after(self._finish_within, functools.partial(self._expire, new))
            lookup.site.inner(new.request)
        elif is_found:
            _answer([lookup], is_on_arrival=True)

    def _new_call(self, lookup: _Lookup, missing: dict[Key, int], sharing_key: SharingKey) -> _Call:
        call, inputs, site = _Call(list(missing), sharing_key, lookup), lookup.inputs, lookup.site
        if site.layout is not None and len(missing) < len(lookup.keys):
            rows, own = list(missing.values()), inputs[: site.own_inputs]
            inputs = [*(read_only(x[rows]) if x.ndim else x for x in own), *inputs[len(own) :]]
        on_end = functools.partial(self._end, call)
        call.request = shared_request(lookup.request, sharing_key, call.waiting, inputs, on_end)
        call.request.span = lookup.request.span
        self._calls.add(call)
        self._joinable.update(((key, sharing_key), call) for key in missing)
        return call

    # Leaving

    def _leave(self, lookup: _Lookup) -> None:
        with self._lock:
            calls, lookup.calls = lookup.calls, {}
            for call in calls:
                call.waiting.pop(lookup.request, None)
                if call.starter() is lookup.request and not scope_of(call.request).lingers_until:
                    self._stop_joins(call, call.keys)  # It may be stuck, so newcomers start afresh.
        for call in calls:
            self._withdraw_if_unwanted(call)

    def _expire(self, call: _Call) -> None:
        with self._lock:
            scope_of(call.request).lingers_until = 0.0
            self._stop_joins(call, call.keys)
        self._withdraw_if_unwanted(call)

    def _withdraw_if_unwanted(self, call: _Call) -> None:
        with self._lock:
            if call.waiting or scope_of(call.request).lingers_until:
                return
            self._stop_joins(call, call.keys)
            self._calls.discard(call)
        call.request.withdraw()

    def _stop_joins(self, call: _Call, keys: Sequence[Key]) -> None:
        """Let no more lookups join the call for these keys."""
        for key in keys:
            if self._joinable.get((key, call.sharing_key)) is call:
                del self._joinable[key, call.sharing_key]

    # Ending

    def _end(self, call: _Call, outcome: Outcome) -> None:
        results: dict[Key, list[Array]] = {}
        try:
            if isinstance(outcome, list):
                results = _results_of(call, outcome)
        except Exception as error:
            outcome = error
        with self._lock:
            self._stop_joins(call, call.keys)
            self._calls.discard(call)
            if (scope := scope_of(call.request)).has_fallen_back:
                note_fallback(scope)  # Some of its callers may have joined since.
            else:
                for key in results:
                    if key not in call.stale:
                        self._entries.keep(key, results[key])
            lookups = list(call.waiting.values())
            call.waiting.clear()
            for lookup in lookups:
                # Its other rows may have been invalidated, and the lookup may have newer ones.
                wanted = lookup.calls.pop(call, ())
                lookup.found.update((key, results[key]) for key in wanted if results)
            complete = [x for x in lookups if not x.calls and all(k in x.found for k in x.keys)]
        if isinstance(outcome, list):
            _answer(complete, is_on_arrival=False)
            return
        at_fault = [lookup for lookup in lookups if _shares_the_failure(lookup, call, outcome)]
        settle_all((lookup.request, outcome) for lookup in at_fault)
        for lookup in set(lookups).difference(at_fault):
            self._join_or_start(lookup, may_join=False)


def _shares_the_failure(lookup: _Lookup, call: _Call, error: BaseException) -> bool:
    """A lookup must not fail for a row, or a deadline, that was only another one's."""
    has_joined = lookup.request is not call.starter()
    if has_joined and was_shed_too_soon(error, wanted_until(lookup.request)):
        return False
    return is_outage(error) or set(lookup.keys).issuperset(call.keys)


def _call_uncached(site: CacheSite, request: Request) -> None:
    """Make a call that belongs to no step, as a cached one does, but that is not kept or joined."""
    sharing_key = sharing_key_of(request.scope, site.uses_a_loop)
    call = shared_request(request, sharing_key, [request], request.inputs, request.settle)
    call.span = request.span
    request.when_over(call.withdraw)
    site.inner(call)


def _results_of(call: _Call, outputs: list[Array]) -> dict[Key, list[Array]]:
    """Return copies of a call's outputs by key, since its kernel or a batch may still hold them."""
    outputs = list(map(deep_copy, outputs))
    if call.layout is None:
        return {call.keys[0]: list(map(frozen, outputs))}
    for output, declared in zip(outputs, call.layout.outputs, strict=True):
        check_row_count(output, declared, len(call.keys))
    # A view would keep all the call's rows for as long as any is in use.
    return {key: [x[row : row + 1].copy() for x in outputs] for row, key in enumerate(call.keys)}


def _count_hits(request: Request, count: int) -> None:
    if count:
        request.scope.runtime.counters.add("cache_hits", count)
        if telemetry := request.scope.runtime.telemetry:
            telemetry.note("cache_hits", request.node, request.span, count)


def _answer(lookups: list[_Lookup], is_on_arrival: bool) -> None:
    """Give lookups that have found all their keys their outputs."""
    outcomes = []
    for lookup in lookups:
        objects = [x for outputs in lookup.found.values() for x in outputs if x.dtype.hasobject]
        if len(lookup.keys) > _MANY_ROWS or is_large(objects):
            lookup.request.offload(functools.partial(_answer_now, lookup))
        elif is_on_arrival:
            _answer_now(lookup)
        else:
            outcomes.append((lookup.request, _outputs_of(lookup)))
    settle_all(outcomes)


def _answer_now(lookup: _Lookup) -> None:
    if not lookup.request.is_over:
        lookup.request.settle(_outputs_of(lookup))


def _outputs_of(lookup: _Lookup) -> Outcome:
    """Return a caller's own view of each result, with its own copy of any objects."""
    try:
        parts = [lookup.found[key] for key in lookup.keys]
        outputs = parts[0] if lookup.site.layout is None else rejoin(parts)
        return [read_only(deep_copy(array)) for array in outputs]
    except Exception as error:
        return error
