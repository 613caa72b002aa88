"""The results that a cache keeps, and the keys that it finds them by."""

from __future__ import annotations

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from flowexec.core.ops.policies import Cache
from flowexec.core.types.dtypes import Array
from flowexec.scheduler.policies.keys import content_key

# The function that was computed, and the contents of the inputs that a user gave it.
Key: TypeAlias = tuple[Hashable, Hashable]


def contents_of(inputs: Sequence[Array], rows: int | None) -> list[Hashable] | None:
    """Return a key of the inputs, or one for each of their `rows`; or None if they are opaque."""
    if rows is None:
        keys = [tuple(map(content_key, inputs))]
    else:
        columns = [
            [content_key(x[row, ...]) for row in range(rows)] if x.ndim else [content_key(x)] * rows
            for x in inputs
        ]
        keys = list(zip(*columns, strict=True))
    return None if any(None in key for key in keys) else list(keys)


class _Entry(NamedTuple):
    outputs: list[Array]
    expires: float


class Entries:
    """It drops the least recently used, and takes no lock."""

    def __init__(self, cache: Cache) -> None:
        self._size, self._ttl = cache.size, math.inf if cache.ttl is None else float(cache.ttl)
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # the last used comes last
        self._functions: Counter[Hashable] = Counter()  # how many entries each has

    def get(self, key: Key) -> list[Array] | None:
        if (entry := self._entries.get(key)) is None:
            return None
        if time.monotonic() >= entry.expires:
            self._drop(key)
            return None
        self._entries.move_to_end(key)
        return entry.outputs

    def keep(self, key: Key, outputs: list[Array]) -> None:
        """Keep a result, unless a call that began later has been quicker."""
        if self.get(key) is None:
            self._entries[key] = _Entry(outputs, time.monotonic() + self._ttl)
            self._functions[key[0]] += 1
            if len(self._entries) > self._size:
                self._drop(next(iter(self._entries)))

    def forget(self, contents: Collection[Hashable] | None) -> None:
        """Drop the results for these inputs, of whatever function; or with None, all results."""
        if contents is None:
            self._entries.clear()
            self._functions.clear()
            return
        for key in [(function, own) for function in self._functions for own in contents]:
            if key in self._entries:
                self._drop(key)

    def _drop(self, key: Key) -> None:
        del self._entries[key]
        self._functions[key[0]] -= 1
        if not self._functions[key[0]]:
            del self._functions[key[0]]
