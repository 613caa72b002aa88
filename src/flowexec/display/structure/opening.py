"""This module chooses the open groups: those that the user names, and those that there is room
for.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from flowexec.core.errors import InvalidArgumentError
from flowexec.display.structure.describing import is_block
from flowexec.display.structure.lookup import Names
from flowexec.display.structure.ops import Importance
from flowexec.display.structure.parts import Part
from flowexec.display.structure.repeats import without_numbers
from flowexec.display.structure.tree import Tree

_MOST_TRIES = 32


class OpenGroups:
    """The set of open groups among `tops` and their descendants."""

    def __init__(self, tree: Tree, tops: Sequence[Part]) -> None:
        self._tree, self._tops = tree, tops
        self.groups: set[Part] = set()

    def visible(self) -> Iterator[Part]:
        """Yield the open groups and the boxes, each group before what is in it."""
        pending = list(reversed(self._tops))
        while pending:
            yield (part := pending.pop())
            pending += reversed(part.children) if part in self.groups else ()

    def boxes(self) -> list[Part]:
        """Return the visible parts that are not open, each of which is drawn as a box."""
        return [part for part in self.visible() if part not in self.groups]

    def open(self, group: Part) -> None:
        """Open a group, and with it a holder's subgraphs and the scopes of a small graph."""
        if group.children or group is self._tree.root:
            self.groups.add(group)
        for child in group.children:
            if child.kind == "body" or child in self._tree.small:
                self.open(child)

    def fill(self, fits: Callable[[OpenGroups, bool], bool], also: Collection[str] = ()) -> None:
        """Open blocks, largest first, while the result `fits`. Then try groups of the kinds in
        `also`.

        Groups whose names differ only by a number open together, or not at all. The second argument
        of `fits` says whether they hold most of the graph, in which case little would be seen
        without them.
        """
        has_layers = any(
            x.importance is Importance.PRODUCT for top in self._tops for x in top.leaves
        )
        tried: set[Part] = set()
        for _ in range(_MOST_TRIES):
            families: dict[tuple[bool, str], list[Part]] = defaultdict(list)
            for box in self.boxes():
                if not box.children or box in tried or _is_in_later_repetition(box):
                    continue
                is_wanted = self._is_worth_opening(box, has_layers)
                if is_wanted or _is_one_of(box, also):
                    families[is_wanted, without_numbers(box.name)].append(box)
            if not families:
                return
            sizes = {key: sum(len(x.leaves) for x in some) for key, some in families.items()}
            family = families[max(families, key=lambda key: (key[0], sizes[key]))]
            tried.update(family)
            before = set(self.groups)
            for group in family:
                self.open(group)
            if not fits(self, self._is_most(family)):
                self.groups = before

    def expand(self, names: Names, wanted: Iterable[str], most_boxes: int | None) -> list[Part]:
        """Open the `wanted` parts and the groups around them. Return the groups that did not fit.

        An ambiguous name is looked up again after the others have been opened, which may resolve
        it.
        """
        refused: list[Part] = []
        pending = sorted(wanted)
        while pending:
            unclear: dict[str, InvalidArgumentError] = {}
            in_view = set(self.visible())
            for name in pending:
                try:
                    refused += self.reveal(names.find(name, in_view), most_boxes)
                except InvalidArgumentError as error:
                    unclear[name] = error
            if len(unclear) == len(set(pending)):
                raise unclear[pending[0]]
            pending = list(unclear)
        return list(dict.fromkeys(refused))

    def reveal(self, parts: Iterable[Part], most_boxes: int | None) -> list[Part]:
        """Open `parts` and the groups around them. Return the groups that did not fit."""
        refused, count = [], len(self.boxes())
        for part in parts:
            path = [part, *part.ancestors()]
            inside = next((path[: i + 1] for i, x in enumerate(path) if x in self._tops), [])
            for group in (x for x in reversed(inside) if x.children and x not in self.groups):
                (alone := OpenGroups(self._tree, [group])).open(group)
                added = len(alone.boxes()) - 1
                if most_boxes is not None and count + added > most_boxes:
                    refused.append(group)
                    break
                self.open(group)
                count += added
        return refused

    def _is_worth_opening(self, group: Part, has_layers: bool) -> bool:
        if group.kind in ("repeat", "holder", "layer") or group.is_end:
            return False
        is_most = self._is_most([group])
        if not has_layers:
            return is_most or group.kind == "scope"
        # A block whose layers are lost among small ops reads better closed.
        layers = sum(x.importance >= Importance.OTHER or x.is_user_made for x in group.children)
        return is_block(group) and (is_most or 3 * layers >= len(group.children))

    def _is_most(self, parts: Sequence[Part]) -> bool:
        """Return whether `parts` is a single group with over three quarters of the leaves."""
        size = sum(len(part.leaves) for part in parts)
        return len(parts) == 1 and 4 * size > 3 * sum(len(top.leaves) for top in self._tops)


def _is_in_later_repetition(group: Part) -> bool:
    """Return whether a block is in a later repetition, and so is like a block in the first."""
    path = itertools.pairwise([group, *group.ancestors()])
    is_later = any(outer.kind == "repeat" and x is not outer.children[0] for x, outer in path)
    return is_later and group.kind != "stretch"


def _is_one_of(group: Part, kinds: Collection[str]) -> bool:
    """Return whether a group has one of these `kinds`, and is the user's, a repeat or a block."""
    is_plain = group.is_user_made and not group.is_end
    return group.kind in kinds and (is_plain or (group.kind == "repeat" or is_block(group)))
