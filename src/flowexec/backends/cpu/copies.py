"""Build the launches that move data: strided copies, gathers and ranges."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flowexec.backends.cpu.records import Copy, CopyAxis, Count, Gather
from flowexec.backends.cpu.threads import share_of, tasks_for
from flowexec.core.ops.lowering import AbstractArray, Int, Unsupported
from flowexec.core.ops.lowering.arrays import inverse, merged_axes, shared_order
from flowexec.core.ops.lowering.integers import at_most, ceiling, less, maximum, minimum, product
from flowexec.core.types.dtypes import DType

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

# These count elements: a run that is too short for a loop of its own, the part of a run that stays
# in the cache while it is transposed, and a block that is worth a task.
_SHORT_RUN, _TRANSPOSED_RUN, _BLOCK = 4, 32, 2**14


def launch_copy(tape: CpuTape, target: AbstractArray, source: AbstractArray) -> None:
    """Copy `source`, or a scalar, to `target` in two-dimensional blocks that suit the cache."""
    if target.itemsize > 8:  # Control flow may carry a complex128, which the kernel cannot copy.
        raise Unsupported
    if 0 in target.shape:
        return
    order = shared_order([target])
    target, source = target.transpose(order), source.transpose(order if source.ndim else ())
    reads, itemsize = source.strides or (0,) * target.ndim, target.itemsize
    axes = [CopyAxis(size, *x) for size, x in merged_axes(target.shape, reads, target.strides)]
    *outer, run = axes or [CopyAxis(1, 0, 0)]
    beside = [i for i, axis in enumerate(outer) if axis.source_stride in (itemsize, -itemsize)]
    is_transposing = bool(beside) and run.source_stride not in (0, itemsize, -itemsize)
    rows = outer.pop(beside[0] if is_transposing else -1) if outer else CopyAxis(1, 0, 0)
    if less(run.size, _SHORT_RUN) == 1 and less(_SHORT_RUN, rows.size) != 0:
        rows, run, is_transposing = run, rows, False
    across = _TRANSPOSED_RUN if is_transposing else _BLOCK
    down = maximum(_BLOCK // maximum(minimum(run.size, across), 1), 1)
    blocks = ceiling(rows.size, down), ceiling(run.size, across)
    count = product([*blocks, *[axis.size for axis in outer]])
    runs = product([axis.size for axis in [*outer, rows]])
    is_dense = run.target_stride == itemsize and run.source_stride in (0, itemsize)
    time = 10 * count + (runs * (run.size * itemsize // 16 + 4) if is_dense else runs * run.size)
    per_task = share_of(count, tasks_for(time))
    layout = rows, run, (down, across), blocks, count, per_task, len(outer)
    record = Copy(source.address, target.address, itemsize, *layout), *outer[::-1]
    tape.launch("copy", record, ceiling(count, per_task), time, [source, target])


def launch_gather(
    tape: CpuTape, x: AbstractArray, indices: AbstractArray, axis: int, is_batched: bool = False
) -> AbstractArray:
    """Gather along `axis`. An index that is out of range declines the call."""
    if indices.ndim == 0:  # One slice is a view, so a loop over a sequence copies none of it.
        index = tape.load(indices).item()
        tape.require(at_most(0, index), less(index, x.shape[axis]))
        return x.pick(axis, index)
    order = shared_order([x])
    if indices.ndim == 1 and not (is_batched or x.is_dense) and x.transpose(order).is_dense:
        picked = launch_gather(tape, x.transpose(order), indices, order.index(axis))
        return picked.transpose(inverse(order))
    x, indices = tape.dense(x), tape.dense(indices)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    own = indices.shape[axis:] if is_batched else indices.shape
    result, picks = tape.empty([*before, *own, *after], x.dtype), product(own)
    is_bad = tape.empty([], np.dtype(bool))
    tape.store(np.array(0), is_bad)
    rows, row_bytes = product(before) * picks, product(after) * x.itemsize
    time = rows * (row_bytes // 16 + 8)
    per_task = share_of(rows, tasks_for(time))
    places = x.address, result.address, indices.address
    sizes = indices.itemsize, picks, picks * is_batched, x.shape[axis], row_bytes, rows, per_task
    arrays = [x, result, indices, is_bad]
    tape.launch(
        "gather", Gather(*places, *sizes, is_bad.address), ceiling(rows, per_task), time, arrays
    )
    tape.require(1 - tape.load(is_bad).item())
    return result


def launch_count(tape: CpuTape, start: Int, step: Int, length: Int, dtype: DType) -> AbstractArray:
    """Return a new vector of `length` evenly spaced integers."""
    result = tape.empty([length], dtype)
    record = Count(result.address, dtype.itemsize, start, step, length)
    tape.launch("count", record, minimum(length, 1), length, [result])
    return result
