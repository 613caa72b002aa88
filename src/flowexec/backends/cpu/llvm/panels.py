"""Generate what products and poolings share: row addresses, panel arithmetic and epilogue calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import (
    BYTE,
    INT32,
    INT64,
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
from flowexec.backends.cpu.records import LANES, MAX_ROWS_PER_TASK, TALLEST_TILE, Epilogue
from flowexec.backends.support import computed_in
from flowexec.core.types.dtypes import DType

_INT16 = ir.IntType(16)
# This maps a vector's lane count to the CPU feature that has `pmaddwd`, and to its intrinsic.
_PMADDWD = {
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_VNNI = {4: "avxvnni", 8: "avxvnni", 16: "avx512vnni"}


class TaskRows:
    """The rows of one task, numbered from 0. `starts` is a table of their addresses."""

    def __init__(self, b: Builder, rows: Any, data: Word, block: Word) -> None:
        self._b, self.starts = b, b.stack_alloc(POINTER, MAX_ROWS_PER_TASK + TALLEST_TILE)
        self.first = block * rows.per_task
        self.count = b.minimum(rows.per_task, rows.total - self.first)
        line, inner = b.divmod_of(self.first, rows.inner)
        with b.for_range(0, self.count, carried=[*b.divmod_of(line, rows.middle), inner]) as row:
            outer, middle, inner = row.carried
            start = data + outer * rows.strides[0] + middle * rows.strides[1]
            b.store(start + inner * rows.strides[2], b.at(self.starts, row.value, POINTER))
            middle = b.choose((inner + 1).equals(rows.inner), middle + 1, middle)
            row.carried = [
                b.choose(middle.equals(rows.middle), outer + 1, outer),
                b.choose(middle.equals(rows.middle), 0, middle),
                b.choose((inner + 1).equals(rows.inner), 0, inner + 1),
            ]

    def start(self, row: Word | int) -> Word:
        return self._b.word(self._b.read(self.starts, row, POINTER))

    def pad(self) -> None:
        """Repeat the last row, so that a tile of any height can end the task."""
        b, last = self._b, self.start(self.count - 1)
        for index in range(TALLEST_TILE - 1):
            b.store(last, b.at(self.starts, self.count + index, POINTER))


@contextlib.contextmanager
def each_cell(b: Builder, rows: Any, carried: Sequence[Any]) -> Iterator[tuple[Counter, Word]]:
    """Loop over the cells of a `Rows`, and yield the counter with each one's offset."""
    down, across = rows.cell_strides
    with b.for_range(0, rows.cells[0], carried=[*carried, b.word(0)]) as line:
        with b.for_range(0, rows.cells[1], carried=line.carried) as cell:
            offset = cell.carried.pop()
            yield cell, offset
            cell.carried = [*cell.carried, b.opaque(offset + across)]
        line.carried = [*cell.carried[:-1], b.opaque(line.carried[-1] + down)]
    cell.carried = line.carried[:-1]


class Panels:
    """The loads, stores and arithmetic for panels, which are a few machine vectors wide.

    A panel is stored in `dtype`, and `bytes`, `offsets` and `stored` describe it in memory.
    `itemsize` and `vector` describe it once it has been loaded, which widens a narrow dtype.
    """

    def __init__(self, b: Builder, dtype: DType, target: Target) -> None:
        self._b, self._dtype, self.itemsize = b, dtype, computed_in(dtype).itemsize
        self.width, lanes = (
            target.panel_bytes // self.itemsize,
            target.vector_bytes // self.itemsize,
        )
        self.vector = ir.VectorType(stored_type(computed_in(dtype)), lanes)
        self.stored = ir.VectorType(stored_type(dtype), lanes)
        self.bytes = self.width * dtype.itemsize
        self.offsets = range(0, self.bytes, lanes * dtype.itemsize)

    def load(self, address: Word) -> Any:
        stored = self._b.load(address, typ=self.stored, align=self._dtype.itemsize)
        return from_memory(self._b, stored, self._dtype)

    def repeated(self, address: Word) -> Any:
        return self._b.splat(self._b.load(address, typ=self.vector.element), self.vector.count)

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        return self._b.invoke(f"llvm.fmuladd.{suffix(total.type)}", total.type, x, y, total)

    def store(self, rows: Sequence[Sequence[Any]], tile: Word, stride: int) -> None:
        """Write the vectors of each row to a tile."""
        for row, vectors in enumerate(rows):
            for index, vector in enumerate(vectors):
                self._b.store(vector, tile + (row * stride + index * self._b.target.vector_bytes))


class EpilogueCall:
    """The epilogue whose record is at `address`, with room for a tile of `nbytes`."""

    def __init__(self, b: Builder, address: Word, nbytes: int) -> None:
        self._b, self._address = b, address
        self._record = RecordReader(b, address).read(Epilogue)
        self.columns: Word = self._record.columns
        # An epilogue reads whole vectors, even past the last column.
        line = ir.VectorType(INT64, 8)
        self.tile = b.word(b.stack_alloc(line, (nbytes + 8 * LANES) // 64 + 1))

    def __call__(self, stride: Word | int, row: Word, rows: Word, column: Word, stop: Word) -> None:
        """Finish the tile, which starts at `row` and `column` of the result."""
        b = self._b
        place = b.word(stride), row, rows, column, b.minimum(stop, self.columns)
        b.call_at(self._record.kernel, VOID, self._address, self.tile, *place)


class PairPanels(Panels):
    """Integer panels whose elements pack two int16. On the right they may pack two int8."""

    def load(self, address: Word) -> Any:
        b, count = self._b, 2 * self.vector.count
        term = BYTE if self.stored.element == _INT16 else _INT16
        terms = b.load(address, typ=ir.VectorType(term, count), align=1)
        return b.sext(terms, ir.VectorType(_INT16, count))

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        b, lanes = self._b, self.vector.count
        x, (feature, intrinsic) = b.bitcast(x, y.type), _PMADDWD[lanes]
        if b.target.has(feature):
            return b.add(total, b.invoke(intrinsic, self.vector, x, y))
        wide = ir.VectorType(INT32, 2 * lanes)
        return _add_neighbours(b, total, b.mul(b.sext(x, wide), b.sext(y, wide)))


class QuadPanels(Panels):
    """Integer panels whose elements pack four bytes: unsigned on the left, signed on the right."""

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        b, lanes = self._b, self.vector.count
        if b.target.has(_VNNI[lanes]):
            return b.invoke(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", self.vector, total, x, y)
        x, y = (b.bitcast(side, ir.VectorType(BYTE, 4 * lanes)) for side in (x, y))
        wide = ir.VectorType(INT32, 4 * lanes)
        return _add_neighbours(b, total, b.mul(b.zext(x, wide), b.sext(y, wide)))


def _add_neighbours(b: Builder, total: Any, products: Any) -> Any:
    """Add each group of neighbouring `products` to the matching lane of `total`."""
    terms = products.type.count // total.type.count
    for first in range(terms):
        picks = total.type([*range(first, products.type.count, terms)])
        total = b.add(total, b.shuffle_vector(products, products, picks))
    return total
