"""This module defines a *slot*: a place where shape inference holds a size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from flowexec.core.types.dims import Dim
from flowexec.core.types.facts import MAX_FOLLOWED, Facts
from flowexec.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor's rank, one of its axes, or an element of its value if that is a few integers."""

    tensor: Tensor
    kind: Literal["rank", "axis", "element"]
    index: int = 0

    # These are written by hand, since `==` on tensors builds a node.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[int, str, int]:
        return id(self.tensor), self.kind, self.index

    @property
    def size(self) -> Dim:
        return self.read(self.tensor._facts)

    def read(self, facts: Facts) -> Dim:
        """Return the size that this slot would hold if its tensor had these `facts`."""
        if self.kind == "rank":
            return facts.shape.rank
        if facts.shape.rank != self.tensor.shape.rank:
            return None
        if self.kind == "axis":
            return facts.shape[self.index]
        if facts.value is None or facts.shape != self.tensor.shape:
            return None
        size: Dim = facts.value.ravel().tolist()[self.index]
        return size

    def moved(self, tensor: Tensor, axes: int = 0) -> Slot:
        """Return the corresponding slot of another tensor, which has `axes` more leading axes."""
        if tensor.shape.dims is None or self.kind == "rank":
            return Slot(tensor, "rank")
        return Slot(tensor, self.kind, self.index + axes)


def shape_slots(tensor: Tensor) -> list[Slot]:
    """Return a slot for each axis of a tensor, or the slot of its rank if that is unknown."""
    rank = tensor.shape.rank
    return (
        [Slot(tensor, "rank")] if rank is None else [Slot(tensor, "axis", i) for i in range(rank)]
    )


def element_slots(tensor: Tensor) -> list[Slot]:
    """Return a slot for each element of a small tensor of integers, and none for any other."""
    size = tensor.shape.size
    if tensor.dtype.kind != "i" or not isinstance(size, int) or size > MAX_FOLLOWED:
        return []
    return [
        Slot(tensor, "element", index) for index in range(size if tensor.shape.is_static else 0)
    ]
