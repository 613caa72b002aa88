"""The loop itself: `void loop(geometry, scalars, arrays, next_chunk)`.

`arrays` points to the data of the inputs, then of the outputs. The function takes chunks from the
shared counter `next_chunk` until none is left, and cuts each into tiles that lie within one row.
"""

from __future__ import annotations

from typing import Any

from flowexec.compiler.native import geometry as g
from flowexec.compiler.native.ir_builder import (
    INT64,
    POINTER,
    VOID,
    Builder,
    stored_type,
    vector_of,
)
from flowexec.compiler.native.ir_tile import TILE, Row, emit_tile
from flowexec.compiler.native.spec import LoopSpec
from flowexec.core.dtypes import DType

_CHUNK = 2**15


def define_loop(module: Any, name: str, spec: LoopSpec) -> Any:
    b = Builder(module, name, VOID, [POINTER] * 4)
    geometry, scalars, arrays, next_chunk = b.function.args
    total, middle, inner = (b.read(geometry, at, INT64) for at in (g.TOTAL, g.MIDDLE, g.INNER))

    def take_chunk() -> Any:
        return b.atomic_rmw("add", next_chunk, INT64(_CHUNK), "monotonic")

    with b.counting(take_chunk(), total) as chunk:
        stop = b.least(b.add(chunk.value, INT64(_CHUNK)), total)
        with b.counting(chunk.value, stop) as position:
            row, column = b.udiv(position.value, inner), b.urem(position.value, inner)
            place = b.udiv(row, middle), b.urem(row, middle), column
            length = b.least(b.sub(inner, column), b.sub(stop, position.value))
            inputs = [
                _input_row(b, geometry, arrays, index, dtype, place)
                for index, dtype in enumerate(spec.inputs)
            ]
            outputs = [
                Row(b.read(arrays, index, POINTER), INT64(-1), dtype).from_offset(b, position.value)
                for index, (_, dtype) in enumerate(spec.outputs, len(inputs))
            ]
            with b.counting(INT64(0), length) as tile:
                ins = [row.from_offset(b, tile.value) for row in inputs]
                outs = [row.from_offset(b, tile.value) for row in outputs]
                size = b.least(b.sub(length, tile.value), INT64(TILE))
                emit_tile(b, spec, ins, scalars, outs, size)
                tile.next = b.add(tile.value, INT64(TILE))
            position.next = b.add(position.value, length)
        chunk.next = take_chunk()
    b.ret_void()
    return b.function


def _input_row(
    b: Builder, geometry: Any, arrays: Any, index: int, dtype: DType, place: tuple[Any, ...]
) -> Row:
    """An input that repeats along the row is read from a vector that is filled with it."""
    data, element = b.read(arrays, index, POINTER), stored_type(dtype)
    strides = [b.read(geometry, g.STRIDES + g.AXES * index + axis, INT64) for axis in range(g.AXES)]
    for steps, stride in zip(place, strides, strict=True):
        data = b.at(data, b.mul(steps, stride), element)
    repeated = b.reserve(vector_of(element))
    b.store(b.splat(b.load(data, typ=element)), repeated)
    repeats = b.icmp_signed("==", strides[-1], INT64(0))
    return Row(b.select(repeats, repeated, data), b.neg(strides[-1]), dtype)
