"""Log the failures that a fallback hides, without flooding the log during an outage."""

from __future__ import annotations

import logging
import threading
import time

from flowexec.core.system.forks import ForkAware

_QUIET_SECONDS = 60.0


class FallbackLog(ForkAware):
    """The log of one node in one session. Each class of error is logged once a minute at most."""

    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        # For each class of error, this says when it may next be logged, and how many have been left
        # out. Any thread may change it under the lock.
        self._recent: dict[str, tuple[float, int]] = {}
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()

    def note(self, error: BaseException, cause: BaseException) -> None:
        """Record that the node fell back after `error`, which is `cause` or wraps it."""
        kind, now = type(cause).__qualname__, time.monotonic()
        with self._lock:
            due, left_out = self._recent.get(kind, (now, 0))
            self._recent[kind] = (due, left_out + 1) if now < due else (now + _QUIET_SECONDS, 0)
        if now >= due:
            logging.getLogger("flowexec").warning(
                "node %r used its fallback after %s: %s%s",
                self._node_name,
                kind,
                cause,
                f" (and {left_out} more times since the last such message)" if left_out else "",
                exc_info=error,
            )
