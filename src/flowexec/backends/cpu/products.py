"""Build the launch of a matrix product or a convolution.

The right side is read as `panels`. The result's columns are cut into *strips*, each as wide as the
vector registers allow, and a task computes some rows of some strips.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flowexec.backends.cpu import kernels, panels
from flowexec.backends.cpu.records import MAX_ROWS_PER_TASK, Pair, Product, Strips
from flowexec.backends.cpu.specs import ProductSpec, StripSpec
from flowexec.backends.cpu.sums import (
    FEW_VECTORS,
    NARROW,
    SMALL,
    PendingSum,
    padded_axes,
    rows_per_task,
    rows_record,
)
from flowexec.backends.cpu.threads import share_of, tasks_for
from flowexec.backends.statements import as_constant
from flowexec.backends.support import computed_in
from flowexec.core.ops.lowering import AbstractArray, Int, Unsupported
from flowexec.core.ops.lowering.arrays import merged_axes
from flowexec.core.ops.lowering.integers import at_most, ceiling, less, maximum, product, select

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

_INT32 = np.dtype(np.int32)
# Terms are added in order. A longer product is left to BLAS, which adds in blocks.
_DEEPEST_PRODUCT = 2**14
# What a task reads again and again should stay in a core's second-level cache.
_CACHED_BYTES = 2**18
_FEWEST_ROWS_PER_TASK = 48
# Each pair is a size in bytes and a number of rows. A right side that is larger and not constant is
# packed only for at least that many rows. Otherwise BLAS is quicker, as it packs piece by piece.
_ROWS_THAT_REPAY_PACKING = (_CACHED_BYTES, 48), (2**20, 512)
# A right side whose rows span no more bytes than this is read where it is.
_NEAR_ROWS = 2**15


def plan_product(
    tape: CpuTape,
    a: AbstractArray,
    b: AbstractArray,
    depth: int,
    ready: AbstractArray | None = None,
) -> PendingSum:
    """Plan the product that `Tape.multiply` describes, or refuse it if BLAS is the better choice.

    If `ready` is given, it holds the panels of `b`, and only the shape of `b` is used.
    """
    *batch, length, columns = b.shape
    tape.require(at_most(length, _DEEPEST_PRODUCT))
    if depth == 1 and less(columns, NARROW) == 1 and less(SMALL, a.size) == 1:
        raise Unsupported  # BLAS is far quicker at a large matrix times a vector.
    places = a.shape[len(batch) : -depth]
    rows, batches = product(places), product(batch)
    is_strided = depth == 1 and length != 1 and a.strides[-1] != a.itemsize
    if is_strided or len(merged_axes(places, a.strides[len(batch) :])) > 3:
        a = tape.dense(a)
    if len(merged_axes(batch, a.strides, b.strides)) > 2:
        a, b = tape.dense(a), tape.dense(b)
    in_place, packed, is_in_place = (ready, ready, 0) if ready else _panels(tape, b, rows)
    batch_axes = padded_axes(merged_axes(batch, a.strides, in_place.strides, packed.strides), 2, 3)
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
        a=rows_record(a.address, merged_axes(places, a.strides[len(batch) :]), cells, tall),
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
    result = tape.empty((*batch, *places, columns), _INT32 if a.dtype.kind in "iu" else b.dtype)
    return PendingSum(spec, record, tasks, time, [a, in_place, packed], result)


def _strips(tape: CpuTape, spec: ProductSpec, columns: Int, is_packed: bool) -> Strips:
    """Cut the columns into strips. If they are few, the last strip is no wider than needed."""
    target = kernels.target()
    usual, per_panel = target.vectors_per_strip, target.panel_bytes // target.vector_bytes
    vectors = ceiling(columns * spec.accumulator.itemsize, target.vector_bytes)
    if not isinstance(vectors, int) or vectors > FEW_VECTORS:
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
    """Return `b` as panels in two ways, and a flag that says whether the call uses the first.

    The first is a view of `b`, and the second is a packed copy. If the choice is known when
    compiling, both are the chosen array.
    """
    *batch, length, columns = b.shape
    width = kernels.target().panel_bytes // computed_in(b.dtype).itemsize
    if panels.panel_dtype(b.dtype) != b.dtype and as_constant(b) is None:
        b = tape.widened(b)
    whole = b
    # A matrix that is broadcast is packed only once.
    for axis, stride in enumerate(b.strides[:-2]):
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
    fitting = _CACHED_BYTES // maximum(row_bytes, 1)
    tall = rows_per_task(rows, wanted, fitting, _FEWEST_ROWS_PER_TASK, MAX_ROWS_PER_TASK)
    # The tiles for very few rows are four panels wide.
    target = kernels.target()
    per_tile = 4 * target.panel_bytes // (target.vectors_per_strip * target.vector_bytes)
    grain = select(less(rows, NARROW), per_tile, 1)
    return tall, share_of(count, share_of(wanted, ceiling(rows, tall)) * grain) * grain
