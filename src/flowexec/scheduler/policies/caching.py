"""Look results up for `cache=`, and let lookups share the calls that are in flight.

Policy. A lookup has one key, or in a cache by row, a key for each row. It takes the results that
are stored, joins the calls that are already computing other keys, and starts one call for the rest.
A call is withdrawn when no lookup waits for it, unless `finish_within` lets it linger.

State. Any thread may call a cache. Its lock guards the entries, the lookups and the calls in
flight. The next stage is called without it.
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

# Looking up more rows than this would block an event loop for milliseconds.
_MANY_ROWS = 1000


class CacheSite(NamedTuple):
    """The settings with which one node makes its keys and its calls."""

    kernel_key: Hashable  # Nodes with an equal key compute the same function.
    own_inputs: int  # Any inputs after this many were captured by a subgraph.
    varying: Sequence[int]  # These are the indexes of the captured inputs that are not constants.
    layout: RowLayout | None  # This is None unless the cache is by row.
    inner: Stage
    uses_a_loop: bool


class _Lookup:
    """A request whose keys are known. The cache's lock guards its results and calls."""

    __slots__ = ("calls", "found", "inputs", "keys", "request", "site")

    def __init__(self, site: CacheSite, request: Request, keys: list[Key], inputs: list[Array]):
        self.site, self.request, self.keys, self.inputs = site, request, keys, inputs
        self.found: dict[Key, list[Array]] = {}
        # These are the calls that it waits for, each with the keys that it wants from that call.
        self.calls: dict[_Call, list[Key]] = {}


class _Call:
    """A call in flight for some keys, and the lookups that wait for it."""

    request: Request

    def __init__(self, keys: list[Key], sharing_key: SharingKey, starter: _Lookup) -> None:
        self.keys, self.sharing_key, self.layout = keys, sharing_key, starter.site.layout
        self.starter = weakref.ref(starter.request)
        self.waiting: dict[Request, _Lookup] = {starter.request: starter}
        self.stale: set[Key] = set()  # These keys have been invalidated since the call began.


class ResultCache(ForkAware):
    """The caching stage of one op or node."""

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
        """Forget the results for some inputs, or for all, including those still being computed."""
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
        # If the caller has left, the keys and the copies may be of different contents.
        if not request.is_abandoned():
            self._join_or_start(lookup, may_join=True)
            request.when_over(functools.partial(self._leave, lookup))

    def _fill_from_cache(self, lookup: _Lookup) -> dict[Key, int]:
        """Give a lookup the stored results, and return each key that it lacks with its row."""
        missing: dict[Key, int] = {}
        for row, key in enumerate(lookup.keys):
            if key not in lookup.found and key not in missing:
                if (outputs := self._entries.get(key)) is None:
                    missing[key] = row
                else:
                    lookup.found[key] = outputs
        return missing

    def _join_or_start(self, lookup: _Lookup, may_join: bool) -> None:
        """Join or start calls for the keys that a lookup lacks.

        The store is read again first, since a call may have ended meanwhile.
        """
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
                    # The call may be stuck, so later lookups start a new one.
                    self._stop_joins(call, call.keys)
        for call in calls:
            self._withdraw_if_unwanted(call)

    def _expire(self, call: _Call) -> None:
        """End the time for which a call may linger without callers."""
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
        """Store a call's results, and answer its lookups or have them try again."""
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
                # Callers that have joined since the fallback must be marked too.
                note_fallback(scope)
            else:
                for key in results:
                    if key not in call.stale:
                        self._entries.keep(key, results[key])
            lookups = list(call.waiting.values())
            call.waiting.clear()
            for lookup in lookups:
                # The lookup takes only the keys that it asked this call for. The call's other rows
                # may have been invalidated, and the lookup may have newer ones.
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
    """Return whether a lookup should fail with a call that it waited for.

    It must not fail because of a row, or a deadline, that was only another lookup's.
    """
    has_joined = lookup.request is not call.starter()
    if has_joined and was_shed_too_soon(error, wanted_until(lookup.request)):
        return False
    return is_outage(error) or set(lookup.keys).issuperset(call.keys)


def _call_uncached(site: CacheSite, request: Request) -> None:
    """Make a call that belongs to no step, as a cached call does, but is never stored or joined."""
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
    """Settle the lookups that have found all their keys, on a helper if they are large."""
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
