"""The kernel that finishes a tile of a product or a pooling, while that is still in the cache.

It is an ordinary fused loop with the tile among its inputs. A tile is only a panel wide, so several
of its rows make up the lanes of one vector.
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
from flowexec.backends.cpu.llvm.target import Target
from flowexec.backends.cpu.records import LANES, Address, Epilogue, Operand
from flowexec.backends.cpu.specs import EpilogueSpec
from flowexec.core.dtypes import DType


def define_epilogue(module: Any, spec: EpilogueSpec, target: Target) -> None:
    b = Builder(module, "kernel", VOID, [POINTER, POINTER, INT64, INT64, INT64])
    record, tile, first, count, column = map(b.word, b.function.args)
    reader, loop = RecordReader(b, record), spec.loop
    epilogue = reader.read(Epilogue)
    operands = [None if varies == "tile" else reader.read(Operand) for varies in spec.inputs]
    outputs = [reader.read(Address) for _ in loop.outputs]
    panel = _Panel(b, target.panel_bytes // spec.tile.itemsize, epilogue.columns - column)
    by_column = {
        index: panel.load([operand.data + column * dtype.itemsize], dtype)
        for index, (operand, dtype) in enumerate(zip(operands, loop.inputs, strict=True))
        if operand is not None and spec.inputs[index] == "column"
    }

    def load(index: int, rows: Sequence[Word]) -> Any:
        operand, dtype = operands[index], loop.inputs[index]
        if operand is None:
            sums = [panel.load_whole(tile + row * target.panel_bytes, spec.tile) for row in rows]
            return rounded(b, _joined(b, sums), dtype)
        if index in by_column:
            return from_memory(b, _joined(b, by_column[index] * len(rows)), dtype)
        starts = [operand.data + (first + row) * operand.stride for row in rows]
        if spec.inputs[index] == "row":
            parts = [b.splat(b.load(x, typ=stored_type(dtype)), panel.width) for x in starts]
        else:
            parts = panel.load([x + column * dtype.itemsize for x in starts], dtype)
        return from_memory(b, _joined(b, parts), dtype)

    at_once = LANES // panel.width
    with b.counting(0, count, at_once) as step:
        # A row past the last stands for the last, which is then written again.
        rows = [step.value, *[b.least(step.value + i, count - 1) for i in range(1, at_once)]]
        values = [load(index, rows) for index in range(len(loop.inputs))]
        values += [load_scalar(b, epilogue.scalars, *x) for x in enumerate(loop.scalars)]
        for operation in loop.operations:
            values.append(apply(b, operation, [values[i] for i in operation.operands]))
        places = [(first + row) * epilogue.columns + column for row in rows]
        for data, (index, dtype) in zip(outputs, loop.outputs, strict=True):
            starts = [data + place * dtype.itemsize for place in places]
            panel.store(to_memory(b, values[index], dtype), starts, dtype)
    b.ret_void()


class _Panel:
    """Moves rows of `width` elements, of which only the first `left` may exist."""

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
    while len(parts) > 1:
        both = _lanes(0, 2 * parts[0].type.count)
        parts = [b.shuffle_vector(x, y, both) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
