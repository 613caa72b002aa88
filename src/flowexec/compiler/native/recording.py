"""Writing down the steps of a native call, for one set of shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowexec.compiler.native import team
from flowexec.compiler.native.arena import Buffer
from flowexec.compiler.native.ghosts import Ghosts, merged_axes
from flowexec.compiler.native.records import Address, Copy
from flowexec.compiler.spec import Kernel
from flowexec.core.dtypes import Array, DType
from flowexec.core.lowering import Unsuited

# Times here are rough nanoseconds on one core. They decide who does the work, and never its result.
_WORTH_A_HELPER = 8_000
_TASKS_PER_THREAD = 8
_SHORTEST_TASK = 3_000
# For copies, in elements; and the bytes from which a stride is a new cache line each time.
_SHORT_RUN, _TRANSPOSED_BLOCK, _SHARED_BLOCK, _FAR = 4, 32, 2**14, 256
_COPY_AXES = 5

Axes = list[tuple[int, tuple[int, ...]]]


class Recorded(NamedTuple):
    kernel: Kernel
    words: list[int | Address]
    tasks: int
    helpers: int
    time: float


class Recording:
    def __init__(self) -> None:
        self.ghosts = Ghosts()
        self.steps: list[Recorded] = []
        self.buffers: dict[Buffer, None] = {}  # those that the steps touch

    def add(self, kernel: Kernel, record: Sequence[Any], tasks: int, time: float) -> None:
        words = list(_words(record))
        for word in words:
            if isinstance(word, Address) and (buffer := word.base) is not None:
                if buffer not in self.buffers:
                    self.buffers[buffer], buffer.first = None, len(self.steps)
                buffer.last = len(self.steps)
        self.steps.append(Recorded(kernel, words, tasks, min(helpers_for(time), tasks - 1), time))

    def address(self, x: Array) -> Address:
        return self.ghosts.address(x)

    def table(self, array: Array) -> Address:
        """The address of a constant that a step needs."""
        return self.address(self.constant(array))

    def constant(self, array: Array) -> Array:
        return self.ghosts.constant(array)

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        return self.ghosts.new(shape, dtype)

    def dense(self, x: Array) -> Array:
        if x.flags.c_contiguous:
            return x
        self.copy(result := self.empty(x.shape, x.dtype), x)
        return result

    def copy(self, target: Array, source: Array) -> None:
        if not target.size:
            return
        if source.shape != target.shape:
            source = np.broadcast_to(source, target.shape)
        axes = list(merged_axes(target.shape, source.strides, target.strides)) or [(1, (0, 0))]
        self._copy(self.address(source), self.address(target), axes, target.itemsize)

    def _copy(self, source: Address, target: Address, axes: Axes, itemsize: int) -> None:
        axes = _with_a_long_run(axes)
        *outer, (length, (read, write)) = axes
        if (block := _block_length(axes)) < length:
            count, rest = divmod(length, block)
            if rest:
                ends = source.moved(count * block * read), target.moved(count * block * write)
                self._copy(*ends, [*outer, (rest, (read, write))], itemsize)
            blocks = count, (block * read, block * write)
            axes = [*outer[:-1], blocks, *outer[-1:], (block, (read, write))]
        self._add_copy(source, target, axes, itemsize)

    def _add_copy(self, source: Address, target: Address, axes: Axes, itemsize: int) -> None:
        *outer, run = axes
        # Tasks share the first axis, so the axes of 1 go after it.
        sizes, strides = zip(*fitted(outer[:1], 1, 2), *fitted(outer[1:], 3, 2), run, strict=True)
        reads, writes = zip(*strides, strict=True)
        size, is_dense = math.prod(sizes), writes[-1] == itemsize and reads[-1] in (0, itemsize)
        time = size * itemsize / 16 + 4 * size / sizes[-1] if is_dense else size
        per_task = ceiling(sizes[0], tasks_for(time))
        record = Copy(source, target, sizes, reads, writes, itemsize, per_task)
        self.add("copy", record, ceiling(sizes[0], per_task), time)


def _with_a_long_run(axes: Axes) -> Axes:
    """A loop over the last axis but one is quicker than very short ones over the last."""
    if len(axes) > 1 and axes[-1][0] < _SHORT_RUN < axes[-2][0]:
        return [*axes[:-2], axes[-1], axes[-2]]
    return axes


def _block_length(axes: Axes) -> int:
    """How much of its last axis a copy takes at a time. Blocks need an axis to spare."""
    *outer, (length, (read, _)) = axes
    if math.prod([size for size, _ in axes]) <= _SHARED_BLOCK or len(axes) >= _COPY_AXES:
        return length
    if not outer:  # so that threads can share it
        return _SHARED_BLOCK
    _, (read_across, _) = outer[-1]
    is_transposing = abs(read_across) < _FAR <= abs(read)
    return _TRANSPOSED_BLOCK if is_transposing else length  # so that what is read stays in cache


def fitted(axes: Axes, count: int, arrays: int) -> Axes:
    """With axes of 1 in front, to make `count` of them."""
    if len(axes) > count:
        raise Unsuited
    return [(1, (0,) * arrays)] * (count - len(axes)) + axes


def helpers_for(time: float) -> int:
    return min(team.THREADS - 1, math.isqrt(int(time) // _WORTH_A_HELPER))


def tasks_for(time: float) -> int:
    """Several for each thread, so that one that comes late or is held up matters little."""
    helpers = helpers_for(time)
    return min(_TASKS_PER_THREAD * (helpers + 1), int(time) // _SHORTEST_TASK) if helpers else 1


def ceiling(count: int, step: int) -> int:
    return -(-count // step)


def _words(record: Sequence[Any]) -> Iterator[int | Address]:
    for item in record:
        if type(item) is int or isinstance(item, Address):
            yield item
        else:
            yield from _words(item)
