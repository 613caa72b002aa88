"""What `Graph.show` returns."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flowexec.core.collector import collector_paused
from flowexec.core.dims import as_int
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.files import write_atomically
from flowexec.display import wording as w
from flowexec.display.diagram.diagram import Diagram
from flowexec.display.diagram.groups import Part
from flowexec.display.diagram.neighbourhood import centre_of
from flowexec.display.picture import Picture
from flowexec.display.svg import picture_of
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor


class Drawing:
    """Made by `Graph.show`. It is SVG in a notebook, and elsewhere a list of boxes and edges."""

    def __init__(
        self,
        graph: Graph,
        around: Tensor | Node | str | None = None,
        depth: int = 2,
        expand: Iterable[Tensor | Node | str] = (),
    ) -> None:
        if (reach := as_int(depth)) is None or reach < 0:
            raise InvalidArgumentError(f"depth must be an int, 0 or more, not {depth!r}")
        centre = None if around is None else centre_of(graph, around)
        with collector_paused():
            self._diagram = Diagram(graph, centre, reach, _names(expand))

    @functools.cached_property
    def _picture(self) -> Picture:
        with collector_paused():
            return picture_of(self._diagram)

    def _repr_html_(self) -> str:
        return self._picture.inline()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an SVG file, whose colours follow the system's theme."""
        if Path(path).suffix.lower() not in (".svg", ""):
            raise InvalidArgumentError(f"a drawing is SVG, so cannot be saved as {path}")
        write_atomically(Path(path), self._picture.standalone().encode())

    def __repr__(self) -> str:
        leaving: dict[Part, list[str]] = defaultdict(list)
        for edge, label in self._diagram.edges:
            targets = ", ".join(w.first_few([w.clip(box.name, 60) for box in edge.targets], 4))
            types = ", ".join(line for line, _ in label.lines)
            leaving[edge.source].append(f"{types} -> {targets}" if targets else types)
        rows = []
        for box, caption in self._diagram.boxes.items():
            about = "; ".join([*caption.lines[:1], *(word for _, word in caption.tags)])
            first, *more = leaving[box] or [""]
            rows += [(w.clip(box.name, 60), about, first), *(("", "", line) for line in more)]
        return "\n".join([*w.aligned(rows), *self._diagram.notes])


def _names(expand: object) -> list[str]:
    is_one = isinstance(expand, str | Tensor) or not isinstance(expand, Iterable | None)
    items: Any = [expand] if is_one else () if expand is None else expand
    names = [
        x.node.name if isinstance(x, Tensor) else x.name if isinstance(x, Node) else x
        for x in items
    ]
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"expand must list names of scopes or nodes, not {expand!r}")
    return sorted(names)
