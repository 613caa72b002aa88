"""Generate the kernel that finishes a tile of a product or a pooling while it is in the cache.

The kernel is an ordinary fused loop with the tile among its inputs. It goes down one panel at a
time, so several rows make up the lanes of one vector.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import (
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    Word,
    stored_type,
)
from flowexec.backends.cpu.llvm.emitter import apply
from flowexec.backends.cpu.llvm.reader import RecordReader
from flowexec.backends.cpu.llvm.storage import from_memory, load_scalar, rounded, to_memory
from flowexec.backends.cpu.records import LANES, Address, Epilogue, Operand
from flowexec.backends.cpu.specs import EpilogueSpec
from flowexec.core.types.dtypes import DType


def define_epilogue(module: Any, spec: EpilogueSpec) -> None:
    b = Builder(module, "kernel", VOID, [POINTER, POINTER, *[INT64] * 5])
    record, tile, stride, first, count, start, stop = map(b.word, b.function.args)
    reader, loop = RecordReader(b, record), spec.loop
    epilogue = reader.read(Epilogue)
    # Each array is moved to the first row of the tile.
    arrays = [None if varies == "tile" else reader.read(Operand) for varies in spec.inputs]
    arrays += [
        Operand(reader.read(Address), epilogue.columns * x.itemsize) for _, x in loop.outputs
    ]
    arrays = [x and Operand(x.data + first * x.stride, x.stride) for x in arrays]
    with b.for_range(start, stop, spec.width) as column:
        sums = Operand(tile + (column.value - start) * spec.tile.itemsize, stride)
        panel = _Panel(b, spec.width, stop - column.value)
        _finish(b, spec, panel, [x or sums for x in arrays], epilogue.scalars, column.value, count)
    b.ret_void()


def _finish(
    b: Builder,
    spec: EpilogueSpec,
    panel: _Panel,
    arrays: Sequence[Any],
    scalars: Word,
    column: Word,
    count: Word,
) -> None:
    """Run the loop down `count` rows of one panel. `arrays` has its inputs, then its outputs."""
    loop = spec.loop
    dtypes = [*loop.inputs, *[dtype for _, dtype in loop.outputs]]
    kinds = [*spec.inputs, *["element"] * len(loop.outputs)]
    firsts = [
        x.data if kind in ("tile", "row") else x.data + column * dtype.itemsize
        for x, kind, dtype in zip(arrays, kinds, dtypes, strict=True)
    ]
    by_column = {
        i: panel.load([firsts[i]], dtypes[i]) for i, x in enumerate(kinds) if x == "column"
    }

    def starts(index: int, rows: Sequence[Word]) -> list[Word]:
        addresses = [firsts[index] + row * arrays[index].stride for row in rows]
        for address in addresses if kinds[index] == "element" else ():
            # The next panel lies in other cache lines, which no hardware prefetcher would guess.
            b.prefetch(address + b.target.panel_bytes)
        return addresses

    def load(index: int, rows: Sequence[Word]) -> Any:
        dtype = dtypes[index]
        match kinds[index]:
            case "tile":
                sums = [panel.load_whole(x, spec.tile) for x in starts(index, rows)]
                return rounded(b, _joined(b, sums), dtype)
            case "column":
                parts = by_column[index] * len(rows)
            case "row":
                numbers = [b.load(x, typ=stored_type(dtype)) for x in starts(index, rows)]
                parts = [b.splat(x, panel.width) for x in numbers]
            case _:
                parts = panel.load(starts(index, rows), dtype)
        return from_memory(b, _joined(b, parts), dtype)

    at_once = LANES // panel.width
    with b.for_range(0, count, at_once) as step:
        # A row past the end is replaced by the last row, which is then written twice.
        rows = [step.value, *[b.minimum(step.value + i, count - 1) for i in range(1, at_once)]]
        values = [load(index, rows) for index in range(len(loop.inputs))]
        values += [load_scalar(b, scalars, *x) for x in enumerate(loop.scalars)]
        for operation in loop.operations:
            values.append(apply(b, operation, [values[i] for i in operation.operands]))
        for index, (value, dtype) in enumerate(loop.outputs, len(loop.inputs)):
            panel.store(to_memory(b, values[value], dtype), starts(index, rows), dtype)


class _Panel:
    """The loads and stores for rows of `width` elements, of which only the first `left` exist."""

    def __init__(self, b: Builder, width: int, left: Word) -> None:
        self._b, self.width, self._left, self._is_full = b, width, left, left >= width

    def load_whole(self, address: Word, dtype: DType) -> Any:
        vector = ir.VectorType(stored_type(dtype), self.width)
        return self._b.load(address, typ=vector, align=dtype.itemsize)

    def load(self, addresses: Sequence[Word], dtype: DType) -> list[Any]:
        b = self._b
        with b.if_else(self._is_full, likely=True) as (full, partial):
            with full:
                plain = [self.load_whole(address, dtype) for address in addresses]
            with partial:
                masked = [b.masked_load(x, plain[0].type, self._mask()) for x in addresses]
        return [b.merged(*pair) for pair in zip(plain, masked, strict=True)]

    def store(self, vector: Any, addresses: Sequence[Word], dtype: DType) -> None:
        b, width = self._b, self.width
        picks = [_lanes(i * width, (i + 1) * width) for i in range(len(addresses))]
        parts = list(
            zip([b.shuffle_vector(vector, vector, x) for x in picks], addresses, strict=True)
        )
        with b.if_else(self._is_full, likely=True) as (full, partial):
            with full:
                for part, address in parts:
                    b.store(part, address, align=dtype.itemsize)
            with partial:
                for part, address in parts:
                    b.masked_store(part, address, self._mask())

    def _mask(self) -> Any:
        b = self._b
        return b.icmp_signed(
            "<", _lanes(0, self.width), b.splat(b.trunc(self._left, INT32), self.width)
        )


def _lanes(start: int, stop: int) -> Any:
    return ir.VectorType(INT32, stop - start)(list(range(start, stop)))


def _joined(b: Builder, parts: list[Any]) -> Any:
    """Concatenate vectors of equal length, whose number is a power of two."""
    while len(parts) > 1:
        both = _lanes(0, 2 * parts[0].type.count)
        parts = [b.shuffle_vector(x, y, both) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
