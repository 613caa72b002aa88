"""`limit=`: the slots of one `fx.Limit` in one session.

A run must not wait for a call that it holds up itself. So a request that has to wait says what it
*holds*: the kernels that it is nested in, and the threads and loops that it blocks, itself or
through the steps that wait for it. A call that has a slot and *needs* one of those lends it the
slot, whichever of the two came first. A call lends to one request at a time, which may lend on.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator

from flowexec.core.forks import ForkAware
from flowexec.scheduler.loops import waiting_thread
from flowexec.scheduler.policies.attempt import Attempt, Attempter
from flowexec.scheduler.policies.request import Request
from flowexec.scheduler.policies.sharing import SharedStep
from flowexec.scheduler.step import Step

_Granted = list[tuple[Request, Attempter]]

_LOOK_SECONDS = 0.05


class Slots(ForkAware):
    """A slot that is given up goes straight to the request that has waited the longest."""

    def __init__(self, size: int) -> None:
        self._size = size
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._holders: dict[Request, Attempter] = {}  # borrowers too
        self._borrowers: dict[Request, Request] = {}  # by lender
        self._waiting: OrderedDict[Request, Attempter] = OrderedDict()
        # Those that wait, by each thing that they hold; and the other way round.
        self._holding: dict[Hashable, OrderedDict[Request, None]] = {}
        self._held: dict[Request, set[Hashable]] = {}

    def enter(self, attempter: Attempter, request: Request) -> None:
        with self._lock:
            is_free = self._has_room()
            (self._holders if is_free else self._waiting)[request] = attempter
        if is_free:
            attempter(request, functools.partial(self._give_up, request))
        else:
            request.when_over(functools.partial(self._stop_waiting, request))
            self._note_held(request, request.step)
            if request.step.level:
                request.after(_LOOK_SECONDS, functools.partial(self._look_below, request))

    def _has_room(self) -> bool:
        return len(self._holders) - len(self._borrowers) < self._size

    def _look_below(self, request: Request) -> None:
        """It blocks a session's loop, which any step of a lower level may come to wait for."""
        if request in self._waiting:
            for step in request.step.runtime.unfinished_steps():
                if step.level < request.step.level:
                    self._note_held(request, step)
            request.after(_LOOK_SECONDS, functools.partial(self._look_below, request))

    def _note_held(self, request: Request, step: Step) -> None:
        """`step` waits for `request`."""
        if not (held := set(self._held_by(request, step, frozenset()))):
            return
        with self._lock:
            if request not in self._waiting:
                return
            self._held.setdefault(request, set()).update(held)
            for thing in held:
                self._holding.setdefault(thing, OrderedDict())[request] = None
            granted = self._lend(self._holders)
        self._start(granted)

    def _held_by(self, request: Request, step: Step, blocked: frozenset[int]) -> Iterator[Hashable]:
        """`blocked` are the threads of the runs that are nested in `step`."""
        if isinstance(step, SharedStep):
            step.on_join[request] = functools.partial(self._note_held, request)
            request.when_over(functools.partial(step.on_join.pop, request, None))
            for caller in list(step.callers):
                yield from self._held_by(request, caller.step, blocked)
            return
        if step.bell.thread in blocked:
            yield step
        thread = step.context.get(waiting_thread) if step.holds_a_loop else step.bell.thread
        if thread is not None and not step.is_over:
            yield thread
            blocked |= {thread}
        yield from (("loop", level) for level in range(step.level))
        if (call := step.enclosing_call) is None:
            return
        if isinstance(outer := call.step, Attempt):
            yield outer.request
            job, outer = outer.job, outer.request.step
        else:
            job = outer.running.get(call)
        if job is not None:  # A call with a slot may be in line for this worker.
            outer.runtime.workers.exempt(job)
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
        for request, attempter in granted:
            attempter(request, functools.partial(self._give_up, request))


def _needs(request: Request, attempter: Attempter) -> list[Hashable]:
    """What must not be held, if its call is to end."""
    step, style = request.step, attempter.kernel.style
    if attempter.uses_a_worker(step) or (step.is_over and style != "coroutine"):
        return [request]
    if not isinstance(step, SharedStep) and (step.is_awaited or style == "inline"):
        return [request, step.bell.thread if step.holds_a_loop else step]  # That is, its driver.
    return [request, ("loop", step.level)]
