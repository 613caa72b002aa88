"""The kernel that copies between strided arrays."""

from __future__ import annotations

import contextlib
from typing import Any

from llvmlite import ir

from flowexec.compiler.native.llvm.builder import POINTER, Builder, Word
from flowexec.compiler.native.llvm.reader import begin_kernel
from flowexec.compiler.native.records import Copy

_FILLED_AT_ONCE = 8


def define_copy(module: Any, name: str) -> None:
    b, reader, task, _ = begin_kernel(module, name)
    copy = reader.read(Copy)
    *axes, (length, read, write) = zip(
        copy.sizes, copy.source_strides, copy.target_strides, strict=True
    )
    source, target, start = copy.source, copy.target, task * copy.per_task
    bounds = [
        (start, b.least(start + copy.per_task, copy.sizes[0])),
        *((0, x[0]) for x in axes[1:]),
    ]
    with contextlib.ExitStack() as loops:
        for (first, stop), (_, source_stride, target_stride) in zip(bounds, axes, strict=True):
            index = loops.enter_context(b.counting(first, stop)).value
            source, target = source + index * source_stride, target + index * target_stride
        is_dense = b.and_(read.equals(copy.itemsize), write.equals(copy.itemsize))
        with b.if_else(is_dense) as (dense, strided):
            with dense:
                b.invoke("memcpy", POINTER, target, source, length * copy.itemsize)
            with strided:
                for size in (1, 4, 8):
                    with b.if_then(copy.itemsize.equals(size)):
                        _copy_items(b, source, read, target, write, length, size)
    b.ret_void()


def _copy_items(
    b: Builder, source: Word, read: Word, target: Word, write: Word, length: Word, size: int
) -> None:
    item, is_filling = ir.IntType(8 * size), b.and_(read.equals(0), write.equals(size))
    by_vectors = b.choose(is_filling, length - (_FILLED_AT_ONCE - 1), 0)
    with b.counting(0, by_vectors, _FILLED_AT_ONCE) as filled:
        vector = b.splat(b.load(source, typ=item, align=1), _FILLED_AT_ONCE)
        b.store(vector, target + filled.value * size, align=1)
    with b.counting(filled.value, length) as index:
        value = b.load(source + index.value * read, typ=item, align=1)
        b.store(value, target + index.value * write, align=1)
