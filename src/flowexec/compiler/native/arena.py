"""The memory in which a native call keeps its intermediate values."""

from __future__ import annotations

import bisect
import heapq
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from flowexec.core.dtypes import Array

ALIGNMENT = 64
_MOST_KEPT = 4
_LARGEST_KEPT = 2**28


@dataclass(eq=False, slots=True)
class Buffer:
    """It is in use from step `first` to step `last`, and lies at `offset` from a base."""

    nbytes: int
    base: int | None = None
    offset: int = 0
    first: int = -1
    last: int = -1


def lay_out(buffers: Iterable[Buffer]) -> int:
    """Give each the lowest offset that is free while it is in use, and say where they end."""
    taken: list[tuple[int, int]] = []
    leaving: list[tuple[int, tuple[int, int]]] = []
    size = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        while leaving and leaving[0][0] < buffer.first:
            del taken[bisect.bisect_left(taken, heapq.heappop(leaving)[1])]
        length = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        for start, end in taken:
            if buffer.offset + length <= start:
                break
            buffer.offset = end
        place = buffer.offset, buffer.offset + length
        bisect.insort(taken, place)
        heapq.heappush(leaving, (buffer.last, place))
        size = max(size, place[1])
    return size


def aligned_bytes(count: int) -> Array:
    room = np.empty(count + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:count]


class Arenas:
    """Those of one plan. A call has one to itself, and leaves it, with its pages, for the next."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_MOST_KEPT)

    def take(self, nbytes: int) -> Array:
        try:
            if len(arena := self._spare.pop()) >= nbytes:
                return arena
            del arena
        except IndexError:
            pass
        return aligned_bytes(nbytes)

    def give_back(self, arena: Array) -> None:
        if len(arena) <= _LARGEST_KEPT:
            self._spare.append(arena)
