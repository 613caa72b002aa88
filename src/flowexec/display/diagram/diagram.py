"""From a graph, and what the user asked to see of it, to captioned boxes, frames and edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from flowexec.display import wording as w
from flowexec.display.diagram import captions
from flowexec.display.diagram.captions import BoxCaption
from flowexec.display.diagram.edges import find_edges
from flowexec.display.diagram.groups import Group, Part, Tree, nodes_in
from flowexec.display.diagram.neighbourhood import neighbourhood
from flowexec.display.diagram.opening import MOST_BOXES, Opening
from flowexec.display.diagram.wiring import Wiring, maker
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import all_nodes, subgraphs


class Diagram:
    """`frames` has the title of each open scope or subgraph, and `notes` say what is not shown."""

    def __init__(
        self, graph: Graph, centre: Node | None, depth: int, expand: Sequence[str]
    ) -> None:
        home = graph if centre is None else centre.graph
        self._wiring = wiring = Wiring(home, [] if centre is None else [centre])
        nodes = wiring.nodes
        if centre is not None:
            near = neighbourhood(centre, depth)
            nodes = [node for node in nodes if node in near]
        tree = Tree(home, nodes)
        self._opening = Opening(tree, wiring)
        known = _names_and_scopes(graph) if expand else set()
        wanted = [part for name in expand for part in self._opening.find(name, known)]
        self._opening.open([*wanted, *([] if centre is None else [centre])])

        self.boxes: dict[Part, BoxCaption] = {}
        self.frames: dict[Group, str] = {}
        self.frame_of: dict[Part, Group | None] = {}
        self._add_contents(tree.root, None, tree.root.prefix)
        box_of = {node: box for box in self.boxes for node in nodes_in(box)}
        # In the order of the graph, which decides where a cycle of scopes is entered.
        self.boxes = {box: self.boxes[box] for box in dict.fromkeys(map(box_of.get, nodes)) if box}
        self.edges = [(x, captions.edge_caption(x.tensors)) for x in find_edges(wiring, box_of)]
        self.notes = [] if graph._nodes else ["An empty graph."]
        if centre is not None:
            self._mark_neighbourhood(graph, centre, depth, box_of)
        self._note_closed_groups()

    def _add_contents(self, group: Group, frame: Group | None, prefix: str) -> None:
        for part in self._opening.contents[group]:
            self.frame_of[part] = frame
            if isinstance(part, Node):
                self.boxes[part] = captions.node_caption(part, prefix, self._wiring)
            elif part not in self._opening.contents:
                self.boxes[part] = captions.group_caption(part, prefix, self._wiring)
            elif part.kind == "bundle":
                self._add_contents(part, frame, prefix)
            else:
                self.frames[part] = captions.title_of(part.name, prefix)
                self._add_contents(part, part, part.prefix)

    def _mark_neighbourhood(
        self, graph: Graph, centre: Node, depth: int, box_of: dict[Node, Part]
    ) -> None:
        self.boxes[box_of[centre]].is_centre = True
        unseen: dict[tuple[Part, str], set[Node]] = defaultdict(set)
        for node in self._wiring.nodes:
            for source in map(maker, self._wiring.sources(node)):
                if node in box_of and source not in box_of:
                    unseen[box_of[node], "input"].add(source)
                elif source in box_of and node not in box_of:
                    unseen[box_of[source], "consumer"].add(node)
        for (box, noun), others in unseen.items():
            self.boxes[box].lines.append(f"+ {w.counted(len(others), noun)} not shown")
        whole = self._wiring if centre.graph is graph else Wiring(graph, [centre])
        self.notes.append(
            f"{len(box_of):,} of {w.counted(len(whole.nodes), 'node')}:"
            f" those within {depth} of {w.clip(centre.name, 60)}."
        )

    def _note_closed_groups(self) -> None:
        closed = [box for box in self.boxes if isinstance(box, Group)]
        if closed:
            hidden = sum(len(group.nodes) - (group.kind == "holder") for group in closed)
            example = min(closed, key=lambda group: (len(group.name) > 40, -len(group.nodes)))
            self.notes += [
                f"Stacked boxes hold {w.counted(hidden, 'node')}. To open one:",
                f"show(expand=[{w.clip(example.name, 100)!r}])",
            ]
        if refused := self._opening.refused:
            self.notes.append(
                f"{w.counted(len(refused), 'group')} stayed closed, as a drawing has at most"
                f" {MOST_BOXES} boxes."
            )


def _names_and_scopes(graph: Graph) -> set[str]:
    names = set()
    for node in all_nodes(graph):
        for name in [node.name, *(inner.prefix[:-1] for inner in subgraphs(node))]:
            while name and name not in names:
                names.add(name)
                name = name.rpartition("/")[0]
    return names
