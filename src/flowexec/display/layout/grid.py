"""This module cuts a figure into upright pieces in rows. Rows of boxes and of labels alternate.

A wire starts with a *stem*, which bears its label, in the row next to its source. If it goes
further, it continues as a straight *lane* that all its distant targets share. It bends only between
rows, where there is no text.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from flowexec.display.layout.figure import Box, Figure, Frame, Route, Wire

LABEL_GAP = 6


@dataclass(eq=False)
class Piece:
    """A box, a stem or a lane.

    It occupies the rows `first` to `last`, and extends `left` and `right` of its `x`.
    """

    frame: Frame
    first: int
    last: int
    left: int = 0
    right: int = 0
    height: int = 0
    box: Box | None = None
    route: Route | None = None
    x: int = 0


@dataclass(eq=False)
class Bend:
    """The part of a wire between the piece `upper`, in `row`, and the piece `lower`, in the next
    row.

    The ports are offsets from each piece's `x`. The stiffer a bend is, the more the layout tries to
    make it vertical.
    """

    upper: Piece
    lower: Piece
    row: int
    stiffness: int
    route: Route
    upper_port: int = 0
    lower_port: int = 0


@dataclass
class Grid:
    page: Frame
    pieces: list[Piece] = field(default_factory=list)
    bends: list[Bend] = field(default_factory=list)
    spans: dict[Frame, range] = field(default_factory=dict)  # the rows of each frame
    loose_ends: set[Piece] = field(default_factory=set)  # stems that lead to no box


def make_grid(figure: Figure, layers: dict[Box, int]) -> Grid:
    grid, pieces = Grid(figure.page), {}
    for box, layer in layers.items():
        half, row = box.width // 2, 2 * layer
        pieces[box] = Piece(box.frame, row, row, half, box.width - half, box.height, box)
    grid.pieces += pieces.values()
    for wire in figure.wires:
        source, targets = pieces[wire.source], [pieces[box] for box in wire.targets]
        below = [target for target in targets if target.first > source.first]
        above = [target for target in targets if target.first < source.first]
        if below or not above:
            _add_route(grid, wire, source, below, 1)
        if above:
            _add_route(grid, wire, source, above, -1)
    _stiffen_chains(grid.bends)
    for piece in grid.pieces:
        for frame in piece.frame.outwards():
            span = grid.spans.get(frame, range(piece.first, piece.last + 1))
            grid.spans[frame] = range(min(span.start, piece.first), max(span.stop, piece.last + 1))
    return grid


def _add_route(grid: Grid, wire: Wire, source: Piece, targets: list[Piece], step: int) -> None:
    """Add the stem, lane and bends that lead to `targets`. `step` is 1 downward and -1 upward."""
    route, row = Route(step), source.first + step
    wire.routes.append(route)

    def bend(start: Piece, end: Piece, end_row: int, stiffness: int) -> None:
        upper, lower = (start, end)[::step]
        grid.bends.append(Bend(upper, lower, min(end_row, end_row - step), stiffness, route))

    width = LABEL_GAP + wire.label_width
    stem = Piece(source.frame, row, row, 0, width, wire.label_height, route=route)
    grid.pieces.append(stem)
    bend(source, stem, row, 12 if targets else 6)
    if not targets:
        grid.loose_ends.add(stem)
    far = [target for target in targets if target.first != row + step]
    for target in targets:
        if target.first == row + step:
            bend(stem, target, target.first, 8)
    if far:
        rows = [row + step, *(target.first - step for target in far)]
        lane = Piece(_common_frame([source, *far]), min(rows), max(rows), route=route)
        grid.pieces.append(lane)
        bend(stem, lane, row + step, 2)
        for target in far:
            bend(lane, target, target.first, 2 if len(far) == 1 else 1)


def _stiffen_chains(bends: list[Bend]) -> None:
    """Stiffen the bends where a wire neither branches nor meets another, so that it runs
    straight.
    """
    below = Counter((bend.upper, bend.row) for bend in bends)
    above = Counter((bend.lower, bend.row) for bend in bends)
    for bend in bends:
        if below[bend.upper, bend.row] == above[bend.lower, bend.row] == 1:
            bend.stiffness *= 4


def _common_frame(pieces: list[Piece]) -> Frame:
    shared = set.intersection(*(set(piece.frame.outwards()) for piece in pieces))
    return next(frame for frame in pieces[0].frame.outwards() if frame in shared)
