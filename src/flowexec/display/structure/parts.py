"""This module defines the parts of the tree and the links between them, and sorts parts by flow."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from flowexec.core.types.dtypes import is_float
from flowexec.display.structure.ops import Importance
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

Kind: TypeAlias = Literal[
    "input",  # a leaf: an input of the graph, or a parameter of a subgraph
    "output",  # a leaf: an output of a function or a model
    "op",  # a leaf: one node, or all that one node of a model's file became
    "scope",  # what the author put under one name, or under names with one stem
    "holder",  # a control-flow node and its subgraphs
    "body",  # one of those subgraphs
    "layer",  # a product, with the bias, normalization and activation after it
    "repeat",  # several parts that are alike
    "stretch",  # parts that are together only because they are near each other
]


class Link(NamedTuple):
    """A tensor that flows from one leaf to another. A link with no tensor is a control input."""

    source: Part
    target: Part
    tensor: Tensor | None

    @property
    def carries_data(self) -> bool:
        """Whether the link carries real data, as against a mask, indexes or a control input."""
        if self.tensor is None or self.source.prepares_mask:
            return False
        return is_float(self.tensor.dtype) or self.source.importance > Importance.MOVE


class Part:
    """A leaf or a group. It is drawn as one box or, if it is open, as its children's boxes.

    The children are in flow order. `name` is the part's whole path, and `label` is its name within
    its parent.
    """

    def __init__(self, kind: Kind, name: str, label: str, children: Sequence[Part] = ()) -> None:
        self.kind, self.name, self.label, self.children = kind, name, label, list(children)
        self.leaves: list[Part] = [x for child in children for x in child.leaves] or [self]
        self.parent: Part | None = None
        # These are the part's other names, such as scopes that held nothing else.
        self.aliases: list[str] = []
        # This is the class of the author's module, such as PyTorch's "Linear".
        self.author_class = ""
        # A frame shows the part's label, which its children's labels then leave out.
        self.has_frame = False

        # Only a leaf uses the following attributes.
        self.nodes: list[Node] = []
        self.folded: list[Node] = []
        self.outputs: list[Tensor] = []
        self.unused: list[Tensor] = []  # These results lead to no other leaf.
        # Each constant maps to the name of the argument that it is.
        self.constants: dict[Tensor, str] = {}
        self.weights: list[Tensor] = []
        self.sources: list[Link] = []
        self.consumers: list[Link] = []
        self.op_name = ""
        self.settings: list[str] = []  # These are the settings of its main node.
        self.prepares_mask = False  # It only moves or compares bools, integers and masks.
        self.fingerprint = 0  # Leaves with equal ops, settings and shapes have equal fingerprints.

        self.async_nodes: int = sum(child.async_nodes for child in children)
        self.importance: Importance = max(
            (child.importance for child in children), default=Importance.MOVE
        )
        self.is_user_made: bool = all(
            child.is_user_made for child in children
        )  # A user-made part has no node from a model's file.

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r}>"

    @property
    def is_end(self) -> bool:
        """Whether the part is an input, an output, or a group of only those."""
        return all(leaf.kind in ("input", "output") for leaf in self.leaves)

    def ancestors(self) -> Iterator[Part]:
        """Yield the groups that contain this part, innermost first."""
        part = self.parent
        while part is not None:
            yield part
            part = part.parent

    def walk(self) -> Iterator[Part]:
        """Yield this part and its descendants, each before its children."""
        pending = [self]
        while pending:
            yield (part := pending.pop())
            pending += reversed(part.children)

    def all_weights(self) -> list[Tensor]:
        """Return the weights of all the part's leaves. A shared weight is listed once."""
        return list(dict.fromkeys(x for leaf in self.leaves for x in leaf.weights))

    def results(self) -> list[Tensor]:
        """Return the tensors that leave this part."""
        if not self.children:
            taken = {x.tensor for x in self.consumers}
            return [x for x in self.outputs if self.is_user_made or x in taken] or self.outputs[:1]
        inside, found = set(self.leaves), []
        for leaf in self.leaves:
            found += [x.tensor for x in leaf.consumers if x.target not in inside]
            found += leaf.outputs if leaf.kind == "output" else self.unused_of(leaf)
        return [x for x in dict.fromkeys(found) if x is not None]

    def unused_of(self, leaf: Part) -> list[Tensor]:
        """Return those of a leaf's unused results that are results of this part too."""
        if leaf is self or not leaf.unused:
            return leaf.unused
        # An unused size is only a by-product, as in `batch, _ = fx.shape(x)`, and so is a tensor
        # that stays in a subgraph. A holder comes after the nodes that it holds, so the last leaf
        # is in the outer graph.
        home = self.leaves[-1].outputs[0].graph if self.leaves[-1].outputs else None
        return [x for x in leaf.unused if x._facts.value is None and home in (None, x.graph)]


def links_between(parts: Sequence[Part]) -> list[list[int]]:
    """Return, for each part, the indexes in `parts` of the other parts that feed it."""
    place = {leaf: index for index, part in enumerate(parts) for leaf in part.leaves}
    found = []
    for index, part in enumerate(parts):
        sources = (place.get(x.source, index) for leaf in part.leaves for x in leaf.sources)
        found.append([x for x in dict.fromkeys(sources) if x != index])
    return found


def in_flow_order(parts: Sequence[Part]) -> list[Part]:
    """Sort parts that form no cycle so that each comes just before its first use.

    The longest branch goes first. So the same structure gets the same order wherever it occurs,
    whatever order the file had, and each branch stays contiguous.
    """
    sources = links_between(parts)
    first = _depth_first(sources, range(len(parts)))
    depths = _depths(sources, first)
    for some in sources:
        some.sort(key=lambda index: -depths[index])
    used = {index for some in sources for index in some}
    order = _depth_first(sources, (index for index in first if index not in used))
    return [parts[index] for index in order]


def in_given_order(parts: Sequence[Part]) -> list[Part]:
    """Sort parts that form no cycle topologically, moving a part only if an earlier one needs
    it.
    """
    return [parts[index] for index in _depth_first(links_between(parts), range(len(parts)))]


def levels_of(parts: Sequence[Part]) -> dict[Part, int]:
    """Return the row of each part in a drawing.

    A part with no inputs is just above its first use.
    """
    sources = links_between(parts)
    depths = _depths(sources, _depth_first(sources, range(len(parts))))
    lowest: dict[int, int] = {}
    for index, some in enumerate(sources):
        for other in some:
            if not sources[other]:
                lowest[other] = min(lowest.get(other, len(parts)), depths[index] - 1)
    return {part: lowest.get(index, depths[index]) for index, part in enumerate(parts)}


def extent(levels: Mapping[Part, int]) -> tuple[int, int]:
    """Return how many rows there are, and the most parts in one."""
    rows = Counter(levels.values())
    return len(rows), max(rows.values(), default=0)


def cuts_in(sources: Sequence[Sequence[int]]) -> list[int]:
    """Return, for each index in a flow, how many earlier parts are used at that index or after
    it.
    """
    last_use = list(range(len(sources)))
    for index, some in enumerate(sources):
        for source in some:
            last_use[source] = index
    changes = [0] * (len(sources) + 1)
    for index, last in enumerate(last_use):
        changes[index + 1] += 1
        changes[last + 1] -= 1
    return list(itertools.accumulate(changes))


def _depths(sources: Sequence[Sequence[int]], order: Iterable[int]) -> list[int]:
    depths = [0] * len(sources)
    for index in order:
        depths[index] = max((depths[x] + 1 for x in sources[index]), default=0)
    return depths


def _depth_first(sources: Sequence[Sequence[int]], starts: Iterable[int]) -> list[int]:
    """Return `starts` and everything that feeds them, each after its sources."""
    order, seen = [], set()
    path: list[int] = []
    pending = [iter(starts)]
    while pending:
        if (index := next(pending[-1], None)) is None:
            pending.pop()
            order += path[-1:]
            del path[-1:]
        elif index not in seen:
            seen.add(index)
            path.append(index)
            pending.append(iter(sources[index]))
    return order
