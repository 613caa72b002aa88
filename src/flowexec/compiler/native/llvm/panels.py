"""What products and poolings share: rows that start anywhere, and results made in panels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from flowexec.compiler.native.llvm.builder import POINTER, Builder, Word, stored_type, suffix
from flowexec.compiler.native.records import MAX_ROWS_PER_TASK
from flowexec.core.dtypes import DType


class TaskRows:
    """The rows of one task, numbered from 0. A number past the last stands for the last.

    So a tile of any height can end a task: it computes that row more than once.
    """

    def __init__(self, b: Builder, rows: Any, data: Word, block: Word) -> None:
        self._b, self._starts = b, b.reserve(POINTER, MAX_ROWS_PER_TASK)
        self.first = block * rows.per_task
        self.count = b.least(rows.per_task, rows.total - self.first)
        line = self.first // rows.inner
        place = [line // rows.middle, line % rows.middle, self.first % rows.inner]
        with b.counting(0, self.count, carried=place) as row:
            outer, middle, inner = row.carried
            start = data + outer * rows.strides[0] + middle * rows.strides[1]
            b.store(start + inner * rows.strides[2], b.at(self._starts, row.value, POINTER))
            middle = b.choose((inner + 1).equals(rows.inner), middle + 1, middle)
            row.carried = [
                b.choose(middle.equals(rows.middle), outer + 1, outer),
                b.choose(middle.equals(rows.middle), 0, middle),
                b.choose((inner + 1).equals(rows.inner), 0, inner + 1),
            ]

    def tile(self, first: Word, height: int) -> list[Word]:
        return [self._b.least(first + i, self.count - 1) for i in range(height)]

    def start(self, row: Word) -> Word:
        return self._b.word(self._b.read(self._starts, row, POINTER))


class Panels:
    """A panel is a few machine vectors wide. Columns are counted in bytes."""

    def __init__(self, b: Builder, dtype: DType, vector_bytes: int, panel_bytes: int) -> None:
        self._b, self.itemsize, self.bytes = b, dtype.itemsize, panel_bytes
        self.vector = ir.VectorType(stored_type(dtype), vector_bytes // dtype.itemsize)
        self.offsets = range(0, panel_bytes, vector_bytes)

    def load(self, address: Word) -> Any:
        return self._b.load(address, typ=self.vector, align=self.itemsize)

    def repeated(self, address: Word) -> Any:
        return self._b.splat(self._b.load(address, typ=self.vector.element), self.vector.count)

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        return self._b.invoke(f"llvm.fmuladd.{suffix(self.vector)}", self.vector, x, y, total)

    def store(
        self,
        result: Any,
        rows: Sequence[Word],
        column: Word,
        values: Sequence[Sequence[Any]],
        is_known_full: bool = False,
    ) -> None:
        """Finish and write one panel of these rows of the result, whose vectors are `values`."""
        b, row_bytes = self._b, result.columns * self.itemsize
        values = self._apply_operations(result, column, values)
        start = result.data + column
        targets = [start + row * row_bytes for row in rows]
        if is_known_full:
            self._store_clipped(result, targets, values)
            return
        # Masked stores are slow on many CPUs, so a panel that is not full goes by the stack.
        spare = b.word(b.reserve(self.vector, len(rows) * len(self.offsets)))
        is_full = column + self.bytes <= row_bytes
        places = [b.choose(is_full, x, spare + i * self.bytes) for i, x in enumerate(targets)]
        self._store_clipped(result, places, values)
        with b.if_then(b.not_(is_full), likely=False):
            rest = row_bytes - column
            for target, place in zip(targets, places, strict=True):
                b.invoke("memcpy", POINTER, target, place, rest)

    def _store_clipped(
        self, result: Any, places: Sequence[Word], values: Sequence[Sequence[Any]]
    ) -> None:
        b = self._b
        low, high = (self.repeated(result.bounds + i * self.itemsize) for i in (0, 1))
        for place, vectors in zip(places, values, strict=True):
            for offset, x in zip(self.offsets, vectors, strict=True):
                x = b.select(b.fcmp_ordered(">", low, x), low, x)  # A NaN stays.
                x = b.select(b.fcmp_ordered("<", high, x), high, x)
                b.store(x, place + offset, align=self.itemsize)

    def _apply_operations(
        self, result: Any, column: Word, values: Sequence[Sequence[Any]]
    ) -> list[list[Any]]:
        """The operations are data, so that one kernel serves every finish."""
        b, across = self._b, len(self.offsets)
        start = result.operands + column * 2 * result.operation_count
        stop = result.operation_count * (2 * self.bytes)
        with b.counting(0, stop, 2 * self.bytes, [x for row in values for x in row]) as step:
            scales = start + step.value
            for first, offset in enumerate(self.offsets):
                scale, shift = self.load(scales + offset), self.load(scales + (self.bytes + offset))
                step.carried[first::across] = [
                    self.multiply_add(x, scale, shift) for x in step.carried[first::across]
                ]
        return [step.carried[i : i + across] for i in range(0, len(step.carried), across)]
