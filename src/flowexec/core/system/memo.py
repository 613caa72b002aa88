"""A cache for what follows from the shapes of a call's inputs."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")

_CAPACITY = 256
_SCATTER = 2654435761  # a prime
_evictions = itertools.count()


class Memo(dict[Hashable, T]):
    """Reads at the speed of a dict, and threads need no lock.

    When it is full, any one entry may go: so a few keys too many cost only a few misses.
    """

    def keep(self, key: Hashable, value: T) -> T:
        while len(self) >= _CAPACITY:
            keys = list(self)
            self.pop(keys[next(_evictions) * _SCATTER % len(keys)], None)
        self[key] = value
        return value
