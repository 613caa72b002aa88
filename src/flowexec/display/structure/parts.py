"""The parts of the tree, and the links between them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from flowexec.core.types.dtypes import is_float
from flowexec.display.structure.ops import Rank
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
    """A tensor that flows from one leaf to another. With no tensor, it is a control input."""

    source: Part
    target: Part
    tensor: Tensor | None

    @property
    def carries_data(self) -> bool:
        """Whether it is more than a mask, some indexes or a control input."""
        if self.tensor is None or self.source.prepares_mask:
            return False
        return is_float(self.tensor.dtype) or self.source.rank > Rank.MOVE


class Part:
    """A box, or if it is open, the boxes of its children, which are in the order of the flow.

    `name` is its whole path, and `label` is what it is called within its parent.
    """

    def __init__(self, kind: Kind, name: str, label: str, children: Sequence[Part] = ()) -> None:
        self.kind, self.name, self.label, self.children = kind, name, label, list(children)
        self.leaves: list[Part] = [x for child in children for x in child.leaves] or [self]
        self.parent: Part | None = None
        self.aliases: list[str] = []  # the scopes that it stands for, as they held nothing else
        self.author_class = ""  # such as PyTorch's "Linear"
        self.has_frame = False  # whether its children's labels leave out its own

        # Only a leaf has these.
        self.nodes: list[Node] = []
        self.folded: list[Node] = []
        self.outputs: list[Tensor] = []
        self.unused: list[Tensor] = []  # results that lead to no other leaf
        self.constants: dict[Tensor, str] = {}  # with the argument that each one is
        self.weights: list[Tensor] = []
        self.sources: list[Link] = []
        self.consumers: list[Link] = []
        self.word = ""  # its op
        self.settings: list[str] = []  # those of the node that does its work
        self.prepares_mask = False  # It only moves or compares bools, integers and masks.
        self.likeness = 0  # Leaves with one op, and the same settings and shapes, have one number.

        self.async_nodes: int = sum(child.async_nodes for child in children)
        self.rank: Rank = max((child.rank for child in children), default=Rank.MOVE)
        self.is_own: bool = all(child.is_own for child in children)  # It holds none of a model.

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r}>"

    @property
    def is_end(self) -> bool:
        """Whether it is an input or an output, or a group of those."""
        return all(leaf.kind in ("input", "output") for leaf in self.leaves)

    def ancestors(self) -> Iterator[Part]:
        """Yield the groups that it is in, innermost first."""
        part = self.parent
        while part is not None:
            yield part
            part = part.parent

    def walk(self) -> Iterator[Part]:
        """Yield it and all the parts in it, each before its children."""
        pending = [self]
        while pending:
            yield (part := pending.pop())
            pending += reversed(part.children)

    def all_weights(self) -> list[Tensor]:
        """Return its leaves' weights. One that several share is there once."""
        return list(dict.fromkeys(x for leaf in self.leaves for x in leaf.weights))

    def results(self) -> list[Tensor]:
        """Return the tensors that leave it."""
        if not self.children:
            taken = {x.tensor for x in self.consumers}
            return [x for x in self.outputs if self.is_own or x in taken] or self.outputs[:1]
        inside, found = set(self.leaves), []
        for leaf in self.leaves:
            found += [x.tensor for x in leaf.consumers if x.target not in inside]
            found += leaf.outputs if leaf.kind == "output" else self.unused_of(leaf)
        return [x for x in dict.fromkeys(found) if x is not None]

    def unused_of(self, leaf: Part) -> list[Tensor]:
        """Return those of a leaf's unused results that are results of this part too."""
        if leaf is self or not leaf.unused:
            return leaf.unused
        # An unused size is a by-product, as in `batch, _ = fx.shape(x)`, and so is what stays in
        # a subgraph. A holder comes after the nodes that it holds.
        home = self.leaves[-1].outputs[0].graph if self.leaves[-1].outputs else None
        return [x for x in leaf.unused if x._facts.value is None and home in (None, x.graph)]


def links_between(parts: Sequence[Part]) -> list[list[int]]:
    """Return for each part the places in `parts` of those that it takes from."""
    place = {leaf: index for index, part in enumerate(parts) for leaf in part.leaves}
    found = []
    for index, part in enumerate(parts):
        sources = (place.get(x.source, index) for leaf in part.leaves for x in leaf.sources)
        found.append([x for x in dict.fromkeys(sources) if x != index])
    return found


def in_flow_order(parts: Sequence[Part]) -> list[Part]:
    """Sort parts that form no cycle so that each comes just before its first use.

    The longest branch goes first. So the order is the same wherever the flow is, whatever order
    the file had, and each branch stays in one piece.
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
    """Sort parts that form no cycle, moving one only if an earlier one takes from it."""
    return [parts[index] for index in _depth_first(links_between(parts), range(len(parts)))]


def levels_of(parts: Sequence[Part]) -> dict[Part, int]:
    """Return the row of each part in a drawing, where a source is just above its first use."""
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
    """Return for each place in a flow how many parts before it are used at it or after it."""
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
    """Return `starts` and all that they take from, each after its sources."""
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
