"""Generate exp, log, tanh and pow on vectors.

The first three have no branch and no call. Each splits a power of two from its argument or its
result, handles that as bits, and takes the small remainder through a Taylor series. A NaN passes
through every step.
"""

from __future__ import annotations

import math
from decimal import Decimal
from typing import Any

from flowexec.backends.cpu.llvm.builder import INT32, Builder, filled, vector_of
from flowexec.backends.cpu.llvm.floats import DOUBLE, Floats


def exp(b: Builder, x: Any) -> Any:
    """Return `exp(x)`, using `exp(n ln 2 + r) = 2**n exp(r)`."""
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
    """Return `log(x)`, using `log(2**n m) = n ln 2 + 2 atanh((m - 1) / (m + 1))` for `m` near 1."""
    f = Floats(b, x)
    digits = f.format.mantissa_bits
    is_subnormal = f.compare("<", x, 2.0 ** (1 - f.format.bias))
    bits = b.bitcast(b.select(is_subnormal, b.fmul(x, f(2**digits)), x), f.ints)
    # Subtracting the bits of `sqrt(1/2)` puts `m` between `sqrt(1/2)` and `sqrt(2)`.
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
    """Return ln 2 as a high part and a low part.

    The high part has few bits, so that its product with an exponent is exact even without an FMA.
    """
    grain = 2 ** (f.format.mantissa_bits // 2)
    high = round(math.log(2) * grain) / grain
    return high, float(Decimal(2).ln() - Decimal(high))


def tanh(b: Builder, x: Any) -> Any:
    """Return `tanh(x)` by the addition formula, as `tanh(n ln 2 / 2) = (2**n-1) / (2**n+1)`."""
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
    """Return the coefficients of r, r**3, r**5 and so on, from `tanh' = 1 - tanh**2`."""
    series = [1.0]
    for k in range(1, terms):
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * k + 1))
    return series


def power(b: Builder, x: Any, y: Any) -> Any:
    """Return `x ** y`. The exponents 2, 3 and 0.5 take fast paths, chosen as the loop runs."""
    f = Floats(b, x)
    is_square, is_cube = f.compare("==", y, 2), f.compare("==", y, 3)
    # sqrt and pow disagree on -0.0 and -inf.
    is_root = b.and_(f.compare("==", y, 0.5), f.compare(">", x, 0))
    square = b.fmul(x, x)
    result = b.select(is_cube, b.fmul(square, x), square)
    result = f.where(is_root, lambda: f.intrinsic("sqrt", x), result)
    is_other = f.opposite(b.or_(b.or_(is_square, is_cube), is_root))
    if f.format.bits == 32:
        return f.where(is_other, lambda: _through_float64(f, x, y), result)
    return f.where(is_other, lambda: f.from_libm("pow", x, y), result)


def _through_float64(f: Floats, x: Any, y: Any) -> Any:
    """Return float32 `x ** y` as `exp(y log |x|)`, in float64 since that magnifies log's error."""
    b, size = f.b, f.intrinsic("fabs", x)
    wide_size, wide_y = (b.fpext(operand, vector_of(DOUBLE)) for operand in (size, y))
    result = b.fptrunc(exp(b, b.fmul(wide_y, log(b, wide_size))), f.type)
    result = b.select(b.or_(f.compare("==", y, 0), f.compare("==", size, 1)), f(1), result)
    is_whole = f.compare("==", f.intrinsic("floor", y), y)
    half = b.fmul(y, f(0.5))
    is_odd = b.and_(is_whole, f.compare("<", f.intrinsic("floor", half), half))
    result = b.select(is_odd, f.intrinsic("copysign", result, x), result)
    is_negative = b.and_(f.compare("<", x, 0), f.compare(">", x, -math.inf))
    return b.select(b.and_(is_negative, f.opposite(is_whole)), f(math.nan), result)
