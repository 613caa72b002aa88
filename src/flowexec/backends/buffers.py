"""Lay out the temporary buffers of a segment, whatever their sizes turn out to be.

Buffers that are never in use together share a *slot*, which is as large as the largest of them.
Slots whose sizes follow from the call's inputs lie one after another in the call's arena. Any other
slot is a block of its own, which grows when a `Reserve` finds it too small.
"""

from __future__ import annotations

import functools
import heapq
from collections.abc import Container
from typing import NamedTuple

from flowexec.backends.statements import Block, If, Reserve, While, flat
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.ops.lowering.integers import Expr, Int, ceiling, is_fixed, maximum

ALIGNMENT = 64
# To choose a slot for a buffer, each symbolic factor of its size is assumed to be this.
_TYPICAL_SIZE = 16


class Layout(NamedTuple):
    arena_bytes: Int
    offsets: dict[Buffer, Int]  # in the arena
    blocks: list[list[Buffer]]  # the buffers of each slot that grows


def lay_out(body: Block, elsewhere: Container[Buffer]) -> Layout:
    """Place the buffers that the statements use, other than constants and those `elsewhere`."""
    spans = {
        buffer: span
        for buffer, span in _Lifetimes(body).spans.items()
        if buffer.constant is None and not buffer.is_input and buffer not in elsewhere
    }
    fixed = {buffer: span for buffer, span in spans.items() if is_fixed(buffer.address)}
    offsets: dict[Buffer, Int] = {}
    end: Int = 0
    for slot in _share_slots(fixed):
        offsets |= dict.fromkeys(slot, end)
        largest = functools.reduce(maximum, dict.fromkeys([0, *(x.nbytes for x in slot)]))
        end += ceiling(largest, ALIGNMENT) * ALIGNMENT
    return Layout(end, offsets, _share_slots({k: x for k, x in spans.items() if k not in fixed}))


class _Lifetimes:
    """The positions of the first and the last statement that use each buffer, across all blocks."""

    def __init__(self, body: Block) -> None:
        self.spans: dict[Buffer, list[int]] = {}
        self._now = 0
        self._walk(body)

    def _walk(self, block: Block) -> None:
        for x in flat(block):
            start = self._now = self._now + 1
            if isinstance(x, If):
                self._walk([x.then, x.otherwise])
            elif isinstance(x, While):
                self._walk([x.test, x.body])
                # The next iteration still needs a buffer that came from outside the loop.
                for span in self.spans.values():
                    if span[0] < start < span[1]:
                        span[1] = self._now
            for buffer in [x.buffer] if isinstance(x, Reserve) else getattr(x, "buffers", ()):
                self.spans.setdefault(buffer, [start, start])[1] = start


def _share_slots(spans: dict[Buffer, list[int]]) -> list[list[Buffer]]:
    """Return the buffers of each slot. `spans` is in the order of their first uses."""
    slots: list[list[Buffer]] = []
    sizes: list[int] = []
    free: list[int] = []
    taken: list[tuple[int, int]] = []  # a heap of last uses, each with its slot
    for buffer, (first, last) in spans.items():
        while taken and taken[0][0] < first:
            free.append(heapq.heappop(taken)[1])
        size = _typical(buffer.nbytes)
        if free:
            # Take the smallest free slot that the buffer fits in, or else the largest.
            slot = min(free, key=lambda i: (sizes[i] < size, abs(sizes[i] - size)))
            free.remove(slot)
        else:
            slot = len(slots)
            slots.append([])
            sizes.append(0)
        slots[slot].append(buffer)
        sizes[slot] = max(sizes[slot], size)
        heapq.heappush(taken, (last, slot))
    return slots


def _typical(size: Int) -> int:
    """Return a rough number for a symbolic size."""
    terms = size.terms if isinstance(size, Expr) else {(): size}
    return sum(factor * _TYPICAL_SIZE ** len(atoms) for atoms, factor in terms.items())
