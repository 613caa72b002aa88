"""A diagram, laid out and painted, as SVG for a page or for a file."""

from __future__ import annotations

from flowexec.display import painting
from flowexec.display import wording as w
from flowexec.display.diagram.diagram import Diagram
from flowexec.display.diagram.groups import Group, Part
from flowexec.display.layout.figure import Box, Figure, Frame, Wire
from flowexec.display.layout.placing import lay_out

_MARGIN = 10
# In a narrow cell a drawing shrinks this far, and then scrolls.
_SMALLEST_SCALE = 0.8
# A file cannot take its colours from a page, so it brings a background and follows the system.
_OWN_COLOURS = (
    "<style>@media (prefers-color-scheme:dark){.flowexec-file{color:#e6edf3}"
    ".flowexec-file>rect{fill:#0d1117}}</style>"
    '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
)


class Svg:
    def __init__(self, diagram: Diagram) -> None:
        page, elements = _painted(diagram)
        notes = [
            painting.paint_text(0, painting.LINE * index, note, 'opacity=".8"')
            for index, note in enumerate(diagram.notes)
        ]
        top = _MARGIN + (painting.LINE * len(notes) + _MARGIN) * bool(notes)
        self._width = max([page.width, *map(painting.text_width, diagram.notes)]) + 2 * _MARGIN
        self._height = top + page.height + _MARGIN
        self._body = "\n".join(
            [
                f'<g transform="translate({_MARGIN} {_MARGIN})">{"".join(notes)}</g>',
                f'<g transform="translate({_MARGIN} {top})">',
                *elements,
                "</g>",
            ]
        )

    def inline(self) -> str:
        smallest = round(self._width * _SMALLEST_SCALE)
        style = f"display:block;height:auto;max-width:100%;min-width:{smallest}px"
        svg = self._svg(f'style="{style}"', "")
        return f'<div class="{w.NOT_MATHS}" style="overflow-x:auto">{svg}</div>'

    def standalone(self) -> str:
        return self._svg('class="flowexec-file" color="#1f2328"', _OWN_COLOURS) + "\n"

    def _svg(self, look: str, backdrop: str) -> str:
        width, height = self._width, self._height
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            f' viewBox="0 0 {width} {height}" role="img" aria-label="A dataflow graph" {look}'
            f' font-family="{painting.FONTS}" font-size="{painting.FONT_SIZE}"'
            f' fill="currentColor">{backdrop}\n{self._body}</svg>'
        )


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
