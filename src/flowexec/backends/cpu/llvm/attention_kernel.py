"""Generate the kernel that takes a block of rows through the three stages of attention."""

from __future__ import annotations

from typing import Any

from flowexec.backends.cpu.llvm.builder import INT64, POINTER, VOID, Word
from flowexec.backends.cpu.llvm.reader import begin_kernel
from flowexec.backends.cpu.records import MAX_ATTENTION_WORDS, Attention, Loop


def define_attention(module: Any) -> None:
    b, reader, task, worker = begin_kernel(module)
    attention = reader.read(Attention)
    batch, block = b.divmod_of(task, attention.blocks)
    first = batch * attention.rows + block * attention.per_task
    stop = b.minimum(first + attention.per_task, (batch + 1) * attention.rows)
    own = b.stack_alloc(INT64, MAX_ATTENTION_WORDS)
    b.invoke("memcpy", POINTER, own, reader.position, attention.starts[2] * 8)

    def word(index: Word | int) -> Any:
        return b.at(own, index, INT64)

    # The stages index rows as in the whole array, so each buffer's address is shifted to make this
    # task's first row fall at the start of this worker's part.
    for *places, row_bytes in attention.scores, attention.weights:
        shift = (worker * attention.per_task - first) * row_bytes
        for place in places:
            b.store(shift + b.load(word(place), typ=INT64), word(place))
    for field, row in ("first", first), ("total", stop):
        b.store(row * attention.row_length, word(attention.starts[0] + Loop._fields.index(field)))
    stages = zip(
        attention.kernels, [0, *attention.starts[:2]], [task, b.word(0), task], strict=True
    )
    for kernel, start, number in stages:
        b.call_at(kernel, VOID, word(start), number, worker)
    b.ret_void()
