"""Generate sin and cos on vectors.

The argument is split into quarter turns and a remainder within an eighth of a turn, which goes
through a Taylor series. Arguments too large for that are rare, and go to the C library.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from flowexec.backends.cpu.llvm.builder import Builder, filled
from flowexec.backends.cpu.llvm.floats import Floats

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")


def sin(b: Builder, x: Any) -> Any:
    f = Floats(b, x)
    return b.select(
        f.compare("==", x, 0), x, _shifted_sine(f, "sin", x, 0)
    )  # A zero keeps its sign.


def cos(b: Builder, x: Any) -> Any:
    return _shifted_sine(Floats(b, x), "cos", x, 1)


def _shifted_sine(f: Floats, name: str, x: Any, quarters_ahead: int) -> Any:
    """Return `sin(x + quarters_ahead * pi / 2)`. `name` is the C function for large arguments."""
    b = f.b
    n, quarters = f.multiples(x, math.pi / 2, quarters_ahead)
    r = x
    for part in _quarter_turn_parts(f.format.bits):
        r = f.intrinsic("fma", n, -part, r)
    square = b.fmul(r, r)
    taylor = [(-1) ** (k // 2) / math.factorial(k) for k in range(2 * f.format.sine_terms + 1)]
    sine = f.multiply_add(b.fmul(r, square), f.polynomial(square, taylor[3::2]), r)
    cosine = f.polynomial(square, taylor[::2])

    def has_bit(bit: int) -> Any:
        return b.icmp_unsigned("!=", b.and_(quarters, filled(f.ints, bit)), filled(f.ints, 0))

    result = b.select(has_bit(1), cosine, sine)
    result = b.select(has_bit(2), b.fneg(result), result)
    is_large = f.compare(">", f.intrinsic("fabs", x), f.format.sine_limit)
    return f.where(is_large, lambda: f.from_libm(name, x), result)


def _quarter_turn_parts(bits: int) -> list[float]:
    """Return three floats of `bits` bits whose sum is nearest to half of pi."""
    parts: list[float] = []
    for _ in range(3):
        rest = _PI / 2 - sum(map(Fraction, parts))
        parts.append(np.array(float(rest), f"float{bits}").item())
    return parts
