"""The loop itself: `void loop(geometry, scalars, arrays, next_chunk)`.

`arrays` points to the data of the inputs, then of the outputs. The function takes chunks from the
shared counter `next_chunk` until none is left, and walks each one a row at a time. The end of a
row goes through the same arithmetic, with masked loads and stores, so an element's result never
depends on where it lies or on which thread met it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from flowexec.compiler.native import geometry as g
from flowexec.compiler.native.ir_builder import (
    BYTE,
    INT32,
    INT64,
    LANES,
    POINTER,
    VOID,
    Builder,
    filled,
    stored_type,
    suffix,
    vector_of,
)
from flowexec.compiler.native.ir_math import VectorEmitter
from flowexec.compiler.native.spec import LoopSpec
from flowexec.core.dtypes import DType

_CHUNK = 2**15


class _Row(NamedTuple):
    """Where an array's part of a row starts. Offsets are ANDed with `moves`: all ones, or zero."""

    start: Any
    moves: Any
    dtype: DType


def define_loop(module: Any, name: str, spec: LoopSpec) -> Any:
    b = Builder(module, name, VOID, [POINTER] * 4)
    geometry, scalar_words, arrays, next_chunk = b.function.args
    total, middle, inner = (b.read(geometry, at, INT64) for at in (g.TOTAL, g.MIDDLE, g.INNER))
    repeats = [b.reserve(vector_of(stored_type(dtype))) for dtype in spec.inputs]
    scalars = [
        _from_memory(b, b.splat(b.load(b.at(scalar_words, i, INT64), typ=stored_type(dtype))))
        for i, dtype in enumerate(spec.scalars)
    ]

    def take_chunk() -> Any:
        return b.atomic_rmw("add", next_chunk, INT64(_CHUNK), "monotonic")

    with b.counting(take_chunk(), total) as chunk:
        stop = b.least(b.add(chunk.value, INT64(_CHUNK)), total)
        with b.counting(chunk.value, stop) as position:
            row, column = b.udiv(position.value, inner), b.urem(position.value, inner)
            place = b.udiv(row, middle), b.urem(row, middle), column
            length = b.least(b.sub(inner, column), b.sub(stop, position.value))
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
                _Row(
                    b.at(b.read(arrays, i, POINTER), position.value, stored_type(dtype)),
                    INT64(-1),
                    dtype,
                )
                for i, (_, dtype) in enumerate(spec.outputs, len(inputs))
            ]
            _walk_row(b, spec, inputs, scalars, outputs, length)
            position.next = b.add(position.value, length)
        chunk.next = take_chunk()
    b.ret_void()
    return b.function


def _strides(b: Builder, geometry: Any, index: int) -> list[Any]:
    return [b.read(geometry, g.STRIDES + g.AXES * index + axis, INT64) for axis in range(g.AXES)]


def _input_row(
    b: Builder, data: Any, dtype: DType, strides: list[Any], place: tuple[Any, ...], repeat: Any
) -> _Row:
    """An input that repeats along the row is read from `repeat`, a vector filled with it."""
    element = stored_type(dtype)
    for index, stride in zip(place, strides, strict=True):
        data = b.at(data, b.mul(index, stride), element)
    b.store(b.splat(b.load(data, typ=element)), repeat)
    repeats = b.icmp_signed("==", strides[-1], INT64(0))
    return _Row(b.select(repeats, repeat, data), b.neg(strides[-1]), dtype)


def _walk_row(
    b: Builder,
    spec: LoopSpec,
    inputs: list[_Row],
    scalars: list[Any],
    outputs: list[_Row],
    length: Any,
) -> None:
    with b.counting(INT64(0), length) as offset:
        left = b.sub(length, offset.value)
        is_whole = b.icmp_signed(">=", left, INT64(LANES))

        def address(row: _Row) -> Any:
            return b.at(row.start, b.and_(offset.value, row.moves), stored_type(row.dtype))

        with b.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                loaded = [
                    b.load(address(x), typ=_vector(x), align=x.dtype.itemsize) for x in inputs
                ]
                whole_block = b.block
            with partial:
                mask = _first_lanes(b, left)
                masked = [_masked_load(b, address(x), _vector(x), mask) for x in inputs]
                partial_block = b.block
        merged = [b.phi(vector.type) for vector in loaded]
        for phi, from_whole, from_partial in zip(merged, loaded, masked, strict=True):
            phi.add_incoming(from_whole, whole_block)
            phi.add_incoming(from_partial, partial_block)

        values, emitter = [_from_memory(b, phi) for phi in merged] + scalars, VectorEmitter(b)
        for operation in spec.operations:
            values.append(operation.rule(emitter, *(values[i] for i in operation.operands)))
        results = [_to_memory(b, values[i]) for i, _ in spec.outputs]

        with b.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                for result, row in zip(results, outputs, strict=True):
                    b.store(result, address(row), align=row.dtype.itemsize)
            with partial:
                mask = _first_lanes(b, left)
                for result, row in zip(results, outputs, strict=True):
                    name = f"llvm.masked.store.{suffix(result.type)}.p0"
                    b.invoke(name, VOID, result, address(row), INT32(1), mask)
        offset.next = b.add(offset.value, INT64(LANES))


def _vector(row: _Row) -> Any:
    return vector_of(stored_type(row.dtype))


def _first_lanes(b: Builder, count: Any) -> Any:
    lanes = vector_of(INT32)(list(range(LANES)))
    return b.icmp_signed("<", lanes, b.splat(b.trunc(count, INT32)))


def _masked_load(b: Builder, address: Any, vector_type: Any, mask: Any) -> Any:
    name = f"llvm.masked.load.{suffix(vector_type)}.p0"
    return b.invoke(name, vector_type, address, INT32(1), mask, filled(vector_type, 0))


def _from_memory(b: Builder, vector: Any) -> Any:
    """A bool is a byte in memory, and a bit in arithmetic."""
    is_bool = vector.type.element == BYTE
    return b.icmp_unsigned("!=", vector, filled(vector.type, 0)) if is_bool else vector


def _to_memory(b: Builder, vector: Any) -> Any:
    return b.zext(vector, vector_of(BYTE)) if vector.type.element == ir.IntType(1) else vector
