"""This module assigns each box to a layer."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import networkx as nx

from flowexec.display.layout.figure import Box, Figure
from flowexec.display.layout.solver import LineSolver


def strong_components(links: Collection[tuple[int, int]]) -> Iterator[set[int]]:
    """Return the strongly connected components of the directed graph whose edges are `links`."""
    graph: nx.DiGraph[int] = nx.DiGraph()
    # Passing the edges to the constructor would make networkx try to import pandas.
    graph.add_edges_from(links)
    return nx.strongly_connected_components(graph)


def without_cycles(links: Collection[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return `links`, reversing each one that lies on a cycle and leads to a lower number."""
    if all(a < b for a, b in links):
        return list(links)
    component_of = {
        member: index
        for index, component in enumerate(strong_components(links))
        for member in component
    }
    return [(b, a) if a > b and component_of[a] == component_of[b] else (a, b) for a, b in links]


def assign_layers(figure: Figure) -> dict[Box, int]:
    """Return each box's layer, counted from 0, so that wires and frames are as short as
    possible.
    """
    number = {box: index for index, box in enumerate(figure.boxes)}
    links = [(number[wire.source], number[box]) for wire in figure.wires for box in wire.targets]
    line = LineSolver()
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
    # Boxes that are pinned to the top or bottom have that row alone, so that no frame reaches into
    # it.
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
