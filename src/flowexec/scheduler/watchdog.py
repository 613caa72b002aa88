"""A thread that runs checks at intervals, for as long as something in a session has to wait."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections.abc import Callable

from flowexec.core.system.forks import ForkAware
from flowexec.core.system.threads import Inbox, Thread, new_inbox, start_thread

TICK_SECONDS = 0.05

# It returns whether it must be called again.
Check = Callable[[], bool]


class Watchdog(ForkAware):
    """It is no task or timer, since any event loop may be the very thing that is stuck."""

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._checks: dict[Check, None] = {}
        self._wakeups: Inbox[None] | None = None  # while the thread runs
        self._thread: Thread | None = None

    def watch(self, prepare: Callable[[], None], check: Check) -> None:
        """Have `check` called from the next tick on. Raises if no thread can be started.

        `prepare` is the same for all checks, and is called once in each tick, before them.
        """
        with self._lock:
            self._checks[check] = None
            if self._wakeups is not None:
                return
            wakeups = self._wakeups = new_inbox()
        try:
            self._thread = start_thread("flowexec-watchdog", self._run, prepare, wakeups)
        except BaseException:
            self._wakeups = None
            raise

    def tick_now(self) -> bool:
        """Tick now, so that the thread ends if it is not needed. Return whether it is alive."""
        if (wakeups := self._wakeups) is not None:
            wakeups.put(None)
        thread = self._thread
        return thread is not None and thread is not threading.current_thread() and thread.is_alive()

    def _run(self, prepare: Callable[[], None], wakeups: Inbox[None]) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                wakeups.get(timeout=TICK_SECONDS)
            with self._lock:
                checks, self._checks = self._checks, {}
            _is_still_needed(prepare)
            checks = dict.fromkeys(filter(_is_still_needed, checks))
            with self._lock:
                self._checks = checks | self._checks
                if not self._checks:
                    self._wakeups = None
                    return


def _is_still_needed(check: Callable[[], bool | None]) -> bool:
    try:
        return bool(check())
    except Exception:
        logging.getLogger("flowexec").exception("a check for stalled steps failed")
        return True
