"""This module chooses the boxes, frames and edges of a drawing from a graph's tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from flowexec.display import wording as w
from flowexec.display.diagram import captions
from flowexec.display.diagram.edges import find_edges
from flowexec.display.structure.grouping import MOST_COLUMNS, MOST_ROWS
from flowexec.display.structure.lookup import outermost
from flowexec.display.structure.opening import OpenGroups
from flowexec.display.structure.parts import Part, extent, levels_of
from flowexec.display.values import count_parameters
from flowexec.display.view import View

MOST_BOXES = 400
_MOST_BY_DEFAULT = 48
_OPS_SHOWN = 5


class Diagram:
    """The boxes, frames and edges that a drawing shows, with their captions.

    If there are `centres`, the drawing keeps only those parts and their neighbours. `frames` maps
    each open scope or subgraph to its title. `alarms` say why the graph cannot run, and `notes`
    give totals and say what is not shown.
    """

    def __init__(
        self, view: View, centres: Sequence[Part], depth: int, expand: Sequence[str]
    ) -> None:
        self.view, root = view, view.tree.root
        centres = [] if root in centres else outermost(list(centres))
        blocks = list(filter(_is_drawn_alone, centres))
        near = [x for centre in centres if centre not in blocks for x in _near(centre, depth)]
        tops = outermost([*blocks, *near]) or [root]
        self.opening = OpenGroups(view.tree, tops)
        for top in tops if len(blocks) <= MOST_COLUMNS else ():
            if top in blocks or top is root:
                self.opening.open(top)
        self.opening.fill(_fits)
        refused = self.opening.expand(view.names, expand, MOST_BOXES)

        boxes = self.opening.boxes()
        context = _disjoint_from(_beside(blocks), tops) if depth else []
        place = {part: index for index, part in enumerate(root.walk())}
        boxes = sorted([*boxes, *context], key=place.__getitem__)
        is_cut = len(boxes) > MOST_BOXES
        del boxes[MOST_BOXES:]
        self.boxes = {box: captions.box_caption(box, view) for box in boxes}
        self.frames: dict[Part, str] = {}
        self.frame_of: dict[Part, Part | None] = {}
        self._add_frames(boxes)
        box_of = {leaf: box for box in boxes for leaf in box.leaves}
        edges = find_edges(box_of, set(context))
        self.edges = [(x, captions.edge_caption(x.tensors, view)) for x in edges]
        for centre in filter(self.boxes.__contains__, centres):
            self.boxes[centre].is_centre = True
        self.alarms = view.tree.obstacles()
        self.notes = [] if root.children else ["An empty graph."]
        if centres:
            self._note_what_is_outside(centres, depth, box_of, context)
        weights = [] if root.is_user_made else root.all_weights()
        parameters = [w.counted(count_parameters(weights), "parameter")] * bool(weights)
        times = view.times.notes(_OPS_SHOWN) if view.times else []
        self.totals = parameters + times
        self.notes += times if centres else self.totals
        self._note_closed_groups(context, refused, is_cut)

    def _add_frames(self, boxes: Sequence[Part]) -> None:
        """Add a frame for each scope around a box, except unopened scopes that surround every
        box.
        """
        paths = {box: [x for x in box.ancestors() if x.has_frame][::-1] for box in boxes}
        shared = set.intersection(*map(set, paths.values())) if paths else set()
        shared -= self.opening.groups - {self.view.tree.root}
        for box, path in paths.items():
            outer = None
            for frame in (x for x in path if x not in shared):
                self.frames[frame], self.frame_of[frame] = captions.title_of(frame), outer
                outer = frame
            self.frame_of[box] = outer

    def _note_what_is_outside(
        self, centres: Sequence[Part], depth: int, box_of: dict[Part, Part], context: list[Part]
    ) -> None:
        """Say what a drawing around `centres` leaves out, both in its boxes and in its notes."""
        unseen: dict[tuple[Part, str], set[Part]] = defaultdict(set)
        for leaf, box in box_of.items():
            if box not in context:
                unseen[box, "input"].update(x.source for x in leaf.sources)
                unseen[box, "consumer"].update(x.target for x in leaf.consumers)
        for (box, noun), others in unseen.items():
            if count := len(others.difference(box_of)):
                self.boxes[box].lines.append(f"+ {w.counted(count, noun)} not shown")
        names = ", ".join(w.first_few([w.clip(x.name, 60) for x in centres], 3))
        if all(map(_is_drawn_alone, centres)):
            self.notes.append(f"Only {names}{', and what it is joined to' * bool(context)}.")
        else:
            total = w.counted(len(self.view.tree.leaves), "node")
            self.notes.append(f"{len(box_of):,} of {total}: those within {depth} of {names}.")

    def _note_closed_groups(self, context: list[Part], refused: list[Part], is_cut: bool) -> None:
        """Add notes on how to open a group, and on what the limit on boxes kept out."""
        closed = [x for x in self.boxes if x.children and x not in context]
        if closed:
            example = max(closed, key=lambda group: len(group.leaves))
            name = self.view.names.shortest(example, set(self.opening.visible()))
            self.notes.append(f"To open a stacked box: show(expand=[{name!r}])")
        limit = f"as a drawing has at most {MOST_BOXES} boxes; show().explore() has them all."
        if refused:
            self.notes.append(f"{w.counted(len(refused), 'group')} stayed closed, {limit}")
        if is_cut:
            self.notes.append(f"The last nodes are left out, {limit}")


def default_open_groups(view: View) -> OpenGroups:
    """Return the groups that are open when the user asks for nothing."""
    opening = OpenGroups(view.tree, [view.tree.root])
    opening.open(view.tree.root)
    opening.fill(_fits)
    return opening


def _fits(opening: OpenGroups, holds_most: bool) -> bool:
    """Return whether the boxes are few enough to show by default.

    There is more room if the group that was just opened holds most of the graph.
    """
    boxes = opening.boxes()
    if len(boxes) > _MOST_BY_DEFAULT:
        return False
    rows, columns = extent(levels_of([x for x in boxes if not x.is_end]))
    if holds_most:
        return rows <= MOST_ROWS + 2 and columns <= MOST_COLUMNS + 1
    return rows <= MOST_ROWS - 4 and columns <= MOST_COLUMNS - 1


def _disjoint_from(parts: list[Part], tops: list[Part]) -> list[Part]:
    """Return the parts that share no leaf with `tops`."""
    drawn = {leaf for top in tops for leaf in top.leaves}
    return [part for part in parts if drawn.isdisjoint(part.leaves)]


def _is_drawn_alone(centre: Part) -> bool:
    """Return whether a centre is drawn by itself, as any group but a control-flow node is."""
    return bool(centre.children) and centre.kind != "holder"


def _near(centre: Part, depth: int) -> list[Part]:
    """Return `centre`, and the ops at most `depth` edges upstream or downstream of it."""
    around = {centre, *centre.ancestors()}

    def unit(leaf: Part) -> Part:
        """Return the outermost holder that hides `leaf` from the centre, or else the leaf."""
        holders = [x for x in leaf.ancestors() if x.kind == "holder" and x not in around]
        return holders[-1] if holders else leaf

    found = {centre: None}
    for is_upstream in True, False:
        frontier = [centre]
        for _ in range(depth):
            others = (x for part in frontier for x in _linked(part, is_upstream))
            if not (frontier := [x for x in dict.fromkeys(map(unit, others)) if x not in found]):
                break
            found.update(dict.fromkeys(frontier))
    return list(found)


def _beside(blocks: Sequence[Part]) -> list[Part]:
    """Return the largest parts outside `blocks` that feed them or are fed by them."""
    around = {x for block in blocks for x in block.ancestors()}
    others = (x for block in blocks for way in (True, False) for x in _linked(block, way))
    largest = (next(x for x in (leaf, *leaf.ancestors()) if x.parent in around) for leaf in others)
    return [part for part in dict.fromkeys(largest) if part not in blocks]


def _linked(part: Part, is_upstream: bool) -> Iterator[Part]:
    """Yield the leaves outside `part` that feed it if `is_upstream`, and otherwise those it
    feeds.
    """
    inside = set(part.leaves)
    for leaf in part.leaves:
        ends = (
            (x.source for x in leaf.sources) if is_upstream else (x.target for x in leaf.consumers)
        )
        yield from (x for x in ends if x not in inside)
