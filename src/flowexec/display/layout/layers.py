"""Which layer each box is in."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import networkx as nx

from flowexec.display.layout.figure import Box, Figure
from flowexec.display.layout.solver import Line


def knots(links: Collection[tuple[int, int]]) -> Iterator[set[int]]:
    """The largest sets whose members all lead to each other."""
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_edges_from(links)  # Given to the constructor, they make it try to import pandas.
    return nx.strongly_connected_components(graph)


def without_cycles(links: Collection[tuple[int, int]]) -> list[tuple[int, int]]:
    """`links`, with those turned round that lie on a cycle and lead to a lower number."""
    if all(a < b for a, b in links):
        return list(links)
    knot_of = {member: index for index, knot in enumerate(knots(links)) for member in knot}
    return [(b, a) if a > b and knot_of[a] == knot_of[b] else (a, b) for a, b in links]


def assign_layers(figure: Figure) -> dict[Box, int]:
    """Layers from 0, that make the wires and the frames as short as they can be."""
    number = {box: index for index, box in enumerate(figure.boxes)}
    links = [(number[wire.source], number[box]) for wire in figure.wires for box in wire.targets]
    line = Line()
    for upper, lower in dict.fromkeys(without_cycles(links)):
        line.keep_apart(upper, lower, 1)
        line.pull(upper, lower, 2)
    for frame in [figure.page, *figure.frames]:
        line.pull((frame, "top"), (frame, "bottom"), 1 if frame is figure.page else 4)
        if frame.parent is not None:
            line.keep_apart((frame.parent, "top"), (frame, "top"), 0)
            line.keep_apart((frame, "bottom"), (frame.parent, "bottom"), 0)
    for box, index in number.items():
        line.keep_apart((box.frame, "top"), index, 0)
        line.keep_apart(index, (box.frame, "bottom"), 0)
    # The boxes of a side have their row to themselves, so that no frame reaches into it.
    sides = {box.side for box in figure.boxes}
    for box, index in number.items():
        if box.side == "top":
            line.keep_apart(index, (figure.page, "top"), 0)
        elif box.side == "bottom":
            line.keep_apart((figure.page, "bottom"), index, 0)
        elif box.frame is not figure.page:
            line.keep_apart((figure.page, "top"), index, int("top" in sides))
            line.keep_apart(index, (figure.page, "bottom"), int("bottom" in sides))
    places = line.solve((figure.page, "top"))
    return {box: places[index][0] for box, index in number.items()}
