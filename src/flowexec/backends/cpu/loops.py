"""Build the launch of a fused loop, and choose how it traverses inputs that broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from flowexec.backends.cpu.records import LANES, Loop, Operand
from flowexec.backends.cpu.threads import helpers_for, share_of, tasks_for
from flowexec.compiler.spec import LoopSpec
from flowexec.core.ops.lowering import AbstractArray, Int, Unsupported
from flowexec.core.ops.lowering.arrays import Axes, merged_axes
from flowexec.core.ops.lowering.integers import (
    all_of,
    ceiling,
    equal,
    less,
    maximum,
    product,
    select,
)
from flowexec.core.types.dtypes import Array

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

# NumPy is faster at reducing more than a few rows that are shorter than this.
_SHORTEST_ROW, _FEW_ROWS = 8, 256
# A maximum or a minimum over a whole array is cut into parts of about this many elements.
_PART = 2**14


def launch_loop(
    tape: CpuTape,
    spec: LoopSpec,
    shape: Sequence[Int],
    inputs: Sequence[AbstractArray],
    scalars: Sequence[Array],
) -> list[AbstractArray]:
    if _is_extreme_of_all(spec, shape) and less(shape[-1], 2 * _PART) != 1:
        inputs = [_extremes_of_parts(tape, spec, shape, inputs[0])]
        shape = inputs[0].shape
    return _launch_whole(tape, spec, shape, inputs, scalars)


def _is_extreme_of_all(spec: LoopSpec, shape: Sequence[Int]) -> bool:
    """Return whether the loop is just the maximum or the minimum of a single row."""
    rules = [x.rule for x in spec.operations]
    return rules in (["max"], ["min"]) and len(spec.inputs) == 1 and product(shape[:-1]) == 1


def _extremes_of_parts(
    tape: CpuTape, spec: LoopSpec, shape: Sequence[Int], x: AbstractArray
) -> AbstractArray:
    """Return the extreme of each part of one long row, so that threads can share the row.

    The parts overlap a little, so that all have the same length.
    """
    x, length = tape.dense(tape.broadcast_to(x, shape)), shape[-1]
    count = maximum(length // _PART, 1)
    step = length // count
    parts = x.restrided([count, length - step * (count - 1)], [step * x.itemsize, x.itemsize])
    [extremes] = _launch_whole(tape, spec, parts.shape, [parts], [])
    return tape.reshape(extremes, [*shape[:-1], count])


def _launch_whole(
    tape: CpuTape,
    spec: LoopSpec,
    shape: Sequence[Int],
    inputs: Sequence[AbstractArray],
    scalars: Sequence[Array],
) -> list[AbstractArray]:
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    inner = len(shape) - 1 if spec.per_row else max(long_axes, default=None)
    inputs = [_walkable(tape, x, shape, inner) for x in inputs]
    outputs = tape.loop_outputs(spec, shape)
    if spec.per_row:
        axes = _whole_rows(shape, inputs)
    else:
        inputs, axes = _with_long_rows(tape, spec, shape, inputs)
    _launch(tape, spec, product(shape), axes, inputs, scalars, outputs)
    return outputs


def _walkable(
    tape: CpuTape, x: AbstractArray, shape: Sequence[Int], inner: int | None
) -> AbstractArray:
    """Return `x` broadcast to `shape`, copied unless its `inner` axis is dense or repeats."""
    if inner is not None and x.shape[inner] != 1 and x.strides[inner] not in (0, x.itemsize):
        x = tape.dense(x)
    return tape.broadcast_to(x, shape)


def _whole_rows(shape: Sequence[Int], inputs: Sequence[AbstractArray]) -> Axes:
    """Return the axes for a loop that reduces rows. The last axis is never merged with another."""
    if less(shape[-1], _SHORTEST_ROW) == 1 and less(_FEW_ROWS, product(shape[:-1])) == 1:
        raise Unsupported
    steps = tuple([0 if shape[-1] == 1 else x.strides[-1] for x in inputs])
    return [*merged_axes(shape[:-1], *[x.strides for x in inputs]), (shape[-1], steps)]


def _with_long_rows(
    tape: CpuTape, spec: LoopSpec, shape: Sequence[Int], inputs: Sequence[AbstractArray]
) -> tuple[Sequence[AbstractArray], Axes]:
    """Return the inputs and the axes to traverse, with the last axis as long as it can be made."""
    axes = merged_axes(shape, *[x.strides for x in inputs]) or [(1, (0,) * len(inputs))]
    *outer, (length, steps) = axes
    rows = product(size for size, _ in outer)
    if less(length, LANES) == 0 or less(_FEW_ROWS, rows) == 0:
        return inputs, axes
    if isinstance(length, int) and len(outer) == 1:
        pairs = list(zip(outer[0][1], steps, strict=True))
        if all(stride in (0, step * length) for stride, step in pairs):
            # An input that is the same for all rows, like a mean for each colour, is repeated.
            inputs = [
                tape.copied(x.restrided([LANES, length], [0, step])) if step and not stride else x
                for x, (stride, step) in zip(inputs, pairs, strict=True)
            ]
            strides = tuple([stride * LANES for stride, _ in pairs])
            return inputs, [(ceiling(rows, LANES), strides), (length * LANES, steps)]
    if less(length * spec.length, LANES // 2) == 1 and less(_FEW_ROWS, rows) == 1:
        raise Unsupported
    return inputs, _joined_in_the_call(axes)


def _joined_in_the_call(axes: Axes) -> Axes:
    """Merge outer axes into the last one wherever the call's real strides turn out to allow it."""
    (length, steps), outer = axes[-1], Axes()
    is_joined: Int = 1
    for size, strides in reversed(axes[:-1]):
        fits = [equal(stride, step * length) for stride, step in zip(strides, steps, strict=True)]
        is_joined = all_of([is_joined, *fits])
        length = select(is_joined, length * size, length)
        outer.insert(0, (select(is_joined, 1, size), strides))
    return [*outer, (length, steps)]


def scalar_table(tape: CpuTape, scalars: Sequence[Array]) -> Int:
    """Return the address of the scalars, each in a word of its own."""
    words = b"".join([x.tobytes().ljust(8, b"\0") for x in scalars])
    return tape.constant(np.frombuffer(words, np.int64)).address


def _launch(
    tape: CpuTape,
    spec: LoopSpec,
    total: Int,
    axes: Axes,
    inputs: Sequence[AbstractArray],
    scalars: Sequence[Array],
    outputs: Sequence[AbstractArray],
) -> None:
    *outer, (length, steps) = axes
    outer = outer or [(1, steps)]
    rounded = ceiling(length, LANES) * LANES
    per_row = 10 + rounded * (2 * len(inputs) + 2 + spec.length) // 20
    time = product(size for size, _ in outer) * per_row
    grain = length if spec.per_row else LANES
    per_task = share_of(ceiling(total, grain), tasks_for(time)) * grain
    per_worker = rounded * tape.kernel(spec).scratch_per_element
    scratch = [tape.empty([helpers_for(time) + 1, per_worker], np.dtype(np.uint8))] * (
        per_worker != 0
    )
    addresses = scalar_table(tape, scalars), scratch[0].address if scratch else 0
    record = [
        Loop(0, total, length, per_task, *addresses, per_worker, len(outer)),
        *[Operand(x.address, step) for x, step in zip(inputs, steps, strict=True)],
        *[x.address for x in outputs],
        *outer[::-1],
    ]
    tape.launch(spec, record, ceiling(total, per_task), time, [*inputs, *outputs, *scratch])
