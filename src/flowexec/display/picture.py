"""This module wraps SVG elements as a picture for a notebook's cell or for a file.

In a notebook that is not trusted, JupyterLab removes every SVG tag and keeps what lay inside it. So
the inline SVG holds a copy of itself as an `<img>`, in a `<desc>`, which browsers never draw. The
copy appears exactly where the SVG has been removed, with no script and no style rule.
"""

from __future__ import annotations

import base64
import html
import re
from dataclasses import dataclass

from flowexec.display.wording import NOT_MATHS

# In a narrow cell a picture shrinks this far, and then scrolls.
_SMALLEST_SCALE = 0.8
# A file cannot take its colours from a page, so it has its own background, which follows the
# system's theme. As an image it follows the page's `color-scheme` instead, which JupyterLab sets
# from its own theme.
_OWN_COLOURS = (
    "<style>@media (prefers-color-scheme:dark){.flowexec-file{color:#e6edf3}"
    ".flowexec-file>rect:first-of-type{fill:#0d1117}}</style>"
    '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
)
_HOVER_TEXT = re.compile(r"<title>[^<]*</title>")


@dataclass(frozen=True)
class Picture:
    """A finished picture, whose `body` is SVG elements that take their colour from
    `currentColor`.
    """

    body: str
    width: int
    height: int
    label: str
    font_family: str
    font_size: int

    def inline(self) -> str:
        """Return the picture as one HTML element, which is well-formed XML too."""
        smallest = round(self.width * _SMALLEST_SCALE)
        style = f"display:block;height:auto;max-width:100%;min-width:{smallest}px"
        svg = self._svg(f'style="{style}"', f"<desc>{self._image(style)}</desc>\n{self.body}")
        # The font size hides the labels that are left when the SVG's tags are removed.
        return f'<div class="{NOT_MATHS}" style="overflow-x:auto;font-size:0">{svg}</div>'

    def standalone(self) -> str:
        """Return the text of an SVG file."""
        return self._file(self.body) + "\n"

    def _image(self, style: str) -> str:
        """Return the copy of the picture that an untrusted notebook shows."""
        # An image shows no hover texts, so they would only make the notebook larger.
        data = base64.b64encode(self._file(_HOVER_TEXT.sub("", self.body)).encode()).decode()
        # The font size is for the `alt` text, in a viewer that refuses the image.
        return (
            f'<img alt="{html.escape(self.label)}" width="{self.width}" height="{self.height}"'
            f' style="{style};font-size:{self.font_size}px"'
            f' src="data:image/svg+xml;base64,{data}"/>'
        )

    def _file(self, body: str) -> str:
        return self._svg('class="flowexec-file" color="#1f2328"', f"{_OWN_COLOURS}\n{body}")

    def _svg(self, look: str, content: str) -> str:
        width, height, label = self.width, self.height, html.escape(self.label)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            f' viewBox="0 0 {width} {height}" role="img" aria-label="{label}" {look}'
            f' font-family="{self.font_family}" font-size="{self.font_size}"'
            f' fill="currentColor">{content}</svg>'
        )
