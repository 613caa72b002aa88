"""exp and tanh on vectors, with no branch and no call.

Both write their argument as `n ln 2 + r` with `|r| <= ln 2 / 2`, take `exp(r) - 1` from its
Taylor series, and build `2**n` from bits. A NaN passes through every step.
"""

from __future__ import annotations

import math
from decimal import Decimal
from typing import Any, NamedTuple

from llvmlite import ir

from flowexec.compiler.native.ir_builder import Builder, filled, suffix, vector_of


class _Format(NamedTuple):
    bits: int
    mantissa_bits: int
    degree: int  # of the series, for an error below half an ulp
    exp_limit: float  # past this, exp is 0 or infinite
    tanh_limit: float  # past this, tanh rounds to 1

    @property
    def bias(self) -> int:
        return (1 << (self.bits - self.mantissa_bits - 2)) - 1


_FLOAT32 = _Format(32, 23, 7, 105.0, 10.0)
_FLOAT64 = _Format(64, 52, 13, 750.0, 20.0)

# ln 2 in two parts. The first has few bits, so that n times it is exact even without an FMA.
_LN2_HIGH = {32: round(math.log(2) * 2**12) / 2**12, 64: round(math.log(2) * 2**32) / 2**32}
_LN2_LOW = {bits: float(Decimal(2).ln() - Decimal(high)) for bits, high in _LN2_HIGH.items()}


class _Floats:
    """Arithmetic on the vector type of `x`, where any operand may be a Python number."""

    def __init__(self, b: Builder, x: Any) -> None:
        self.b, self.type = b, x.type
        self.format = _FLOAT32 if x.type.element == ir.FloatType() else _FLOAT64
        self.ints = vector_of(ir.IntType(self.format.bits))

    def __call__(self, value: Any) -> Any:
        return filled(self.type, value) if isinstance(value, int | float) else value

    def intrinsic(self, name: str, *operands: Any) -> Any:
        return self.b.invoke(f"llvm.{name}.{suffix(self.type)}", self.type, *map(self, operands))

    def multiply_add(self, x: Any, y: Any, z: Any) -> Any:
        return self.intrinsic("fmuladd", x, y, z)

    def limit(self, x: Any, comparison: str, bound: float) -> Any:
        """`bound` where `bound <comparison> x`, and elsewhere `x`."""
        return self.b.select(self.b.fcmp_ordered(comparison, self(bound), x), self(bound), x)

    def from_exponent(self, biased: Any) -> Any:
        """The power of two whose exponent field is the low bits of `biased`."""
        return self.b.bitcast(
            self.b.shl(biased, filled(self.ints, self.format.mantissa_bits)), self.type
        )

    def split(self, x: Any, offset: int) -> tuple[Any, Any]:
        """Integers whose low bits are `n + offset`, and `exp(r) - 1`."""
        # Adding a number whose ulp is 1 rounds to an integer, and leaves it in the low bits.
        shift = 1.5 * 2**self.format.mantissa_bits + offset
        shifted = self.multiply_add(x, 1 / math.log(2), shift)
        n = self.b.fsub(shifted, self(shift))
        r = self.multiply_add(n, -_LN2_HIGH[self.format.bits], x)
        r = self.multiply_add(n, -_LN2_LOW[self.format.bits], r)
        series: Any = 1 / math.factorial(self.format.degree)
        for power in range(self.format.degree - 1, 1, -1):
            series = self.multiply_add(series, r, 1 / math.factorial(power))
        return self.b.bitcast(shifted, self.ints), self.multiply_add(series, self.b.fmul(r, r), r)


def exp(b: Builder, x: Any) -> Any:
    f = _Floats(b, x)
    bound = f.format.exp_limit
    twice_biased, less_one = f.split(
        f.limit(f.limit(x, "<", bound), ">", -bound), 2 * f.format.bias
    )
    # 2**n is applied in two halves, as it may be out of range when the result is not.
    half = b.lshr(twice_biased, filled(f.ints, 1))
    first, second = f.from_exponent(half), f.from_exponent(b.sub(twice_biased, half))
    return b.fmul(f.multiply_add(less_one, first, first), second)


def tanh(b: Builder, x: Any) -> Any:
    """`t / (t + 2)` with `t = exp(2|x|) - 1`, which loses nothing near zero."""
    f = _Floats(b, x)
    size = f.limit(f.intrinsic("fabs", x), "<", f.format.tanh_limit)
    biased, less_one = f.split(b.fadd(size, size), f.format.bias)
    scale = f.from_exponent(biased)
    t = f.multiply_add(less_one, scale, b.fsub(scale, f(1)))
    return f.intrinsic("copysign", b.fdiv(t, b.fadd(t, f(2))), x)
