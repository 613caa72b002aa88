"""This module searches for shapes of a graph's inputs that would make an unknown size known."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from flowexec.core.types import dims as d
from flowexec.core.types.shapes import Shape
from flowexec.display.shapes.slots import Slot, shape_slots
from flowexec.display.shapes.trials import Trial
from flowexec.graph.endpoints import INPUT_OPS
from flowexec.graph.subgraph import Subgraph, nodes_needed_by
from flowexec.graph.tensor import Tensor

# These are the sizes to try: one that most strides divide, and a small one.
_NUMBERS = 840, 2
_RANK_ORDERS = (0, 1, 2, 3, 4, 5), (2, 1, 3, 4, 5, 0)
# Testing whether a change is needed costs one inference, so with more changes than this, all are
# advised.
_MOST_TRIALS = 48

# An open size of the inputs is a name, or an unknown size or rank.
_Open: TypeAlias = str | Slot
_Changes: TypeAlias = dict[_Open, d.Dim | Shape]


class Declaration(NamedTuple):
    """Shapes for the inputs that would make a size known.

    `needs` says what they change: "names" gives names to the `unknown` slots, "equal" gives several
    sizes one name, and "numbers" replaces sizes by numbers.
    """

    needs: Literal["names", "equal", "numbers"]
    shapes: dict[Tensor, Shape]
    unknown: list[Slot]


class InputSearch:
    """A search over shapes for the inputs that a tensor depends on.

    `name_for` gives a slot a new name that a user can write.
    """

    def __init__(self, tensor: Tensor, name_for: Callable[[Slot], str]) -> None:
        self._nodes = nodes_needed_by([tensor], [], set())
        nodes = [] if isinstance(tensor.graph, Subgraph) else self._nodes
        self._inputs = [x for node in nodes if node.op in INPUT_OPS for x in node.outputs]
        self._slots = [slot for x in self._inputs for slot in shape_slots(x)]
        self._name_for = name_for
        self._trials: dict[object, Trial] = {}

    def trial(self, shapes: Mapping[Tensor, Shape]) -> Trial:
        """Return what would be known if the given tensors had these shapes."""
        key = tuple((id(x), shape.dims) for x, shape in shapes.items())
        if key not in self._trials:
            self._trials[key] = Trial(self._nodes, shapes)
        return self._trials[key]

    def find(
        self, target: Slot, suspects: Container[object], may_rename: bool
    ) -> Declaration | None:
        """Return the smallest change that makes `target` known, or None if none is found.

        Sizes that already have names are changed only with `may_rename`. The `suspects` are tried
        alone first, which saves most of the trials.
        """
        for named in self._namings():
            likely = {size: new for size, new in named.items() if size in suspects}
            if self._determines(target, likely):
                return self._declaration("names", self._fewest(target, likely, {}))
            if self._determines(target, named):
                return self._declaration("names", self._fewest(target, named, {}))
            equal = self._equal(named, may_rename)
            if self._determines(target, named | equal):
                named |= self._fewest(target, equal, named)
                return self._declaration("equal", self._fewest(target, named, {}))
            for number in _NUMBERS if may_rename else ():
                numbers: _Changes = {size: number for _, size in self._open_sizes()}
                if self._determines(target, named | numbers):
                    named |= self._fewest(target, numbers, named)
                    return self._declaration("numbers", self._fewest(target, named, {}))
        return None

    def _open_sizes(self) -> Iterator[tuple[Slot, _Open]]:
        """Yield each axis of the inputs that is unknown or a plain name, with its key in
        `_Changes`.
        """
        for slot in self._slots:
            if slot.kind == "axis" and slot.size is None:
                yield slot, slot
            elif isinstance(slot.size, d.Symbolic) and slot.size.name:
                yield slot, slot.size.name

    def _namings(self) -> Iterator[_Changes]:
        """Yield ways to give every unknown size a name of its own, and every input a rank."""
        sizes = [size for _, size in self._open_sizes() if isinstance(size, Slot)]
        unranked = [slot for slot in self._slots if slot.kind == "rank"][:_MOST_TRIALS]
        for ranks in _RANK_ORDERS if unranked else _RANK_ORDERS[:1]:
            changes: _Changes = {x: d.named(f"<size {i}>") for i, x in enumerate(sizes)}
            for slot in unranked:
                for rank in ranks:
                    shape = Shape([d.named(f"<axis {axis}>") for axis in range(rank)])
                    if self.trial(self._shapes(changes | {slot: shape})).fits:
                        changes[slot] = shape
                        break
            yield changes

    def _equal(self, named: _Changes, may_rename: bool) -> _Changes:
        """Return the changes that give all the open sizes of each axis one name."""
        firsts: dict[int, d.Dim | Shape] = {}
        changes: _Changes = {}
        # Named sizes come first, so that an existing name is the one that is kept.
        for slot, size in sorted(self._open_sizes(), key=lambda pair: pair[0].size is None):
            first = firsts.setdefault(slot.index, own := named.get(size, slot.size))
            if first != own and (may_rename or slot.size is None):
                changes.setdefault(size, first)
        return changes

    def _fewest(self, target: Slot, changes: _Changes, others: _Changes) -> _Changes:
        """Drop each of `changes` that `target` does not need, given that `others` are also made."""
        for size in list(changes) if len(changes) <= _MOST_TRIALS else ():
            rest = {key: value for key, value in changes.items() if key != size}
            if self._determines(target, others | rest):
                changes = rest
        return changes

    def _determines(self, target: Slot, changes: _Changes) -> bool:
        return bool(changes) and self.trial(self._shapes(changes)).knows(target)

    def _shapes(self, changes: _Changes) -> dict[Tensor, Shape]:
        """Return the shapes of the inputs that change."""
        renamed = {
            k: v for k, v in changes.items() if isinstance(k, str) and not isinstance(v, Shape)
        }
        shapes = {}
        for x in self._inputs:
            sizes = [changes.get(slot) for slot in shape_slots(x)]
            if (shape := _changed(x.shape, sizes, renamed)) != x.shape:
                shapes[x] = shape
        return shapes

    def _declaration(
        self, needs: Literal["names", "equal", "numbers"], changes: _Changes
    ) -> Declaration:
        """Return `changes` as a declaration, with names that a user can write for the trial
        names.
        """
        unknown = [size for size in changes if isinstance(size, Slot)]
        names: dict[d.Dim, d.Dim] = {}
        for slot in unknown:
            size = changes[slot]
            if isinstance(size, d.Symbolic) and str(size).startswith("<"):
                if size not in names:
                    names[size] = d.named(self._name_for(slot))
                changes[slot] = names[size]
        shapes = self._shapes(changes)
        # An input whose name is to be shared is listed too, or a loader would generate another name
        # for it.
        shared = {str(size) for size in changes.values()}
        kept = {x: x.shape for x in self._inputs if not shared.isdisjoint(x.shape.names)}
        return Declaration(needs, kept | shapes, unknown)


def _changed(shape: Shape, sizes: Sequence[d.Dim | Shape], renamed: Mapping[str, d.Dim]) -> Shape:
    """Return `shape` with its unknown slots filled from `sizes`, and the `renamed` names
    replaced.
    """
    if shape.dims is None:
        return sizes[0] if isinstance(sizes[0], Shape) else shape
    pairs = zip(shape, [x for x in sizes if not isinstance(x, Shape)], strict=True)
    return Shape([new if own is None else d.substitute(own, renamed) for own, new in pairs])
