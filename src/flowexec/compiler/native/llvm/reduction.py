"""Reducing a row inside a loop: each lane takes its share in order, and then lanes are paired."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from flowexec.compiler.native.llvm.builder import INT32, Builder, Counter, Word, filled
from flowexec.compiler.native.llvm.emitter import VectorEmitter
from flowexec.core.emitter import Reduction


class RowReduction:
    """Made in the body of `loop`, for the vector `x`. `padded` fills the lanes past the row."""

    def __init__(
        self, b: Builder, how: Reduction, loop: Counter, x: Any, padded: Callable[[Any, float], Any]
    ) -> None:
        e = VectorEmitter(b)
        self._b, self._how = b, how
        self._combine, neutral = {"max": (e.maximum, -math.inf), "min": (e.minimum, math.inf)}.get(
            how, (e.add, 0.0)
        )
        self._lanes = loop.carry(filled(x.type, neutral))
        loop.carried[-1] = self._combine(self._lanes, padded(x, neutral))

    def result(self, length: Word) -> Any:
        """After the loop. It is a vector of one."""
        b, lanes = self._b, self._lanes
        while (half := lanes.type.count // 2) > 0:
            picks = [ir.VectorType(INT32, half)([*range(i, i + half)]) for i in (0, half)]
            lanes = self._combine(*[b.shuffle_vector(lanes, lanes, pick) for pick in picks])
        if self._how == "mean":
            return b.fdiv(lanes, b.splat(b.sitofp(length, lanes.type.element), 1))
        return lanes
