"""The kernel of poolings, depthwise convolutions, and reductions that keep the last axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir

from flowexec.compiler.native.llvm.builder import INT32, INT64, Builder, Word, filled
from flowexec.compiler.native.llvm.emitter import VectorEmitter
from flowexec.compiler.native.llvm.panels import Panels, TaskRows
from flowexec.compiler.native.llvm.reader import begin_kernel
from flowexec.compiler.native.records import Pool
from flowexec.core.dtypes import DType
from flowexec.core.lowering import Pooling

_HEIGHT = 4


def define_pool(
    module: Any, name: str, how: Pooling, dtype: DType, vector_bytes: int, panel_bytes: int
) -> None:
    b, reader, task, _ = begin_kernel(module, name)
    pool, panels = reader.read(Pool), Panels(b, dtype, vector_bytes, panel_bytes)
    rows, row_bytes = TaskRows(b, pool.x, pool.x.data, task), pool.result.columns * dtype.itemsize
    firsts = {"max": -math.inf, "min": math.inf, "fmax": float(np.finfo(dtype).min)}
    first = filled(panels.vector, firsts.get(how, 0))

    def reduce(tile: list[Word], column: Word, is_full: bool) -> None:
        def load(address: Word) -> list[Any]:
            if is_full:
                return [panels.load(address + i) for i in panels.offsets]
            return [
                _load_up_to(b, panels, address + i, row_bytes - column - i) for i in panels.offsets
            ]

        starts, count = [rows.start(row) + column for row in tile], len(panels.offsets)
        with b.counting(0, pool.x.offset_count, carried=[first] * (_HEIGHT * count)) as cell:
            offset = b.read(pool.x.offsets, cell.value, INT64)
            cells = [x for start in starts for x in load(start + offset)]
            if how == "weigh":
                weights = load(pool.weights + cell.value * row_bytes + column) * _HEIGHT
                cell.carried = list(map(panels.multiply_add, cells, weights, cell.carried))
            else:
                cell.carried = [_combine(b, how, *x) for x in zip(cell.carried, cells, strict=True)]
        totals = cell.carried
        if how == "mean":
            size = b.splat(b.sitofp(pool.x.offset_count, first.type.element), first.type.count)
            totals = [b.fdiv(total, size) for total in totals]
        values = [totals[i * count :][:count] for i in range(_HEIGHT)]
        panels.store(pool.result, [rows.first + row for row in tile], column, values, is_full)

    with b.counting(0, rows.count, _HEIGHT) as row:
        tile = rows.tile(row.value, _HEIGHT)
        with b.counting(0, row_bytes - (panel_bytes - 1), panel_bytes) as column:
            reduce(tile, column.value, is_full=True)
        with b.if_then(column.value < row_bytes):
            reduce(tile, column.value, is_full=False)
    b.ret_void()


def _combine(b: Builder, how: Pooling, total: Any, x: Any) -> Any:
    e = VectorEmitter(b)
    if how == "last":
        return x
    if how == "fmax":
        return e.select(e.compare(">", x, total), x, total)
    return {"max": e.maximum, "min": e.minimum}.get(how, e.add)(total, x)


def _load_up_to(b: Builder, panels: Panels, address: Word, nbytes: Word) -> Any:
    vector = panels.vector
    places = ir.VectorType(INT32, vector.count)([i * panels.itemsize for i in range(vector.count)])
    mask = b.icmp_signed("<", places, b.splat(b.trunc(nbytes, INT32), vector.count))
    return b.masked_load(address, vector, mask)
