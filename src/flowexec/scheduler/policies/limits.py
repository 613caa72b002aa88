"""`limit=`: the slots of one `fx.Limit` in one session.

A run must not wait for a call that it holds up itself. So a request that has to wait says what it
*holds*: the kernels that it is nested in, and the threads and loops that it blocks, itself or
through the steps that wait for it. A call that has a slot and *needs* one of those lends it the
slot, whichever of the two came first. A call lends to one request at a time, which may lend on.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator

from flowexec.core.errors import OpError
from flowexec.core.system.forks import ForkAware
from flowexec.scheduler.deadlocks import Limit, LimitState
from flowexec.scheduler.loops import blocked_threads, waiting_thread
from flowexec.scheduler.policies.attempt import Attempt, Attempter
from flowexec.scheduler.policies.request import Request
from flowexec.scheduler.policies.sharing import SharedScope
from flowexec.scheduler.scope import Scope

_Granted = list[tuple[Request, Attempter]]


class Slots(ForkAware, Limit):
    """A slot that is given up goes straight to the request that has waited the longest."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._adoptions = 0
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._holders: dict[Request, Attempter] = {}  # borrowers too
        self._borrowers: dict[Request, Request] = {}  # by lender
        self._waiting: OrderedDict[Request, Attempter] = OrderedDict()
        # Those that wait, by each thing that they hold; and the other way round.
        self._holding: dict[Hashable, OrderedDict[Request, None]] = {}
        self._held: dict[Request, set[Hashable]] = {}
        # By thread: the grants that it has yet to start, while it is starting one.
        self._starting: dict[int, deque[tuple[Request, Attempter]]] = {}
        self._watch_for_deadlocks()

    def enter(self, attempter: Attempter, request: Request) -> None:
        if request.scope.runtime.telemetry and request.prepare is None:
            request.prepare = functools.partial(_note_wait, time.monotonic())
        with self._lock:
            is_free = self._has_room()
            (self._holders if is_free else self._waiting)[request] = attempter
        if is_free:
            attempter(request, functools.partial(self._give_up, request))
        else:
            request.when_over(functools.partial(self._stop_waiting, request))
            self._note_held(request, request.scope)
            try:
                request.scope.runtime.watch_for_stalls(self._check)
            except OpError as error:
                request.settle(error)

    def _has_room(self) -> bool:
        return len(self._holders) - len(self._borrowers) < self._size

    def _check(self) -> bool:
        """Look for what the waiting requests have come to hold, and then for a deadlock."""
        with self._lock:
            if (first := next(iter(self._waiting), None)) is None:
                return False
            runtime = first.scope.runtime
            adoptions, self._adoptions = self._adoptions, runtime.adoptions
            adopted = list(self._waiting) if adoptions != self._adoptions else []
        for request in adopted:
            self._note_held(request, request.scope)
        for request in list(self._held):
            # It blocks a session's loop, which any step of a lower level may come to wait for.
            for step in runtime.unfinished_steps() if request.scope.level else ():
                if step.level < request.scope.level:
                    self._note_held(request, step)
        if deadlock := self._find_deadlock():
            victim, error = deadlock
            with self._lock:
                is_waiting = victim in self._waiting
                self._stop_waiting(victim)
            if is_waiting:
                victim.settle(error)
        return True

    def _state(self) -> LimitState | None:
        if not self._held:
            return None
        with self._lock:
            needs = {request: _needs(request, x) for request, x in self._holders.items()}
            holds = {request: things.copy() for request, things in self._held.items()}
        return LimitState(needs, holds, lambda x: f"node {x.node.name!r}", "limit")

    def _note_held(self, request: Request, scope: Scope) -> None:
        """`scope` waits for `request`."""
        if not (held := set(self._held_by(request, scope, frozenset()))):
            return
        with self._lock:
            if request not in self._waiting:
                return
            self._held.setdefault(request, set()).update(held)
            for thing in held:
                self._holding.setdefault(thing, OrderedDict())[request] = None
            granted = self._lend(self._holders)
        self._start(granted)

    def _held_by(
        self, request: Request, scope: Scope, blocked: frozenset[int]
    ) -> Iterator[Hashable]:
        """`blocked` are the threads of the runs that are nested in `scope`."""
        if isinstance(scope, SharedScope) and request not in scope.on_join:
            scope.on_join[request] = functools.partial(self._note_held, request)
            request.when_over(functools.partial(scope.on_join.pop, request, None))
        if isinstance(scope, Attempt):  # The request is nested in its kernel, or in its subgraph.
            yield scope.request
        if not scope.has_caller:
            for client in scope.clients():
                yield from self._held_by(request, client, blocked)
            return
        waker, context = scope.waker, scope.context
        if not scope.is_over:
            yield from (threads := context.get(blocked_threads, frozenset()))
            blocked |= threads
        if waker.thread in blocked:
            yield scope
        thread = context.get(waiting_thread) if waker.is_awaited else waker.thread
        if thread is not None and not scope.is_over:
            yield thread
            blocked |= {thread}
        yield from (("loop", level) for level in range(scope.level))
        if (call := scope.enclosing_call) is None:
            return
        yield from (("place of", x) for x in call.scope.steps_served())
        outer = call.scope
        if (job := call.job or outer.job) is not None:
            outer.runtime.workers.exempt(job)  # A call with a slot may be in line for this worker.
        yield from self._held_by(request, outer, blocked)

    def _stop_waiting(self, request: Request) -> None:
        with self._lock:
            self._waiting.pop(request, None)
            for thing in self._held.pop(request, ()):
                del self._holding[thing][request]
                if not self._holding[thing]:
                    del self._holding[thing]

    def _give_up(self, holder: Request) -> None:
        granted: _Granted = []
        with self._lock:
            self._holders.pop(holder, None)
            heir = self._borrowers.pop(holder, None)
            lender = next(
                (x for x, borrower in self._borrowers.items() if borrower is holder), None
            )
            if lender and heir:
                self._borrowers[lender] = heir
            elif lender:
                del self._borrowers[lender]
                granted = self._lend([lender])
            elif self._waiting and self._has_room():
                first = next(iter(self._waiting))
                granted = [self._grant(first), *self._lend([first])]
        self._start(granted)

    def _lend(self, holders: Iterable[Request]) -> _Granted:
        granted: _Granted = []
        lenders = list(holders) if self._holding else []
        for lender in lenders:
            if lender in self._borrowers:
                continue
            needs = _needs(lender, self._holders[lender])
            if borrower := next((x for need in needs for x in self._holding.get(need, ())), None):
                self._borrowers[lender] = borrower
                granted.append(self._grant(borrower))
                lenders.append(borrower)
        return granted

    def _grant(self, request: Request) -> tuple[Request, Attempter]:
        attempter = self._holders[request] = self._waiting[request]
        self._stop_waiting(request)
        return request, attempter

    def _start(self, granted: _Granted) -> None:
        """An overdue request gives its slot straight up, so this must loop and not recurse."""
        if (pending := self._starting.get(thread := threading.get_ident())) is not None:
            pending.extend(granted)
        elif granted:
            pending = self._starting[thread] = deque(granted)
            try:
                while pending:
                    request, attempter = pending.popleft()
                    attempter(request, functools.partial(self._give_up, request))
            finally:
                del self._starting[thread]


def _note_wait(since: float, request: Request, proceed: Callable[[], object]) -> None:
    """Report the wait for a slot. That of a batch is part of its requests' wait to be joined."""
    if telemetry := request.scope.runtime.telemetry:
        telemetry.note_wait("limit", request.node, time.monotonic() - since)
    proceed()


def _needs(request: Request, attempter: Attempter) -> list[Hashable]:
    """What must not be held, if its call is to end."""
    scope, style = request.scope, attempter.kernel.style
    if attempter.uses_a_worker(scope) or (scope.is_over and style != "coroutine"):
        return [request]
    waker = scope.waker
    if scope.has_caller and (waker.loop is not None or style == "inline"):
        return [request, waker.thread if waker.is_awaited else scope]  # That is, its driver.
    if waker.loop is not None and waker.loop not in scope.runtime.loops.by_loop:
        return [request, waker.thread]
    return [request, ("loop", scope.level)]
