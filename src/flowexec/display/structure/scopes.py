"""This module nests the leaves by the scopes in their names, and by the subgraphs that they are
in.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from flowexec.display.structure.cycles import divide
from flowexec.display.structure.grouping import grouped
from flowexec.display.structure.ops import ONNX_CONTROL_FLOW, Importance
from flowexec.display.structure.parts import Part, in_flow_order, in_given_order
from flowexec.display.structure.wiring import is_shown_open
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, subgraphs

# A graph with at most this many of the user's own nodes shows them all, in the order of the code.
SMALL = 50
# Scopes deeper than this are treated as part of their nodes' names.
_DEEPEST = 24
# TensorFlow makes these scopes for its calls, and no author chose them.
_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|Func")


class _Entry(NamedTuple):
    """A leaf or a holder, with the scopes that it is in and the module class of each scope."""

    part: Part
    scopes: Sequence[str]
    classes: Sequence[str]


class Nesting:
    """The builder of the tree from its leaves. The result is `root`."""

    def __init__(self, leaves: Sequence[Part], graph: Graph) -> None:
        self._members: dict[Graph, list[Part]] = defaultdict(list)
        for leaf in leaves:
            self._members[leaf.nodes[-1].graph if leaf.nodes else graph].append(leaf)
        # These groups belong to a small graph of the user's own, and open with their parent.
        self.small: set[Part] = set()
        self.root = self._graph(graph, "", [])

    def _graph(self, graph: Graph, name: str, outer: Sequence[str]) -> Part:
        """Return the group for a graph or a subgraph. `outer` is the path of its holder."""
        leaves = self._members[graph]
        is_small = sum(leaf.is_user_made and leaf.kind == "op" for leaf in leaves) <= SMALL
        entries = [self._entry(leaf, graph, name, outer) for leaf in leaves]
        by_part = {x.part: x for x in entries}
        is_plain = is_small and all(part.is_user_made for part in by_part)
        entries = [by_part[x] for x in (in_given_order if is_plain else in_flow_order)([*by_part])]
        children = self._children(entries, 0, f"{name}/" * bool(name), is_small)
        aliases: list[str] = []
        while len(inner := [x for x in children if not x.is_end]) == 1:
            if inner[0].kind != "scope" or inner[0] in self.small:
                break
            # A scope that holds the whole graph would only be a frame around it.
            aliases += [inner[0].name, *inner[0].aliases]
            at = children.index(inner[0])
            children[at : at + 1] = inner[0].children
        if not is_plain:
            children = grouped(children, f"{aliases[0] if aliases else name}/".lstrip("/"), True)
        group = Part("body", name, name.rpartition("/")[2], children)
        group.aliases, group.has_frame = aliases, True
        if is_plain:
            self.small.add(group)
        return group

    def _entry(self, leaf: Part, graph: Graph, home: str, outer: Sequence[str]) -> _Entry:
        """Give a leaf its name and label, and return it with its scopes within `graph`."""
        if not leaf.nodes or (leaf.kind == "input" and not isinstance(graph, Subgraph)):
            return _Entry(leaf, (), ())
        node = leaf.nodes[-1]
        whole = _path(node)
        path = whole[_shared_scopes(node, whole, outer) :]
        if len(path) > _DEEPEST:
            path[_DEEPEST:] = ["/".join(path[_DEEPEST:])]
        leaf.label = path[-1]
        leaf.name = node.name if node._origin is None else "/".join([*filter(None, [home]), *path])
        classes = node._origin.classes if node._origin else ()
        scopes = [] if leaf.kind == "input" else path[:-1]
        part = self._holder(leaf, whole) if is_shown_open(node) else leaf
        # Classes may be known only for the innermost scopes.
        padded = ("",) * len(scopes) + classes
        return _Entry(part, scopes, padded[len(padded) - len(scopes) :])

    def _holder(self, leaf: Part, path: Sequence[str]) -> Part:
        """Return a group of a control-flow node and its subgraphs, or the leaf if they show
        nothing.
        """
        node, bodies = leaf.nodes[-1], []
        for attr, subgraph in zip(node._def.function_attrs, subgraphs(node), strict=True):
            if self._members[subgraph]:
                name = f"{leaf.name}/{attr.removesuffix('_branch')}"
                name = subgraph.prefix.rstrip("/") if node._origin is None else name
                bodies.append(self._graph(subgraph, name, path))
        if not bodies:
            return leaf
        holder = Part("holder", leaf.name, leaf.label, [*bodies, leaf])
        holder.has_frame = True
        return holder

    def _children(
        self, entries: list[_Entry], depth: int, prefix: str, is_small: bool
    ) -> list[Part]:
        """Return a part for each scope at `depth`, and for each entry that is in no such scope."""
        scopes = {x.scopes[depth] for x in entries if len(x.scopes) > depth}

        def key(entry: _Entry) -> str | Part:
            if len(entry.scopes) > depth:
                return entry.scopes[depth]
            # A node that is named like a scope is its result, and belongs in it.
            is_result = len(entry.scopes) == depth and not entry.part.is_end
            return entry.part.label if is_result and entry.part.label in scopes else entry.part

        children: list[Part] = []
        pieces: Counter[str] = Counter()
        for scope, places in divide([x.part for x in entries], list(map(key, entries))):
            inner = [entries[index] for index in places]
            if isinstance(scope, str):
                pieces[scope] += 1
                children.append(self._scope(inner, depth, prefix, scope, pieces[scope], is_small))
            else:
                children.append(inner[0].part)
        is_plain = is_small and all(x.is_user_made for x in children)
        return in_given_order(children) if is_plain else in_flow_order(children)

    def _scope(
        self, entries: list[_Entry], depth: int, prefix: str, label: str, piece: int, is_small: bool
    ) -> Part:
        """Return the group for one piece of a scope, or its only part if it has just one."""
        name = prefix + label
        children = self._children(entries, depth + 1, f"{name}/", is_small)
        is_plain = is_small and all(x.is_user_made for x in children)
        if not is_plain:
            children = grouped(children, f"{name}/", False)
        classes = next((x.classes[depth:] for x in entries if x.classes[depth:]), [""])
        suffix = f" ({piece})" * (piece > 1)
        if len(children) > 1 or children[0].kind == "repeat":
            part = Part("scope", name + suffix, label + suffix, children)
            part.has_frame, part.aliases = True, [name] * bool(suffix)
            if is_plain:
                self.small.add(part)
        else:
            part = children[0]
            part.aliases.append(name)
            is_layer = sum(x.importance is Importance.PRODUCT for x in part.leaves) <= 1
            if not part.is_user_made and (is_layer or part.kind == "holder"):
                # The model's author named the layer, and only an exporter named its ops, so the
                # layer's name is used.
                part.aliases.append(part.name)
                part.name, part.label = name + suffix, label + suffix
            elif part.name != name:
                part.label = f"{label}/{part.label}"
        part.author_class = part.author_class or classes[0]
        return part


def _path(node: Node) -> list[str]:
    """Return a node's scopes and its own name, as its model's file has them if it came from one."""
    if node._origin is None:
        return [x for x in node.name.split("/") if x] or [node.name]
    path = [x for x in (node._origin.path or node.name).split("/") if x] or [node.name]
    if node._origin.op in ONNX_CONTROL_FLOW and (last := node.name.split("/")[-1]) != path[-1]:
        path.append(last)  # The nodes that an ONNX control-flow op became are shown separately.
    return [*(x for x in path[:-1] if not _CALL.fullmatch(x)), path[-1]]


def _shared_scopes(node: Node, path: Sequence[str], holder: Sequence[str]) -> int:
    """Return how many of a node's leading scopes only say which subgraph it is in."""
    if not isinstance(node.graph, Subgraph):
        return 0
    own = [x for x in node.graph.prefix.split("/") if x]
    prefixes = own, [x for x in own if not _CALL.fullmatch(x)], holder
    matches = (map(operator.eq, path[:-1], prefix) for prefix in prefixes)
    return max(sum(itertools.takewhile(bool, x)) for x in matches)
