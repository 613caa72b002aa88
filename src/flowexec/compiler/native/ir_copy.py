"""The kernel that copies between strided arrays."""

from __future__ import annotations

import contextlib
from typing import Any

from llvmlite import ir

from flowexec.compiler.native.ir_builder import POINTER
from flowexec.compiler.native.ir_records import begin_kernel
from flowexec.compiler.native.records import Copy


def define_copy(module: Any, name: str) -> None:
    b, reader, task, _ = begin_kernel(module, name)
    copy = reader.read(Copy)
    *axes, (length, *strides) = zip(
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
        with b.if_else(b.and_(*[x.equals(copy.itemsize) for x in strides])) as (dense, strided):
            with dense:
                b.invoke("memcpy", POINTER, target, source, length * copy.itemsize)
            with strided:
                for size in (1, 4, 8):
                    with b.if_then(copy.itemsize.equals(size)), b.counting(0, length) as i:
                        item = b.load(
                            source + i.value * strides[0], typ=ir.IntType(8 * size), align=1
                        )
                        b.store(item, target + i.value * strides[1], align=1)
    b.ret_void()
