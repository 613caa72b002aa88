"""The arithmetic of a loop, on one tile of elements.

A long chain of dependent operations leaves the CPU waiting on each result, because it cannot look
ahead as far as the next elements. So the chain is cut into short stages, and each is a loop over
the tile, which stays in the first-level cache.

The end of a row goes through the same arithmetic, with masked loads and stores, so an element's
result never depends on where it lies or on which thread met it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from flowexec.compiler.native.ir_builder import (
    BIT,
    BYTE,
    INT32,
    INT64,
    LANES,
    VOID,
    Builder,
    filled,
    stored_type,
    suffix,
    vector_of,
)
from flowexec.compiler.native.ir_math import VectorEmitter
from flowexec.compiler.native.spec import LoopSpec
from flowexec.core.dtypes import DType

TILE = 256
# A stage ends once it has this many instructions, unless a single operation is left over.
_STAGE_LENGTH = 12
_CACHE_LINE = 64
_READ_KEEP_DATA = 0, 3, 1  # llvm.prefetch's arguments: for reading, in every level, as data


class Row(NamedTuple):
    """Where an array's part of a row starts. Offsets are ANDed with `moves`: all ones, or zero."""

    start: Any
    moves: Any
    dtype: DType

    def from_offset(self, b: Builder, offset: Any) -> Row:
        start = b.at(self.start, b.and_(offset, self.moves), stored_type(self.dtype))
        return self._replace(start=start)


def emit_tile(
    b: Builder, spec: LoopSpec, inputs: list[Row], scalars: Any, outputs: list[Row], length: Any
) -> None:
    position = len(spec.inputs) + len(spec.scalars)
    pending = list(enumerate(spec.operations, position))
    output_rows = {index: row for (index, _), row in zip(spec.outputs, outputs, strict=True)}
    kept: dict[int, tuple[Any, Any]] = {}  # what earlier stages left: its buffer and vector type
    to_prefetch = [inputs, outputs]  # Memory would otherwise lie idle while the stages compute.
    while pending:
        with b.counting(INT64(0), length) as offset:
            stage = _Stage(b, offset.value, b.sub(length, offset.value))
            values: dict[int, Any] = {}
            emitted = 0
            while pending and (emitted < _STAGE_LENGTH or len(pending) == 1):
                index, operation = pending.pop(0)
                for operand in sorted(set(operation.operands) - values.keys()):
                    if operand < len(inputs):
                        values[operand] = stage.load(inputs[operand])
                    elif operand < position:
                        slot = operand - len(inputs)
                        values[operand] = _scalar(b, b.at(scalars, slot, INT64), spec.scalars[slot])
                    else:
                        values[operand] = stage.recall(*kept[operand])
                block, before = b.block, len(b.block.instructions)
                values[index] = operation.rule(
                    VectorEmitter(b), *map(values.get, operation.operands)
                )
                # An operation that branches is long enough for a stage.
                emitted += len(block.instructions) - before if b.block is block else _STAGE_LENGTH
                if index in output_rows:
                    stage.store(values[index], output_rows[index])
            needed = {operand for _, operation in pending for operand in operation.operands}
            for index in sorted(needed & values.keys() - kept.keys()):
                if index >= position:
                    kept[index] = stage.keep(values[index])
            if pending and to_prefetch:
                stage.prefetch_next_tile(to_prefetch.pop(0))
            offset.next = b.add(offset.value, INT64(LANES))


class _Stage:
    """Moves the vector at `offset` in a tile, which has `left` elements from there on."""

    def __init__(self, b: Builder, offset: Any, left: Any) -> None:
        self._b, self._offset, self._left = b, offset, left

    def load(self, row: Row) -> Any:
        b, address, vector_type = self._b, self._address(row), vector_of(stored_type(row.dtype))
        with b.if_else(self._is_whole(), likely=True) as (whole, partial):
            with whole:
                plain = b.load(address, typ=vector_type, align=row.dtype.itemsize)
            with partial:
                name, zeros = f"llvm.masked.load.{suffix(vector_type)}.p0", filled(vector_type, 0)
                masked = b.invoke(name, vector_type, address, INT32(1), self._mask(), zeros)
        merged = b.phi(vector_type)
        for vector in (plain, masked):
            merged.add_incoming(vector, vector.parent)
        return _from_memory(b, merged)

    def store(self, value: Any, row: Row) -> None:
        b, address, vector = self._b, self._address(row), _to_memory(self._b, value)
        with b.if_else(self._is_whole(), likely=True) as (whole, partial):
            with whole:
                b.store(vector, address, align=row.dtype.itemsize)
            with partial:
                name = f"llvm.masked.store.{suffix(vector.type)}.p0"
                b.invoke(name, VOID, vector, address, INT32(1), self._mask())

    def keep(self, value: Any) -> tuple[Any, Any]:
        b, vector = self._b, _to_memory(self._b, value)
        buffer = b.reserve(vector.type, TILE // LANES)
        b.store(vector, b.at(buffer, self._offset, vector.type.element))
        return buffer, vector.type

    def recall(self, buffer: Any, vector_type: Any) -> Any:
        b = self._b
        return _from_memory(
            b, b.load(b.at(buffer, self._offset, vector_type.element), typ=vector_type)
        )

    def prefetch_next_tile(self, rows: list[Row]) -> None:
        for row in rows:
            address, size = self._address(row), row.dtype.itemsize
            for ahead in range(TILE * size, (TILE + LANES) * size, _CACHE_LINE):
                line = self._b.at(address, ahead, BYTE)
                self._b.invoke("llvm.prefetch.p0", VOID, line, *map(INT32, _READ_KEEP_DATA))

    def _address(self, row: Row) -> Any:
        return row.from_offset(self._b, self._offset).start

    def _is_whole(self) -> Any:
        return self._b.icmp_signed(">=", self._left, INT64(LANES))

    def _mask(self) -> Any:
        b, lanes = self._b, vector_of(INT32)(list(range(LANES)))
        return b.icmp_signed("<", lanes, b.splat(b.trunc(self._left, INT32)))


def _scalar(b: Builder, address: Any, dtype: DType) -> Any:
    return _from_memory(b, b.splat(b.load(address, typ=stored_type(dtype))))


def _from_memory(b: Builder, vector: Any) -> Any:
    """A bool is a byte in memory, and a bit in arithmetic."""
    is_bool = vector.type.element == BYTE
    return b.icmp_unsigned("!=", vector, filled(vector.type, 0)) if is_bool else vector


def _to_memory(b: Builder, vector: Any) -> Any:
    return b.zext(vector, vector_of(BYTE)) if vector.type.element == BIT else vector
