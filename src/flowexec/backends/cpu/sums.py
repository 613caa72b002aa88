"""Launch a *sum*, which is a matrix product or a pooling, together with its epilogue.

A sum computes its result in tiles. The epilogue is a fused loop that finishes and stores each tile.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from flowexec.backends.cpu import kernels
from flowexec.backends.cpu.loops import scalar_table
from flowexec.backends.cpu.records import LANES, Epilogue, Operand, Rows
from flowexec.backends.cpu.specs import EpilogueSpec, PoolSpec, ProductSpec, Varies
from flowexec.backends.cpu.threads import share_of
from flowexec.backends.support import computed_in
from flowexec.compiler.spec import LoopSpec
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.lowering import AbstractArray, Int, Unsupported
from flowexec.core.ops.lowering.arrays import Axes, inverse, merged_axes, padded
from flowexec.core.ops.lowering.integers import ceiling, less, maximum, minimum
from flowexec.core.types.dtypes import Array

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

# Tasks take rows in multiples of this, which the heights of the usual tiles divide.
ROW_GRAIN = 12
# With fewer rows or columns than this, most of a tile is wasted.
NARROW = 4
# With more machine vectors of columns than this, the waste in the last strip matters little.
FEW_VECTORS = 12
# Below this many operations, leaving the compiled call for NumPy never pays.
SMALL = 2**16


class PendingSum(NamedTuple):
    """The launch of a product or a pooling that still lacks its epilogue.

    For integers, the product of each pair in `corrections` is subtracted from the tiles. Each
    factor is a scalar, or has a number for each row or for each column.
    """

    spec: ProductSpec | PoolSpec
    record: Any
    tasks: Int
    time: Int
    reads: list[AbstractArray]
    result: AbstractArray
    corrections: Sequence[tuple[AbstractArray, AbstractArray]] = ()


def rows_per_task(rows: Int, wanted: Int, fitting: Int, fewest: int, most: int) -> Int:
    """Return the height of about `wanted` tasks or more, where `fitting` rows stay in the cache."""
    tallest = minimum(maximum(fitting, fewest), most)
    blocks = maximum(ceiling(rows, tallest), minimum(wanted, rows // fewest))
    return minimum(share_of(rows, blocks * ROW_GRAIN) * ROW_GRAIN, most)


def rows_record(data: Int, places: Axes, cells: Axes, per_task: Int) -> Rows:
    (outer, (first,)), (middle, (second,)), (inner, (third,)) = padded_axes(places, 3, 1)
    (down, (down_stride,)), (across, (across_stride,)) = padded_axes(cells, 2, 1)
    by_place = outer * middle * inner, middle, inner, (first, second, third)
    return Rows(data, *by_place, per_task, (down, across), (down_stride, across_stride))


def padded_axes(axes: Axes, count: int, arrays: int) -> Axes:
    """Return the axes with axes of size 1 added in front, to make `count` of them."""
    if len(axes) > count:
        raise Unsupported
    return [(1, (0,) * arrays)] * (count - len(axes)) + axes


def launch_without_epilogue(tape: CpuTape, pending: PendingSum) -> None:
    """Launch a sum that has no loop to fuse, so that its tiles are only stored."""
    dtype = pending.result.dtype
    loop = LoopSpec((dtype,), (), (), ((0, dtype),), length=0)
    _launch(tape, pending, loop, ["tile"], [], [], [pending.result])


def launch_with_epilogue(
    tape: CpuTape,
    pending: PendingSum,
    spec: LoopSpec,
    shape: Sequence[Int],
    inputs: Sequence[AbstractArray],
    scalars: Sequence[Array],
) -> list[AbstractArray] | None:
    """Launch a sum with a loop as its epilogue, and return the loop's outputs.

    If the loop does not line up with the sum's tiles, launch nothing and return None.
    """
    result = pending.result
    # A lowering rule may have computed more from its sum, or taken only a part of it.
    tile = next((x for x in inputs if x.buffer is result.buffer), None)
    if tile is None or tile.size != result.size or tile.offset != 0:
        return None
    if tile.shape != tuple(shape) or not shape or (order := tile.dense_order()) is None:
        return None
    shape = [shape[axis] for axis in order]
    if shape[-1] != result.shape[-1]:
        return None
    if (found := _operands(tape, tile, inputs, order)) is None:
        return None
    outputs = [tape.empty(shape, dtype) for _, dtype in spec.outputs]
    _launch(tape, pending, spec, *found, scalars, outputs)
    return [x.transpose(inverse(order)) for x in outputs]


def _correct(e: Emitter, total: Element, *factors: Element) -> Element:
    return functools.reduce(e.subtract, map(e.multiply, factors[::2], factors[1::2]), total)


def _operands(
    tape: CpuTape, tile: AbstractArray, inputs: Sequence[AbstractArray], order: Sequence[int]
) -> tuple[list[Varies], list[tuple[AbstractArray, Int]]] | None:
    """Return how each input varies, and each input but the tile with its stride between rows.

    Return None if the rows of some input are not evenly spaced, or its columns are not dense.
    """
    shape = tile.transpose(order).shape
    kinds: list[Varies] = []
    operands: list[tuple[AbstractArray, Int]] = []
    for x in inputs:
        if x is tile:
            kinds.append("tile")
            continue
        x = tape.broadcast_to(padded(x, len(shape)).transpose(order), shape)
        *others, (_, (stride,)) = merged_axes(shape[:-1], x.strides) or [(1, (0,))]
        step = 0 if shape[-1] == 1 else x.strides[-1]
        if others or step not in (0, x.itemsize):
            return None
        kinds.append("row" if step == 0 else "column" if stride == 0 else "element")
        operands.append((x, stride))
    return kinds, operands


def _epilogue_width(result: AbstractArray) -> int:
    """Return how many columns an epilogue should take at a time, so as to fill its lanes."""
    columns, target = result.shape[-1], kernels.target()
    if result.size == columns and columns % LANES == 0:
        return LANES
    itemsize = computed_in(result.dtype).itemsize
    panel, lanes = target.panel_bytes // itemsize, target.vector_bytes // itemsize
    is_ragged = isinstance(columns, int) and 0 < columns % panel <= lanes
    return lanes if is_ragged and less(columns, FEW_VECTORS * lanes) and lanes >= 8 else panel


def _launch(
    tape: CpuTape,
    pending: PendingSum,
    loop: LoopSpec,
    kinds: Sequence[Varies],
    operands: Sequence[tuple[AbstractArray, Int]],
    scalars: Sequence[Array],
    outputs: Sequence[AbstractArray],
) -> None:
    result = pending.result
    if added := [x for pair in pending.corrections for x in pair]:
        found = _operands(tape, result, added, range(result.ndim))
        assert found is not None
        loop = loop.with_input_changed(kinds.index("tile"), _correct, [x.dtype for x in added])
        kinds, operands = [*kinds, *found[0]], [*operands, *found[1]]
    spec = EpilogueSpec(loop, tuple(kinds), computed_in(result.dtype), _epilogue_width(result))
    record = [
        pending.record,
        Epilogue(tape.kernel(spec).address, result.shape[-1], scalar_table(tape, scalars)),
        *[Operand(x.address, stride) for x, stride in operands],
        *[x.address for x in outputs],
    ]
    time = pending.time + result.size * loop.length // 20
    arrays = [*pending.reads, *[x for x, _ in operands], *outputs]
    tape.launch(pending.spec, record, pending.tasks, time, arrays)
