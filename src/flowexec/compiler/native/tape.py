"""The `Tape` that lowering rules write on: the steps of products and poolings."""

from __future__ import annotations

import math

import numpy as np

from flowexec.compiler.native import panels
from flowexec.compiler.native.backend import panel_bytes
from flowexec.compiler.native.ghosts import merged_axes
from flowexec.compiler.native.recording import Recording, ceiling, fitted, tasks_for
from flowexec.compiler.native.records import MAX_ROWS_PER_TASK, Pool, Product, Result, Rows
from flowexec.compiler.spec import Arithmetic
from flowexec.core.dtypes import Array, DType
from flowexec.core.lowering import Finish, Pooling, Unsuited
from flowexec.core.memo import Memo

# Terms are added in order, so longer sums are left to BLAS and NumPy, which add in blocks.
_DEEPEST_PRODUCT, _LARGEST_POOL = 2**14, 2**10
# What a task reads again and again should stay in a core's second-level cache.
_CACHED_BYTES = 2**18
_FEWEST_ROWS_PER_TASK = 48
# For a right side of more than so many bytes that is not constant. BLAS packs it piece by piece.
_ROWS_THAT_REPAY_PACKING = (_CACHED_BYTES, 48), (2**20, 512)
# A multiple of the heights of all tiles.
_ROW_GRAIN = 12
# With fewer rows or columns than this, most of a tile is wasted.
_NARROW = 4
# More cells than this are too many streams of memory to follow.
_MANY_CELLS = 128
# Below this many operations, nothing repays leaving the native call.
_SMALL = 2**16


class NativeTape(Recording):
    """`finishes` holds the tables of a segment's finishes, which all its tapes share."""

    def __init__(self, finishes: Memo[Array]) -> None:
        super().__init__()
        self._finishes = finishes

    def multiply(self, a: Array, b: Array, finish: Finish, depth: int = 1) -> Array:
        *_, length, columns = b.shape
        if depth == 1 and length > 1 and a.strides[-1] != a.itemsize:
            a = self.dense(a)
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else ()
        places = a.shape[-2:-1] if batch else a.shape[:-depth]
        rows, batches = math.prod(places), math.prod(batch)
        is_matrix_by_vector = depth == 1 and columns < _NARROW and a.size > _SMALL
        if length > _DEEPEST_PRODUCT or is_matrix_by_vector:
            raise Unsuited
        b = self._panels(b, rows)
        if batch:
            a = np.broadcast_to(a, (*batch, *a.shape[-2:]))
            b = np.broadcast_to(b, (*batch, *b.shape[-3:]))
        elif len(list(merged_axes(places, a.strides[:-depth]))) > 3:
            a = self.dense(a)
        batch_axes = merged_axes(batch, a.strides[: len(batch)], b.strides[: len(batch)])
        (_, inner_batches), batch_strides = zip(*fitted(list(batch_axes), 2, 2), strict=True)
        a_strides, b_strides = zip(*batch_strides, strict=True)
        result = self.empty((*batch, *places, columns), a.dtype)

        count, _, width = b.shape[-3:]
        time = batches * count * (rows + 2) * (length + 8) * width * a.itemsize / 160
        tall, wide = _task_shape(
            rows, count, length * a.itemsize, ceiling(tasks_for(time), batches)
        )
        *outer, (run, (stride,)) = [(1, (0,)), *merged_axes(a.shape[-depth:], a.strides[-depth:])]
        if stride != a.itemsize:
            outer, run = [*outer, (run, (stride,))], 1
        offsets = _offsets([size for size, _ in outer], [step for _, (step,) in outer])
        record = Product(
            self._rows(a[(0,) * len(batch)], len(places), tall, offsets),
            run,
            self.address(b),
            b.strides[-3],
            b.strides[-2],
            wide,
            inner_batches,
            a_strides,
            b_strides,
            self._result(result, finish),
        )
        tasks = batches * ceiling(rows, tall) * ceiling(count, wide)
        self.add(Arithmetic("multiply", a.dtype), record, tasks, time)
        return result

    def pool(
        self, how: Pooling, x: Array, depth: int, finish: Finish, weights: Array | None = None
    ) -> Array:
        leading = x.ndim - depth - 1
        rows, cells = math.prod(x.shape[:leading]), math.prod(x.shape[leading:-1])
        columns = x.shape[-1]
        is_slow = x.size > _SMALL and (min(rows, columns) < _NARROW or cells > _MANY_CELLS)
        if cells > _LARGEST_POOL or is_slow or (columns > 1 and x.strides[-1] != x.itemsize):
            raise Unsuited
        result = self.empty((*x.shape[:leading], columns), x.dtype)
        time = rows * (cells + 2) * ceiling(columns * x.itemsize, panel_bytes()) * 0.6
        tall = min(ceiling(rows, tasks_for(time) * _ROW_GRAIN) * _ROW_GRAIN, MAX_ROWS_PER_TASK)
        offsets = _offsets(x.shape[leading:-1], x.strides[leading:-1])
        record = Pool(
            self._rows(x, leading, tall, offsets),
            self.address(result if weights is None else self.dense(weights)),
            self._result(result, finish),
        )
        self.add(Arithmetic(how, x.dtype), record, ceiling(rows, tall), time)
        return result

    def _panels(self, b: Array, rows: int) -> Array:
        width = panel_bytes() // b.itemsize
        if self.ghosts.buffer(b) is None:
            return self.constant(panels.packed_constant(b, width))
        matrix_bytes = math.prod(b.shape[-2:]) * b.itemsize
        if any(matrix_bytes > size and rows < few for size, few in _ROWS_THAT_REPAY_PACKING):
            raise Unsuited
        is_usable = b.strides[-1] == b.itemsize and not b.shape[-1] % width
        if is_usable and (rows < _FEWEST_ROWS_PER_TASK or b.shape[-2] * b.strides[-2] <= 2**15):
            return panels.as_panels(b, width)
        packed = self.empty(panels.panels_shape(b, width), b.dtype)
        panels.pack(packed, b, self.copy)
        return packed

    def _rows(self, x: Array, axes: int, per_task: int, offsets: Array) -> Rows:
        """The first `axes` axes of `x` count the rows."""
        merged = fitted(list(merged_axes(x.shape[:axes], x.strides[:axes])), 3, 1)
        (outer, (first,)), (middle, (second,)), (inner, (third,)) = merged
        total, strides, table = outer * middle * inner, (first, second, third), self.table(offsets)
        return Rows(self.address(x), total, middle, inner, strides, per_task, table, len(offsets))

    def _result(self, result: Array, finish: Finish) -> Result:
        key = id(finish), (columns := result.shape[-1]), result.dtype
        if (table := self._finishes.get(key)) is None:
            table = self._finishes.keep(key, _finish_table(finish, columns, result.dtype))
        bounds = self.table(table)
        operands = bounds.moved(table.strides[0])
        return Result(self.address(result), columns, operands, len(finish.operations), bounds)


def _finish_table(finish: Finish, columns: int, dtype: DType) -> Array:
    """Return rows as wide as a panel: one for the bounds, and then the `operands` of a `Result`.

    The kernels compute `x * scale + shift` for each operation. A scale of 1 or a shift of -0.0
    changes no number, so that gives the bits of the one operation, whether it is fused or not.
    """
    width = panel_bytes() // dtype.itemsize
    count, panel_count = len(finish.operations), ceiling(columns, width)
    pairs = np.empty((count, 2, panel_count * width), dtype)
    pairs[:, 0], pairs[:, 1] = 1, -0.0
    for (scale, shift), (operator, operand) in zip(pairs, finish.operations, strict=True):
        (scale if operator == "*" else shift)[:columns] = operand
    table = np.zeros((1 + panel_count * count * 2, width), dtype)
    table[0, :2] = finish.low, finish.high
    table[1:] = pairs.reshape(count * 2, panel_count, width).swapaxes(0, 1).reshape(-1, width)
    return table


def _task_shape(rows: int, count: int, row_bytes: int, wanted: int) -> tuple[int, int]:
    """The rows and the panels of each task, to cut a product into about `wanted` tasks or more."""
    most = min(max(_CACHED_BYTES // row_bytes, _FEWEST_ROWS_PER_TASK), MAX_ROWS_PER_TASK)
    blocks = max(ceiling(rows, most), min(wanted, rows // _FEWEST_ROWS_PER_TASK))
    tall = min(ceiling(rows, blocks * _ROW_GRAIN) * _ROW_GRAIN, MAX_ROWS_PER_TASK)
    grain = 4 if rows < _NARROW else 1  # The tiles for so few rows are several panels wide.
    return tall, ceiling(count, ceiling(wanted, ceiling(rows, tall)) * grain) * grain


def _offsets(sizes: tuple[int, ...] | list[int], strides: tuple[int, ...] | list[int]) -> Array:
    offsets = [0]
    for size, stride in zip(sizes, strides, strict=True):
        offsets = [offset + index * stride for offset in offsets for index in range(size)]
    return np.array(offsets, np.int64)
