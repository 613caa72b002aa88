"""exp, log and tanh on vectors, with no branch and no call.

Each splits a power of two from its argument or its result, moves it as bits, and takes the small
rest through a Taylor series. A NaN passes through every step.
"""

from __future__ import annotations

import math
from decimal import Decimal
from typing import Any

from flowexec.backends.cpu.llvm.builder import INT32, Builder, filled, vector_of
from flowexec.backends.cpu.llvm.floats import Floats


def exp(b: Builder, x: Any) -> Any:
    """`exp(n ln 2 + r) = 2**n exp(r)`."""
    f = Floats(b, x)
    x = f.clamp(x, f.format.exp_limit)
    n, twice_biased = f.multiples(x, math.log(2), 2 * f.format.bias)
    high, low = _ln2_parts(f)
    r = f.multiply_add(n, -low, f.multiply_add(n, -high, x))
    series = f.polynomial(r, [1 / math.factorial(k) for k in range(f.format.exp_degree + 1)])
    # 2**n is applied in two halves, as it may be out of range when the result is not.
    half = b.lshr(twice_biased, filled(f.ints, 1))
    return b.fmul(b.fmul(series, f.from_exponent(half)), f.from_exponent(b.sub(twice_biased, half)))


def log(b: Builder, x: Any) -> Any:
    """`log(2**n m) = n ln 2 + 2 atanh(s)`, where `s = (m - 1) / (m + 1)` and `m` is near 1."""
    f = Floats(b, x)
    digits = f.format.mantissa_bits
    is_subnormal = f.compare("<", x, 2.0 ** (1 - f.format.bias))
    bits = b.bitcast(b.select(is_subnormal, b.fmul(x, f(2**digits)), x), f.ints)
    # Counting from the root of a half puts `m` between that and the root of 2.
    exponent = b.ashr(b.sub(bits, b.bitcast(f(math.sqrt(0.5)), f.ints)), filled(f.ints, digits))
    m = b.bitcast(b.sub(bits, b.shl(exponent, filled(f.ints, digits))), f.type)
    # Few CPUs convert vectors of 64-bit integers.
    n = b.sitofp(b.trunc(exponent, vector_of(INT32)), f.type)
    n = b.fsub(n, b.select(is_subnormal, f(digits), f(0)))
    gap = b.fsub(m, f(1))
    s = b.fdiv(gap, b.fadd(m, f(1)))
    square = b.fmul(s, s)
    series = f.polynomial(square, [2 / (2 * k + 3) for k in range(f.format.log_terms)])
    # `2 s` is taken as `gap - s gap`, so that the leading term is exact.
    high, low = _ln2_parts(f)
    small = f.multiply_add(s, f.multiply_add(square, series, b.fneg(gap)), b.fmul(n, f(low)))
    result = f.multiply_add(n, high, b.fadd(gap, small))
    result = b.select(f.compare("==", x, math.inf), x, result)
    undefined = b.select(f.compare("==", x, 0), f(-math.inf), f(math.nan))
    return b.select(f.compare(">", x, 0), result, undefined)


def _ln2_parts(f: Floats) -> tuple[float, float]:
    """The first has few bits, so that an exponent times it is exact even without an FMA."""
    grain = 2 ** (f.format.mantissa_bits // 2)
    high = round(math.log(2) * grain) / grain
    return high, float(Decimal(2).ln() - Decimal(high))


def tanh(b: Builder, x: Any) -> Any:
    """By the addition formula: `tanh(n ln 2 / 2)` is exactly `-(1 - 2**n) / (1 + 2**n)`."""
    f = Floats(b, x)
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
