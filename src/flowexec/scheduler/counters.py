"""What a session counts about its steps. Any thread may add to it."""

from __future__ import annotations

import threading
from collections import Counter

from flowexec.core.forks import ForkAware


class Counters(ForkAware):
    def __init__(self) -> None:
        self.events: Counter[str] = Counter()
        self.batch_sizes: Counter[int] = Counter()
        super().__init__()

    def reset_threads(self) -> None:
        self._lock = threading.RLock()

    def add(self, event: str) -> None:
        with self._lock:
            self.events[event] += 1

    def add_batch(self, rows: int) -> None:
        with self._lock:
            self.batch_sizes[rows] += 1
