"""This module runs the stages of the layout, and turns the ordered rows into pixels."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from flowexec.display.layout.figure import Figure, Frame
from flowexec.display.layout.grid import LABEL_GAP, Bend, Grid, Piece, make_grid
from flowexec.display.layout.layers import assign_layers
from flowexec.display.layout.ordering import Row, Wall, order_rows
from flowexec.display.layout.solver import LineSolver

TITLE_HEIGHT = 20
ARROW_LENGTH = 6
_SPACE = 16  # between neighbours in a row
_PADDING = 10  # within a frame
_PORT_SPACE = 18
_LOWEST_BEND, _HIGHEST_BEND = 4, 44


class _Band(NamedTuple):
    """The y coordinates of a row.

    Boxes lie between `top` and `bottom`. Wires run straight from `entry` to `exit`, which takes
    them past the edges of frames.
    """

    entry: int
    top: int
    bottom: int
    exit: int


def lay_out(figure: Figure) -> None:
    """Fill in the positions of a figure's boxes and frames, and the routes of its wires."""
    if not figure.boxes:
        return
    grid = make_grid(figure, assign_layers(figure))
    rows = order_rows(grid)
    _spread_ports(grid, rows)
    _place_across(grid, rows)
    bands = _place_down(grid, rows)
    _draw_pieces(grid, bands)
    _draw_bends(grid, bands)


def _spread_ports(grid: Grid, rows: list[Row]) -> None:
    """Space out the wires that meet each side of a box, in order, with the stiffest in the
    middle.
    """
    places = [{item: place for place, item in enumerate(row)} for row in rows]
    sides: dict[tuple[Piece, bool], list[Bend]] = defaultdict(list)
    for bend in grid.bends:
        sides[bend.upper, True].append(bend)
        sides[bend.lower, False].append(bend)
    for (piece, is_bottom), bends in sides.items():
        if piece.box is None:
            continue
        bends.sort(key=lambda b: places[b.row + is_bottom][b.lower if is_bottom else b.upper])
        stiffest = max(bend.stiffness for bend in bends)
        main = [index for index, bend in enumerate(bends) if bend.stiffness == stiffest]
        middle = (main[0] + main[-1]) / 2
        space = min(_PORT_SPACE, (piece.left - _PADDING) / max(middle, len(bends) - 1 - middle, 1))
        for index, bend in enumerate(bends):
            if is_bottom:
                bend.upper_port = round((index - middle) * space)
            else:
                bend.lower_port = round((index - middle) * space)


def _place_across(grid: Grid, rows: list[Row]) -> None:
    """Give each piece and frame its x, keeping the order of the rows and straightening the
    wires.
    """
    line = LineSolver()
    for row in rows:
        for a, b in itertools.pairwise(row):
            line.keep_apart(a, b, _distance(a, b, grid.page))
    for frame in grid.spans:
        line.keep_apart(Wall(frame, True), Wall(frame, False), frame.title_width)
        line.pull(Wall(frame, True), Wall(frame, False), 1)
    for bend in grid.bends:
        line.pull(bend.upper, bend.lower, bend.stiffness, bend.upper_port - bend.lower_port)
        for frame in bend.lower.frame.outwards():
            if grid.spans[frame].start == bend.row + 1:  # The wire must miss the title.
                line.keep_apart(Wall(frame, True), bend.lower, frame.title_width - bend.lower_port)
    x = {item: sum(ends) // 2 for item, ends in line.solve(Wall(grid.page, True)).items()}
    for piece in grid.pieces:
        piece.x = x[piece]
    for frame in grid.spans:
        frame.x = x[Wall(frame, True)]
        frame.width = x[Wall(frame, False)] - frame.x


def _distance(a: Piece | Wall, b: Piece | Wall, page: Frame) -> int:
    """Return the least distance between the x coordinates of two neighbours in a row."""
    reach = (a.right if isinstance(a, Piece) else 0) + (b.left if isinstance(b, Piece) else 0)
    if isinstance(a, Wall) and a.is_left:
        return reach + _PADDING * (a.frame is not page)
    if isinstance(b, Wall) and not b.is_left:
        return reach + _PADDING * (b.frame is not page)
    return reach + _SPACE


def _place_down(grid: Grid, rows: list[Row]) -> list[_Band]:
    """Give each frame its y and height, and return the y coordinates of each row."""
    # These say how far each frame extends above its first row and below its last.
    above, below = dict.fromkeys(grid.spans, 0), dict.fromkeys(grid.spans, 0)
    for frame, span in grid.spans.items():
        around = [outer for outer in frame.outwards() if outer is not grid.page]
        for depth, outer in enumerate(around, 1):
            if grid.spans[outer].start == span.start:
                above[outer] = max(above[outer], depth * TITLE_HEIGHT)
            if grid.spans[outer].stop == span.stop:
                below[outer] = max(below[outer], depth * _PADDING // 2)
    slants = [0] * len(rows)
    for bend in grid.bends:
        slant = abs(bend.upper.x + bend.upper_port - bend.lower.x - bend.lower_port)
        slants[bend.row] = max(slants[bend.row], slant)
    bands, y = [], 0
    for index, row in enumerate(rows):
        frames = [item.frame for item in row if isinstance(item, Wall)]
        head = max(above[frame] * (grid.spans[frame].start == index) for frame in frames)
        foot = max(below[frame] * (grid.spans[frame].stop == index + 1) for frame in frames)
        height = max((item.height for item in row if isinstance(item, Piece)), default=0)
        top = y + max(head, ARROW_LENGTH * (index % 2 == 0))
        bands.append(_Band(y, top, top + height, top + height + foot))
        y = bands[-1].exit + min(_HIGHEST_BEND, _LOWEST_BEND + 2 * math.isqrt(slants[index]))
    for frame, span in grid.spans.items():
        frame.y = bands[span.start].top - above[frame]
        frame.height = bands[span[-1]].bottom + below[frame] - frame.y
    grid.page.y, grid.page.height = 0, bands[-1].exit + ARROW_LENGTH
    return bands


def _draw_pieces(grid: Grid, bands: list[_Band]) -> None:
    """Position each box and label, and add the vertical strokes of stems and lanes."""
    for piece in grid.pieces:
        first, last = bands[piece.first], bands[piece.last]
        top = (first.top + first.bottom - piece.height) // 2
        if piece.box is not None:
            piece.box.x, piece.box.y = piece.x - piece.left, top
        elif piece.route is not None:
            foot = top + piece.height if piece in grid.loose_ends else last.exit
            piece.route.strokes.append(((piece.x, first.entry), (piece.x, foot)))
            if piece.height:
                piece.route.label = piece.x + LABEL_GAP, top
            if piece in grid.loose_ends:
                piece.route.tips.append((piece.x, foot))


def _draw_bends(grid: Grid, bands: list[_Band]) -> None:
    """Add the strokes between rows, and the tips of the arrows that end at boxes."""
    for bend in grid.bends:
        start = bend.upper.x + bend.upper_port, bands[bend.row].exit
        end = bend.lower.x + bend.lower_port, bands[bend.row + 1].entry
        points = [start, end]
        if box := bend.upper.box:
            points.insert(0, (start[0], box.y + box.height))
        if box := bend.lower.box:
            points.append((end[0], box.y))
        bend.route.strokes += itertools.pairwise(points)
        if bend.route.direction == 1 and bend.lower.box:
            bend.route.tips.append(points[-1])
        if bend.route.direction == -1 and bend.upper.box:
            bend.route.tips.append(points[0])
