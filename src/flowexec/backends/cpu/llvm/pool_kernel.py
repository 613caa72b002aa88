"""The kernel of poolings, depthwise convolutions, and reductions that keep the last axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import INT32, Builder, Word, filled, stored_type
from flowexec.backends.cpu.llvm.emitter import VectorEmitter
from flowexec.backends.cpu.llvm.panels import Panels, TaskRows
from flowexec.backends.cpu.llvm.reader import begin_kernel
from flowexec.backends.cpu.llvm.storage import from_memory
from flowexec.backends.cpu.llvm.target import Target
from flowexec.backends.cpu.records import Pool
from flowexec.backends.cpu.specs import PoolSpec
from flowexec.core.dtypes import DType
from flowexec.core.lowering import Pooling

_HEIGHT = 4


def define_pool(module: Any, spec: PoolSpec, target: Target) -> None:
    b, reader, task, _ = begin_kernel(module)
    pool, how, itemsize = reader.read(Pool), spec.how, spec.dtype.itemsize
    panels = Panels(b, spec.dtype, target, reader.position)
    rows, row_bytes = TaskRows(b, pool.x, pool.x.data, task), panels.columns * itemsize
    wide = ir.VectorType(stored_type(spec.accumulator), panels.vector.count)
    lowest = float(np.nextafter(spec.dtype.type(-math.inf), spec.dtype.type(0)))
    firsts = {"max": -math.inf, "min": math.inf, "fmax": lowest}

    def reduce(row: Word, column: Word, is_full: bool) -> None:
        def load(address: Word) -> list[Any]:
            left = row_bytes - column
            vectors = [
                panels.load(address + i)
                if is_full
                else _load_up_to(b, panels.stored, spec.dtype, address + i, left - i)
                for i in panels.offsets
            ]
            return [b.fpext(x, wide) for x in vectors]

        starts = [rows.start(x) + column for x in rows.tile(row, _HEIGHT)]
        first = [filled(wide, firsts.get(how, 0))] * (_HEIGHT * len(panels.offsets))
        with rows.cells(first) as (cell, offset):
            cells = [x for start in starts for x in load(start + offset)]
            if how == "weigh":
                weights = load(pool.weights + cell.value * row_bytes + column) * _HEIGHT
                cell.carried = list(map(panels.multiply_add, cells, weights, cell.carried))
            else:
                cell.carried = [_combine(b, how, *x) for x in zip(cell.carried, cells, strict=True)]
        totals = cell.carried
        if how == "mean":
            size = b.splat(b.sitofp(pool.x.cell_count, wide.element), wide.count)
            totals = [b.fdiv(total, size) for total in totals]
        tile = column // itemsize, [b.fptrunc(total, panels.vector) for total in totals]
        panels.finish([tile], rows.first + row, b.least(rows.count - row, _HEIGHT))

    with b.counting(0, rows.count, _HEIGHT) as row:
        with b.counting(0, row_bytes - (panels.bytes - 1), panels.bytes) as column:
            reduce(row.value, column.value, is_full=True)
        with b.if_then(column.value < row_bytes):
            reduce(row.value, column.value, is_full=False)
    b.ret_void()


def _combine(b: Builder, how: Pooling, total: Any, x: Any) -> Any:
    e = VectorEmitter(b)
    if how == "fmax":
        return e.select(e.compare(">", x, total), x, total)
    return {"max": e.maximum, "min": e.minimum}.get(how, e.add)(total, x)


def _load_up_to(b: Builder, vector: Any, dtype: DType, address: Word, nbytes: Word) -> Any:
    places = ir.VectorType(INT32, vector.count)([i * dtype.itemsize for i in range(vector.count)])
    mask = b.icmp_signed("<", places, b.splat(b.trunc(nbytes, INT32), vector.count))
    return from_memory(b, b.masked_load(address, vector, mask), dtype)
