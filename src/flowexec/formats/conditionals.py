"""Rebuilding Switch and Merge as If.

A Switch puts its two outputs under opposite *conditions*, every node inherits the conditions of
its inputs, and a Merge of two opposites lifts them again. Merges that share work become one If.
"""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

from flowexec.core.errors import ResourceExhaustedError
from flowexec.formats import limits
from flowexec.formats.outline import (
    ALIAS,
    Block,
    Cycle,
    Entry,
    Namer,
    Ref,
    in_order,
    int_constant,
    needed_by,
    origin,
)

# The predicates that must hold, outermost first, each with the value that it must have.
_Conditions: TypeAlias = tuple[tuple[Ref, int], ...]

_IRREGULAR = "this Merge does not join the two sides of one Switch, so cannot be rebuilt as an If"


def rebuild_conditionals(entries: list[Entry], namer: Namer) -> list[Entry]:
    """`entries` are in order, and hold no loop frames. Branches that nothing merges are dropped."""
    if not any(entry.op in ("Switch", "Merge") for entry in entries):
        return entries
    return _Rebuilder(entries, namer).level(entries, 0)


class _Rebuilder:
    def __init__(self, entries: list[Entry], namer: Namer) -> None:
        self._entries, self._namer = {entry.name: entry for entry in entries}, namer
        self._under: dict[str, _Conditions] = {}
        self._predicates: dict[str, Ref] = {}  # of each Switch, and each Merge that can be rebuilt
        self._sides: dict[str, list[Ref]] = {}  # of such a Merge: its false input, then its true
        for entry in entries:
            self._under[entry.name] = self._conditions(entry)

    def _of(self, ref: Ref) -> _Conditions:
        under = self._under.get(ref.node, ())
        is_switch = ref.node in self._predicates and ref.node not in self._sides
        return (*under, (self._predicates[ref.node], ref.slot)) if is_switch else under

    def _conditions(self, entry: Entry) -> _Conditions:
        if entry.op == "Merge":
            return self._merged(entry)
        given = list(map(self._of, entry.refs()))
        given += [self._under.get(name, ()) for name in entry.needs()]
        longest = max(given, key=len, default=())
        if len(longest) > limits.NESTING:
            raise ResourceExhaustedError(f"its branches are nested over {limits.NESTING} deep")
        if any(other != longest[: len(other)] for other in given):
            entry.obstacle = "it has inputs from unrelated branches, so cannot be rebuilt as an If"
        elif entry.op == "Switch" and len(entry.inputs) == 2:
            self._predicates[entry.name] = origin(entry.inputs[1], self._entries)
        return longest

    def _merged(self, merge: Entry) -> _Conditions:
        sides = sorted(merge.inputs, key=lambda ref: self._of(ref)[-1:])
        if len(sides) == 2 and all(map(self._of, sides)):
            (*outer, (predicate, value)), other = map(self._of, sides)
            if value == 0 and other == (*outer, (predicate, 1)):
                self._predicates[merge.name], self._sides[merge.name] = predicate, sides
                return tuple(outer)
        merge.obstacle = _IRREGULAR
        return ()

    def level(self, entries: list[Entry], depth: int) -> list[Entry]:
        """Those of `entries` that are under `depth` conditions, with the deeper ones as Ifs."""
        inner = {x.name: x for x in entries if len(self._under[x.name]) > depth}
        here = [entry for entry in entries if entry.name not in inner]
        merges = [entry for entry in here if entry.name in self._sides]
        plain = [self._plain(entry, inner) for entry in here if entry.name not in self._sides]
        try:
            groups = self._sharing_work(merges, inner)
            return in_order([*plain, *(x for m in groups for x in self._as_if(m, inner, depth))])
        except Cycle:  # An optimizer has shared work between two Ifs, one of which needs the other.
            return in_order([*plain, *(x for m in merges for x in self._as_if([m], inner, depth))])

    def _plain(self, entry: Entry, inner: dict[str, Entry]) -> Entry:
        if entry.name in self._predicates:
            return Entry(entry.name, ALIAS, entry.inputs[:1], entry.after)
        if entry.obstacle:
            inputs = [ref for ref in entry.inputs if ref.node not in inner]
            after = [name for name in entry.after if name not in inner]
            return dataclasses.replace(entry, inputs=inputs, after=after, blocks={})
        return entry

    def _sharing_work(self, merges: list[Entry], inner: dict[str, Entry]) -> list[list[Entry]]:
        group_of = {merge: [merge] for merge in merges}
        first_user: dict[str, Entry] = {}
        for merge in merges:
            pending = [ref.node for ref in merge.inputs]
            while pending:
                entry = inner.get(pending.pop())
                if entry is None or self._is_free(entry, inner):
                    continue
                if entry.name not in first_user:
                    first_user[entry.name] = merge
                    pending += entry.needs()
                    continue
                mine, theirs = sorted([group_of[merge], group_of[first_user[entry.name]]], key=len)
                if (
                    mine is not theirs
                    and len({self._predicates[x[0].name] for x in (mine, theirs)}) == 1
                ):
                    theirs += mine
                    group_of.update(dict.fromkeys(mine, theirs))
        return [*{id(group): group for group in group_of.values()}.values()]

    def _is_free(self, entry: Entry, inner: dict[str, Entry]) -> bool:
        """Whether two Ifs may each have a copy of it, at no cost."""
        is_pivot = entry.op == "Identity" and not any(name in inner for name in entry.needs())
        return is_pivot or entry.op == "Const"

    def _as_if(self, merges: list[Entry], inner: dict[str, Entry], depth: int) -> list[Entry]:
        """An If that gives the value and the index of each Merge, and an entry for each Merge."""
        name = self._namer.fresh(f"{merges[0].name}/If")
        blocks = {}
        for side, attr in enumerate(["else_branch", "then_branch"]):
            values = [self._sides[merge.name][side] for merge in merges]
            entries = self.level(needed_by([ref.node for ref in values], inner), depth + 1)
            results = []
            for merge, value in zip(merges, values, strict=True):
                index = merge.inputs.index(value)
                entries.append(int_constant(self._namer.fresh(f"{merge.name}/index{index}"), index))
                results += [value, Ref(entries[-1].name)]
            blocks[attr] = Block([], entries, results)
        return [
            Entry(name, "If", [self._predicates[merges[0].name]], blocks=blocks),
            *(
                Entry(
                    merge.name,
                    "IdentityN",
                    [Ref(name, 2 * i), Ref(name, 2 * i + 1)],
                    [x for x in merge.after if x not in inner],
                )
                for i, merge in enumerate(merges)
            ),
        ]
