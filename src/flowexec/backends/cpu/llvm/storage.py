"""Convert each dtype between its form in memory and the vectors that a loop computes with.

A bool is a byte in memory, and a bit in arithmetic. A number of 8 or 16 bits is widened to 32 when
it is loaded. The result of each node is rounded to its dtype again, as its NumPy kernel's would be,
so a vector only ever holds values that its dtype can store.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm import half_floats
from flowexec.backends.cpu.llvm.builder import BYTE, INT32, Builder, Word, filled, stored_type
from flowexec.backends.support import computed_in
from flowexec.core.types.dtypes import DType, name_of


def from_memory(b: Builder, vector: Any, dtype: DType) -> Any:
    if dtype.kind == "b":
        return b.icmp_unsigned("!=", vector, filled(vector.type, 0))
    if computed_in(dtype) == dtype:
        return vector
    if dtype.kind in "iu":
        extend = b.sext if dtype.kind == "i" else b.zext
        return extend(vector, ir.VectorType(INT32, vector.type.count))
    is_bfloat16 = name_of(dtype) == "bfloat16"
    return (half_floats.from_bfloat16 if is_bfloat16 else half_floats.from_float16)(b, vector)


def to_memory(b: Builder, vector: Any, dtype: DType) -> Any:
    if dtype.kind == "b":
        return b.zext(vector, ir.VectorType(BYTE, vector.type.count))
    if computed_in(dtype) == dtype:
        return vector
    if dtype.kind in "iu":
        return b.trunc(vector, ir.VectorType(stored_type(dtype), vector.type.count))
    is_bfloat16 = name_of(dtype) == "bfloat16"
    return (half_floats.cut_to_bfloat16 if is_bfloat16 else half_floats.to_float16)(b, vector)


def rounded(b: Builder, vector: Any, dtype: DType | None) -> Any:
    """Return the nearest values that `dtype` can store. Integers wrap around."""
    if dtype is None or computed_in(dtype) == dtype:
        return vector
    if name_of(dtype) == "bfloat16":
        return half_floats.round_to_bfloat16(b, vector)
    return from_memory(b, to_memory(b, vector, dtype), dtype)


def load_scalar(b: Builder, table: Word, slot: int, dtype: DType) -> Any:
    """Return a vector that is filled with one of a loop's scalars."""
    scalar = b.load(table + 8 * slot, typ=stored_type(dtype))
    if computed_in(dtype) == dtype:
        return from_memory(b, b.splat(scalar), dtype)
    return b.splat(b.extract_element(from_memory(b, b.splat(scalar, 1), dtype), INT32(0)))
