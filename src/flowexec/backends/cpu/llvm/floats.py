"""This module has the building blocks of the floating-point functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import (
    BIT,
    Builder,
    filled,
    suffix,
    vector_of,
)
from flowexec.backends.cpu.records import LANES

DOUBLE = ir.DoubleType()


class _Format(NamedTuple):
    """A float format, with the series lengths and argument limits that suit its precision."""

    bits: int
    mantissa_bits: int
    exp_degree: int
    exp_limit: float  # past this, exp is 0 or infinite
    log_terms: int
    sine_terms: int
    sine_limit: float  # past this, three parts of pi are too few
    tanh_terms: int
    tanh_limit: float  # past this, tanh rounds to 1

    @property
    def bias(self) -> int:
        return (1 << (self.bits - self.mantissa_bits - 2)) - 1


_FLOAT32 = _Format(
    32,
    23,
    exp_degree=7,
    exp_limit=105.0,
    log_terms=4,
    sine_terms=5,
    sine_limit=2.0**17,
    tanh_terms=4,
    tanh_limit=10.0,
)
_FLOAT64 = _Format(
    64,
    52,
    exp_degree=13,
    exp_limit=750.0,
    log_terms=10,
    sine_terms=9,
    sine_limit=2.0**40,
    tanh_terms=9,
    tanh_limit=20.0,
)


class Floats:
    """Arithmetic on the vector type of `x`, where any operand may be a Python number."""

    def __init__(self, b: Builder, x: Any) -> None:
        self.b, self.type = b, x.type
        self.format = _FLOAT32 if x.type.element == ir.FloatType() else _FLOAT64
        self.ints = vector_of(ir.IntType(self.format.bits))

    def __call__(self, value: Any) -> Any:
        return filled(self.type, value) if isinstance(value, int | float) else value

    def intrinsic(self, name: str, *operands: Any) -> Any:
        return self.b.invoke(f"llvm.{name}.{suffix(self.type)}", self.type, *map(self, operands))

    def multiply_add(self, *operands: Any) -> Any:
        """Return `x * y + z`, rounded once or twice, whichever is faster. `fma` rounds once."""
        return self.intrinsic("fmuladd", *operands)

    def compare(self, comparison: str, x: Any, y: Any) -> Any:
        """Return an ordered comparison, which is false if either operand is NaN."""
        return self.b.fcmp_ordered(comparison, self(x), self(y))

    def opposite(self, condition: Any) -> Any:
        return self.b.xor(condition, filled(condition.type, 1))

    def polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        total: Any = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self.multiply_add(total, x, coefficient)
        return total

    def clamp(self, x: Any, bound: float) -> Any:
        """Limit `x` to the range from `-bound` to `bound`, and keep a NaN."""
        for comparison, limit in [("<", self(bound)), (">", self(-bound))]:
            x = self.b.select(self.compare(comparison, limit, x), limit, x)
        return x

    def multiples(self, x: Any, step: float, offset: int) -> tuple[Any, Any]:
        """Return `n = round(x / step)` as floats, and integers whose low bits are `n + offset`."""
        # Adding a number whose ulp is 1 rounds to an integer, and leaves it in the low bits.
        shift = 1.5 * 2**self.format.mantissa_bits + offset
        shifted = self.multiply_add(x, 1 / step, shift)
        return self.b.fsub(shifted, self(shift)), self.b.bitcast(shifted, self.ints)

    def from_exponent(self, biased: Any) -> Any:
        """Return the power of two whose exponent field is the low bits of `biased`."""
        bits = self.b.shl(biased, filled(self.ints, self.format.mantissa_bits))
        return self.b.bitcast(bits, self.type)

    def where(self, condition: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
        """Select `compute()` or `otherwise` by lane, skipping `compute()` if no lane needs it."""
        b, before = self.b, self.b.block
        with b.if_then(b.invoke(f"llvm.vector.reduce.or.{suffix(condition.type)}", BIT, condition)):
            chosen = b.select(condition, compute(), otherwise)
        return b.phi_of((otherwise, before), (chosen, chosen.parent))

    def from_libm(self, name: str, *operands: Any) -> Any:
        """Call a function of the C library that `jit` lists, for each lane in turn, in float64."""
        b, doubles = self.b, vector_of(DOUBLE)
        buffers = [b.stack_alloc(doubles) for _ in operands]
        for operand, buffer in zip(operands, buffers, strict=True):
            b.store(b.fpext(operand, doubles), buffer)
        with b.for_range(0, LANES) as lane:
            result = b.invoke(name, DOUBLE, *[b.read(x, lane.value, DOUBLE) for x in buffers])
            b.store(result, b.at(buffers[0], lane.value, DOUBLE))
        return b.fptrunc(b.load(buffers[0], typ=doubles), self.type)
