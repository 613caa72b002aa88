"""The tree of name scopes and subgraphs, any branch of which can be drawn as one box."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, TypeAlias

from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import subgraphs

# A graph or subgraph of no more nodes than this is drawn whole.
SMALL = 50
# Scopes below this depth are part of their nodes' names.
_DEEPEST = 24

# A "holder" is a node with its subgraphs, and a "bundle" is some of a crowded group's children.
Kind: TypeAlias = Literal["graph", "scope", "holder", "bundle"]
Part: TypeAlias = "Node | Group"


class Group:
    """`name` is what `expand` knows it by. Names within it are shown without `prefix`."""

    def __init__(
        self, kind: Kind, name: str, prefix: str, children: list[Part], is_small: bool = False
    ) -> None:
        self.kind, self.name, self.prefix, self.children = kind, name, prefix, children
        self.is_small = is_small  # whether its graph is
        self.nodes: list[Node] = [node for child in children for node in nodes_in(child)]


def nodes_in(part: Part) -> Sequence[Node]:
    return part.nodes if isinstance(part, Group) else (part,)


class Tree:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self._members: dict[Graph, list[Node]] = defaultdict(list)
        for node in nodes:
            self._members[node.graph].append(node)
        # A scope of one part is drawn as that part, so a part may have several names.
        self.named: dict[str, list[Part]] = defaultdict(list)
        self.root = self._graph(graph, "")

    def _graph(self, graph: Graph, outer_scope: str) -> Group:
        own_prefix, nodes = getattr(graph, "prefix", ""), self._members[graph]
        entries = []
        for node in nodes:
            # The nodes of an imported subgraph keep the names that they had in the file.
            prefix = next(p for p in (own_prefix, outer_scope, "") if node.name.startswith(p))
            ends = [at + 1 for at, char in enumerate(node.name) if char == "/" and at > len(prefix)]
            entries.append(([node.name[:end] for end in ends[:_DEEPEST]], self._leaf(node)))
        is_small = len(nodes) <= SMALL
        children = self._children(entries, 0, is_small)
        return self._note(Group("graph", own_prefix.rstrip("/"), own_prefix, children, is_small))

    def _leaf(self, node: Node) -> Part:
        scope = node.name[: node.name.rfind("/") + 1]
        inner = [self._graph(subgraph, scope) for subgraph in subgraphs(node)]
        if not (children := [group for group in inner if group.nodes]):
            self.named[node.name].append(node)
            return node
        return self._note(Group("holder", node.name, f"{node.name}/", [*children, node]))

    def _children(
        self, entries: list[tuple[list[str], Part]], depth: int, is_small: bool
    ) -> list[Part]:
        scopes = {path[depth] for path, _ in entries if len(path) > depth}
        sorted_out: dict[str | Part, list[tuple[list[str], Part]]] = defaultdict(list)
        for path, part in entries:
            # A node that is named like a scope is its result, and belongs in it.
            scope = path[depth] if len(path) > depth else f"{part.name}/"
            sorted_out[scope if scope in scopes else part].append((path, part))
        children: list[Part] = []
        for key, inner in sorted_out.items():
            if not isinstance(key, str):
                children.append(key)
                continue
            parts = self._children(inner, depth + 1, is_small)
            children += (
                parts if len(parts) == 1 else [Group("scope", key[:-1], key, parts, is_small)]
            )
            self.named[key[:-1]].append(children[-1])
        return children

    def _note(self, group: Group) -> Group:
        self.named[group.name].append(group)
        return group
