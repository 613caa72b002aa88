"""Translate a function's symbolic sizes into the caller's sizes, for one inlined call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowexec.core.types import dims as d
from flowexec.core.types.shapes import Shape


class Renaming:
    """A map from each of the function's names to a size of the caller's.

    A name with no entry is given `prefix`. The call's nodes have that prefix too, so a name that is
    derived from a node, such as `found.n`, becomes the name that the node's copy derives.
    """

    def __init__(self, prefix: str, known: Mapping[str, d.Dim] | None = None) -> None:
        self._prefix = prefix
        self._known = dict(known or {})

    def nested(self, changes: Mapping[str, d.Dim] | None = None) -> Renaming:
        """Return a copy for a subgraph, since what is learnt there does not hold outside it."""
        return Renaming(self._prefix, {**self._known, **(changes or {})})

    def knows(self, dim: d.Dim) -> bool:
        """Return whether `dim` has names, and all of them stand for sizes of the caller's."""
        return isinstance(dim, d.Symbolic) and dim.names <= self._known.keys()

    def learn(self, own: d.Dim, given: d.Dim) -> None:
        """Record that `own` is `given` in this call, if `own` is a bare name with no entry."""
        if isinstance(own, d.Symbolic) and own.name is not None and given is not None:
            self._known.setdefault(own.name, given)

    def solve(self, own: d.Dim, given: d.Dim) -> None:
        """Solve a size such as `2*n+1` for its name, if the solution is provably a whole size."""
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
        """Return an attr's value with its sizes renamed. A value with no size is not copied."""
        if isinstance(value, Shape):
            return self.shape(value)
        if isinstance(value, d.Symbolic):
            return self.dim(value)
        if type(value) in (list, tuple):
            items = list(map(self.attr, value))
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return type(value)(items)
        return value
