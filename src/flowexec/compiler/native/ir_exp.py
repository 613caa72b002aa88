"""exp and tanh on vectors, with no branch and no call.

Each splits its argument into a multiple `n` of a logarithm of 2 and a small rest, builds `2**n`
from bits, and takes the rest through a Taylor series. A NaN passes through every step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from llvmlite import ir

from flowexec.compiler.native.ir_builder import Builder, filled, suffix, vector_of


class _Format(NamedTuple):
    bits: int
    mantissa_bits: int
    exp_degree: int
    exp_limit: float  # past this, exp is 0 or infinite
    tanh_terms: int
    tanh_limit: float  # past this, tanh rounds to 1

    @property
    def bias(self) -> int:
        return (1 << (self.bits - self.mantissa_bits - 2)) - 1


_FLOAT32 = _Format(32, 23, exp_degree=7, exp_limit=105.0, tanh_terms=4, tanh_limit=10.0)
_FLOAT64 = _Format(64, 52, exp_degree=13, exp_limit=750.0, tanh_terms=9, tanh_limit=20.0)


class _Floats:
    """Arithmetic on the vector type of `x`, where any operand may be a Python number."""

    def __init__(self, b: Builder, x: Any) -> None:
        self.b, self.type = b, x.type
        self.format = _FLOAT32 if x.type.element == ir.FloatType() else _FLOAT64
        self.ints = vector_of(ir.IntType(self.format.bits))

    def __call__(self, value: Any) -> Any:
        return filled(self.type, value) if isinstance(value, int | float) else value

    def multiply_add(self, *operands: Any) -> Any:
        return self.b.invoke(f"llvm.fmuladd.{suffix(self.type)}", self.type, *map(self, operands))

    def polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        total: Any = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self.multiply_add(total, x, coefficient)
        return total

    def clamp(self, x: Any, bound: float) -> Any:
        for comparison, limit in [("<", self(bound)), (">", self(-bound))]:
            x = self.b.select(self.b.fcmp_ordered(comparison, limit, x), limit, x)
        return x

    def multiples(self, x: Any, step: float, offset: int) -> tuple[Any, Any]:
        """`n = round(x / step)` as a float, and integers whose low bits are `n + offset`."""
        # Adding a number whose ulp is 1 rounds to an integer, and leaves it in the low bits.
        shift = 1.5 * 2**self.format.mantissa_bits + offset
        shifted = self.multiply_add(x, 1 / step, shift)
        return self.b.fsub(shifted, self(shift)), self.b.bitcast(shifted, self.ints)

    def from_exponent(self, biased: Any) -> Any:
        """The power of two whose exponent field is the low bits of `biased`."""
        bits = self.b.shl(biased, filled(self.ints, self.format.mantissa_bits))
        return self.b.bitcast(bits, self.type)


def exp(b: Builder, x: Any) -> Any:
    """`exp(n ln 2 + r) = 2**n exp(r)`."""
    f = _Floats(b, x)
    x = f.clamp(x, f.format.exp_limit)
    n, twice_biased = f.multiples(x, math.log(2), 2 * f.format.bias)
    # ln 2 in two parts. The first has few bits, so that n times it is exact even without an FMA.
    grain = 2 ** (f.format.mantissa_bits // 2)
    high = round(math.log(2) * grain) / grain
    r = f.multiply_add(n, float(Decimal(high) - Decimal(2).ln()), f.multiply_add(n, -high, x))
    series = f.polynomial(r, [1 / math.factorial(k) for k in range(f.format.exp_degree + 1)])
    # 2**n is applied in two halves, as it may be out of range when the result is not.
    half = b.lshr(twice_biased, filled(f.ints, 1))
    return b.fmul(b.fmul(series, f.from_exponent(half)), f.from_exponent(b.sub(twice_biased, half)))


def tanh(b: Builder, x: Any) -> Any:
    """By the addition formula: `tanh(n ln 2 / 2)` is exactly `-(1 - 2**n) / (1 + 2**n)`."""
    f = _Floats(b, x)
    x = f.clamp(x, f.format.tanh_limit)
    n, biased = f.multiples(x, math.log(2) / 2, f.format.bias)
    r = f.multiply_add(n, -math.log(2) / 2, x)
    t = b.fmul(r, f.polynomial(b.fmul(r, r), _tanh_series(f.format.tanh_terms)))
    power = f.from_exponent(biased)
    plus, minus = b.fadd(f(1), power), b.fsub(f(1), power)
    # Negating `minus`, rather than taking `power - 1`, keeps the sign of a zero.
    return b.fdiv(f.multiply_add(plus, t, b.fneg(minus)), f.multiply_add(b.fneg(minus), t, plus))


def _tanh_series(terms: int) -> list[float]:
    """The coefficients of r, r**3, r**5 and so on, from `tanh' = 1 - tanh**2`."""
    series = [1.0]
    for k in range(1, terms):
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * k + 1))
    return series
