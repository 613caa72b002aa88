"""pow on vectors. The common exponents take a short way, chosen as the loop runs."""

from __future__ import annotations

import math
from typing import Any

from flowexec.backends.cpu.llvm.builder import Builder, vector_of
from flowexec.backends.cpu.llvm.exponentials import exp, log
from flowexec.backends.cpu.llvm.floats import DOUBLE, Floats


def power(b: Builder, x: Any, y: Any) -> Any:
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
    """`exp(y log |x|)` magnifies the logarithm's error, so it needs a wider float."""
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
