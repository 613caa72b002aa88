"""Build the launch of a pooling, a depthwise convolution, or a reduction that keeps the last axis.

The *cells* are the positions in the window that are combined into one result.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flowexec.backends.cpu import kernels
from flowexec.backends.cpu.records import MAX_ROWS_PER_TASK, Pool
from flowexec.backends.cpu.specs import PoolSpec
from flowexec.backends.cpu.sums import NARROW, ROW_GRAIN, SMALL, PendingSum, rows_record
from flowexec.backends.cpu.threads import share_of, tasks_for
from flowexec.backends.support import computed_in
from flowexec.compiler.spec import LoopSpec
from flowexec.core.ops.lowering import AbstractArray, Pooling, Unsupported
from flowexec.core.ops.lowering.arrays import Axes, merged_axes
from flowexec.core.ops.lowering.integers import ceiling, less, minimum, product

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

# Cells are added in order, so a pooling that may be larger than this adds in float64.
_LARGEST_POOL = 2**10
# With more cells than this, there are too many streams of memory for the CPU to prefetch.
_MANY_CELLS = 128


def reduce_rows(tape: CpuTape, how: Pooling, x: AbstractArray, depth: int) -> AbstractArray | None:
    """Return the pooling of a single column as a loop over rows, if a loop can do it."""
    if x.shape[-1] != 1 or how == "fmax" or how == "weigh":
        return None
    leading = x.shape[: x.ndim - depth - 1]
    rows = x.reshaped(shape := [*leading, product(x.shape[len(leading) :])])
    if rows is None or rows.strides[-1] != x.itemsize:
        return None
    tape.require(less(0, shape[-1]))
    spec = LoopSpec.of_one(how, [x.dtype], x.dtype)
    return tape.loop(spec, shape, [rows], [])[0]


def plan_pool(
    tape: CpuTape, how: Pooling, x: AbstractArray, depth: int, weights: AbstractArray | None
) -> PendingSum:
    """Plan a pooling over the `depth` axes before the last, or refuse it if NumPy is quicker."""
    leading, columns = x.ndim - depth - 1, x.shape[-1]
    rows, cells = product(x.shape[:leading]), product(x.shape[leading:-1])
    tape.require(less(0, cells))
    drawbacks = less(minimum(rows, columns), NARROW), less(_MANY_CELLS, cells)
    if less(SMALL, x.size) == 1 and 1 in drawbacks:
        raise Unsupported

    def axes() -> tuple[Axes, Axes]:
        cell_axes = merged_axes(x.shape[leading:-1], x.strides[leading:])
        return merged_axes(x.shape[:leading], x.strides), cell_axes

    if (columns != 1 and x.strides[-1] != x.itemsize) or len(axes()[0]) > 3 or len(axes()[1]) > 2:
        x = tape.dense(x)
    reads = [x, tape.dense(weights) if weights else x]
    wide = computed_in(x.dtype)
    time = (
        rows * (cells + 2) * ceiling(columns * wide.itemsize, kernels.target().panel_bytes) * 3 // 5
    )
    tall = minimum(share_of(rows, tasks_for(time) * ROW_GRAIN) * ROW_GRAIN, MAX_ROWS_PER_TASK)
    is_long_sum = how in ("sum", "mean") and less(_LARGEST_POOL, cells) != 0
    spec = PoolSpec(how, x.dtype, np.dtype(np.float64) if is_long_sum else wide)
    record = Pool(rows_record(x.address, *axes(), tall), reads[1].address)
    result = tape.empty((*x.shape[:leading], columns), x.dtype)
    return PendingSum(spec, record, ceiling(rows, tall), time, reads, result)
