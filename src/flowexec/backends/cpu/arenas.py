"""The memory in which a call keeps its intermediate values."""

from __future__ import annotations

import functools
from collections import deque

import numpy as np

from flowexec.backends.buffers import ALIGNMENT
from flowexec.backends.cpu.machine import SHARED_ARENA_BYTES
from flowexec.core.types.dtypes import Array

_MOST_KEPT = 4
_LARGEST_KEPT = 2**28


def data_of(x: Array) -> int:
    address: int = x.__array_interface__["data"][0]
    return address


def aligned_bytes(count: int) -> Array:
    room = np.empty(count + ALIGNMENT, np.uint8)
    return room[-data_of(room) % ALIGNMENT :][:count]


@functools.cache
def shared_arena() -> Array:
    """Return the arena of all the calls that keep the GIL."""
    return aligned_bytes(SHARED_ARENA_BYTES)


class Arenas:
    """Those of one plan. A call has one to itself, and leaves it, with its pages, for the next."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_MOST_KEPT)

    def take(self, nbytes: int) -> Array:
        try:
            if len(arena := self._spare.pop()) >= nbytes:
                return arena
            # Sizes that creep up would otherwise pay for new pages in every call.
            nbytes = max(nbytes, min(2 * len(arena), _LARGEST_KEPT))
            del arena
        except IndexError:
            pass
        return aligned_bytes(nbytes)

    def give_back(self, arena: Array) -> None:
        if len(arena) <= _LARGEST_KEPT:
            self._spare.append(arena)
