"""The kernel of matrix products and convolutions.

A tile of the result stays in registers while the whole sum is added up, term by term. Every tile
adds in that one order, so a row's result does not depend on how many rows there are.
"""

from __future__ import annotations

import itertools
from typing import Any

from flowexec.backends.cpu.llvm.builder import Builder, Word, filled
from flowexec.backends.cpu.llvm.integer_panels import IntegerPanels
from flowexec.backends.cpu.llvm.panels import Panels, TaskRows
from flowexec.backends.cpu.llvm.reader import begin_kernel
from flowexec.backends.cpu.llvm.target import Target
from flowexec.backends.cpu.records import Product
from flowexec.backends.cpu.specs import ProductSpec

_TALL, _SHORT = 6, 4
# For tasks with up to so many rows: the panels in a tile, which needs enough independent sums.
_WIDE_TILES = {1: 4, 3: 2}
# The panels in a tile that is a whole task of one row, as in a small recurrent cell.
_NARROW_TILES = 1, 2


def define_product(module: Any, spec: ProductSpec, target: Target) -> None:
    b, reader, number, _ = begin_kernel(module)
    product = reader.read(Product)
    panels = IntegerPanels if spec.accumulator.kind == "i" else Panels
    task = _Task(b, product, number, panels(b, spec.dtype, target, reader.position))
    for width in _NARROW_TILES:
        with b.if_then(b.and_(task.rows.count <= 1, task.stop_panel - task.first_panel <= width)):
            task.tile(b.word(0), 1, task.first_panel, width)
            b.ret_void()
    for height, width in _WIDE_TILES.items():
        with b.if_then(task.rows.count <= height):
            with b.counting(task.first_panel, task.stop_panel, width) as panel:
                task.tile(b.word(0), height, panel.value, width)
            b.ret_void()
    rest = task.first_panel
    for width in range(target.panels_per_tile, 0, -1):
        rest = task.walk_down(rest, width)
    b.ret_void()


class _Task:
    def __init__(self, b: Builder, product: Any, number: Word, panels: Panels) -> None:
        self._b, self._product, self._panels = b, product, panels
        line, strip = b.divided(number, product.blocks[1])
        batch, block = b.divided(line, product.blocks[0])
        outer, inner = b.divided(batch, product.inner_batches)
        a = product.a.data + outer * product.a_batch_strides[0] + inner * product.a_batch_strides[1]
        self._right = (
            product.b + outer * product.b_batch_strides[0] + inner * product.b_batch_strides[1]
        )
        self.rows = TaskRows(b, product.a, a, block)
        self._first_result = batch * product.a.total + self.rows.first
        self.first_panel = strip * product.panels_per_task
        count = _ceiling(panels.columns, panels.width)
        self.stop_panel = b.least(self.first_panel + product.panels_per_task, count)

    def walk_down(self, first: Word, width: int) -> Word:
        """Do `width` panels at a time from `first` on, and return the first that is left over.

        Meanwhile the next panels are fetched, spread over all the tiles of these.
        """
        b, product = self._b, self._product
        pace = _ceiling(product.depth_stride, _ceiling(self.rows.count, _TALL))
        per_tile = pace * product.run_length * product.a.cell_count
        with b.counting(first, self.stop_panel - (width - 1), width) as panel:
            following = self._right + (panel.value + width) * product.panel_stride
            with b.counting(0, self.rows.count, carried=[following]) as row:
                left, (ahead,) = self.rows.count - row.value, row.carried
                is_tall = b.or_(left > 2 * _SHORT, b.and_(left > _SHORT, left <= _TALL))
                with b.if_else(is_tall, likely=True) as branches:
                    for branch, height in zip(branches, (_TALL, _SHORT), strict=True):
                        with branch:
                            self.tile(row.value, height, panel.value, width, (ahead, pace))
                row.next = row.value + b.choose(is_tall, _TALL, _SHORT)
                row.carried = [ahead + per_tile]
        return panel.value

    def tile(
        self,
        row: Word,
        height: int,
        panel: Word,
        width: int,
        fetch: tuple[Word, Word] | None = None,
    ) -> None:
        """`fetch` is where to start prefetching, and by how much to move on with each term."""
        b, product, panels = self._b, self._product, self._panels
        rows = self.rows.tile(row, height)
        columns = [b.least(panel + i, self.stop_panel - 1) for i in range(width)]
        left = list(map(self.rows.start, rows))
        right = [self._right + column * product.panel_stride for column in columns]
        places = list(itertools.product(right, panels.offsets))
        zeros = [filled(panels.vector, 0)] * (height * len(places))
        ahead, pace = fetch or (self._right, 0)
        with self.rows.cells([b.word(0), ahead, *zeros]) as (run, start):
            stop = start + product.run_length * panels.itemsize
            with b.counting(start, stop, panels.itemsize, run.carried) as term:
                down, ahead, *sums = term.carried
                for index in range(width) if fetch else ():
                    b.prefetch(ahead + product.panel_stride * index if index else ahead)
                factors = [x + term.value for x in left], [x + down + i for x, i in places]
                term.carried = [
                    down + product.depth_stride,
                    ahead + pace,
                    *self._add(*factors, sums),
                ]
            run.carried = list(term.carried)
        sums, count = run.carried[2:], len(panels.offsets)
        tiles = [
            (
                column * panels.width,
                [x for i in range(height) for x in sums[(i * width + j) * count :][:count]],
            )
            for j, column in enumerate(columns)
        ]
        panels.finish(tiles, self._first_result + row, b.least(self.rows.count - row, height))

    def _add(self, left: list[Word], right: list[Word], sums: list[Any]) -> list[Any]:
        """One term of each sum. The shorter side waits in registers while the longer goes by."""
        panels, sums = self._panels, list(sums)
        pairs = list(itertools.product(range(len(left)), range(len(right))))
        xs: dict[int, Any] = {}
        ys: dict[int, Any] = {}
        for i, j in pairs if len(left) > len(right) else sorted(pairs, key=lambda pair: pair[1]):
            x = xs[i] = xs.get(i) or panels.repeated(left[i])
            y = ys[j] = ys.get(j) or panels.load(right[j])
            sums[i * len(right) + j] = panels.multiply_add(x, y, sums[i * len(right) + j])
        return sums


def _ceiling(count: Word, step: Word | int) -> Word:
    return (count + step - 1) // step
