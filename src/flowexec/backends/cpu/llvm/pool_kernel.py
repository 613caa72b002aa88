"""Generate the kernel for poolings, depthwise convolutions and column-wise reductions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import INT32, Builder, Word, filled, stored_type
from flowexec.backends.cpu.llvm.emitter import VectorEmitter
from flowexec.backends.cpu.llvm.panels import EpilogueCall, Panels, TaskRows, each_cell
from flowexec.backends.cpu.llvm.reader import begin_kernel
from flowexec.backends.cpu.llvm.storage import from_memory
from flowexec.backends.cpu.llvm.target import Target
from flowexec.backends.cpu.records import Pool
from flowexec.backends.cpu.specs import PoolSpec
from flowexec.core.ops.lowering import Pooling
from flowexec.core.types.dtypes import DType

_HEIGHT = 4
# Results go to the epilogue in blocks of this size.
_BLOCK_ROWS, _BLOCK_BYTES = 16, 512


def define_pool(module: Any, spec: PoolSpec, target: Target) -> None:
    b, reader, task, _ = begin_kernel(module)
    pool, how, itemsize = reader.read(Pool), spec.how, spec.dtype.itemsize
    panels, rows = Panels(b, spec.dtype, target), TaskRows(b, pool.x, pool.x.data, task)
    finish = EpilogueCall(b, reader.position, _BLOCK_ROWS * _BLOCK_BYTES)
    row_bytes = finish.columns * itemsize
    wide = ir.VectorType(stored_type(spec.accumulator), panels.vector.count)
    lowest = float(np.nextafter(spec.dtype.type(-math.inf), spec.dtype.type(0)))
    firsts = {"max": -math.inf, "min": math.inf, "fmax": lowest}

    def reduce(row: Word, column: Word, tile: Word, is_full: bool) -> None:
        offset = column * itemsize

        def load(address: Word) -> list[Any]:
            vectors = [
                panels.load(address + i)
                if is_full
                else _load_up_to(b, panels.stored, spec.dtype, address + i, row_bytes - offset - i)
                for i in panels.offsets
            ]
            return [b.fpext(x, wide) for x in vectors]

        starts, count = [rows.start(row + i) + offset for i in range(_HEIGHT)], len(panels.offsets)
        first = [filled(wide, firsts.get(how, 0))] * (_HEIGHT * count)
        with each_cell(b, pool.x, [pool.weights + offset, *first]) as (cell, place):
            weights, *totals = cell.carried
            cells = [x for start in starts for x in load(start + place)]
            if how == "weigh":
                totals = list(map(panels.multiply_add, cells, load(weights) * _HEIGHT, totals))
            else:
                totals = [_combine(b, how, *x) for x in zip(totals, cells, strict=True)]
            cell.carried = [weights + row_bytes, *totals]
        totals = cell.carried[1:]
        if how == "mean":
            size = b.splat(b.sitofp(pool.x.cells[0] * pool.x.cells[1], wide.element), wide.count)
            totals = [b.fdiv(total, size) for total in totals]
        totals = [b.fptrunc(total, panels.vector) for total in totals]
        panels.store([totals[i * count :][:count] for i in range(_HEIGHT)], tile, _BLOCK_BYTES)

    def reduce_block(top: Word, left: Word) -> None:
        bottom = b.minimum(top + _BLOCK_ROWS, rows.count)
        right = b.minimum(left + _BLOCK_BYTES // panels.itemsize, finish.columns)
        with b.for_range(top, bottom, _HEIGHT) as row:
            line = finish.tile + (row.value - top) * _BLOCK_BYTES
            with b.for_range(left, right, panels.width) as column:
                tile = line + (column.value - left) * panels.itemsize
                with b.if_else(column.value + panels.width <= right, likely=True) as branches:
                    for branch, is_full in zip(branches, (True, False), strict=True):
                        with branch:
                            reduce(row.value, column.value, tile, is_full)
        finish(_BLOCK_BYTES, rows.first + top, bottom - top, left, right)

    rows.pad()
    with (
        b.for_range(0, rows.count, _BLOCK_ROWS) as top,
        b.for_range(0, finish.columns, _BLOCK_BYTES // panels.itemsize) as left,
    ):
        reduce_block(top.value, left.value)
    b.ret_void()


def _combine(b: Builder, how: Pooling, total: Any, x: Any) -> Any:
    e = VectorEmitter(b)
    if how == "fmax":
        return e.select(e.compare(">", x, total), x, total)
    return {"max": e.maximum, "min": e.minimum}.get(how, e.add)(total, x)


def _load_up_to(b: Builder, vector: Any, dtype: DType, address: Word, nbytes: Word) -> Any:
    """Load a vector, touching only the first `nbytes` bytes."""
    places = ir.VectorType(INT32, vector.count)([i * dtype.itemsize for i in range(vector.count)])
    mask = b.icmp_signed("<", places, b.splat(b.trunc(nbytes, INT32), vector.count))
    return from_memory(b, b.masked_load(address, vector, mask), dtype)
