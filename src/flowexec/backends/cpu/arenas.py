"""Allocate and reuse arenas, the blocks of memory that hold a call's intermediate values."""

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
    """Return `count` uninitialised bytes that start at a multiple of `ALIGNMENT`."""
    memory = np.empty(count + ALIGNMENT, np.uint8)
    return memory[-data_of(memory) % ALIGNMENT :][:count]


@functools.cache
def shared_arena() -> Array:
    """Return the arena of all the calls that keep the GIL."""
    return aligned_bytes(SHARED_ARENA_BYTES)


class Arenas:
    """The spare arenas of one plan.

    A call has an arena to itself and then returns it, so the next call finds its pages mapped.
    """

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_MOST_KEPT)

    def take(self, nbytes: int) -> Array:
        try:
            if len(arena := self._spare.pop()) >= nbytes:
                return arena
            # Growing by doubling keeps slowly rising sizes from paying for new pages in every call.
            nbytes = max(nbytes, min(2 * len(arena), _LARGEST_KEPT))
            del arena
        except IndexError:
            pass
        return aligned_bytes(nbytes)

    def give_back(self, arena: Array) -> None:
        if len(arena) <= _LARGEST_KEPT:
            self._spare.append(arena)
