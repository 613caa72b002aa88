"""Convert between vectors of float32 and the bits of 16-bit floats. Ties round to even.

For a conversion that the CPU lacks, LLVM would call a helper that the process may not have. LLVM's
16-bit types are therefore used only where the CPU has an instruction for them.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import INT32, Builder, filled, suffix

_INT16, _HALF, _FLOAT = ir.IntType(16), ir.HalfType(), ir.FloatType()
# These are the mantissa bits that float16 lacks, and the difference of the exponent biases.
_DROPPED, _REBIAS = 13, (127 - 15) << 23
# These are bit patterns of float16.
_SIGN, _INFINITY, _NAN, _SMALLEST_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
_QUIET_BIT = 1 << 22


def _of(element: Any, like: Any) -> Any:
    """Return the type of a vector of `element` with as many lanes as `like`."""
    return ir.VectorType(element, like.type.count)


def _with(operation: Any, x: Any, number: float) -> Any:
    """Apply a binary instruction to a vector and a number."""
    return operation(x, filled(x.type, number))


def _is_below(b: Builder, bits: Any, limit: int) -> Any:
    return b.icmp_signed("<", bits, filled(bits.type, limit))


def _plus_half(b: Builder, bits: Any, dropped: int) -> Any:
    """Add the bias that makes truncating the `dropped` lowest bits round to nearest even."""
    is_odd = _with(b.and_, _with(b.lshr, bits, dropped), 1)
    return b.add(_with(b.add, bits, (1 << (dropped - 1)) - 1), is_odd)


def from_bfloat16(b: Builder, bits: Any) -> Any:
    return b.bitcast(_with(b.shl, b.zext(bits, _of(INT32, bits)), 16), _of(_FLOAT, bits))


def cut_to_bfloat16(b: Builder, x: Any) -> Any:
    """Return the bfloat16 bits of floats that have already been rounded to bfloat16."""
    return b.trunc(_with(b.lshr, b.bitcast(x, _of(INT32, x)), 16), _of(_INT16, x))


def round_to_bfloat16(b: Builder, x: Any) -> Any:
    """Return float32 values that are rounded to bfloat16, so that their low 16 bits are zero."""
    bits = b.bitcast(x, _of(INT32, x))
    # Rounding could carry a NaN's payload into its sign, or leave none of it.
    is_nan = b.fcmp_unordered("!=", x, x)
    bits = b.select(is_nan, _with(b.or_, bits, _QUIET_BIT), _plus_half(b, bits, 16))
    return b.bitcast(_with(b.and_, bits, -(1 << 16)), x.type)


def from_float16(b: Builder, bits: Any) -> Any:
    floats = _of(_FLOAT, bits)
    if b.target.converts_float16:
        return b.fpext(b.bitcast(bits, _of(_HALF, bits)), floats)
    bits = b.zext(bits, _of(INT32, bits))
    size = _with(b.and_, bits, _SIGN - 1)
    normal = _with(b.add, _with(b.shl, size, _DROPPED), _REBIAS)
    wide = b.select(_is_below(b, size, _INFINITY), normal, _with(b.add, normal, _REBIAS))
    subnormal = b.bitcast(_with(b.fmul, b.sitofp(size, floats), 2.0**-24), bits.type)
    wide = b.select(_is_below(b, size, _SMALLEST_NORMAL), subnormal, wide)
    return b.bitcast(b.or_(wide, _with(b.shl, _with(b.and_, bits, _SIGN), 16)), floats)


def to_float16(b: Builder, x: Any) -> Any:
    if b.target.converts_float16:
        return b.bitcast(b.fptrunc(x, _of(_HALF, x)), _of(_INT16, x))
    bits = b.bitcast(x, _of(INT32, x))
    size = _with(b.and_, bits, 2**31 - 1)
    half = _with(b.ashr, _plus_half(b, _with(b.sub, size, _REBIAS), _DROPPED), _DROPPED)
    half = b.select(_is_below(b, half, _INFINITY), half, filled(half.type, _INFINITY))
    # The ulp of 0.5 equals that of a subnormal float16, so adding 0.5 leaves the result in the low
    # bits.
    shifted = b.bitcast(_with(b.fadd, b.bitcast(size, x.type), 0.5), bits.type)
    is_subnormal = _is_below(b, size, (_SMALLEST_NORMAL << _DROPPED) + _REBIAS)
    half = b.select(is_subnormal, _with(b.and_, shifted, _SIGN - 1), half)
    half = b.select(b.fcmp_unordered("!=", x, x), filled(half.type, _NAN), half)
    return b.trunc(b.or_(half, _with(b.and_, _with(b.lshr, bits, 16), _SIGN)), _of(_INT16, x))


def round_to_odd(b: Builder, doubles: Any) -> Any:
    """Return float32 values that round to the same float16 as `doubles` would in one step.

    They are cut toward zero, and their last bit is set if anything was lost.
    """
    nearest, ints = b.fptrunc(doubles, _of(_FLOAT, doubles)), _of(INT32, doubles)
    sizes = [
        b.invoke(f"llvm.fabs.{suffix(x.type)}", x.type, x)
        for x in (b.fpext(nearest, doubles.type), doubles)
    ]
    bits = b.add(b.bitcast(nearest, ints), b.sext(b.fcmp_ordered(">", *sizes), ints))
    return b.bitcast(b.or_(bits, b.zext(b.fcmp_ordered("!=", *sizes), ints)), nearest.type)
