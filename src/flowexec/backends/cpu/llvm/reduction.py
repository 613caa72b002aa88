"""Reduce a row inside a loop. Each lane accumulates in order, and then lanes combine pairwise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import INT32, INT64, Builder, Counter, Word, filled
from flowexec.backends.cpu.llvm.emitter import VectorEmitter
from flowexec.backends.cpu.records import LANES
from flowexec.core.ops.emitter import Reduction

# The error of adding in order grows with the count, so a sum starts afresh after so many elements.
_BLOCK = 1024


class RowReduction:
    """The reduction of the vector `x` over all iterations of `loop`, in whose body it is created.

    `padded` fills the lanes past the end of the row. Integers have been widened from 8 or 16 bits.
    """

    def __init__(
        self, b: Builder, how: Reduction, loop: Counter, x: Any, padded: Callable[[Any, float], Any]
    ) -> None:
        e = VectorEmitter(b)
        self._b, self._how = b, how
        self._is_float = x.type.element != INT32
        highest = math.inf if self._is_float else 2**31 - 1
        self._combine, neutral = {"max": (e.maximum, -highest), "min": (e.minimum, highest)}.get(
            how, (e.add, 0)
        )
        # An integer sum may wrap around, but the sum within a mean may not.
        if how == "mean" and not self._is_float:
            x = b.sext(x, ir.VectorType(INT64, LANES))
        self._lanes = loop.carry(filled(x.type, neutral))
        loop.carried[-1] = self._combine(self._lanes, padded(x, neutral))
        has_blocks = self._is_float and how in ("sum", "mean")
        self._earlier_blocks = b.stack_alloc(x.type) if has_blocks else None
        if self._earlier_blocks is not None:
            loop.carried[-1] = self._end_block(loop.carried[-1], loop.value + LANES)

    def _end_block(self, lanes: Any, added: Word) -> Any:
        """Return the lanes to continue with, moving them to `_earlier_blocks` after a whole block.

        The rounding error of that addition stays in the lanes, as in Kahan summation.
        """
        b, e, before = self._b, VectorEmitter(self._b), self._b.block
        zeros = filled(lanes.type, 0.0)
        with b.if_then((added % _BLOCK).equals(0), likely=False):
            earlier = b.select(added > _BLOCK, b.load(self._earlier_blocks, typ=lanes.type), zeros)
            b.store(total := e.add(earlier, lanes), self._earlier_blocks)
            is_finite = e.compare("<", e.absolute(total), e.constant(math.inf, total))
            lost = e.select(is_finite, e.subtract(lanes, e.subtract(total, earlier)), zeros)
        return b.phi_of((lanes, before), (lost, lost.parent))

    def result(self, length: Word) -> Any:
        """Return the result as a vector of one lane. Call this after the loop has ended."""
        b, lanes, before = self._b, self._lanes, self._b.block
        if self._earlier_blocks is not None:
            with b.if_then(length > _BLOCK - LANES, likely=False):
                total = b.fadd(b.load(self._earlier_blocks, typ=lanes.type), lanes)
            lanes = b.phi_of((lanes, before), (total, total.parent))
        while (half := lanes.type.count // 2) > 0:
            picks = [ir.VectorType(INT32, half)([*range(i, i + half)]) for i in (0, half)]
            lanes = self._combine(*[b.shuffle_vector(lanes, lanes, pick) for pick in picks])
        if self._how != "mean":
            return lanes
        if self._is_float:
            return b.fdiv(lanes, b.splat(b.sitofp(length, lanes.type.element), 1))
        return b.trunc(b.sdiv(lanes, b.splat(length, 1)), ir.VectorType(INT32, 1))
