"""How each dtype is held in memory, and in the vectors that a loop computes with."""

from __future__ import annotations

from typing import Any

from flowexec.backends.cpu.llvm.builder import BYTE, Builder, Word, filled, stored_type, vector_of
from flowexec.backends.cpu.llvm.emitter import VectorEmitter
from flowexec.compiler.spec import Operation
from flowexec.core.dtypes import DType


def from_memory(b: Builder, vector: Any, dtype: DType) -> Any:
    """A bool is a byte in memory, and a bit in arithmetic."""
    return b.icmp_unsigned("!=", vector, filled(vector.type, 0)) if dtype.kind == "b" else vector


def to_memory(b: Builder, vector: Any, dtype: DType) -> Any:
    return b.zext(vector, vector_of(BYTE)) if dtype.kind == "b" else vector


def load_scalar(b: Builder, table: Word, slot: int, dtype: DType) -> Any:
    """Return a vector that is filled with one of a loop's scalars."""
    return from_memory(b, b.splat(b.load(table + 8 * slot, typ=stored_type(dtype))), dtype)


def apply(b: Builder, operation: Operation, operands: list[Any]) -> Any:
    """Return the result of an operation that is no reduction."""
    assert not isinstance(operation.rule, str)
    return operation.rule(VectorEmitter(b), *operands)
