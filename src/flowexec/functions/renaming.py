"""The sizes that a function's names stand for in one inlined call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowexec.core.types import dims as d
from flowexec.core.types.shapes import Shape


class Renaming:
    """Maps each name to a size of the caller's, or else to a new name that starts with `prefix`.

    The call's nodes have that prefix too, so a name that comes from a node, such as `found.n`,
    becomes the one that the node's copy gives.
    """

    def __init__(self, prefix: str, known: Mapping[str, d.Dim] | None = None) -> None:
        self._prefix = prefix
        self._known = dict(known or {})

    def nested(self, changes: Mapping[str, d.Dim] | None = None) -> Renaming:
        """Return the renaming for a subgraph. What it learns there does not hold outside."""
        return Renaming(self._prefix, {**self._known, **(changes or {})})

    def knows(self, dim: d.Dim) -> bool:
        """Return whether `dim` has names, and all of them stand for sizes of the caller's."""
        return isinstance(dim, d.Symbolic) and dim.names <= self._known.keys()

    def learn(self, own: d.Dim, given: d.Dim) -> None:
        """Note that `own` is `given` in this call, if it is a name that has no size yet."""
        if isinstance(own, d.Symbolic) and own.name is not None and given is not None:
            self._known.setdefault(own.name, given)

    def solve(self, own: d.Dim, given: d.Dim) -> None:
        """Learn the name in a size such as `2*n+1`, if it is sure to be a whole size."""
        if linear := d.as_linear(own):
            name, factor, constant = linear
            size = d.quotient(d.subtract(given, constant), factor)
            if size is not None and d.never_negative(size):
                self.learn(d.named(name), size)

    def learn_shape(self, own: Shape, given: Shape) -> None:
        if own.rank == given.rank:
            for pair in zip(own.dims or (), given.dims or (), strict=True):
                self.learn(*pair)

    def dim(self, dim: d.Dim) -> d.Dim:
        if not isinstance(dim, d.Symbolic):
            return dim
        sizes = {x: self._known.get(x, d.named(self._prefix + x)) for x in dim.names}
        return d.substitute(dim, sizes)

    def shape(self, shape: Shape) -> Shape:
        return Shape(map(self.dim, shape)) if shape.names else shape

    def attr(self, value: Any) -> Any:
        """Return an attr's value with its sizes renamed. One that holds none is not copied."""
        if isinstance(value, Shape):
            return self.shape(value)
        if isinstance(value, d.Symbolic):
            return self.dim(value)
        if type(value) in (list, tuple):
            items = list(map(self.attr, value))
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return type(value)(items)
        return value
