"""Run checks at intervals, on a thread that lives only while something in a session waits."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections.abc import Callable

from flowexec.core.system.forks import ForkAware
from flowexec.core.system.threads import Inbox, Thread, new_inbox, start_thread

TICK_SECONDS = 0.05

# A check returns whether it must be called again.
Check = Callable[[], bool]


class Watchdog(ForkAware):
    """A session's periodic checks.

    They run on a thread instead of a task or timer, since any event loop may be what is stuck.
    """

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        # Any thread may add a check under the lock, and the watchdog's thread removes it.
        self._checks: dict[Check, None] = {}
        # This is None unless the thread runs. `watch` sets it, and the thread clears it as it
        # exits.
        self._wakeups: Inbox[None] | None = None
        self._thread: Thread | None = None

    def watch(self, prepare: Callable[[], None], check: Check) -> None:
        """Have `check` called from the next tick on, or raise if no thread can be started.

        `prepare` must be the same for all checks. It is called once in each tick, before them.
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
        """Tick at once, so that an unneeded thread exits. Return whether it is still alive."""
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
