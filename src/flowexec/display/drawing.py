"""This module defines `Drawing`, which `Graph.show` and `CompiledFunction.show` return."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.system.collector import collector_paused
from flowexec.core.system.files import write_atomically
from flowexec.core.types.dims import as_int
from flowexec.display import wording as w
from flowexec.display.diagram.diagram import Diagram, default_open_groups
from flowexec.display.explorer.page import Explorer
from flowexec.display.picture import Picture
from flowexec.display.structure.parts import Part
from flowexec.display.svg import picture_of
from flowexec.display.tensor_line import signature_html
from flowexec.display.view import View, names_to_expand
from flowexec.graph.endpoints import Ends
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import all_nodes
from flowexec.graph.tensor import Tensor


class Drawing:
    """A drawing of a graph, made by `show`.

    A notebook shows it as SVG. Elsewhere it prints as a list of boxes and edges.
    """

    def __init__(
        self,
        graph: Graph,
        around: object,
        depth: object,
        expand: object,
        trace: object,
        sizes: Mapping[str, Any],
        ends: Ends | None,
        signature: str,
    ) -> None:
        if (reach := as_int(depth)) is None or reach < 0:
            raise InvalidArgumentError(f"depth must be an int, 0 or more, not {depth!r}")
        self._signature = signature
        with collector_paused():
            view = View(graph, ends, sizes, trace)
            centres: list[Part] = []
            if around is not None:
                centres, node = _centres(view, around)
                # The node is folded into another, or no output needs it.
                if node is not None and not centres:
                    view = View(graph, ends, sizes, trace, [node])
                    centres = _box_of(view, node) or view.names.find(node.name)
            self._diagram = Diagram(view, centres, reach, names_to_expand(expand))

    @functools.cached_property
    def _picture(self) -> Picture:
        with collector_paused():
            return picture_of(self._diagram)

    def _repr_html_(self) -> str:
        return signature_html(self._signature) * bool(self._signature) + self._picture.inline()

    def explore(self) -> Explorer:
        """Return a view of the whole graph that opens and closes groups, pans, zooms and searches.

        It starts with the same groups open. A notebook shows it, and its `save` writes a page.
        """
        return Explorer(self._diagram, self._signature)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an SVG file, whose colours follow the system's theme."""
        if Path(path).suffix.lower() not in (".svg", ""):
            raise InvalidArgumentError(
                f"a drawing is SVG, so cannot be saved as {path}; explore().save writes HTML"
            )
        write_atomically(Path(path), self._picture.standalone().encode())

    def __repr__(self) -> str:
        diagram = self._diagram
        leaving: dict[Part, list[str]] = defaultdict(list)
        for edge, label in diagram.edges:
            targets = ", ".join(w.first_few([w.clip(box.name, 60) for box in edge.targets], 4))
            types = ", ".join(line for line, _ in label.lines)
            leaving[edge.source].append(f"{types} -> {targets}" if targets else types)
        rows = []
        for box, caption in diagram.boxes.items():
            name = w.clip(box.name, 60) + f" ×{caption.count:,}" * (caption.count > 1)
            about = "; ".join([*caption.lines, *(word for _, word in caption.tags)])
            first, *more = leaving[box] or [""]
            rows += [(name, about, first), *(("", "", line) for line in more)]
        above = [*filter(None, [self._signature]), *diagram.alarms]
        return "\n".join(map(w.printable, [*above, *w.aligned(rows), *diagram.notes]))


def _centres(view: View, around: object) -> tuple[list[Part], Node | None]:
    """Return the parts that `around` refers to, and the node if it refers to a single node."""
    if isinstance(around, str):
        node = view.names.node(around)
        if node is not None and node._origin is None:
            return _box_of(view, node), node
        in_view = set(default_open_groups(view).visible())
        # A model's layer may share its name with one of its nodes. The user saw the layer, so it
        # wins.
        if node is None or view.names.is_part(around, in_view):
            if found := view.names.find(around, in_view):
                return found, None
            raise InvalidArgumentError(f"the outputs need nothing in {around!r}; name a node of it")
    elif isinstance(around, Tensor | Node):
        node = around.node if isinstance(around, Tensor) else around
        if not any(x is node for x in all_nodes(view.tree.graph)):
            raise InvalidArgumentError(f"{around!r} belongs to another graph")
    else:
        raise InvalidArgumentError(f"around must be a tensor, a node or a name, not {around!r}")
    return _box_of(view, node), node


def _box_of(view: View, node: Node) -> list[Part]:
    """Return the part that shows `node`, in a list that is empty if the node is folded or
    unneeded.
    """
    leaf = view.tree.leaf_of.get(node)
    if leaf is None or node not in leaf.nodes:
        return []
    return [leaf.parent if leaf.parent and leaf.parent.kind == "holder" else leaf]
