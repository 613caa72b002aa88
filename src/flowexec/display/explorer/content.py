"""All that the page shows of a graph, as data for its script."""

from __future__ import annotations

from typing import Any

from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.diagram.captions import box_caption
from flowexec.display.diagram.diagram import Diagram
from flowexec.display.structure.parts import Part
from flowexec.display.view import View
from flowexec.graph.tensor import Tensor


def content_of(diagram: Diagram) -> dict[str, Any]:
    """Return the parts, the tensors and the links, which refer to each other by their places.

    The first part is the root. Each comes before its children, which are in the order of the flow
    and form no cycle. A link is [source leaf, target leaf, tensor], where a result that nothing
    takes has no target, and a control input has no tensor.
    """
    view = diagram.view
    parts = {part: index for index, part in enumerate(view.tree.root.walk())}
    opened = {x for box in diagram.boxes for x in box.ancestors()}
    tensors: dict[Tensor, int] = {}

    def place(tensor: Tensor | None) -> int | None:
        return None if tensor is None else tensors.setdefault(tensor, len(tensors))

    links: list[list[int | None]] = []
    for leaf in view.tree.leaves:
        links += [[parts[x.source], parts[leaf], place(x.tensor)] for x in leaf.sources]
        links += [[parts[leaf], None, place(x)] for x in leaf.unused]
    return {
        "alarms": list(map(w.printable, diagram.alarms)),
        "notes": list(map(w.printable, diagram.totals)),
        "parts": [
            {"parent": parts.get(x.parent) if x.parent else None, "open": x in opened}
            | (_described(x, view) if x.parent else {})
            for x in parts
        ],
        "tensors": [
            {
                "name": w.printable(x.name),
                "type": w.printable(view.type_of(x)),
                "unknown": traits.is_partly_unknown(view.shapes[x]),
            }
            for x in tensors
        ],
        "links": links,
    }


def _described(part: Part, view: View) -> dict[str, Any]:
    """`names` and `ops` are for searching, and have those of the folded nodes too."""
    caption, nodes = box_caption(part, view), [*part.nodes, *part.folded]
    names = [part.name, *part.aliases, *(node.name for node in nodes)]
    ops = [part.word, part.author_class, *(node.op for node in part.nodes)]
    return {
        "title": caption.title,
        "count": caption.count,
        "lines": caption.lines,
        "tags": caption.tags,
        "details": caption.details,
        "share": caption.share,
        "end": caption.is_end,
        "names": [w.printable(x) for x in dict.fromkeys(names)],
        "ops": [w.printable(x) for x in dict.fromkeys(ops) if x],
    }
