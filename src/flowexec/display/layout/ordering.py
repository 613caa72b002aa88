"""This module orders each row so that few wires cross, by the barycentre method.

Sweeps down and up move each piece to the mean position of its neighbours in the previous row. A
lane or a frame that continues from that row keeps its position, so lanes and frames never cross.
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

# All sweeps together visit about this many positions, so a large figure gets fewer sweeps.
_MOST_VISITS = 120_000
_MOST_SWEEPS = 96
_SWEEPS_PER_START = 6


class Wall(NamedTuple):
    """The left or right side of a frame, which takes a position in each row that the frame
    spans.
    """

    frame: Frame
    is_left: bool


Row: TypeAlias = list[Piece | Wall]
_Member: TypeAlias = Piece | Frame


def order_rows(grid: Grid) -> list[Row]:
    """Return the order with the fewest crossings that the sweeps find."""
    rows, rng = _Rows(grid), random.Random(0)
    sweeps = max(2, min(_MOST_SWEEPS, _MOST_VISITS // sum(map(len, rows.places))))
    best: list[Row] = []
    fewest = None
    for sweep in range(sweeps):
        # Each restart breaks ties in another way. The first start keeps the order of the graph.
        is_new_start = sweep > 0 and sweep % _SWEEPS_PER_START == 0
        rows.sweep(-1 if sweep % 2 else 1, rng if is_new_start else None)
        rows.swap_neighbours()
        crossings = rows.crossings()
        if fewest is None or crossings < fewest:
            fewest, best = crossings, [list(places) for places in rows.places]
        if not fewest:
            break
    return best


class _Rows:
    """The current order of each row, kept as a list of members for each frame."""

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
        # This maps (piece, row, step) to the pieces that it is joined to in row `row + step`.
        self._bent: dict[tuple[Piece | Wall, int, int], list[Piece]] = {}
        for bend in grid.bends:
            self._bent.setdefault((bend.upper, bend.row, 1), []).append(bend.lower)
            self._bent.setdefault((bend.lower, bend.row + 1, -1), []).append(bend.upper)
        self.places = [self._numbered(row) for row in rows]

    def sweep(self, step: int, rng: random.Random | None) -> None:
        """Sort each row by the previous one, downward if `step` is 1.

        With `rng`, shuffle it first.
        """
        for row in range(len(self.places))[::step]:
            if rng is not None:
                for members in self._members[row].values():
                    members.sort(key=lambda _: rng.random())
            if 0 <= row - step < len(self.places):
                self._sort(self._page, row, -step)
            self.places[row] = self._numbered(row)

    def swap_neighbours(self) -> None:
        """Swap adjacent pieces wherever that removes crossings."""
        for row, places in enumerate(self.places):
            has_changed = False
            for members in self._members[row].values():
                for index in range(len(members) - 1):
                    a, b = members[index : index + 2]
                    if (
                        isinstance(a, Piece)
                        and isinstance(b, Piece)
                        and self._swap_helps(a, b, row)
                    ):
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
        """Sort a frame's members by their neighbours in row `row + step`.

        Return the frame's own sort key, or None if nothing in it has such a neighbour.
        """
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
        # `fmean` rounds exactly, whereas the rounding of `sum` differs between versions of Python.
        return statistics.fmean(keys.values()) if keys else None

    def _swap_helps(self, a: Piece, b: Piece, row: int) -> bool:
        """Return whether swapping `a` and `b` would remove crossings. Two long lanes never swap."""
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
        """Return the positions in row `row + step` that `item` continues to or is joined to."""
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
