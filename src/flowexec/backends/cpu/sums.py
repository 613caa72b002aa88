"""The launches of products and poolings. Each makes its result in tiles, for an epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flowexec.backends.cpu import kernels, panels
from flowexec.backends.cpu.loops import padded, scalar_table
from flowexec.backends.cpu.records import (
    LANES,
    MAX_ROWS_PER_TASK,
    Epilogue,
    Operand,
    Pair,
    Pool,
    Product,
    Rows,
    Strips,
)
from flowexec.backends.cpu.specs import (
    EpilogueSpec,
    PoolSpec,
    ProductSpec,
    StripSpec,
    Varies,
    computed_in,
)
from flowexec.backends.cpu.threads import share_of, tasks_for
from flowexec.backends.statements import as_constant
from flowexec.compiler.spec import LoopSpec, Operation
from flowexec.core.dtypes import Array
from flowexec.core.lowering import AbstractArray, Int, Pooling, Unsupported
from flowexec.core.lowering.arrays import Axes, inverse, merged_axes
from flowexec.core.lowering.integers import (
    at_most,
    ceiling,
    less,
    maximum,
    minimum,
    product,
    select,
)

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

# Terms are added in order. A longer product is left to BLAS, which adds in blocks, and a pooling
# that may be larger adds in float64.
_DEEPEST_PRODUCT, _LARGEST_POOL = 2**14, 2**10
# What a task reads again and again should stay in a core's second-level cache.
_CACHED_BYTES = 2**18
_FEWEST_ROWS_PER_TASK = 48
# For a right side of more than so many bytes that is not constant. BLAS packs it piece by piece.
_ROWS_THAT_REPAY_PACKING = (_CACHED_BYTES, 48), (2**20, 512)
# A right side whose rows span no more bytes than this is read where it is.
_NEAR_ROWS = 2**15
# A multiple of the heights of the usual tiles.
ROW_GRAIN = 12
# With fewer rows or columns than this, most of a tile is wasted.
_NARROW = 4
# With more machine vectors of columns than this, the waste in the last strip matters little.
_FEW_VECTORS = 12
# More cells than this are too many streams of memory to follow.
_MANY_CELLS = 128
# Below this many operations, nothing repays leaving the compiled call.
_SMALL = 2**16


class Sum(NamedTuple):
    """A launch that still lacks its epilogue."""

    spec: ProductSpec | PoolSpec
    record: Any
    tasks: Int
    time: Int
    reads: list[AbstractArray]
    result: AbstractArray


def plan_product(
    tape: CpuTape,
    a: AbstractArray,
    b: AbstractArray,
    depth: int,
    ready: AbstractArray | None = None,
) -> Sum:
    """If `ready` is given, it holds the panels of `b`, of which only the shape is then used."""
    *batch, length, columns = b.shape
    tape.require(at_most(length, _DEEPEST_PRODUCT))
    if depth == 1 and less(columns, _NARROW) == 1 and less(_SMALL, a.size) == 1:
        raise Unsupported  # BLAS is far quicker at a large matrix times a vector.
    places = a.shape[len(batch) : -depth]
    rows, batches = product(places), product(batch)
    is_strided = depth == 1 and length != 1 and a.strides[-1] != a.itemsize
    if is_strided or len(merged_axes(places, a.strides[len(batch) :])) > 3:
        a = tape.dense(a)
    if len(merged_axes(batch, a.strides, b.strides)) > 2:
        a, b = tape.dense(a), tape.dense(b)
    in_place, packed, is_in_place = (ready, ready, 0) if ready else _panels(tape, b, rows)
    batch_axes = _fitted(merged_axes(batch, a.strides, in_place.strides, packed.strides), 2, 3)
    a_strides, own_strides, packed_strides = zip(*[x for _, x in batch_axes], strict=True)
    own = [in_place.address, *in_place.strides[-3:-1], *own_strides]
    copied = [packed.address, *packed.strides[-3:-1], *packed_strides]
    right = [select(is_in_place, *pair) for pair in zip(own, copied, strict=True)]

    count, width = ceiling(columns, packed.shape[-1]), kernels.target().panel_bytes
    time = batches * count * (rows + 2) * (length + 8) * width // 160
    spec = ProductSpec(packed.dtype, a.dtype)
    strips = _strips(tape, spec, columns, is_packed=is_in_place == 0)
    wanted = share_of(tasks_for(time), batches)
    tall, wide = _task_shape(rows, strips.total, length * a.itemsize, wanted)
    cells = merged_axes(a.shape[-depth:], a.strides[-depth:])
    run = cells.pop()[0] if cells and cells[-1][1] == (a.itemsize,) else 1
    blocks = ceiling(rows, tall), ceiling(strips.total, wide)
    record = Product(
        a=_rows(a.address, merged_axes(places, a.strides[len(batch) :]), cells, tall),
        run_length=run,
        b=right[0],
        panel_stride=right[1],
        depth_stride=right[2],
        strips=strips._replace(per_task=wide),
        blocks=blocks,
        inner_batches=batch_axes[1][0],
        a_batch_strides=a_strides,
        b_batch_strides=(right[3], right[4]),
    )
    tasks = batches * product(blocks)
    result = tape.empty((*batch, *places, columns), a.dtype if a.dtype.kind == "i" else b.dtype)
    return Sum(spec, record, tasks, time, [a, in_place, packed], result)


def _strips(tape: CpuTape, spec: ProductSpec, columns: Int, is_packed: bool) -> Strips:
    """Cut the columns into strips. Where they are few, the last strip is made to measure."""
    target = kernels.target()
    usual, per_panel = target.vectors_per_strip, target.panel_bytes // target.vector_bytes
    vectors = ceiling(columns * spec.accumulator.itemsize, target.vector_bytes)
    if not isinstance(vectors, int) or vectors > _FEW_VECTORS:
        vectors = ceiling(vectors, per_panel) * per_panel
    count = ceiling(vectors, usual)
    last = usual - -vectors % usual
    if usual == 2 and last == 1 and count != 1:  # One vector alone would waste loads.
        count, last = count - 1, 3

    def address(width: int) -> int:
        return tape.kernel(StripSpec(spec, width, is_packed)).address

    addresses: Pair
    if isinstance(last, int):
        addresses = 0 if count == 1 else address(usual), address(last)
    else:
        addresses = address(usual), select(less(last, usual), address(per_panel), address(usual))
    return Strips(
        count, count, addresses, (usual * target.vector_bytes, last * target.vector_bytes)
    )


def _panels(tape: CpuTape, b: AbstractArray, rows: Int) -> tuple[AbstractArray, AbstractArray, Int]:
    """Return `b` as panels in two ways, and a flag that says whether the call takes the first.

    The first is a view of it where that is possible, and the second is otherwise a packed copy.
    """
    *batch, length, columns = b.shape
    width = kernels.target().panel_bytes // computed_in(b.dtype).itemsize
    if panels.panel_dtype(b.dtype) != b.dtype and as_constant(b) is None:
        b = tape.widened(b)
    whole = b
    for axis, stride in enumerate(b.strides[:-2]):  # What repeats is packed once.
        b = b.narrow(axis, 0, 1) if stride == 0 else b

    def repeated(x: AbstractArray) -> AbstractArray:
        return tape.broadcast_to(x, [*batch, *x.shape[-3:]])

    if (array := as_constant(b)) is not None:
        packed = repeated(tape.constant(panels.packed_constant(array, width)))
        return packed, packed, 0
    # For BLAS, 16-bit floats must be widened first, which takes longer than packing their rows.
    beats_blas = b.itemsize == 2 and b.strides[-1] == 2
    for nbytes, few in () if beats_blas else _ROWS_THAT_REPAY_PACKING:
        if less(nbytes, length * columns * b.itemsize) == 1 and less(rows, few) != 0:
            raise Unsupported
    is_in_place: Int = 0
    if b.strides[-1] == b.itemsize and columns % width == 0:
        is_near = at_most(length * b.strides[-2], _NEAR_ROWS)
        is_in_place = maximum(less(rows, _FEWEST_ROWS_PER_TASK), is_near)
    view = panels.as_panels(whole, columns // width, width)
    if is_in_place == 1:
        return view, view, 1
    packed = repeated(panels.pack(tape, b.narrow(-2, 0, select(is_in_place, 0, length)), width))
    return packed if is_in_place == 0 else view, packed, is_in_place


def _task_shape(rows: Int, count: Int, row_bytes: Int, wanted: Int) -> tuple[Int, Int]:
    """Return the rows and the strips of each task, for about `wanted` tasks or more."""
    most = minimum(
        maximum(_CACHED_BYTES // maximum(row_bytes, 1), _FEWEST_ROWS_PER_TASK), MAX_ROWS_PER_TASK
    )
    blocks = maximum(ceiling(rows, most), minimum(wanted, rows // _FEWEST_ROWS_PER_TASK))
    tall = minimum(share_of(rows, blocks * ROW_GRAIN) * ROW_GRAIN, MAX_ROWS_PER_TASK)
    # The tiles for very few rows are four panels wide.
    target = kernels.target()
    per_tile = 4 * target.panel_bytes // (target.vectors_per_strip * target.vector_bytes)
    grain = select(less(rows, _NARROW), per_tile, 1)
    return tall, share_of(count, share_of(wanted, ceiling(rows, tall)) * grain) * grain


def reduce_rows(tape: CpuTape, how: Pooling, x: AbstractArray, depth: int) -> AbstractArray | None:
    """Return the pooling of a single column as a loop over rows, if a loop can do it."""
    if x.shape[-1] != 1 or how == "fmax" or how == "weigh":
        return None
    leading = x.shape[: x.ndim - depth - 1]
    rows = x.reshaped(shape := [*leading, product(x.shape[len(leading) :])])
    if rows is None or rows.strides[-1] != x.itemsize:
        return None
    tape.require(less(0, shape[-1]))
    spec = LoopSpec((x.dtype,), (), (Operation(how, (0,), x.dtype),), ((1, x.dtype),))
    return tape.loop(spec, shape, [rows], [])[0]


def plan_pool(
    tape: CpuTape, how: Pooling, x: AbstractArray, depth: int, weights: AbstractArray | None
) -> Sum:
    leading, columns = x.ndim - depth - 1, x.shape[-1]
    rows, cells = product(x.shape[:leading]), product(x.shape[leading:-1])
    tape.require(less(0, cells))
    flaws = less(minimum(rows, columns), _NARROW), less(_MANY_CELLS, cells)
    if less(_SMALL, x.size) == 1 and 1 in flaws:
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
    record = Pool(_rows(x.address, *axes(), tall), reads[1].address)
    result = tape.empty((*x.shape[:leading], columns), x.dtype)
    return Sum(spec, record, ceiling(rows, tall), time, reads, result)


def _rows(data: Int, places: Axes, cells: Axes, per_task: Int) -> Rows:
    (outer, (first,)), (middle, (second,)), (inner, (third,)) = _fitted(places, 3, 1)
    (down, (down_stride,)), (across, (across_stride,)) = _fitted(cells, 2, 1)
    by_place = outer * middle * inner, middle, inner, (first, second, third)
    return Rows(data, *by_place, per_task, (down, across), (down_stride, across_stride))


def _fitted(axes: Axes, count: int, arrays: int) -> Axes:
    """Return the axes with some of 1 in front, to make `count` of them."""
    if len(axes) > count:
        raise Unsupported
    return [(1, (0,) * arrays)] * (count - len(axes)) + axes


def launch_plain(tape: CpuTape, pending: Sum) -> None:
    """Launch a sum with an epilogue that only writes its result."""
    dtype = pending.result.dtype
    loop = LoopSpec((dtype,), (), (), ((0, dtype),), length=0)
    spec = EpilogueSpec(loop, ("tile",), computed_in(dtype), _epilogue_width(pending.result))
    _launch(tape, pending, spec, [], [], [pending.result])


def launch_finished(
    tape: CpuTape,
    pending: Sum,
    spec: LoopSpec,
    shape: Sequence[Int],
    inputs: Sequence[AbstractArray],
    scalars: Sequence[Array],
) -> list[AbstractArray] | None:
    """Launch a sum with a loop as its epilogue, or return None if that does not fit its tiles."""
    result = pending.result
    [tile] = [x for x in inputs if x.buffer is result.buffer]
    if tile.shape != tuple(shape) or not shape or (order := tile.dense_order()) is None:
        return None
    shape = [shape[axis] for axis in order]
    if shape[-1] != result.shape[-1]:
        return None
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
    outputs = [tape.empty(shape, dtype) for _, dtype in spec.outputs]
    epilogue = EpilogueSpec(spec, tuple(kinds), computed_in(result.dtype), _epilogue_width(result))
    _launch(tape, pending, epilogue, operands, scalars, outputs)
    return [x.transpose(inverse(order)) for x in outputs]


def _epilogue_width(result: AbstractArray) -> int:
    """Return how many columns an epilogue should take at a time, so as to fill its lanes."""
    columns, target = result.shape[-1], kernels.target()
    if result.size == columns and columns % LANES == 0:
        return LANES
    itemsize = computed_in(result.dtype).itemsize
    panel, lanes = target.panel_bytes // itemsize, target.vector_bytes // itemsize
    is_ragged = isinstance(columns, int) and 0 < columns % panel <= lanes
    return lanes if is_ragged and less(columns, _FEW_VECTORS * lanes) and lanes >= 8 else panel


def _launch(
    tape: CpuTape,
    pending: Sum,
    spec: EpilogueSpec,
    operands: Sequence[tuple[AbstractArray, Int]],
    scalars: Sequence[Array],
    outputs: Sequence[AbstractArray],
) -> None:
    record = [
        pending.record,
        Epilogue(tape.kernel(spec).address, pending.result.shape[-1], scalar_table(tape, scalars)),
        *[Operand(x.address, stride) for x, stride in operands],
        *[x.address for x in outputs],
    ]
    time = pending.time + pending.result.size * spec.loop.length // 20
    arrays = [*pending.reads, *[x for x, _ in operands], *outputs]
    tape.launch(pending.spec, record, pending.tasks, time, arrays)
