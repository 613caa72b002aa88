"""Implement `Emitter` on LLVM vectors, with strict IEEE arithmetic and wrapping integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm import exponentials, half_floats, storage, trig
from flowexec.backends.cpu.llvm.builder import BIT, Builder, filled, stored_type, vector_of
from flowexec.backends.cpu.llvm.floats import DOUBLE, Floats
from flowexec.backends.support import computed_in
from flowexec.compiler.spec import Operation
from flowexec.core.ops.emitter import BitOperator, Comparison, Element, Shift
from flowexec.core.types.dtypes import DType, name_of


def _is_float(x: Element) -> bool:
    return not isinstance(x.type.element, ir.IntType)


def apply(b: Builder, operation: Operation, operands: list[Any]) -> Any:
    """Return the result of an elementwise operation, rounded to its dtype."""
    assert not isinstance(operation.rule, str)
    e = VectorEmitter(b, operation.dtype)
    return e.rounded(operation.rule(e, *operands))


class VectorEmitter:
    """The emitter for one op. `dtype` is the op's result, which may be narrower than the lanes."""

    def __init__(self, builder: Builder, dtype: DType | None = None) -> None:
        self._b, self._dtype = builder, dtype
        # Of two equal values, such as zeros of either sign, NumPy picks the first only in float16.
        self._first_wins_ties = dtype is not None and name_of(dtype) == "float16"

    def rounded(self, x: Element) -> Element:
        return storage.rounded(self._b, x, self._dtype)

    def constant(self, value: float, like: Element) -> Element:
        return filled(like.type, value)

    parameter = constant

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
        if _is_float(x):
            return Floats(self._b, x).intrinsic("fabs", x)
        return self.maximum(x, self.negative(x))

    def maximum(self, x: Element, y: Element) -> Element:
        return self._pick(">=" if self._first_wins_ties else ">", x, y)

    def minimum(self, x: Element, y: Element) -> Element:
        return self._pick("<=" if self._first_wins_ties else "<", x, y)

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
        if name_of(dtype) == "float16" and x.type.element == DOUBLE:
            x = half_floats.round_to_odd(self._b, x)  # Otherwise the value would be rounded twice.
        target = vector_of(stored_type(wide := computed_in(dtype)))
        x = x if target == x.type else self._convert(x, target, wide)
        return storage.rounded(self._b, x, dtype)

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

    def floor(self, x: Element) -> Element:
        return Floats(self._b, x).intrinsic("floor", x)

    def rint(self, x: Element) -> Element:
        return Floats(self._b, x).intrinsic("rint", x)

    def fmod(self, x: Element, y: Element) -> Element:
        """Return `x - trunc(x / y) * y`, which is exact with one rounding and the right quotient.

        Lanes whose quotient is too large to be exact, or whose divisor is infinite, use the C
        library.
        """
        f = Floats(self._b, x)
        size, step = self.absolute(x), self.absolute(y)
        count = self.floor(self.divide(size, step))
        rest = f.intrinsic("fma", self.negative(count), step, size)
        # The division may have rounded up to a whole number.
        rest = self.select(f.compare("<", rest, 0), self.add(rest, step), rest)
        is_exact = f.compare("<", count, 2**f.format.mantissa_bits)
        is_hard = self._b.or_(f.opposite(is_exact), f.compare("==", step, float("inf")))
        return f.where(is_hard, lambda: f.from_libm("fmod", x, y), f.intrinsic("copysign", rest, x))

    def sqrt(self, x: Element) -> Element:
        return Floats(self._b, x).intrinsic("sqrt", x)

    def power(self, x: Element, y: Element) -> Element:
        return exponentials.power(self._b, x, y)

    def exp(self, x: Element) -> Element:
        return exponentials.exp(self._b, x)

    def log(self, x: Element) -> Element:
        return exponentials.log(self._b, x)

    def tanh(self, x: Element) -> Element:
        return exponentials.tanh(self._b, x)

    def sin(self, x: Element) -> Element:
        return trig.sin(self._b, x)

    def cos(self, x: Element) -> Element:
        return trig.cos(self._b, x)

    def polynomial(self, x: Element, coefficients: Sequence[float]) -> Element:
        return Floats(self._b, x).polynomial(x, coefficients)

    def bitwise(self, operator: BitOperator, x: Element, y: Element) -> Element:
        return {"&": self._b.and_, "|": self._b.or_, "^": self._b.xor}[operator](x, y)

    def shift(self, direction: Shift, x: Element, count: Element) -> Element:
        count = self.maximum(count, filled(x.type, 0))
        bits = x.type.element.width if self._dtype is None else 8 * self._dtype.itemsize
        count = self.minimum(count, filled(x.type, bits - 1))
        return self._b.shl(x, count) if direction == "<<" else self._b.ashr(x, count)
