"""What products and poolings share: rows that start anywhere, and results made in panels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import (
    POINTER,
    VOID,
    Builder,
    Counter,
    Word,
    stored_type,
    suffix,
)
from flowexec.backends.cpu.llvm.reader import RecordReader
from flowexec.backends.cpu.llvm.storage import from_memory
from flowexec.backends.cpu.llvm.target import Target
from flowexec.backends.cpu.records import MAX_ROWS_PER_TASK, Epilogue
from flowexec.backends.cpu.specs import computed_in
from flowexec.core.dtypes import DType


class TaskRows:
    """The rows of one task, numbered from 0. A number past the last stands for the last.

    So a tile of any height can end a task: it computes that row more than once.
    """

    def __init__(self, b: Builder, rows: Any, data: Word, block: Word) -> None:
        self._b, self._rows, self._starts = b, rows, b.reserve(POINTER, MAX_ROWS_PER_TASK)
        self.first = block * rows.per_task
        self.count = b.least(rows.per_task, rows.total - self.first)
        line, inner = b.divided(self.first, rows.inner)
        with b.counting(0, self.count, carried=[*b.divided(line, rows.middle), inner]) as row:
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

    @contextlib.contextmanager
    def cells(self, carried: Sequence[Any]) -> Iterator[tuple[Counter, Word]]:
        """Loop over the cells of a row, and yield the counter with each one's offset."""
        b, rows, (down, across) = self._b, self._rows, self._rows.cell_strides
        to_next_line = down - (rows.inner_cells - 1) * across
        with b.counting(0, rows.cell_count, carried=[*carried, b.word(0), b.word(1)]) as cell:
            offset, taken = cell.carried[-2:]
            del cell.carried[-2:]
            yield cell, offset
            is_last = taken.equals(rows.inner_cells)
            offset += b.choose(is_last, to_next_line, across)
            cell.carried += [offset, b.choose(is_last, 1, taken + 1)]
        del cell.carried[-2:]


class Panels:
    """A panel is a few machine vectors wide. `epilogue` is the address of that record.

    A panel is stored in `dtype`, and `bytes`, `offsets` and `stored` describe it there. `itemsize`
    and `vector` describe it once it has been loaded, which widens a narrow dtype.
    """

    def __init__(self, b: Builder, dtype: DType, target: Target, epilogue: Word) -> None:
        self._b, self._dtype, self.itemsize = b, dtype, computed_in(dtype).itemsize
        self.width, lanes = (
            target.panel_bytes // self.itemsize,
            target.vector_bytes // self.itemsize,
        )
        self.vector = ir.VectorType(stored_type(computed_in(dtype)), lanes)
        self.stored = ir.VectorType(stored_type(dtype), lanes)
        self.bytes = self.width * dtype.itemsize
        self.offsets = range(0, self.bytes, lanes * dtype.itemsize)
        self.columns = RecordReader(b, epilogue).read(Epilogue).columns
        self._epilogue = epilogue

    def load(self, address: Word) -> Any:
        stored = self._b.load(address, typ=self.stored, align=self._dtype.itemsize)
        return from_memory(self._b, stored, self._dtype)

    def repeated(self, address: Word) -> Any:
        return self._b.splat(self._b.load(address, typ=self.vector.element), self.vector.count)

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        return self._b.invoke(f"llvm.fmuladd.{suffix(total.type)}", total.type, x, y, total)

    def finish(self, tiles: Sequence[tuple[Word, Sequence[Any]]], row: Word, rows: Word) -> None:
        """Hand tiles to the epilogue. Each comes as its first column and its vectors, row by row.

        They start at `row` of the result, and only their first `rows` count. A tile that repeats
        the one before it is left out.
        """
        b = self._b
        places = [b.reserve(self.vector, len(vectors)) for _, vectors in tiles]
        for place, (_, vectors) in zip(places, tiles, strict=True):
            for index, vector in enumerate(vectors):
                b.store(vector, b.at(place, index, self.vector))
        kernel = RecordReader(b, self._epilogue).read(Epilogue).kernel
        for index, (place, (column, _)) in enumerate(zip(places, tiles, strict=True)):
            with b.if_then(column > tiles[index - 1][0]) if index else contextlib.nullcontext():
                b.call_at(kernel, VOID, self._epilogue, place, row, rows, column)
