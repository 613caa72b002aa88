"""Generate the arithmetic of a fused loop, for one tile of elements.

A long chain of dependent operations leaves the CPU waiting on each result, because it cannot look
ahead as far as the next elements. The chain is therefore cut into short *stages*. Each stage is a
loop over the tile, which stays in the first-level cache.

The end of a row goes through the same arithmetic, with masked loads and stores, so an element's
result never depends on where it lies or on which thread computed it.

A reduction ends its stage. A value that depends only on reductions is computed once, between
stages.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from flowexec.backends.cpu.llvm.builder import (
    BIT,
    BYTE,
    INT32,
    INT64,
    POINTER,
    Builder,
    Word,
    filled,
    stored_type,
    vector_of,
)
from flowexec.backends.cpu.llvm.emitter import apply
from flowexec.backends.cpu.llvm.reduction import RowReduction
from flowexec.backends.cpu.llvm.storage import from_memory, load_scalar, rounded, to_memory
from flowexec.backends.cpu.records import LANES
from flowexec.compiler.spec import LoopSpec, Operation
from flowexec.core.types.dtypes import DType

TILE = 256
# A stage ends once it has this many instructions, unless a single operation is left over.
_STAGE_LENGTH = 12
_CACHE_LINE = 64


class Row(NamedTuple):
    """The start of an array's part of a row.

    Offsets are ANDed with `moves`, which is zero for an input that repeats and otherwise all ones.
    """

    start: Any
    moves: Any
    dtype: DType

    def moved(self, b: Builder, offset: Any) -> Row:
        start = b.at(self.start, b.and_(offset, self.moves), stored_type(self.dtype))
        return self._replace(start=start)


class Tile:
    """The writer of a loop's stages."""

    def __init__(self, b: Builder, spec: LoopSpec, scalars: Word, scratch: Word) -> None:
        self._b, self._spec, self._scalars, self._scratch = b, spec, scalars, scratch
        self._first = len(spec.inputs) + len(spec.scalars)
        self._pending = list(enumerate(spec.operations, self._first))
        # This has a buffer and a vector type for each value that an earlier stage has kept.
        self._kept: dict[int, tuple[Any, Any]] = {}
        self._per_row: dict[int, Any] = {}  # scalars
        self.scratch_per_element = 0

    def emit(self, inputs: list[Row], outputs: list[Row], length: Word) -> None:
        """Write all the stages for a tile of `length` elements. This can be called only once."""
        self._inputs, self._length = inputs, length
        self._padded_length = (length + (LANES - 1)) // LANES * LANES
        self._outputs = {i: row for (i, _), row in zip(self._spec.outputs, outputs, strict=True)}
        # Memory would otherwise lie idle while the stages compute.
        self._to_prefetch = [inputs, outputs]
        while self._pending:
            if self._is_between_stages(*self._pending[0]):
                index, operation = self._pending.pop(0)
                vector = apply(self._b, operation, list(map(self._uniform, operation.operands)))
                self._set_per_row(index, vector)
            else:
                self._emit_stage()

    def _is_between_stages(self, index: int, operation: Operation) -> bool:
        return index in self._spec.per_row and not operation.reduces

    def _emit_stage(self) -> None:
        """Write one stage: some elementwise operations, and perhaps a reduction at the end."""
        b, pending = self._b, self._pending
        reduction = None
        with b.for_range(0, self._length, LANES) as offset:
            stage = _Stage(b, offset.value, self._length - offset.value)
            values: dict[int, Any] = {}
            emitted = 0
            while pending and reduction is None and not self._is_between_stages(*pending[0]):
                index, operation = pending[0]
                if emitted >= _STAGE_LENGTH and len(pending) > 1 and not operation.reduces:
                    break
                del pending[0]
                for operand in sorted(set(operation.operands) - values.keys()):
                    values[operand] = self._fetch(stage, operand)
                operands = [values[operand] for operand in operation.operands]
                if isinstance(operation.rule, str):
                    reduction = RowReduction(b, operation.rule, offset, operands[0], stage.padded)
                    break
                block, before = b.block, len(b.block.instructions)
                values[index] = apply(b, operation, operands)
                # An operation that branches is long enough for a stage.
                emitted += len(block.instructions) - before if b.block is block else _STAGE_LENGTH
                if index in self._outputs:
                    stage.store(values[index], self._outputs[index])
            self._keep_what_is_needed(stage, values)
            # The first stage of a whole row is still waiting for that row.
            is_waiting = reduction is not None and not self._per_row
            if (pending or self._per_row) and self._to_prefetch and not is_waiting:
                ahead = self._length if self._spec.per_row else b.word(TILE)
                stage.prefetch(self._to_prefetch.pop(0), ahead)
        if reduction is not None:
            self._set_per_row(index, rounded(b, reduction.result(self._length), operation.dtype))

    def _fetch(self, stage: _Stage, index: int) -> Any:
        if index < len(self._inputs):
            return stage.load(self._inputs[index])
        if index in self._kept:
            return stage.recall(self._buffer(index), self._kept[index][1])
        return self._uniform(index)

    def _uniform(self, index: int) -> Any:
        """Return a vector that is filled with a scalar of the loop, or with a per-row result."""
        b, slot = self._b, index - len(self._inputs)
        if index in self._per_row:
            return _unspilled(b, b.splat(self._per_row[index]))
        return load_scalar(b, self._scalars, slot, self._spec.scalars[slot])

    def _set_per_row(self, index: int, vector: Any) -> None:
        self._per_row[index] = self._b.extract_element(_spilled(self._b, vector), INT32(0))
        if index in self._outputs:
            row = self._outputs[index]
            stored = to_memory(self._b, self._uniform(index), row.dtype)
            self._b.store(self._b.extract_element(stored, INT32(0)), row.start)

    def _keep_what_is_needed(self, stage: _Stage, values: dict[int, Any]) -> None:
        """Store the values of this stage that a later stage reads."""
        b, needed = self._b, {x for _, operation in self._pending for x in operation.operands}
        for index in sorted(needed & values.keys() - self._kept.keys() - self._per_row.keys()):
            if index < self._first:
                continue
            vector = _spilled(b, values[index])
            if self._spec.per_row:
                buffer = self.scratch_per_element
                self.scratch_per_element += _itemsize(vector.type.element)
            else:
                buffer = b.stack_alloc(vector.type, TILE // LANES)
            self._kept[index] = buffer, vector.type
            stage.keep(vector, self._buffer(index))

    def _buffer(self, index: int) -> Any:
        """Return where a value is kept: on the stack, or in the scratch if rows stay whole."""
        place, _ = self._kept[index]
        return self._scratch + self._padded_length * place if self._spec.per_row else place


def _itemsize(element: Any) -> int:
    return int(element.intrinsic_name[1:]) // 8


class _Stage:
    """The loads and stores of the vector at `offset` in a tile, where `left` elements remain."""

    def __init__(self, b: Builder, offset: Any, left: Any) -> None:
        self._b, self._offset, self._left = b, offset, left

    def load(self, row: Row) -> Any:
        b, address, vector_type = self._b, self._address(row), vector_of(stored_type(row.dtype))
        with b.if_else(self._is_whole(), likely=True) as (whole, partial):
            with whole:
                plain = b.load(address, typ=vector_type, align=row.dtype.itemsize)
            with partial:
                masked = self._load_part(address, vector_type, row.dtype.itemsize)
        return from_memory(b, b.merged(plain, masked), row.dtype)

    def store(self, value: Any, row: Row) -> None:
        b, address, vector = self._b, self._address(row), to_memory(self._b, value, row.dtype)
        with b.if_else(self._is_whole(), likely=True) as (whole, partial):
            with whole:
                b.store(vector, address, align=row.dtype.itemsize)
            with partial:
                self._store_part(vector, address, row.dtype.itemsize)

    def _load_part(self, address: Any, vector_type: Any, itemsize: int) -> Any:
        b = self._b
        if b.target.masks(itemsize):
            return b.masked_load(address, vector_type, self._mask())
        b.store(filled(vector_type, 0), buffer := b.stack_alloc(vector_type))
        b.invoke("memcpy", POINTER, buffer, address, b.word(self._left) * itemsize)
        return b.load(buffer, typ=vector_type)

    def _store_part(self, vector: Any, address: Any, itemsize: int) -> None:
        b = self._b
        if b.target.masks(itemsize):
            b.masked_store(vector, address, self._mask())
        else:
            b.store(vector, buffer := b.stack_alloc(vector.type))
            b.invoke("memcpy", POINTER, address, buffer, b.word(self._left) * itemsize)

    def keep(self, vector: Any, buffer: Any) -> None:
        self._b.store(vector, self._b.at(buffer, self._offset, vector.type.element), align=1)

    def recall(self, buffer: Any, vector_type: Any) -> Any:
        b = self._b
        address = b.at(buffer, self._offset, vector_type.element)
        return _unspilled(b, b.load(address, typ=vector_type, align=1))

    def padded(self, vector: Any, neutral: float) -> Any:
        """Return the vector with `neutral` in the lanes past the end of the row."""
        b, before = self._b, self._b.block
        with b.if_then(b.not_(self._is_whole()), likely=False):
            masked = b.select(self._mask(), vector, filled(vector.type, neutral))
        return b.phi_of((vector, before), (masked, masked.parent))

    def prefetch(self, rows: list[Row], ahead: Word) -> None:
        for row in rows:
            address = self._b.word(self._address(row)) + ahead * row.dtype.itemsize
            for line in range(0, LANES * row.dtype.itemsize, _CACHE_LINE):
                self._b.prefetch(address + line)

    def _address(self, row: Row) -> Any:
        return row.moved(self._b, self._offset).start

    def _is_whole(self) -> Any:
        return self._b.icmp_signed(">=", self._left, INT64(LANES))

    def _mask(self) -> Any:
        b, lanes = self._b, vector_of(INT32)(list(range(LANES)))
        return b.icmp_signed("<", lanes, b.splat(b.trunc(self._left, INT32)))


def _unspilled(b: Builder, vector: Any) -> Any:
    """Undo `_spilled`."""
    is_bool = vector.type.element == BYTE
    return b.icmp_unsigned("!=", vector, filled(vector.type, 0)) if is_bool else vector


def _spilled(b: Builder, vector: Any) -> Any:
    """Return a vector as it is kept between stages, which differs only in that a bool is a byte."""
    return b.zext(vector, vector_of(BYTE)) if vector.type.element == BIT else vector
