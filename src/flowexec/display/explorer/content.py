"""This module turns a diagram's tree into the data that the page's script reads."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.diagram.captions import box_caption
from flowexec.display.diagram.diagram import Diagram
from flowexec.display.structure.parts import Part
from flowexec.display.values import stored_shape
from flowexec.display.view import View
from flowexec.graph.tensor import Tensor, short_name


def content_of(diagram: Diagram) -> dict[str, Any]:
    """Return the parts, the tensors and the links, which refer to each other by index.

    The first part is the root. Each part comes before its children, which are in topological order.
    A link is [source leaf, target leaf, tensor], where the tensor of a control input is None. The
    page starts at the part `first`, or with `centre` selected if there is one.
    """
    view = diagram.view
    parts = {part: index for index, part in enumerate(view.tree.root.walk())}
    opened = {x for box in diagram.boxes for x in box.ancestors()}
    tensors: dict[Tensor, int] = {}

    def place(tensor: Tensor | None) -> int | None:
        return None if tensor is None else tensors.setdefault(tensor, len(tensors))

    links = [
        [parts[x.source], parts[leaf], place(x.tensor)]
        for leaf in view.tree.leaves
        for x in leaf.sources
    ]
    described = [
        {
            "parent": parts[part.parent],
            "isOpen": part in opened,
            "unused": [place(x) for leaf in part.leaves for x in part.unused_of(leaf)],
            **_shown(part, view),
            **_searched(part, view),
        }
        for part in parts
        if part.parent is not None
    ]
    return {
        "parts": [{"parent": None, "isOpen": True}, *described],
        "tensors": [
            {
                "name": w.printable(x.name),
                "type": w.printable(view.type_of(x)),
                "isUnknown": traits.is_partly_unknown(view.shapes[x]),
            }
            for x in tensors
        ],
        "links": links,
        "first": next((parts[x] for x in diagram.boxes), None),
        "centre": next((parts[x] for x, text in diagram.boxes.items() if text.is_centre), None),
    }


def _shown(part: Part, view: View) -> dict[str, Any]:
    """Return the fields of a part that its box and the side panel show."""
    caption = box_caption(part, view)
    name, *details = map(w.printable, caption.details)
    return {
        "name": name,
        "title": caption.title,
        "count": caption.count,
        "lines": caption.lines,
        "tags": caption.tags,
        "details": details,
        "weightNames": _distinct(map(short_name, part.weights)),
        "share": caption.share,
        "isEnd": caption.is_end,
        "opensWithParent": part.kind == "body",
    }


def _searched(part: Part, view: View) -> dict[str, list[str]]:
    """Return the texts by which a search finds a part, including the names of its folded nodes."""
    nodes = [*part.nodes, *part.folded, *(x.node for x in part.weights)]
    # A weight may be held in another layout than its file has, and the panel shows both.
    shapes = [(x.dtype, shape) for x in part.weights for shape in (stored_shape(x), x.shape)]
    return {
        "names": _distinct([part.name, *part.aliases, *(node.name for node in nodes)]),
        "ops": _distinct([part.op_name, part.author_class, *(node.op for node in part.nodes)]),
        "outputs": _distinct(map(view.type_of, part.outputs)),
        "weights": _distinct(f"{dtype}{shape}" for dtype, shape in shapes),
    }


def _distinct(texts: Iterable[str]) -> list[str]:
    return [w.printable(text) for text in dict.fromkeys(texts) if text]
