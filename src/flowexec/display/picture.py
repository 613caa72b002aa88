"""SVG elements as a picture for a notebook's cell, or for a file."""

from __future__ import annotations

from dataclasses import dataclass

from flowexec.display.wording import NOT_MATHS

# In a narrow cell a picture shrinks this far, and then scrolls.
_SMALLEST_SCALE = 0.8
# A file cannot take its colours from a page, so it brings a background and follows the system.
_OWN_COLOURS = (
    "<style>@media (prefers-color-scheme:dark){.flowexec-file{color:#e6edf3}"
    ".flowexec-file>rect{fill:#0d1117}}</style>"
    '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
)


@dataclass(frozen=True)
class Picture:
    """`body` is SVG elements that take their colour from `currentColor`."""

    body: str
    width: int
    height: int
    label: str
    font_family: str
    font_size: int

    def inline(self) -> str:
        smallest = round(self.width * _SMALLEST_SCALE)
        style = f"display:block;height:auto;max-width:100%;min-width:{smallest}px"
        svg = self._svg(f'style="{style}"', "")
        return f'<div class="{NOT_MATHS}" style="overflow-x:auto">{svg}</div>'

    def standalone(self) -> str:
        return self._svg('class="flowexec-file" color="#1f2328"', _OWN_COLOURS) + "\n"

    def _svg(self, look: str, backdrop: str) -> str:
        width, height = self.width, self.height
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            f' viewBox="0 0 {width} {height}" role="img" aria-label="{self.label}" {look}'
            f' font-family="{self.font_family}" font-size="{self.font_size}"'
            f' fill="currentColor">{backdrop}\n{self.body}</svg>'
        )
