"""This module defines `Explorer`, which assembles the page for a file or a notebook's cell."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import json
import os
import string
import zlib
from importlib import resources
from pathlib import Path

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.system.collector import collector_paused
from flowexec.core.system.files import write_atomically
from flowexec.display import wording as w
from flowexec.display.diagram.diagram import Diagram
from flowexec.display.explorer.content import content_of
from flowexec.display.summary import Summary
from flowexec.display.svg import picture_of

# These are joined into one module in this order, so they share their top-level names.
_SCRIPTS = (
    "dom.js",
    "graph.js",
    "captions.js",
    "ordering.js",
    "placing.js",
    "layout.js",
    "painting.js",
    "viewport.js",
    "search.js",
    "panel.js",
    "main.js",
)
_FRAME_STYLE = (
    "display:block;box-sizing:border-box;width:100%;height:640px;resize:vertical;"
    "border:1px solid rgba(128,128,128,0.4);border-radius:6px"
)


class Explorer:
    """An interactive view of a graph, made by `show().explore()`.

    A notebook shows it, and `save` writes it as a page.
    """

    def __init__(self, diagram: Diagram, signature: str) -> None:
        self._diagram, self._signature = diagram, signature
        self._title = signature.partition("(")[0] or "Dataflow graph"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which needs no other file and no network."""
        if Path(path).suffix.lower() not in (".html", ".htm", ""):
            raise InvalidArgumentError(
                f"an explorer is HTML, so cannot be saved as {path}; show().save writes SVG"
            )
        write_atomically(Path(path), self._page(self._title).encode())

    def __repr__(self) -> str:
        size = w.counted(len(self._diagram.view.tree.leaves), "node")
        return (
            f"<Explorer of {w.printable(self._title)}, {size}:"
            " show it in a notebook, or write a page with .save('model.html')>"
        )

    def _repr_html_(self) -> str:
        # In a notebook that is not trusted, JupyterLab removes the frame and keeps the picture.
        with collector_paused():
            fallback = picture_of(self._diagram).inline()
        return (
            f'<iframe sandbox="allow-scripts" title="{_escaped(self._title)}"'
            f' style="{_FRAME_STYLE}" srcdoc="{html.escape(self._page(self._title))}">'
            f"{fallback}</iframe>"
        )

    def _page(self, title: str) -> str:
        """Return the text of the page."""
        script = "\n".join(map(_resource, _SCRIPTS))
        return string.Template(_resource("page.html")).substitute(
            title=_escaped(title),
            signature=_escaped(self._signature),
            alarms="\n".join(map(_escaped, self._diagram.alarms)),
            notes="\n".join(map(_escaped, self._diagram.totals)),
            summary=Summary(self._diagram.view)._repr_html_(),
            content=self._packed_content,
            style=_resource("page.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )

    @functools.cached_property
    def _packed_content(self) -> str:
        """The page's data.

        It is compressed since notebooks store it, and base64 holds no markup.
        """
        with collector_paused():
            text = json.dumps(content_of(self._diagram), separators=(",", ":"), allow_nan=False)
        return base64.b64encode(zlib.compress(text.encode())).decode()


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _escaped(text: str) -> str:
    return html.escape(w.printable(text))
