"""This module finds the parts that a user names in `expand` or `around`."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from flowexec.core.errors import InvalidArgumentError, NotFoundError, OpError, suggestion
from flowexec.display import wording as w
from flowexec.display.structure.parts import Part
from flowexec.display.structure.tree import Tree
from flowexec.graph.node import Node
from flowexec.graph.subgraph import all_nodes


class Names:
    """An index of parts by their paths, labels and path suffixes, and by the names of their
    nodes.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._parts: dict[str, list[Part]] = defaultdict(list)
        for part in tree.root.walk():
            for name in filter(None, dict.fromkeys([part.name, *part.aliases])):
                self._parts[name].append(part)

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        """Every node by name, shown or not.

        If a subgraph reuses a name, the main graph's node wins.
        """
        return {x.name: x for x in all_nodes(self._tree.graph)} | self._tree.graph._by_name

    def node(self, name: str) -> Node | None:
        """Return the node that has this name or has a tensor of this name, or else None."""
        stem, _, index = name.rpartition(":")
        if name not in self.nodes and stem in self.nodes and index.isdecimal():
            return self.nodes[stem].graph.tensor(name).node
        return self.nodes.get(name)

    def is_part(self, name: str, in_view: Collection[Part]) -> bool:
        """Return whether `name` is the path of a part, or the label of one in view."""
        return name.strip("/") in self._parts or any(x.label == name for x in in_view)

    def shortest(self, part: Part, in_view: Collection[Part]) -> str:
        """Return the shortest suffix of a part's path that finds only that part."""
        steps = part.name.split("/")
        for count in range(1, len(steps)):
            with contextlib.suppress(OpError):
                name = "/".join(steps[-count:])
                if self.find(name) == self.find(name, in_view) == [part]:
                    return name
        return part.name

    def find(self, name: str, in_view: Collection[Part] = ()) -> list[Part]:
        """Return the parts that `name` refers to. The list is empty if it names only unneeded
        nodes.

        A part that is `in_view` under that name is preferred. An output is not, since it is often
        named after the layer that makes it.
        """
        path = name.strip("/")
        if path == "*" and not self._parts:
            return []
        named = self._parts.get(name) or self._parts.get(path, [])
        labelled = [x for x in self._tree.root.walk() if x.label == name]
        for some in named, labelled:
            if seen := [x for x in some if x in in_view and x.kind != "output"]:
                return named if some is named else seen
        if named:
            return named
        if node := self.node(name):
            return self._holding([node])
        ending = self._matching(f".*/{re.escape(path)}")
        if found := outermost([*ending, *labelled]):
            return _one_of(found, name, in_view)
        if inside := [x for key, x in self.nodes.items() if key.startswith(f"{name.rstrip('/')}/")]:
            return self._holding(inside)
        # A long name is drawn with an ellipsis in its middle.
        glob = path.replace("\N{HORIZONTAL ELLIPSIS}", "*")
        if set(glob) & set("*?[") and (found := self._matching(f"(.*/)?{fnmatch.translate(glob)}")):
            return found
        if nodes := [x for key, x in self.nodes.items() if key.endswith(f"/{path}")]:
            found = [part for node in nodes for part in self._holding([node])]
            return _one_of(list(dict.fromkeys(found)), name, in_view)
        if path and (found := outermost(self._matching(f".*[._]{re.escape(path)}"))):
            return _one_of(found, name, in_view)
        raise NotFoundError(f"the graph has no layer, scope or node {name!r}{self._hint(path)}")

    def _matching(self, pattern: str) -> list[Part]:
        matches = re.compile(pattern, re.DOTALL).fullmatch
        found = (x for name, parts in self._parts.items() if matches(name) for x in parts)
        return list(dict.fromkeys(found))

    def _holding(self, nodes: Iterable[Node]) -> list[Part]:
        """Return a list of the smallest part that contains all the needed `nodes`.

        The list is empty if none of them is needed.
        """
        leaves = [self._tree.leaf_of[x] for x in nodes if x in self._tree.leaf_of]
        if not leaves:
            return []
        wanted = set(leaves)
        return [next(x for x in (leaves[0], *leaves[0].ancestors()) if wanted <= set(x.leaves))]

    def _hint(self, path: str) -> str:
        """Suggest a name, trying path suffixes as long as the user's first, and then whole
        paths.
        """
        count = path.count("/") + 1
        ends = {"/".join(name.split("/")[-count:]) for name in self._parts}
        return suggestion(path, sorted(ends)) or suggestion(path, sorted(self._parts))


def outermost(parts: list[Part]) -> list[Part]:
    """Return the parts that are not inside any of the others."""
    found = dict.fromkeys(parts)
    return [part for part in found if found.keys().isdisjoint(part.ancestors())]


def _one_of(parts: list[Part], name: str, in_view: Collection[Part]) -> list[Part]:
    """Return the only match, or the matches that are in view. Raise if the name is ambiguous."""
    if len(parts) <= 1:
        return parts
    if seen := [part for part in parts if part in in_view]:
        return seen
    listed = ", ".join(w.first_few([repr(part.name) for part in parts], 4))
    raise InvalidArgumentError(
        f"{name!r} could be any of {listed}; give more of its path, or '*{name}' for them all"
    )
