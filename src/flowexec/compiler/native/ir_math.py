"""The emitter protocol on LLVM vectors: strict IEEE arithmetic, wrapping integers."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.compiler.native import ir_exp
from flowexec.compiler.native.ir_builder import BIT, Builder, filled, stored_type, suffix, vector_of
from flowexec.core.dtypes import DType
from flowexec.core.emitter import Comparison, Element


def _is_float(x: Element) -> bool:
    return not isinstance(x.type.element, ir.IntType)


class VectorEmitter:
    def __init__(self, builder: Builder) -> None:
        self._b = builder

    def constant(self, value: float, like: Element) -> Element:
        return filled(like.type, value)

    def add(self, x: Element, y: Element) -> Element:
        return self._b.fadd(x, y) if _is_float(x) else self._b.add(x, y)

    def subtract(self, x: Element, y: Element) -> Element:
        return self._b.fsub(x, y) if _is_float(x) else self._b.sub(x, y)

    def multiply(self, x: Element, y: Element) -> Element:
        return self._b.fmul(x, y) if _is_float(x) else self._b.mul(x, y)

    def divide(self, x: Element, y: Element) -> Element:
        return self._b.fdiv(x, y)

    def negative(self, x: Element) -> Element:
        return self._b.fneg(x) if _is_float(x) else self._b.sub(filled(x.type, 0), x)

    def absolute(self, x: Element) -> Element:
        return self._b.invoke(f"llvm.fabs.{suffix(x.type)}", x.type, x)

    def maximum(self, x: Element, y: Element) -> Element:
        return self._pick(">", x, y)

    def minimum(self, x: Element, y: Element) -> Element:
        return self._pick("<", x, y)

    def _pick(self, comparison: Comparison, x: Element, y: Element) -> Element:
        chosen = self.select(self.compare(comparison, x, y), x, y)  # y if either is NaN
        return self.select(self.compare("!=", x, x), x, chosen) if _is_float(x) else chosen

    def compare(self, comparison: Comparison, x: Element, y: Element) -> Element:
        if not _is_float(x):
            return self._b.icmp_signed(comparison, x, y)
        # Only != holds when an operand is NaN.
        compare = self._b.fcmp_unordered if comparison == "!=" else self._b.fcmp_ordered
        return compare(comparison, x, y)

    def select(self, condition: Element, x: Element, y: Element) -> Element:
        return self._b.select(condition, x, y)

    def cast(self, x: Element, dtype: DType) -> Element:
        if dtype.kind == "b":
            return self.compare("!=", x, filled(x.type, 0))
        target = vector_of(stored_type(dtype))
        return x if target == x.type else self._convert(x, target, dtype)

    def _convert(self, x: Element, target: Any, dtype: DType) -> Element:
        b, widens = self._b, dtype.itemsize == 8
        if x.type.element == BIT:
            return b.uitofp(x, target) if dtype.kind == "f" else b.zext(x, target)
        if dtype.kind == "f":
            if not _is_float(x):
                return b.sitofp(x, target)
            return b.fpext(x, target) if widens else b.fptrunc(x, target)
        if not _is_float(x):
            return b.sext(x, target) if widens else b.trunc(x, target)
        # Converting a value that is out of range is undefined in LLVM, so none reaches it.
        limit = filled(x.type, 2.0 ** (8 * dtype.itemsize - 1))
        in_range = self.compare("<", self.absolute(x), limit)
        return b.fptosi(self.select(in_range, x, self.negative(limit)), target)

    def exp(self, x: Element) -> Element:
        return ir_exp.exp(self._b, x)

    def tanh(self, x: Element) -> Element:
        return ir_exp.tanh(self._b, x)
