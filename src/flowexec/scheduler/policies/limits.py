"""`limit=`: the slots of one `fx.Limit` in one session.

A blocking run must not wait for a call that it holds up itself: that of the kernel that it is
nested in, or one that needs the thread that it blocks. It borrows such a call's slot, and goes
ahead of such calls in the queue.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Iterator

from flowexec.core.forks import ForkAware
from flowexec.scheduler.loops import waiting_thread
from flowexec.scheduler.policies.attempt import Attempter
from flowexec.scheduler.policies.request import Request
from flowexec.scheduler.policies.sharing import enclosing_holders, lane_of
from flowexec.scheduler.step import Step


class Slots(ForkAware):
    """A slot that is given up goes straight to the request that has waited the longest."""

    def __init__(self, size: int) -> None:
        self._size = size
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._holders: dict[Request, Attempter] = {}
        self._waiting: OrderedDict[Request, Attempter] = OrderedDict()
        self._loans: dict[Request, Slots] = {}  # by the holder who lends

    def enter(self, attempter: Attempter, request: Request) -> None:
        with self._lock:
            loan = None
            if is_free := len(self._holders) < self._size:
                self._holders[request] = attempter
            elif lender := next(_held_up_by(request.step, self._holders), None):
                loan = self._loans.get(lender) or self._loans.setdefault(lender, Slots(1))
            else:
                goes_first = any(_held_up_by(request.step, self._waiting))
                self._waiting[request] = attempter
                self._waiting.move_to_end(request, last=not goes_first)
        if is_free:
            attempter(request, functools.partial(self._give_up, request))
        elif loan is not None:
            loan.enter(attempter, request)
        else:
            request.when_over(functools.partial(self._stop_waiting, request))

    def _stop_waiting(self, request: Request) -> None:
        with self._lock:
            self._waiting.pop(request, None)

    def _give_up(self, holder: Request) -> None:
        with self._lock:
            self._holders.pop(holder, None)
            self._loans.pop(holder, None)
            if not self._waiting or len(self._holders) >= self._size:
                return
            request, attempter = self._waiting.popitem(last=False)
            self._holders[request] = attempter
        attempter(request, functools.partial(self._give_up, request))


def _held_up_by(step: Step, others: dict[Request, Attempter]) -> Iterator[Request]:
    """Those among `others` that cannot end while `step` waits."""
    yield from (request for request in enclosing_holders(step) if request in others)
    blocker = step.origin
    thread = blocker.context.get(waiting_thread) if blocker.holds_a_loop else blocker.bell.thread
    if thread is None or blocker.is_over:
        return
    level = lane_of(blocker)[0]
    for request, attempter in others.items():
        other = request.step
        if other is blocker or other.is_over or attempter.uses_a_worker(other):
            continue
        if other.origin is other and (other.is_awaited or attempter.kernel.style == "inline"):
            if other.bell.thread == thread:  # It runs on its driver's thread.
                yield request
        elif level and lane_of(other)[0] < level:  # It runs on one of the session's loops.
            yield request
