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
    repeats = [b.reserve(vector_of(stored_type(dtype))) for dtype in spec.inputs]

    def take_chunk() -> Any:
        return b.atomic_rmw("add", next_chunk, INT64(_CHUNK), "monotonic")

    with b.counting(take_chunk(), total) as chunk:
        stop = b.least(b.add(chunk.value, INT64(_CHUNK)), total)
        with b.counting(chunk.value, stop) as position:
            row, column = b.udiv(position.value, inner), b.urem(position.value, inner)
            place = b.udiv(row, middle), b.urem(row, middle), column
            length = b.least(b.sub(inner, column), b.sub(stop, position.value))
            length = b.least(length, INT64(TILE))
            inputs = [
                _input_row(
                    b,
                    b.read(arrays, i, POINTER),
                    dtype,
                    _strides(b, geometry, i),
                    place,
                    repeats[i],
                )
                for i, dtype in enumerate(spec.inputs)
            ]
            outputs = [
                Row(
                    b.at(b.read(arrays, i, POINTER), position.value, stored_type(dtype)),
                    INT64(-1),
                    dtype,
                )
                for i, (_, dtype) in enumerate(spec.outputs, len(inputs))
            ]
            emit_tile(b, spec, inputs, scalars, outputs, length)
            position.next = b.add(position.value, length)
        chunk.next = take_chunk()
    b.ret_void()
    return b.function


def _strides(b: Builder, geometry: Any, index: int) -> list[Any]:
    return [b.read(geometry, g.STRIDES + g.AXES * index + axis, INT64) for axis in range(g.AXES)]


def _input_row(
    b: Builder, data: Any, dtype: DType, strides: list[Any], place: tuple[Any, ...], repeat: Any
) -> Row:
    """An input that repeats along the row is read from `repeat`, a vector filled with it."""
    element = stored_type(dtype)
    for index, stride in zip(place, strides, strict=True):
        data = b.at(data, b.mul(index, stride), element)
    b.store(b.splat(b.load(data, typ=element)), repeat)
    repeats = b.icmp_signed("==", strides[-1], INT64(0))
    return Row(b.select(repeats, repeat, data), b.neg(strides[-1]), dtype)
