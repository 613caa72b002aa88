"""Hand out the slots of one `fx.Limit` in one session, for `limit=`.

Policy. A released slot goes to the request that has waited the longest. That alone would deadlock
if a call with a slot could not finish until a waiting request did, as when a kernel makes a nested
run of the same op. So each waiting request records the resources that it *holds*: the kernel calls
that it is nested in, and the threads and loops that it blocks, itself or through the steps that
wait for it. If a call with a slot *needs* one of those resources, it *donates* its slot to that
request, whichever of the two came first. A call donates to one request at a time, and gets the slot
back when that request's call ends. A recipient may donate the slot in turn.

State. Any thread may enter or release, under the lock. Attempts are started outside the lock.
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
    """The slots of one limit, and the requests that wait for one."""

    def __init__(self, size: int) -> None:
        self._size = size
        # The watchdog sets this to the session's `late_nestings` at each check, under the lock.
        self._late_nestings = 0
        super().__init__()

    def _reset_threads(self) -> None:
        # The lock guards all of these fields but `_starting`.
        self._lock = threading.RLock()
        # These requests have a slot, whether their own or a donated one.
        self._holders: dict[Request, Attempter] = {}
        # This has the recipient of each donor's slot.
        self._recipients: dict[Request, Request] = {}
        self._waiting: OrderedDict[Request, Attempter] = OrderedDict()
        # These two map each resource to the waiting requests that hold it, and the reverse.
        self._holding: dict[Hashable, OrderedDict[Request, None]] = {}
        self._held: dict[Request, set[Hashable]] = {}
        # While a thread is starting an attempt, this has the grants that it must start next. Each
        # thread changes only its own entry.
        self._starting: dict[int, deque[tuple[Request, Attempter]]] = {}
        self._watch_for_deadlocks()

    def enter(self, attempter: Attempter, request: Request) -> None:
        """Make an attempt for the request if a slot is free, and otherwise queue it."""
        if request.scope.runtime.telemetry and request.prepare is None:
            request.prepare = functools.partial(_note_wait, time.monotonic())
        with self._lock:
            is_free = self._has_room()
            (self._holders if is_free else self._waiting)[request] = attempter
        if is_free:
            attempter(request, functools.partial(self._release, request))
        else:
            request.when_over(functools.partial(self._stop_waiting, request))
            self._note_held(request, request.scope)
            try:
                request.scope.runtime.watch_for_stalls(self._check)
            except OpError as error:
                request.settle(error)

    def _has_room(self) -> bool:
        return len(self._holders) - len(self._recipients) < self._size

    def _check(self) -> bool:
        """Update what the waiting requests hold, and look for a deadlock.

        Return whether any request was waiting. The watchdog calls this.
        """
        with self._lock:
            if (first := next(iter(self._waiting), None)) is None:
                return False
            runtime = first.scope.runtime
            late_nestings, self._late_nestings = self._late_nestings, runtime.late_nestings
            to_recheck = list(self._waiting) if late_nestings != self._late_nestings else []
        for request in to_recheck:
            self._note_held(request, request.scope)
        for request in list(self._held):
            # The request blocks a session loop, which any step of a lower level may come to wait
            # for.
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
            holds = {request: resources.copy() for request, resources in self._held.items()}
        return LimitState(needs, holds, lambda x: f"node {x.node.name!r}", "limit")

    def _note_held(self, request: Request, scope: Scope) -> None:
        """Record what `request` holds because `scope` waits for it, and make any donations due."""
        if not (held := set(self._held_by(request, scope, frozenset()))):
            return
        with self._lock:
            if request not in self._waiting:
                return
            self._held.setdefault(request, set()).update(held)
            for resource in held:
                self._holding.setdefault(resource, OrderedDict())[request] = None
            granted = self._donate(self._holders)
        self._start(granted)

    def _held_by(
        self, request: Request, scope: Scope, blocked: frozenset[int]
    ) -> Iterator[Hashable]:
        """Yield the resources that are held while `scope` waits for `request`.

        `blocked` has the threads of the runs that are nested in `scope`. On the way, this
        subscribes to new callers of shared scopes, and exempts the enclosing workers from their
        pool's limit.
        """
        if isinstance(scope, SharedScope) and request not in scope.on_join:
            scope.on_join[request] = functools.partial(self._note_held, request)
            request.when_over(functools.partial(scope.on_join.pop, request, None))
        if isinstance(scope, Attempt):  # The request is nested in the attempt's kernel or subgraph.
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
        yield from (("permit of", x) for x in call.scope.steps_served())
        outer = call.scope
        if (job := call.job or outer.job) is not None:
            # A call that has a slot may be queued for this worker.
            outer.runtime.workers.exempt(job)
        yield from self._held_by(request, outer, blocked)

    def _stop_waiting(self, request: Request) -> None:
        with self._lock:
            self._waiting.pop(request, None)
            for resource in self._held.pop(request, ()):
                del self._holding[resource][request]
                if not self._holding[resource]:
                    del self._holding[resource]

    def _release(self, holder: Request) -> None:
        """Pass an ended call's slot to its recipient, its donor or the oldest waiter."""
        granted: _Granted = []
        with self._lock:
            self._holders.pop(holder, None)
            successor = self._recipients.pop(holder, None)
            donor = next(
                (x for x, recipient in self._recipients.items() if recipient is holder), None
            )
            if donor and successor:
                self._recipients[donor] = successor
            elif donor:
                del self._recipients[donor]
                granted = self._donate([donor])
            elif self._waiting and self._has_room():
                first = next(iter(self._waiting))
                granted = [self._grant(first), *self._donate([first])]
        self._start(granted)

    def _donate(self, holders: Iterable[Request]) -> _Granted:
        """Have each holder donate its slot to a waiter that blocks it, and return those grants."""
        granted: _Granted = []
        donors = list(holders) if self._holding else []
        for donor in donors:
            if donor in self._recipients:
                continue
            needs = _needs(donor, self._holders[donor])
            if recipient := next((x for need in needs for x in self._holding.get(need, ())), None):
                self._recipients[donor] = recipient
                granted.append(self._grant(recipient))
                donors.append(recipient)
        return granted

    def _grant(self, request: Request) -> tuple[Request, Attempter]:
        attempter = self._holders[request] = self._waiting[request]
        self._stop_waiting(request)
        return request, attempter

    def _start(self, granted: _Granted) -> None:
        """Start the attempts of requests that have been granted a slot.

        An overdue request releases its slot at once, which grants it again, so this loops instead
        of recursing.
        """
        if (pending := self._starting.get(thread := threading.get_ident())) is not None:
            pending.extend(granted)
        elif granted:
            pending = self._starting[thread] = deque(granted)
            try:
                while pending:
                    request, attempter = pending.popleft()
                    attempter(request, functools.partial(self._release, request))
            finally:
                del self._starting[thread]


def _note_wait(since: float, request: Request, proceed: Callable[[], object]) -> None:
    """Report a request's wait for a slot. A batch's wait is reported by the batcher instead."""
    if telemetry := request.scope.runtime.telemetry:
        telemetry.note_wait("limit", request.node, request.span, time.monotonic() - since)
    proceed()


def _needs(request: Request, attempter: Attempter) -> list[Hashable]:
    """Return the resources that a request's call needs in order to finish."""
    scope, style = request.scope, attempter.kernel.style
    if attempter.uses_a_worker(scope) or (scope.is_over and style != "coroutine"):
        return [request]
    waker = scope.waker
    if scope.has_caller and (waker.loop is not None or style == "inline"):
        # The second resource stands for the step's driver.
        return [request, waker.thread if waker.is_awaited else scope]
    if waker.loop is not None and waker.loop not in scope.runtime.loops.by_loop:
        return [request, waker.thread]
    return [request, ("loop", scope.level)]
