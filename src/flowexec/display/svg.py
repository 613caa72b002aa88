"""This module lays out a diagram and paints it as SVG."""

from __future__ import annotations

import textwrap
from typing import Literal

from flowexec.display import painting
from flowexec.display import wording as w
from flowexec.display.diagram.diagram import Diagram
from flowexec.display.layout.figure import Box, Figure, Frame, Wire
from flowexec.display.layout.placing import lay_out
from flowexec.display.picture import Picture
from flowexec.display.structure.parts import Part

_MARGIN = 10
_NOTE_LENGTH = 100


def picture_of(diagram: Diagram) -> Picture:
    """Return a picture of the diagram, with its alarms and notes above it."""
    page, elements = _painted(diagram)
    lines = [
        (line, index < len(diagram.alarms))
        for index, note in enumerate([*diagram.alarms, *diagram.notes])
        for line in textwrap.wrap(w.printable(note), _NOTE_LENGTH, subsequent_indent="    ")
    ]
    notes = [painting.paint_note(painting.LINE * row, *line) for row, line in enumerate(lines)]
    top = _MARGIN + (painting.LINE * len(notes) + _MARGIN) * bool(notes)
    width = max([page.width, *(painting.text_width(line) for line, _ in lines)]) + 2 * _MARGIN
    body = [
        f'<g transform="translate({_MARGIN} {_MARGIN})">{"".join(notes)}</g>',
        f'<g transform="translate({_MARGIN} {top})">',
        *elements,
        "</g>",
    ]
    height, font = top + page.height + _MARGIN, (painting.FONTS, painting.FONT_SIZE)
    return Picture("\n".join(body), width, height, "A dataflow graph", *font)


def _painted(diagram: Diagram) -> tuple[Frame, list[str]]:
    """Lay out the diagram, and return the page's frame and the SVG elements in painting order."""
    figure = Figure()
    frames: dict[Part | None, Frame] = {None: figure.page}
    for group, title in diagram.frames.items():
        frames[group] = Frame(frames[diagram.frame_of[group]], painting.title_width(title))
        figure.frames.append(frames[group])
    boxes: dict[Part, Box] = {
        part: Box(frames[diagram.frame_of[part]], *painting.box_size(caption), _side(part))
        for part, caption in diagram.boxes.items()
    }
    figure.boxes += boxes.values()
    for edge, label in diagram.edges:
        targets = [boxes[part] for part in edge.targets]
        figure.wires.append(Wire(boxes[edge.source], targets, *painting.label_size(label)))
    lay_out(figure)
    elements = [
        painting.paint_frame(frames[group], title, w.clip(group.name, 140))
        for group, title in diagram.frames.items()
    ]
    for wire, (_, label) in zip(figure.wires, diagram.edges, strict=True):
        elements += [painting.paint_edge(route, label) for route in wire.routes]
    elements += [painting.paint_box(boxes[part], text) for part, text in diagram.boxes.items()]
    return figure.page, elements


def _side(part: Part) -> Literal["top", "bottom"] | None:
    """Return the row that a part is pinned to, if it is an input or output of a function or
    model.
    """
    words = {leaf.op_name for leaf in part.leaves} if part.is_end else set()
    if words == {"input"} and not any(leaf.sources for leaf in part.leaves):
        return "top"
    return "bottom" if words == {"output"} else None
