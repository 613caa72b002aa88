"""Generate the kernels of matrix products and convolutions.

A tile of the result stays in registers while the whole sum is added up, term by term. Every tile
adds in that one order, so a row's result does not depend on how many rows there are.

A task goes down one *strip* of columns after another. Each width of strip has a kernel of its own,
so that a model generates only the widths that it needs. A task of very few rows uses wider tiles
instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

from flowexec.backends.cpu.llvm.builder import INT64, POINTER, Builder, Word, filled
from flowexec.backends.cpu.llvm.panels import (
    EpilogueCall,
    PairPanels,
    Panels,
    QuadPanels,
    TaskRows,
    each_cell,
)
from flowexec.backends.cpu.llvm.reader import RecordReader, begin_kernel
from flowexec.backends.cpu.llvm.target import Target
from flowexec.backends.cpu.records import TALLEST_TILE, Product
from flowexec.backends.cpu.specs import ProductSpec, StripSpec

# Each vector of columns has its panel's offset from the first panel, and its offset in that panel.
Columns: TypeAlias = Sequence[tuple[Word | int, int]]
_SHORT_TILE = 4
# This maps a task's greatest row count to the panels in a tile, which needs enough independent
# sums.
_WIDE_TILES = {1: 4, 3: 2}
# A task of one row and this many panels, as in a small recurrent cell, is a single tile.
_NARROW_TILES = 1, 2
# This many rows of a strip go to the epilogue at once. The last block takes up to a quarter more.
_BLOCK_ROWS = 48
# A strip's inner loop adds this many terms per iteration. Where two threads share a core, the
# loop's own instructions would otherwise cost a sixth of the time.
_UNROLLED = 4


def define_product(module: Any, spec: ProductSpec, target: Target) -> None:
    b, reader, number, _ = begin_kernel(module)
    task = _Task(b, reader, number, _panels(b, spec, target))
    for width in _NARROW_TILES:
        with b.if_then(b.and_(task.rows.count <= 1, task.stop_panel - task.first_panel <= width)):
            task.wide_tile(1, task.first_panel, width)
            b.ret_void()
    for height, width in _WIDE_TILES.items():
        with b.if_then(task.rows.count <= height):
            with b.for_range(task.first_panel, task.stop_panel, width) as panel:
                task.wide_tile(height, panel.value, width)
            b.ret_void()
    task.rows.pad()
    with b.for_range(task.first_strip, task.stop_strip) as strip:
        task.walk_down(strip.value)
    b.ret_void()


def _panels(b: Builder, spec: ProductSpec, target: Target) -> Panels:
    panels = {"i": PairPanels, "u": QuadPanels}.get(spec.accumulator.kind, Panels)
    return panels(b, spec.dtype, target)


class _Task:
    """The writer of the code for one task: some rows of some strips, in one matrix of the batch."""

    def __init__(self, b: Builder, reader: RecordReader, number: Word, panels: Panels) -> None:
        self._b, self._record, self._panels = b, reader.position, panels
        self._product = product = reader.read(Product)
        widest = max(b.target.vectors_per_strip, 3) * b.target.vector_bytes
        tallest = _BLOCK_ROWS + _BLOCK_ROWS // 4 + TALLEST_TILE
        self._finish = EpilogueCall(b, reader.position, tallest * widest)
        line, band = b.divmod_of(number, product.blocks[1])
        batch, block = b.divmod_of(line, product.blocks[0])
        outer, inner = b.divmod_of(batch, product.inner_batches)
        a = product.a.data + outer * product.a_batch_strides[0] + inner * product.a_batch_strides[1]
        self._right = (
            product.b + outer * product.b_batch_strides[0] + inner * product.b_batch_strides[1]
        )
        self.rows = TaskRows(b, product.a, a, block)
        self._first_result = batch * product.a.total + self.rows.first
        strips = product.strips
        self.first_strip = band * strips.per_task
        self.stop_strip = b.minimum(self.first_strip + strips.per_task, strips.total)
        self._per_strip = b.target.vectors_per_strip // len(panels.offsets)
        self.first_panel = self.first_strip * self._per_strip
        self.stop_panel = b.choose(
            self.stop_strip < strips.total,
            self.stop_strip * self._per_strip,
            _ceiling(self._finish.columns, panels.width),
        )

    def walk_down(self, strip: Word) -> None:
        """Compute one strip, and spread the prefetching of the next strip over its tiles."""
        b, product, panels = self._b, self._product, self._panels
        is_last = (strip + 1).equals(product.strips.total)
        kernel, width = (b.choose(is_last, y, x) for x, y in product.strips[2:])
        panel = strip * self._per_strip
        right, column = self._right + panel * product.panel_stride, panel * panels.width
        pace = _ceiling(product.depth_stride * _UNROLLED, _ceiling(self.rows.count, 6))
        following = right + product.panel_stride * self._per_strip
        with b.for_range(0, self.rows.count, carried=[following]) as row:
            left = self.rows.count - row.value
            count = b.choose(left > _BLOCK_ROWS + _BLOCK_ROWS // 4, _BLOCK_ROWS, left)
            starts, finish = b.at(self.rows.starts, row.value, POINTER), self._finish
            arguments = self._record, starts, count, right, finish.tile, *row.carried, pace
            row.carried = [b.word(b.call_at(kernel, POINTER, *arguments))]
            stop = column + width // panels.itemsize
            finish(width, self._first_result + row.value, count, column, stop)
            row.next = row.value + count

    def wide_tile(self, height: int, panel: Word, width: int) -> None:
        """Compute `width` panels of all the rows. A row or panel past the end repeats the last."""
        b, product, panels = self._b, self._product, self._panels
        left = [self.rows.start(i and b.minimum(i, self.rows.count - 1)) for i in range(height)]
        numbers = [b.minimum(panel + i, self.stop_panel - 1) for i in range(width)]
        others = [(x - panel) * product.panel_stride for x in numbers[1:]]
        columns = list(itertools.product([0, *others], panels.offsets))
        right = self._right + panel * product.panel_stride
        sums = _Tile(b, product, panels, product.depth_stride).sums(left, right, columns, None)
        stride, stop = width * b.target.panel_bytes, (numbers[-1] + 1) * panels.width
        panels.store(sums, self._finish.tile, stride)
        self._finish(stride, self._first_result, self.rows.count, panel * panels.width, stop)


def define_strip(module: Any, spec: StripSpec, target: Target) -> None:
    """Define `kernel(product, starts, rows, right, tile, ahead, pace)`, which fills the tile.

    It prefetches from `ahead` on, by `pace` bytes per iteration, and returns the address reached.
    """
    b = Builder(module, "kernel", POINTER, [POINTER, POINTER, INT64, *[POINTER] * 3, INT64])
    record, starts, count, first, tile, ahead, pace = map(b.word, b.function.args)
    product, panels = RecordReader(b, record).read(Product), _panels(b, spec.product, target)
    columns = list(itertools.product([0, product.panel_stride], panels.offsets))[: spec.vectors]
    tiles = _Tile(b, product, panels, panels.bytes if spec.is_packed else product.depth_stride)
    tall = min(target.accumulators // spec.vectors, TALLEST_TILE)
    stride = spec.vectors * target.vector_bytes
    per_tile = pace * (product.run_length // _UNROLLED) * product.a.cells[0] * product.a.cells[1]

    def fill(row: Word, height: int, ahead: Word) -> None:
        left = [b.word(b.read(starts, row + i, POINTER)) for i in range(height)]
        panels.store(tiles.sums(left, first, columns, (ahead, pace)), tile + row * stride, stride)

    with b.for_range(0, count, tall, carried=[ahead]) as row:
        rest, (ahead,) = count - row.value, row.carried
        if tall == _SHORT_TILE:
            fill(row.value, tall, ahead)
        else:
            is_tall = b.or_(rest > 2 * _SHORT_TILE, b.and_(rest > _SHORT_TILE, rest <= tall))
            with b.if_else(is_tall, likely=True) as branches:
                for branch, height in zip(branches, (tall, _SHORT_TILE), strict=True):
                    with branch:
                        fill(row.value, height, ahead)
            row.next = row.value + b.choose(is_tall, tall, _SHORT_TILE)
        row.carried = [ahead + per_tile]
    b.ret(row.carried[0])


class _Tile:
    """The writer of one tile's sums. The terms of the right side are `depth_stride` bytes apart."""

    def __init__(self, b: Builder, product: Any, panels: Panels, depth_stride: Word | int) -> None:
        self._b, self._product, self._panels, self._down = b, product, panels, depth_stride

    def sums(
        self, left: Sequence[Word], first: Word, columns: Columns, fetch: tuple[Word, Word] | None
    ) -> list[list[Any]]:
        """Return the vectors of each row, given where the rows and the right side start.

        `fetch` is where to start prefetching, and its pace. With it, the loop is unrolled.
        """
        b, product, step = self._b, self._product, self._panels.itemsize
        zeros = [filled(self._panels.vector, 0)] * (len(left) * len(columns))
        ahead, pace = fetch or (first, 0)
        with each_cell(b, product.a, [first, ahead, *zeros]) as (cell, start):
            stop = start + product.run_length * step
            for terms in (_UNROLLED, 1) if fetch else (1,):
                with b.for_range(start, stop - (terms - 1) * step, carried=cell.carried) as term:
                    right, ahead, *sums = term.carried
                    if terms > 1:
                        for panel, _ in columns[:: len(self._panels.offsets)]:
                            b.prefetch(ahead + panel)
                        ahead = b.opaque(ahead + pace)
                    xs = [x + term.value for x in left]
                    for i in range(terms):
                        ys = [right + panel + offset for panel, offset in columns]
                        sums = self._add([x + i * step for x in xs], ys, sums)
                        right += self._down
                    term.next = b.opaque(term.value + terms * step)
                    term.carried = [b.opaque(right), ahead, *sums]
                start, cell.carried = term.value, term.carried
        sums = cell.carried[2:]
        return [sums[i * len(columns) :][: len(columns)] for i in range(len(left))]

    def _add(self, left: list[Word], right: list[Word], sums: list[Any]) -> list[Any]:
        """Add one term to each sum. The shorter side stays in registers as the longer is loaded."""
        panels, sums = self._panels, list(sums)
        pairs = list(itertools.product(range(len(left)), range(len(right))))
        xs: dict[int, Any] = {}
        ys: dict[int, Any] = {}
        for i, j in pairs if len(left) > len(right) else sorted(pairs, key=lambda pair: pair[1]):
            x = xs[i] = xs.get(i) or panels.repeated(left[i])
            y = ys[j] = ys.get(j) or panels.load(right[j])
            place = i * len(right) + j
            sums[place] = self._b.pinned(panels.multiply_add(x, y, sums[place]))
        return sums


def _ceiling(count: Word, step: Word | int) -> Word:
    return (count + step - 1) // step
