"""Generate the kernel of a fused loop, which cuts its task into tiles that lie within one row.

In a loop that reduces rows, each row is one tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowexec.backends.cpu.llvm.builder import INT64, Builder, Word, stored_type, vector_of
from flowexec.backends.cpu.llvm.reader import RecordReader, begin_kernel
from flowexec.backends.cpu.llvm.tile import TILE, Row, Tile
from flowexec.backends.cpu.records import Address, Loop, Operand
from flowexec.compiler.spec import LoopSpec
from flowexec.core.ops.lowering import Int
from flowexec.core.types.dtypes import DType


def define_loop(module: Any, spec: LoopSpec) -> int:
    """Define the kernel, and return the bytes of scratch that it needs per element of a row."""
    b, reader, task, worker = begin_kernel(module)
    loop = reader.read(Loop)
    operands = [reader.read(Operand) for _ in spec.inputs]
    targets = [reader.read(Address) for _ in spec.outputs]
    start = loop.first + task * loop.per_task
    stop = b.minimum(start + loop.per_task, loop.total)
    tile = Tile(b, spec, loop.scalars, loop.scratch + worker * loop.scratch_per_worker)

    def emit(starts: Sequence[Word], row: Word, position: Word, length: Word) -> None:
        inputs = [_input_row(b, *x) for x in zip(starts, operands, spec.inputs, strict=True)]
        outputs = [
            Row(target, b.word(-1), dtype).moved(b, row if index in spec.per_row else position)
            for target, (index, dtype) in zip(targets, spec.outputs, strict=True)
        ]
        if spec.per_row:
            tile.emit(inputs, outputs, length)
            return
        with b.for_range(0, length, TILE) as offset:
            ins, outs = ([x.moved(b, offset.value) for x in xs] for xs in (inputs, outputs))
            tile.emit(ins, outs, b.minimum(length - offset.value, TILE))

    axes = reader.position
    # Rows are found by division only where the innermost axis starts again.
    with b.for_range(start, stop) as line:
        row, column = b.divmod_of(line.value, loop.row_length)
        starts = _row_starts(b, axes, loop.axis_count, row, [x.data for x in operands])
        size = b.word(b.load(axes, typ=INT64))
        end = b.minimum(stop, (row - b.divmod_of(row, size)[1] + size) * loop.row_length)
        with b.for_range(line.value, end, carried=[row, column, *starts]) as position:
            row, column, *starts = position.carried
            length = b.minimum(loop.row_length - column, end - position.value)
            firsts = [x + column * y.stride for x, y in zip(starts, operands, strict=True)]
            emit(firsts, row, position.value, length)
            position.next = position.value + length
            moved = [x + b.read(axes, i, INT64) for i, x in enumerate(starts, 1)]
            position.carried = [row + 1, b.word(0), *moved]
        line.next = end
    b.ret_void()
    return tile.scratch_per_element


def _row_starts(b: Builder, axes: Word, count: Word, row: Word, firsts: list[Word]) -> list[Word]:
    """Move each input from the first row to `row`, by the axes that a `Loop` ends with."""
    with b.for_range(0, count, carried=[row, *firsts]) as axis:
        reader = RecordReader(b, axes + axis.value * (8 + 8 * len(firsts)))
        size, (rest, *starts) = reader.read(Int), axis.carried
        rest, index = b.divmod_of(rest, size)
        axis.carried = [rest, *[x + index * reader.read(Int) for x in starts]]
    return axis.carried[1:]


def _input_row(b: Builder, data: Word, operand: Any, dtype: DType) -> Row:
    """Return an input's `Row`. An input that repeats is read from a vector on the stack."""
    element = stored_type(dtype)
    repeated, repeats = b.stack_alloc(vector_of(element)), operand.stride.equals(0)
    with b.if_then(repeats):
        b.store(b.splat(b.load(data, typ=element)), repeated)
    return Row(b.choose(repeats, repeated, data), b.choose(repeats, 0, -1), dtype)
