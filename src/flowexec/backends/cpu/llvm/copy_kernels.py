"""Generate the kernels that move data: a strided copy, a gather and a range."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import BYTE, INT32, INT64, POINTER, Builder, Word
from flowexec.backends.cpu.llvm.reader import RecordReader, begin_kernel
from flowexec.backends.cpu.records import Copy, CopyAxis, Count, Gather

_FILLED_AT_ONCE = 8
_ITEM_BYTES = 1, 2, 4, 8
_SQUARE = 4  # the side of a block of four-byte elements that is transposed in registers
_SHORT_RUNS = 32, 256  # in bytes


def define_copy(module: Any) -> None:
    b, reader, task, _ = begin_kernel(module)
    copy = reader.read(Copy)
    first, (down, across) = task * copy.per_task, copy.blocks
    with b.for_range(first, b.minimum(first + copy.per_task, copy.block_count)) as block:
        band, column = b.divmod_of(block.value, across)
        rest, row = b.divmod_of(band, down)
        row, column = row * copy.block[0], column * copy.block[1]
        ends = [copy.source + column * copy.run.source_stride]
        ends += [copy.target + column * copy.run.target_stride]
        with b.for_range(0, copy.axis_count, carried=[rest, *ends]) as outer:
            place = reader.position + outer.value * (8 * len(CopyAxis._fields))
            axis, (rest, source, target) = RecordReader(b, place).read(CopyAxis), outer.carried
            rest, index = b.divmod_of(rest, axis.size)
            steps = index * axis.source_stride, index * axis.target_stride
            outer.carried = [rest, source + steps[0], target + steps[1]]
        length = b.minimum(copy.run.size - column, copy.block[1])
        source = outer.carried[1] + row * copy.rows.source_stride
        target = outer.carried[2] + row * copy.rows.target_stride
        _copy_block(b, copy, source, target, b.minimum(copy.rows.size - row, copy.block[0]), length)
    b.ret_void()


def _copy_block(
    b: Builder, copy: Any, source: Word, target: Word, height: Word, length: Word
) -> None:
    """Copy one block. A transpose of four-byte elements goes by squares as far as it can."""
    rows, run = copy.rows, copy.run
    is_transposing = b.and_(rows.source_stride.equals(4), run.target_stride.equals(4))
    is_square = b.and_(b.and_(is_transposing, copy.itemsize.equals(4)), run.source_stride > 4)
    tall, wide = (b.choose(is_square, x // _SQUARE * _SQUARE, 0) for x in (height, length))
    with b.for_range(0, tall, _SQUARE) as row, b.for_range(0, wide, _SQUARE) as column:
        corner = source + row.value * 4 + column.value * run.source_stride
        place = target + row.value * rows.target_stride + column.value * 4
        _transpose_square(b, corner, run.source_stride, place, rows.target_stride)
    with b.for_range(b.choose(wide < length, 0, tall), height) as line:
        done = b.choose(line.value < tall, wide, 0)
        start = source + line.value * rows.source_stride + done * run.source_stride
        place = target + line.value * rows.target_stride + done * run.target_stride
        _copy_run(b, copy, start, place, length - done)


def _transpose_square(b: Builder, source: Word, read: Word, target: Word, write: Word) -> None:
    vector = ir.VectorType(INT32, _SQUARE)
    lines = [b.load(source + read * i, typ=vector, align=1) for i in range(_SQUARE)]
    halves = vector([0, 4, 1, 5]), vector([2, 6, 3, 7])
    # Interleaving the first half of the lines with the second, twice, transposes them.
    for _ in range(2):
        lines = [b.shuffle_vector(lines[i], lines[i + 2], x) for i in range(2) for x in halves]
    for index, line in enumerate(lines):
        b.store(line, target + write * index, align=1)


def _copy_run(b: Builder, copy: Any, source: Word, target: Word, length: Word) -> None:
    _, read, write = copy.run
    with b.if_else(b.and_(read.equals(copy.itemsize), write.equals(copy.itemsize))) as branches:
        with branches[0]:
            _copy_bytes(b, source, target, length * copy.itemsize)
        with branches[1]:
            for size in _ITEM_BYTES:
                with b.if_then(copy.itemsize.equals(size)):
                    _copy_items(b, source, read, target, write, length, size)


def _copy_bytes(b: Builder, source: Word, target: Word, nbytes: Word) -> None:
    """Copy bytes, inline for a short run, which would spend most of its time calling `memcpy`."""
    vector = ir.VectorType(BYTE, _SHORT_RUNS[0])
    is_short = b.and_(nbytes >= _SHORT_RUNS[0], nbytes <= _SHORT_RUNS[1])
    with b.if_else(is_short) as (short, other):
        with short, b.for_range(0, nbytes, vector.count) as offset:
            at = b.minimum(offset.value, nbytes - vector.count)
            b.store(b.load(source + at, typ=vector, align=1), target + at, align=1)
        with other:
            b.invoke("memcpy", POINTER, target, source, nbytes)


def _copy_items(
    b: Builder, source: Word, read: Word, target: Word, write: Word, length: Word, size: int
) -> None:
    """Copy strided elements one by one, or by vectors if one value fills a dense run."""
    item, is_filling = ir.IntType(8 * size), b.and_(read.equals(0), write.equals(size))
    by_vectors = b.choose(is_filling, length - (_FILLED_AT_ONCE - 1), 0)
    with b.for_range(0, by_vectors, _FILLED_AT_ONCE) as filled:
        vector = b.splat(b.load(source, typ=item, align=1), _FILLED_AT_ONCE)
        b.store(vector, target + filled.value * size, align=1)
    with b.for_range(filled.value, length) as index:
        value = b.load(source + index.value * read, typ=item, align=1)
        b.store(value, target + index.value * write, align=1)


def define_gather(module: Any) -> None:
    b, reader, task, _ = begin_kernel(module)
    gather, index = reader.read(Gather), b.stack_alloc(INT64)
    first = task * gather.per_task
    stop, place = b.minimum(first + gather.per_task, gather.rows), first % gather.picks
    with b.for_range(first, stop, carried=[first // gather.picks, place]) as row:
        batch, place = row.carried
        at = batch * gather.batch_step + place
        for size in _ITEM_BYTES[1:]:
            with b.if_then(gather.index_bytes.equals(size)):
                b.store(b.sext(b.read(gather.indices, at, ir.IntType(8 * size)), INT64), index)
        position = b.load(index, typ=INT64)
        # Read as unsigned, a negative index is a huge one.
        with b.if_then(b.icmp_unsigned(">=", position, gather.size), likely=False):
            b.store(BYTE(1), gather.is_bad)
            b.ret_void()
        source = gather.source + (batch * gather.size + position) * gather.row_bytes
        _copy_row(b, source, gather.target + row.value * gather.row_bytes, gather.row_bytes)
        is_last = (place + 1).equals(gather.picks)
        row.carried = [
            b.choose(is_last, batch + 1, batch),
            b.choose(is_last, 0, place + 1),
        ]
    b.ret_void()


def _copy_row(b: Builder, source: Word, target: Word, nbytes: Word) -> None:
    """Copy a gathered row, with a single load and store if it has 4 or 8 bytes."""
    with b.if_then(b.and_(nbytes.differs(4), nbytes.differs(8))):
        _copy_bytes(b, source, target, nbytes)
    for size in 4, 8:
        with b.if_then(nbytes.equals(size)):
            b.store(b.load(source, typ=ir.IntType(8 * size), align=1), target, align=1)


def define_count(module: Any) -> None:
    b, reader, _, _ = begin_kernel(module)
    count = reader.read(Count)
    for size in _ITEM_BYTES:
        with b.if_then(count.itemsize.equals(size)), b.for_range(0, count.length) as index:
            value = b.trunc(count.start + index.value * count.step, ir.IntType(8 * size))
            b.store(value, count.target + index.value * size)
    b.ret_void()
