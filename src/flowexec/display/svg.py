"""A diagram, laid out and painted, as SVG for a page or for a file."""

from __future__ import annotations

from flowexec.display import painting
from flowexec.display import wording as w
from flowexec.display.diagram.diagram import Diagram
from flowexec.display.diagram.groups import Group, Part
from flowexec.display.layout.figure import Box, Figure, Frame, Wire
from flowexec.display.layout.placing import lay_out
from flowexec.display.picture import Picture

_MARGIN = 10


def picture_of(diagram: Diagram) -> Picture:
    page, elements = _painted(diagram)
    notes = [
        painting.paint_text(0, painting.LINE * index, note, 'opacity=".8"')
        for index, note in enumerate(diagram.notes)
    ]
    top = _MARGIN + (painting.LINE * len(notes) + _MARGIN) * bool(notes)
    width = max([page.width, *map(painting.text_width, diagram.notes)]) + 2 * _MARGIN
    body = [
        f'<g transform="translate({_MARGIN} {_MARGIN})">{"".join(notes)}</g>',
        f'<g transform="translate({_MARGIN} {top})">',
        *elements,
        "</g>",
    ]
    height, font = top + page.height + _MARGIN, (painting.FONTS, painting.FONT_SIZE)
    return Picture("\n".join(body), width, height, "A dataflow graph", *font)


def _painted(diagram: Diagram) -> tuple[Frame, list[str]]:
    figure = Figure()
    frames: dict[Group | None, Frame] = {None: figure.page}
    for group, title in diagram.frames.items():
        frames[group] = Frame(frames[diagram.frame_of[group]], painting.title_width(title))
        figure.frames.append(frames[group])
    boxes: dict[Part, Box] = {
        part: Box(frames[diagram.frame_of[part]], *painting.box_size(caption))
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
