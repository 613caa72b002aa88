"""This module provides a small cache for results that depend on the shapes of a call's inputs."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")

_CAPACITY = 256
_SCATTER = 2654435761  # Multiplying by this prime scatters the evictions.
_evictions = itertools.count()


class Memo(dict[Hashable, T]):
    """A bounded dict. It is read at the speed of a dict, and threads can share it without a lock.

    When it is full, `keep` evicts a pseudo-random entry. Cycling through slightly too many keys
    then costs only a few misses, whereas evicting the oldest entry would miss every time.
    """

    def keep(self, key: Hashable, value: T) -> T:
        """Store `value` under `key`, and return it."""
        while len(self) >= _CAPACITY:
            keys = list(self)
            self.pop(keys[next(_evictions) * _SCATTER % len(keys)], None)
        self[key] = value
        return value
