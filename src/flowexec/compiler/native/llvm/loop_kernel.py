"""The kernel of a fused loop. It cuts its task into tiles that lie within one row.

In a loop that reduces rows, each row is one tile.
"""

from __future__ import annotations

from typing import Any

from flowexec.compiler.native.llvm.builder import Builder, Word, stored_type, vector_of
from flowexec.compiler.native.llvm.reader import begin_kernel
from flowexec.compiler.native.llvm.tile import TILE, Row, Tile
from flowexec.compiler.native.records import Address, Loop, Operand
from flowexec.compiler.spec import LoopSpec
from flowexec.core.dtypes import DType


def define_loop(module: Any, name: str, spec: LoopSpec) -> int:
    """Gives the bytes of scratch that it needs for each element of a row."""
    b, reader, task, seat = begin_kernel(module, name)
    loop = reader.read(Loop)
    operands = [reader.read(Operand) for _ in spec.inputs]
    targets = [reader.read(Address) for _ in spec.outputs]
    start = task * loop.per_task
    stop = b.least(start + loop.per_task, loop.total)
    tile = Tile(b, spec, loop.scalars, loop.scratch + seat * loop.scratch_per_seat)
    with b.counting(start, stop) as position:
        row, column = position.value // loop.inner, position.value % loop.inner
        place = row // loop.middle, row % loop.middle, column
        length = b.least(loop.inner - column, stop - position.value)
        inputs = [_input_row(b, x, t, place) for x, t in zip(operands, spec.inputs, strict=True)]
        outputs = [
            Row(target, b.word(-1), dtype).moved(
                b, row if index in spec.per_row else position.value
            )
            for target, (index, dtype) in zip(targets, spec.outputs, strict=True)
        ]
        if spec.per_row:
            tile.emit(inputs, outputs, length)
        else:
            with b.counting(0, length, TILE) as offset:
                ins, outs = ([x.moved(b, offset.value) for x in xs] for xs in (inputs, outputs))
                tile.emit(ins, outs, b.least(length - offset.value, TILE))
        position.next = position.value + length
    b.ret_void()
    return tile.scratch_per_element


def _input_row(b: Builder, operand: Any, dtype: DType, place: tuple[Word, ...]) -> Row:
    """An input that repeats along the row is read from a vector that is filled with it."""
    data, element = operand.data, stored_type(dtype)
    for steps, stride in zip(place, operand.strides, strict=True):
        data = data + steps * stride
    repeated, repeats = b.reserve(vector_of(element)), operand.strides[-1].equals(0)
    with b.if_then(repeats):
        b.store(b.splat(b.load(data, typ=element)), repeated)
    return Row(b.choose(repeats, repeated, data), b.choose(repeats, 0, -1), dtype)
