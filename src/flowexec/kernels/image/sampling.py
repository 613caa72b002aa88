"""Read an axis at computed positions, for the lowering rules of the ops that resize."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flowexec.core.ops.emitter import Element, Emitter, FusionRule
from flowexec.core.ops.lowering import AbstractArray, Int, Tape
from flowexec.core.ops.lowering.integers import at_most, less

FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
# Up to this length, float32 holds every position exactly, and the halves between them.
_LONGEST = 2**22


class Sampler(NamedTuple):
    """The positions at which one axis is read.

    For each result along `axis`, `sources` has its position among the `old` elements.
    """

    tape: Tape
    axis: int
    old: Int
    sources: AbstractArray

    def read(
        self, x: AbstractArray, rounding: Callable[[Emitter, Element], Element]
    ) -> AbstractArray:
        """Return the slices of `x` at the rounded sources, which are clamped to the axis."""

        def rule(e: Emitter, source: Element, last: Element) -> Element:
            place = e.maximum(rounding(e, source), e.constant(0, source))
            return e.cast(e.minimum(place, e.cast(last, FLOAT32)), _INT32)

        places = self.tape.apply(rule, [self.sources, self.tape.number(self.old - 1)], _INT32)
        return self.tape.gather(x, places, self.axis)

    def along(self, x: AbstractArray) -> AbstractArray:
        """Return the sources in a shape that broadcasts against `x`."""
        return self.tape.reshape(
            self.sources, [*self.sources.shape, *[1] * (x.ndim - self.axis - 1)]
        )


def sampler(tape: Tape, axis: int, old: Int, new: Int, rule: FusionRule) -> Sampler:
    """Return a sampler that resizes `axis` from `old` elements to `new`.

    `rule(emitter, position, old, new)` gives the source of one result. Its operands are float32.
    """
    tape.require(*[flag for n in (old, new) for flag in (less(0, n), at_most(n, _LONGEST))])
    inputs = [tape.count(0, 1, new, _INT32), *map(tape.number, (old, new))]
    sources = tape.apply(lambda e, *xs: rule(e, *[e.cast(x, FLOAT32) for x in xs]), inputs, FLOAT32)
    return Sampler(tape, axis, old, sources)


def down(e: Emitter, x: Element) -> Element:
    return e.floor(x)


def up(e: Emitter, x: Element) -> Element:
    return e.negative(e.floor(e.negative(x)))
