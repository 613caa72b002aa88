"""This module defines what is laid out.

The caller gives the sizes, in whole pixels, and the layout fills in the positions.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Point: TypeAlias = tuple[int, int]


@dataclass(eq=False)
class Frame:
    """A border around boxes, with a title in its top left corner. The outermost is the page."""

    parent: Frame | None = None
    title_width: int = 0
    x: int = 0
    y: int = 0
    width: int = 0
    height: int = 0

    def outwards(self) -> Iterator[Frame]:
        """Yield this frame and then each frame around it."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent


@dataclass(eq=False)
class Box:
    """A rectangle to place. If it has a `side`, it goes in the top row or the bottom row."""

    frame: Frame
    width: int
    height: int
    side: Literal["top", "bottom"] | None = None
    x: int = 0
    y: int = 0


@dataclass(eq=False)
class Route:
    """The part of a wire that runs down the page (`direction` is 1), or up it (-1)."""

    direction: int
    label: Point = (0, 0)  # This is the label's top left corner.
    # Each stroke leaves its first point and reaches its second point vertically.
    strokes: list[tuple[Point, Point]] = field(default_factory=list)
    tips: list[Point] = field(default_factory=list)


@dataclass(eq=False)
class Wire:
    """A line that leaves `source`, passes its label, and branches to any number of `targets`."""

    source: Box
    targets: list[Box]
    label_width: int
    label_height: int
    routes: list[Route] = field(default_factory=list)


@dataclass
class Figure:
    page: Frame = field(default_factory=Frame)
    frames: list[Frame] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    wires: list[Wire] = field(default_factory=list)
