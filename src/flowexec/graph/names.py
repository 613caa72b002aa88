"""Give the nodes of a graph unique names, and find a node by its name."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING

from flowexec.core.errors import NotFoundError, suggestion
from flowexec.core.system.source import user_line, warn_at

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph
    from flowexec.graph.node import Node


class NameTable:
    """A source of names that are not in `taken`. The caller adds the names it uses to `taken`."""

    def __init__(self, taken: Container[str]) -> None:
        self._taken = taken
        # The search for a free suffix resumes from here, so that naming takes constant time.
        self._next_suffix: dict[str, int] = {}
        # This maps each name that a user gave twice to the name that its latest node got instead.
        self._repeats: dict[str, str] = {}

    def free(self, wanted: str) -> str:
        """Return `wanted`, with a suffix such as `_1` if that name is taken."""
        if wanted not in self._taken:
            return wanted
        suffix = self._next_suffix.get(wanted, 1)
        while (name := f"{wanted}_{suffix}") in self._taken:
            suffix += 1
        self._next_suffix[wanted] = suffix
        return name

    def release(self, name: str) -> None:
        """Let the suffix of a name that is no longer taken be used again."""
        wanted, _, suffix = name.rpartition("_")
        if wanted in self._next_suffix and suffix.isdecimal():
            self._next_suffix[wanted] = min(self._next_suffix[wanted], max(int(suffix), 1))

    def note_repeat(self, wanted: str, given: str) -> None:
        self._repeats[wanted] = given

    def warn_if_repeated(self, name: str) -> None:
        if name in self._repeats:
            warn_at(
                user_line(),
                f"several nodes were named {name!r}; that name means the first of them,"
                f" and the latest is {self._repeats[name]!r}",
            )


class ScopeTable(NameTable):
    """A source of name scopes that none of the first `count` nodes of a graph uses."""

    def __init__(self) -> None:
        self.count = 0
        self._used: set[str] = set()
        super().__init__(self._used)

    def add(self, node_names: Iterable[str]) -> None:
        for name in node_names:
            self.count += 1
            while name and name not in self._used:
                self._used.add(name)
                name = name.rpartition("/")[0]


def nodes_called(graph: Graph, name: str) -> list[Node]:
    """Return the nodes called `name`: the graph's own, then those of subgraphs being built."""
    found = [graph._own_node(name)]
    inner: Graph | None = graph._innermost()
    while inner is not None and inner is not graph:
        found.append(inner._own_node(name))
        inner = inner._outer
    return [node for node in found if node is not None]


def find_node(graph: Graph, name: str) -> Node:
    """Return the node called `name`. Warn if the name is ambiguous, and raise if there is none."""
    if not isinstance(name, str):
        raise NotFoundError(f"a node is found by its name, which is a string, not {name!r}")
    if not (found := nodes_called(graph, name)):
        raise NotFoundError(_why_missing(graph, name))
    node = found[0]
    node.graph._names.warn_if_repeated(node.name)
    if node.graph is graph and len(found) > 1:
        warn_at(
            user_line(),
            f"{name!r} means the node outside the function that is being built;"
            f" the one inside it is {found[1].name!r}",
        )
    return node


def _why_missing(graph: Graph, name: str) -> str:
    for holder in graph.nodes:
        for inner in _held_by(holder):
            if node := inner._own_node(name):
                return (
                    f"{node.name!r} is inside {holder.name!r} (op {holder.op}), where it cannot be"
                    " fetched, fed or used; take an output of that node"
                )
    return f"the graph has no node {name!r}{suggestion(name, graph._by_name)}"


def _held_by(holder: Node) -> Iterator[Graph]:
    """Yield the subgraphs of `holder`, at any depth."""
    for attr in holder._def.function_attrs:
        yield (inner := holder._attrs[attr])
        for node in inner.nodes:
            yield from _held_by(node)
