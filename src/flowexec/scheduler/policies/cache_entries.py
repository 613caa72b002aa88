"""Store the results of a cache, and make the keys that it finds them by."""

from __future__ import annotations

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from flowexec.core.ops.policies import Cache
from flowexec.core.types.dtypes import Array
from flowexec.scheduler.policies.keys import content_key

# A key has the function that was computed, and the contents of the inputs that the user gave it.
Key: TypeAlias = tuple[Hashable, Hashable]


def contents_of(inputs: Sequence[Array], rows: int | None) -> list[Hashable] | None:
    """Return one key for the inputs, or if `rows` is given, a key for each row.

    Return None if the inputs hold objects whose contents cannot be compared.
    """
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
    """A store of results that drops the least recently used. The cache's lock guards it."""

    def __init__(self, cache: Cache) -> None:
        self._size, self._ttl = cache.size, math.inf if cache.ttl is None else float(cache.ttl)
        # The most recently used entry comes last.
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._functions: Counter[Hashable] = Counter()  # This counts the entries of each function.

    def get(self, key: Key) -> list[Array] | None:
        """Return the stored outputs, or None if there are none or they have expired."""
        if (entry := self._entries.get(key)) is None:
            return None
        if time.monotonic() >= entry.expires:
            self._drop(key)
            return None
        self._entries.move_to_end(key)
        return entry.outputs

    def keep(self, key: Key, outputs: list[Array]) -> None:
        """Store a result, unless another call has already stored one for the key."""
        if self.get(key) is None:
            self._entries[key] = _Entry(outputs, time.monotonic() + self._ttl)
            self._functions[key[0]] += 1
            if len(self._entries) > self._size:
                self._drop(next(iter(self._entries)))

    def forget(self, contents: Collection[Hashable] | None) -> None:
        """Drop every function's results for these inputs, or all results if `contents` is None."""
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
