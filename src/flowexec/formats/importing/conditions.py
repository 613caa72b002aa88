"""Find the conditions under which each node of a graph with Switch and Merge runs.

A Switch puts its two outputs under opposite conditions, and every node inherits the conditions of
its inputs. A Merge of two tensors with opposite conditions removes that pair again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from flowexec.formats.graph_def import limits
from flowexec.formats.importing.outline import COPIES, Entry, Ref, origins


class Condition(NamedTuple):
    """The requirement that a predicate is false (0) or true (1)."""

    predicate: Ref  # This is the original tensor, so that Switches on different copies of it agree.
    value: int

    def opposite(self) -> Condition:
        return Condition(self.predicate, 1 - self.value)


# A set of conditions, each mapped to the copy of the predicate that its Switch reads.
ConditionSet: TypeAlias = Mapping[Condition, Ref]


class Choice(NamedTuple):
    """How a Merge picks its input."""

    predicate: Ref
    read_as: Ref  # The copy that the If must read, since a copy may be fed or have control inputs.
    sides: list[Ref]  # The input for false, and then the input for true.


def find_conditions(entries: list[Entry]) -> Conditions:
    """Analyse `entries`, which must be in topological order.

    A constant predicate may still be fed, so its value is used only if the graph cannot be
    understood without it.
    """
    as_written = Conditions(entries, is_optimized=False)
    return as_written if as_written.is_regular() else Conditions(entries, is_optimized=True)


class Conditions:
    """The conditions of every entry of one block.

    `is_optimized` says that an optimiser may have removed the Merges of the Switches whose
    predicates are constant. Only the live side of such a Switch is then taken to run.
    """

    def __init__(self, entries: list[Entry], is_optimized: bool) -> None:
        self._is_optimized = is_optimized
        self._entries = {entry.name: entry for entry in entries}
        self._origins = origins(entries, (*COPIES, "Switch") if is_optimized else COPIES)
        # The conditions of each entry, by name. An entry that can never run has None.
        self.under: dict[str, ConditionSet | None] = {}
        self.switches: dict[str, Ref] = {}  # The predicate of each Switch.
        # Each Merge that can run is in one of the next three: it chooses between two inputs, only
        # one of its inputs can arrive, or it is irregular.
        self.choices: dict[str, Choice] = {}
        self.sole_inputs: dict[str, Ref] = {}
        self.irregular: set[str] = set()
        for entry in entries:
            self.under[entry.name] = self._merged(entry) if entry.op == "Merge" else self._of(entry)

    def is_regular(self) -> bool:
        """Return whether every Merge is regular, and every constant predicate has a Merge."""
        unmerged = {*self.switches.values()} - {x.predicate for x in self.choices.values()}
        return not self.irregular and all(self._constant(x) is None for x in unmerged)

    def holds(self, name: str, given: Iterable[Condition]) -> bool:
        """Return whether the entry `name` always runs when the conditions `given` hold."""
        under = self.under.get(name, {})
        return under is not None and not under.keys() - given

    def _of(self, entry: Entry) -> ConditionSet | None:
        if entry.op == "Switch" and len(entry.inputs) == 2:
            self.switches[entry.name] = self._origins.get(entry.inputs[1], entry.inputs[1])
        nodes = [self.under.get(name, {}) for name in entry.needs()]
        return _all_of([*map(self._of_tensor, entry.refs()), *nodes])

    def _of_tensor(self, ref: Ref) -> ConditionSet | None:
        under = self.under.get(ref.node, {})
        if (predicate := self.switches.get(ref.node)) is None:
            return under
        if self._is_optimized and (value := self._constant(predicate)) is not None:
            return under if value == ref.slot else None
        return _all_of([under, {Condition(predicate, ref.slot): self._entries[ref.node].inputs[1]}])

    def _constant(self, predicate: Ref) -> bool | None:
        """Return the value of a constant predicate, or None if it is not a constant."""
        entry = self._entries.get(predicate.node)
        if entry is None or entry.op != "Const" or "value" not in entry.attrs:
            return None
        tensor = entry.attrs["value"].tensor
        return any(tensor.bool_val) or any(tensor.tensor_content)

    def _merged(self, merge: Entry) -> ConditionSet | None:
        """Classify a Merge, and return the conditions under which it runs."""
        live = [(x, under) for x in merge.inputs if (under := self._of_tensor(x)) is not None]
        if merge.inputs and not live:
            return None
        if len(live) == 1:
            self.sole_inputs[merge.name], under = live[0]
            return under
        if len(live) == 2:
            (first, ours), (second, theirs) = live
            for condition in (x for x in ours if x.opposite() in theirs):
                predicate, both = condition.predicate, {**theirs, **ours}
                rest = {x: copy for x, copy in both.items() if x.predicate != predicate}
                copies = [x for x in (ours[condition], predicate) if self._arrives(x, rest)]
                if copies and _all_of([rest]) is not None:
                    sides = [second, first] if condition.value else [first, second]
                    self.choices[merge.name] = Choice(predicate, copies[0], sides)
                    return rest
        self.irregular.add(merge.name)
        return {}

    def _arrives(self, ref: Ref, given: ConditionSet) -> bool:
        """Return whether the tensor `ref` is always computed when the conditions `given` hold."""
        under = self._of_tensor(ref)
        return under is not None and under.keys() <= given.keys()


def _all_of(parts: list[ConditionSet | None]) -> ConditionSet | None:
    """Return the union of several sets of conditions, or None if they cannot all hold."""
    whole: dict[Condition, Ref] = {}
    for part in parts:
        if part is None:
            return None
        whole = {**part, **whole}
    if any(condition.opposite() in whole for condition in whole):
        return None
    limits.check_nesting(len(whole), "branches")
    return whole
