"""This module finds which sizes of a node's inputs a size of its outputs depends on.

Ops do not have to declare this. The shape function is run again with some sizes changed, and what
then changes in the output shows which sizes it used.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.facts import Facts, followed_value
from flowexec.core.types.shapes import Shape
from flowexec.display.shapes.slots import Slot, element_slots, shape_slots
from flowexec.graph.node import Node

# No user can write this name.
_NAME = "<probe>"
# These numbers are tried for unknown sizes: one that most strides divide, and some that are valid
# axes.
_NUMBERS = 840, 2, 1, 0
_RANKS = 2, 1, 3, 4, 5, 0
# Past this many inputs, equal sizes are changed together, or the time would be quadratic.
_MANY_INPUTS = 32

# An unknown rank is changed to a whole shape.
_Changes: TypeAlias = Mapping[Slot, Dim | Shape]


class Dependence(NamedTuple):
    """How a size follows from `sources`. With no sources, it starts or is lost at its own node.

    An unknown size is "blocked" if names for its sources would not be enough to know it.
    """

    how: Literal["copied", "computed", "blocked"]
    sources: Sequence[Slot] = ()


class Probe:
    """A set of experiments on the shape function of one node."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._tried: dict[tuple[tuple[Slot, ...], int], list[Facts] | None] = {}
        asked = {node.inputs[i] for i in (*node._asked_for_shapes, *node._asked_for_values)}
        self._read_for_value = {node.inputs[i] for i in node._asked_for_shapes}
        self._slots = [
            slot
            for x in dict.fromkeys(node.inputs)
            for slot in shape_slots(x) + (element_slots(x) if x in asked else [])
        ]

    def known(self, target: Slot) -> Dependence:
        """Return the slots of the inputs that a known size is copied or computed from."""
        uses: dict[str | None, list[Slot]] = defaultdict(list)
        for group in self._groups([slot for slot in self._slots if slot.size is not None]):
            if (use := self._use(target, group)) == "copy":
                return Dependence("copied", group[:1])
            uses[use] += group
        # Sizes that must agree, as in `[n] + [n]`, show their effect only when they change
        # together.
        equal = [slot for slot in self._slots if slot.size == target.size]
        if len(equal) > 1 and self._use(target, tuple(equal)) == "copy":
            needed = self._fewest(equal, lambda some: self._use(target, tuple(some)) == "copy")
            return Dependence("copied", needed[:1])
        if isinstance(target.size, Symbolic) and uses["term"]:
            return Dependence("computed", uses["term"])
        return Dependence("computed", uses["term"] + uses["needed"])

    def unknown(self, target: Slot) -> Dependence:
        """Return the unknown slots of the inputs that keep `target` unknown."""
        gaps = [slot for slot in self._slots if slot.size is None]
        for is_named, changes in self._fillings(gaps):
            if self._reveals(target, changes, gaps):
                needed = self._fewest(gaps, functools.partial(self._reveals, target, changes))
                return Dependence("copied" if is_named else "blocked", needed)
        return Dependence("copied")

    def needs_numbers(self, target: Slot) -> list[Slot]:
        """Return the symbolic sizes that would make `target` known if they were numbers."""
        named = [slot for slot in self._slots if isinstance(slot.size, Symbolic)]
        for number in _NUMBERS:
            changes = dict.fromkeys(named, number)
            if self._reveals(target, changes, named):
                return self._fewest(named, functools.partial(self._reveals, target, changes))
        return []

    def _use(self, target: Slot, group: tuple[Slot, ...]) -> str | None:
        """Return how `target` uses the slots in `group`, or None if it does not.

        It is a "copy" of them, or has them as a "term", or "needed" them in order to be known.
        """
        use = self._use_as(target, group, 2)  # A broadcast passes on only a size that cannot be 1.
        # In `max(n-1, 0)`, a stand-in for `n` that is at least 2 would simplify the `max` away.
        if use is None and not d.is_polynomial(target.size):
            return self._use_as(target, group, 0)
        return use

    def _use_as(self, target: Slot, group: tuple[Slot, ...], least: int) -> str | None:
        """Find the use by replacing `group` with a symbolic size that is at least `least`."""
        stand_in = d.add(d.named(_NAME), least)
        if (group, least) not in self._tried:
            self._tried[group, least] = self._outputs(dict.fromkeys(group, stand_in))
        outputs, first = self._tried[group, least], group[0]
        if outputs is None or outputs[target.tensor.index].shape.rank != target.tensor.shape.rank:
            return None
        size = target.read(outputs[target.tensor.index])
        if size is None:
            # Inputs such as axes say how to compute a size, and are not part of it.
            is_setting = first.tensor in self._read_for_value
            return None if is_setting else "needed"
        if not (isinstance(size, Symbolic) and _NAME in size.names):
            return None
        if d.substitute(size, {_NAME: d.subtract(first.size, least)}) != target.size:
            return None
        return "copy" if size == stand_in else "term"

    def _fillings(self, gaps: list[Slot]) -> Iterator[tuple[bool, _Changes]]:
        """Yield ways to make the `gaps` known, each after a flag for whether naming them is
        enough.
        """
        sizes = [slot for slot in gaps if slot.kind != "rank"]
        names: dict[Slot, Dim] = {x: d.named(f"{_NAME}{i}") for i, x in enumerate(sizes)}
        others = [slot.size for slot in self._slots if isinstance(slot.size, Symbolic)]
        fills: list[Dim] = [d.named(_NAME), *list(dict.fromkeys(others))[:4], *_NUMBERS]
        choices = [names, *(dict.fromkeys(sizes, fill) for fill in fills)]
        unranked = [slot for slot in gaps if slot.kind == "rank"]
        for choice, fill in zip(choices, [fills[0], *fills], strict=True) if gaps else ():
            for rank in _RANKS if unranked else [0]:
                whole = dict.fromkeys(unranked, Shape([fill] * rank))
                yield choice is names or not sizes, {**choice, **whole}

    def _reveals(self, target: Slot, changes: _Changes, slots: Sequence[Slot]) -> bool:
        """Return whether `target` becomes known when `changes` are applied to just these
        `slots`.
        """
        outputs = self._outputs({slot: changes[slot] for slot in slots})
        return outputs is not None and target.read(outputs[target.tensor.index]) is not None

    def _fewest(self, slots: list[Slot], is_enough: Callable[[list[Slot]], bool]) -> list[Slot]:
        """Drop each group of `slots` without which the rest are still enough."""
        for group in map(set, reversed(self._groups(slots))):
            rest = [slot for slot in slots if slot not in group]
            if rest and is_enough(rest):
                slots = rest
        return slots

    def _groups(self, slots: list[Slot]) -> list[tuple[Slot, ...]]:
        """Group the slots that are changed together.

        Each is alone unless the node has many inputs.
        """
        is_wide = len(self._node.inputs) > _MANY_INPUTS
        groups: dict[Hashable, list[Slot]] = defaultdict(list)
        for slot in slots:
            groups[(slot.kind, slot.index, slot.size) if is_wide else slot].append(slot)
        return list(map(tuple, groups.values()))

    def _outputs(self, changes: _Changes) -> list[Facts] | None:
        """Infer the node's outputs with `changes` made, or return None if its op refuses them."""
        node = self._node
        facts = {x: x._facts for x in node.inputs}
        try:
            for slot, size in changes.items():
                facts[slot.tensor] = _changed(facts[slot.tensor], slot, size)
            return node._def.infer(node.name, [facts[x] for x in node.inputs], node._attrs).outputs
        except Exception:  # A user's shape function may refuse made-up sizes in any way.
            return None


def _changed(facts: Facts, slot: Slot, size: Dim | Shape) -> Facts:
    """Return `facts` with `size` in the given slot."""
    dtype, shape, value = facts[:3]
    if isinstance(size, Shape):
        return Facts(dtype, size)
    if slot.kind == "axis":
        return Facts(dtype, Shape([size if i == slot.index else x for i, x in enumerate(shape)]))
    count = len(element_slots(slot.tensor))
    elements: list[Dim] = [None] * count if value is None else value.ravel().tolist()
    elements[slot.index] = size
    return Facts(dtype, shape, followed_value(elements, dtype, shape))
