"""`limit=`: the slots of one `fx.Limit` in one session."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator

from flowexec.core.forks import ForkAware
from flowexec.scheduler.policies.attempt import Attempt
from flowexec.scheduler.policies.request import Request

# Starts an attempt for the request, which calls the function once its kernel has really ended.
Begin = Callable[[Request, Callable[[], None]], None]


class Slots(ForkAware):
    """A slot that is given up goes straight to the request that has waited the longest."""

    def __init__(self, size: int) -> None:
        self._size = size
        super().__init__()

    def reset_threads(self) -> None:
        self._lock = threading.RLock()
        # Each holder, with the slot that it lends to its nested runs, once one has asked.
        self._holders: dict[Request, Slots | None] = {}
        self._waiting: OrderedDict[Request, Begin] = OrderedDict()

    def enter(self, begin: Begin, request: Request) -> None:
        """A run inside a kernel uses that kernel's slot, or each would wait for the other."""
        slots = self
        for enclosing in reversed(list(_enclosing_requests(request))):
            slots = slots._lent_by(enclosing)
        slots._take(request, begin)

    def _lent_by(self, request: Request) -> Slots:
        with self._lock:
            if request not in self._holders:
                return self
            loan = self._holders[request] = self._holders[request] or Slots(1)
            return loan

    def _take(self, request: Request, begin: Begin) -> None:
        with self._lock:
            if is_free := len(self._holders) < self._size:
                self._holders[request] = None
            else:
                self._waiting[request] = begin
        if is_free:
            begin(request, functools.partial(self._give_up, request))
        else:
            request.when_over(functools.partial(self._stop_waiting, request))

    def _stop_waiting(self, request: Request) -> None:
        with self._lock:
            self._waiting.pop(request, None)

    def _give_up(self, holder: Request) -> None:
        with self._lock:
            self._holders.pop(holder, None)
            if not self._waiting or len(self._holders) >= self._size:
                return
            request, begin = self._waiting.popitem(last=False)
            self._holders[request] = None
        begin(request, functools.partial(self._give_up, request))


def _enclosing_requests(request: Request) -> Iterator[Request]:
    """Those of the kernels in which this one's step was started, from the inside out."""
    call = request.step.enclosing_call
    while call is not None:
        if isinstance(call.step, Attempt):
            yield call.step.request
        call = call.step.enclosing_call
