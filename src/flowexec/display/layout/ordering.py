"""The order within each row, chosen so that few wires cross.

Sweeps down and up move each piece to the mean place of its neighbours in the row before. What goes
on from that row, a lane or a frame, keeps its place there, so lanes and frames never cross.
"""

from __future__ import annotations

import bisect
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from flowexec.display.layout.figure import Frame
from flowexec.display.layout.grid import Grid, Piece

# How many places in rows may be visited in all, so that a large figure gets fewer sweeps.
_EFFORT = 120_000
_MOST_SWEEPS = 96
_SWEEPS_PER_START = 6


class Wall(NamedTuple):
    frame: Frame
    is_left: bool


Row: TypeAlias = list[Piece | Wall]
_Member: TypeAlias = Piece | Frame


def order_rows(grid: Grid) -> list[Row]:
    rows, chance = _Rows(grid), random.Random(0)
    sweeps = max(2, min(_MOST_SWEEPS, _EFFORT // sum(map(len, rows.places))))
    best: list[Row] = []
    fewest = None
    for sweep in range(sweeps):
        # Each new start breaks ties another way. The first keeps the order of the graph.
        is_new_start = sweep > 0 and sweep % _SWEEPS_PER_START == 0
        rows.sweep(-1 if sweep % 2 else 1, chance if is_new_start else None)
        rows.swap_neighbours()
        crossings = rows.crossings()
        if fewest is None or crossings < fewest:
            fewest, best = crossings, [list(places) for places in rows.places]
        if not fewest:
            break
    return best


class _Rows:
    def __init__(self, grid: Grid) -> None:
        self._page, rows = grid.page, grid.spans[grid.page]
        self._members: list[dict[Frame, list[_Member]]] = [defaultdict(list) for _ in rows]
        for piece in grid.pieces:
            for row in range(piece.first, piece.last + 1):
                self._members[row][piece.frame].append(piece)
        for frame, span in grid.spans.items():
            if frame.parent is not None:
                for row in span:
                    self._members[row][frame.parent].append(frame)
        # (piece, its row, step) -> what it bends to in the row that is `step` away
        self._bent: dict[tuple[Piece | Wall, int, int], list[Piece]] = {}
        for bend in grid.bends:
            self._bent.setdefault((bend.upper, bend.row, 1), []).append(bend.lower)
            self._bent.setdefault((bend.lower, bend.row + 1, -1), []).append(bend.upper)
        self.places = [self._numbered(row) for row in rows]

    def sweep(self, step: int, chance: random.Random | None) -> None:
        for row in range(len(self.places))[::step]:
            if chance is not None:
                for members in self._members[row].values():
                    members.sort(key=lambda _: chance.random())
            if 0 <= row - step < len(self.places):
                self._sort(self._page, row, -step)
            self.places[row] = self._numbered(row)

    def swap_neighbours(self) -> None:
        for row, places in enumerate(self.places):
            has_changed = False
            for members in self._members[row].values():
                for index in range(len(members) - 1):
                    a, b = members[index : index + 2]
                    if isinstance(a, Piece) and isinstance(b, Piece) and self._gains(a, b, row):
                        members[index : index + 2] = b, a
                        places[a], places[b] = places[b], places[a]
                        has_changed = True
            if has_changed:
                self.places[row] = self._numbered(row)

    def crossings(self) -> int:
        count = 0
        for row, places in enumerate(self.places[:-1]):
            ends: list[int] = []
            for item in places:
                reached = self._reached(item, row, 1)
                for end in reached:
                    count += len(ends) - bisect.bisect_right(ends, end)
                for end in reached:
                    bisect.insort(ends, end)
        return count

    def _sort(self, frame: Frame, row: int, step: int) -> float | None:
        """Sort what `frame` holds by the row that is `step` away, and say where it belongs."""
        beside, members = self.places[row + step], self._members[row][frame]
        keys: dict[_Member, float] = {}
        for member in members:
            if isinstance(member, Frame):
                if (key := self._sort(member, row, step)) is not None:
                    keys[member] = key
            elif member in beside:
                keys[member] = beside[member]
            elif reached := self._reached(member, row, step):
                keys[member] = sum(reached) / len(reached)
        moved = iter(sorted(keys, key=keys.__getitem__))
        members[:] = [next(moved) if member in keys else member for member in members]
        if Wall(frame, True) in beside:
            return (beside[Wall(frame, True)] + beside[Wall(frame, False)]) / 2
        # Exactly rounded, as `sum` rounds differently from one Python to the next.
        return statistics.fmean(keys.values()) if keys else None

    def _gains(self, a: Piece, b: Piece, row: int) -> bool:
        if a.first < a.last and b.first < b.last:
            return False
        balance = 0
        for step in (-1, 1):
            if 0 <= row + step < len(self.places):
                others = self._reached(b, row, step)
                for x in self._reached(a, row, step):
                    balance += sum((x > y) - (x < y) for y in others)
        return balance > 0

    def _reached(self, item: Piece | Wall, row: int, step: int) -> list[int]:
        beside = self.places[row + step]
        straight = [beside[item]] if item in beside else []
        if bent := self._bent.get((item, row, step)):
            return straight + [beside[other] for other in bent]
        return straight

    def _numbered(self, row: int) -> dict[Piece | Wall, int]:
        return {item: place for place, item in enumerate(self._flat(self._page, row))}

    def _flat(self, frame: Frame, row: int) -> Iterator[Piece | Wall]:
        yield Wall(frame, True)
        for member in self._members[row][frame]:
            if isinstance(member, Frame):
                yield from self._flat(member, row)
            else:
                yield member
        yield Wall(frame, False)
