"""A cache for what follows from the shapes of a call's inputs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")

_CAPACITY = 256


class Memo(dict[Hashable, T]):
    """Reads at the speed of a dict, and starts afresh when full, so threads need no lock."""

    def keep(self, key: Hashable, value: T) -> T:
        if len(self) >= _CAPACITY:
            self.clear()
        self[key] = value
        return value
