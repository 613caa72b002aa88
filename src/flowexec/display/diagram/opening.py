"""Which groups are drawn open."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from flowexec.core.errors import NotFoundError, suggestion
from flowexec.display.diagram.bundles import Flow, bundled
from flowexec.display.diagram.groups import Group, Part, Tree, nodes_in
from flowexec.display.diagram.wiring import Wiring

MOST_BOXES = 400
# The children that a group shows without bundles: at the top, and when it is asked for by name.
_MOST_AT_TOP, _MOST_ON_REQUEST = 120, 200
# A scope that holds most of the graph opens by itself, up to this many boxes in all.
_MOST_UNASKED = 80


class Opening:
    """`contents` has the parts of each open group. `refused` are those there was no room for."""

    def __init__(self, tree: Tree, wiring: Wiring) -> None:
        self._tree, self._wiring = tree, wiring
        self._flows: dict[Group, Flow] = {}
        self._bundled: dict[Group, list[Part]] = {}
        self.contents: dict[Group, list[Part]] = {}
        self.refused: list[Group] = []

    def find(self, name: str, known: set[str]) -> list[Part]:
        """What `name` stands for: nothing if it is `known`, but has no box in this drawing."""
        for spelling in name, name.rstrip("/"):
            if spelling in known:
                return self._tree.named.get(spelling, [])
        groups = [self._tree.root]
        for group in groups:
            groups += [part for part in self._bundles(group) if isinstance(part, Group)]
        bundles = {group.name: group for group in groups if group.kind == "bundle"}
        if name in bundles:
            return [bundles[name]]
        inner = [full for full in sorted(known) if full.endswith(f"/{name}")][:3]
        hint = f"; did you mean {' or '.join(map(repr, inner))}?" if inner else ""
        hint = hint or suggestion(name, sorted({*known, *bundles}))
        raise NotFoundError(f"the graph has no scope or node {name!r} to expand{hint}")

    def open(self, wanted: Sequence[Part]) -> None:
        """Open the `wanted` groups, all that hides a wanted part, and what opens by itself."""
        root, boxes, unasked = self._tree.root, 1, 0
        # Groups nest, so one that has a node of a wanted part, and is no smaller, holds it.
        sizes = {nodes_in(x)[0]: len(nodes_in(x)) for x in _largest_first(wanted) if nodes_in(x)}
        asked = set(wanted)
        pending = [root]
        for group in pending:
            size = len(group.nodes)
            is_needed = any(sizes.get(node, size + 1) <= size for node in group.nodes)
            is_plain = group.kind == "graph" or (group.kind == "scope" and group.is_small)
            is_main = group.kind == "scope" and 2 * size > len(root.nodes)
            if not (is_needed or is_plain or is_main):
                continue
            parts = self._parts(group, group in asked)
            if not (is_needed or is_plain) and unasked + len(parts) > _MOST_UNASKED:
                continue
            if boxes + len(parts) - 1 > MOST_BOXES:
                self.refused.append(group)
                continue
            boxes += len(parts) - 1
            unasked += len(parts) * (is_main or group is root)
            self.contents[group] = parts
            pending += [part for part in parts if isinstance(part, Group)]
            if group.kind == "holder" and group in asked:
                asked.update(parts)

    def _parts(self, group: Group, is_asked_for: bool) -> list[Part]:
        if is_asked_for and len(group.children) <= _MOST_ON_REQUEST:
            if len(self._flow(group).links) <= 2 * _MOST_ON_REQUEST:
                return group.children
        elif group is self._tree.root and self._flow(group).is_readable(_MOST_AT_TOP):
            return group.children
        return self._bundles(group)

    def _bundles(self, group: Group) -> list[Part]:
        if group not in self._bundled:
            self._bundled[group] = bundled(group, self._flow(group), self._wiring)
        return self._bundled[group]

    def _flow(self, group: Group) -> Flow:
        if group not in self._flows:
            self._flows[group] = Flow(group.children, self._wiring)
        return self._flows[group]


def _largest_first(parts: Iterable[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: -len(nodes_in(part)))
