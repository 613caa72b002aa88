"""Rewrite Switch and Merge nodes as If entries. Merges whose branches share nodes become one If."""

from __future__ import annotations

import dataclasses

from flowexec.formats.graph_def import limits
from flowexec.formats.importing.conditions import Condition, find_conditions
from flowexec.formats.importing.outline import (
    ALIAS,
    Block,
    Cycle,
    Entry,
    Namer,
    Ref,
    int_constant,
    needed_by,
    topologically_sorted,
)

_IRREGULAR = "this Merge does not join the two sides of one Switch, so cannot be rebuilt as an If"


def rebuild_conditionals(entries: list[Entry], namer: Namer, budget: limits.Budget) -> list[Entry]:
    """Return `entries` with If entries in place of Switches and Merges.

    `entries` must be in topological order, and have no loop frames. A branch that no Merge joins is
    dropped.
    """
    if not any(entry.op in ("Switch", "Merge") for entry in entries):
        return entries
    return _Rebuilder(entries, namer, budget).level(entries, ())


def as_two_way(entries: list[Entry], namer: Namer) -> list[Entry]:
    """Rewrite each `_SwitchN`, and each Merge of over two inputs, as a chain of two-way ones.

    TensorFlow lowers `tf.switch_case` to those ops.
    """
    if not any(entry.op == "_SwitchN" for entry in entries):
        return entries
    result: list[Entry] = []
    moved: dict[Ref, Ref] = {}
    tests: dict[tuple[Ref, int], Ref] = {}
    waited_for = {name for entry in entries for name in entry.after}

    def add(stem: str, op: str, inputs: list[Ref], after: list[str]) -> str:
        result.append(Entry(namer.fresh(f"{stem}/{op}"), op, inputs, after))
        return result[-1].name

    def test(index: Ref, way: int) -> Ref:
        """Return the predicate `index == way`. Switches must share it in order to become one If."""
        if (index, way) not in tests:
            result.append(int_constant(namer.fresh(f"{index.node}/{way}"), way))
            equal = add(result[-1].name, "Equal", [index, Ref(result[-1].name)], [])
            tests[index, way] = Ref(equal)
        return tests[index, way]

    for entry in entries:
        ways = entry.attrs["num_outs"].i if "num_outs" in entry.attrs else 0
        if entry.op == "_SwitchN" and len(entry.inputs) == 2 and 0 < ways <= limits.NESTING:
            rest, index = entry.inputs
            for way in range(ways - 1):
                switch = add(entry.name, "Switch", [rest, test(index, way)], entry.after)
                moved[Ref(entry.name, way)], rest = Ref(switch, 1), Ref(switch)
            # With one way there is no Switch, but the data must still wait for the index.
            last = add(entry.name, "Identity", [rest], [*entry.after, test(index, 0).node])
            moved[Ref(entry.name, ways - 1)] = Ref(last)
            if entry.name in waited_for:
                inputs = add(entry.name, "IdentityN", entry.inputs, entry.after)
                result.append(Entry(entry.name, "NoOp", after=[inputs]))
        elif entry.op == "Merge" and len(entry.inputs) > 2:
            *firsts, rest = entry.inputs
            for ref in reversed(firsts):
                rest = Ref(add(entry.name, "Merge", [ref, rest], entry.after))
            result.append(Entry(entry.name, "Identity", [rest]))
        else:
            result.append(entry)
    return [
        dataclasses.replace(entry, inputs=[moved.get(ref, ref) for ref in entry.inputs])
        for entry in result
    ]


class _Rebuilder:
    """The rewriter of one block, which works through one level of nesting at a time.

    In its methods, `given` is the conditions that hold at the current level, and `inner` is the
    entries that run only under further conditions.
    """

    def __init__(self, entries: list[Entry], namer: Namer, budget: limits.Budget) -> None:
        self._namer, self._budget = namer, budget
        self._conditions = find_conditions(entries)
        self._choices = self._conditions.choices

    def level(self, entries: list[Entry], given: tuple[Condition, ...]) -> list[Entry]:
        """Return the entries that always run under `given`, with the other entries inside Ifs."""
        limits.check_nesting(len(given), "branches")
        inner = {x.name: x for x in entries if not self._conditions.holds(x.name, given)}
        here = [entry for entry in entries if entry.name not in inner]
        self._budget.spend(len(here))
        merges = [entry for entry in here if entry.name in self._choices]
        plain = [x for entry in here for x in self._plain(entry, given)]

        def with_ifs(groups: list[list[Entry]]) -> list[Entry]:
            return topologically_sorted(
                [*plain, *(x for m in groups for x in self._as_if(m, inner, given))]
            )

        try:
            return with_ifs(self._sharing_work(merges, inner))
        # An optimiser has shared nodes between two Ifs, one of which needs the other.
        except Cycle:
            return with_ifs([[merge] for merge in merges])

    def _plain(self, entry: Entry, given: tuple[Condition, ...]) -> list[Entry]:
        """Return the entries that replace `entry` at this level. A Merge that becomes an If has
        none.
        """
        if entry.name in self._conditions.switches:
            return [Entry(entry.name, ALIAS, entry.inputs[:1], entry.after)]
        if value := self._conditions.sole_inputs.get(entry.name):
            index = self._index(entry, value, given)
            return [index, Entry(entry.name, "IdentityN", [value, Ref(index.name)])]
        if entry.name in self._conditions.irregular:
            return [Entry(entry.name, entry.op, attrs=entry.attrs, obstacle=_IRREGULAR)]
        return [] if entry.name in self._choices else [entry]

    def _index(self, merge: Entry, value: Ref, given: tuple[Condition, ...]) -> Entry:
        """Return a constant for a Merge's second output, which is the index of the input `value`.

        The constant waits for those control inputs of the Merge that run under `given`.
        """
        index = merge.inputs.index(value)
        entry = int_constant(self._namer.fresh(f"{merge.name}/index{index}"), index)
        entry.after = [name for name in merge.after if self._conditions.holds(name, given)]
        return entry

    def _sharing_work(self, merges: list[Entry], inner: dict[str, Entry]) -> list[list[Entry]]:
        """Group the Merges that have the same predicate and need some of the same inner entries."""
        group_of = {merge: [merge] for merge in merges}
        first_users: dict[tuple[str, Ref], Entry] = {}
        for merge in merges:
            pending, predicate = merge.needs(), self._choices[merge.name].predicate
            while pending:
                entry = inner.get(pending.pop())
                if entry is None or _is_free(entry, inner):
                    continue
                if (other := first_users.get((entry.name, predicate))) is None:
                    self._budget.spend(1)
                    first_users[entry.name, predicate] = merge
                    pending += entry.needs()
                elif group_of[merge] is not group_of[other]:
                    smaller, larger = sorted([group_of[merge], group_of[other]], key=len)
                    larger += smaller
                    group_of.update(dict.fromkeys(smaller, larger))
        return [*{id(group): group for group in group_of.values()}.values()]

    def _as_if(
        self, merges: list[Entry], inner: dict[str, Entry], given: tuple[Condition, ...]
    ) -> list[Entry]:
        """Return an If that computes each Merge's value and index, and an entry to replace each
        Merge.
        """
        name, choice = self._namer.fresh(f"{merges[0].name}/If"), self._choices[merges[0].name]
        blocks = {}
        for side, attr in enumerate(["else_branch", "then_branch"]):
            within, indexes, results = (*given, Condition(choice.predicate, side)), [], []
            for merge in merges:
                value = self._choices[merge.name].sides[side]
                indexes.append(self._index(merge, value, within))
                results += [value, Ref(indexes[-1].name)]
            wanted = [*(ref.node for ref in results), *(x for i in indexes for x in i.after)]
            entries = self.level(needed_by(wanted, inner), within)
            blocks[attr] = Block([], [*entries, *indexes], results)
        return [
            Entry(name, "If", [choice.read_as], blocks=blocks),
            *(
                Entry(merge.name, "IdentityN", [Ref(name, 2 * i), Ref(name, 2 * i + 1)])
                for i, merge in enumerate(merges)
            ),
        ]


def _is_free(entry: Entry, inner: dict[str, Entry]) -> bool:
    """Return whether two Ifs can each copy `entry` at no cost.

    That holds for a pivot, which is the Identity at the start of a branch, and for a constant that
    waits only for pivots.
    """
    needs = [inner[name] for name in entry.needs() if name in inner]
    if entry.op == "Const":
        return all(x.op == "Identity" and _is_free(x, inner) for x in needs)
    return entry.op == "Identity" and not needs
