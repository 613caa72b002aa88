"""Read a kernel's records in generated code."""

from __future__ import annotations

import typing
from typing import Any

from flowexec.backends.cpu.llvm.builder import INT64, POINTER, VOID, Builder, Word
from flowexec.backends.cpu.records import Address
from flowexec.core.ops.lowering.integers import Int


class RecordReader:
    """A cursor over consecutive records. Each is returned as its own class, holding `Word`s."""

    def __init__(self, b: Builder, start: Any) -> None:
        self._b = b
        self.position = b.word(start)

    def read(self, kind: Any) -> Any:
        if kind in (Int, Address):
            word = self._b.load(self.position, typ=POINTER if kind == Address else INT64)
            self.position += 8
            return self._b.word(word)
        if items := typing.get_args(kind):
            return list(map(self.read, items))
        return kind(*map(self.read, typing.get_type_hints(kind, include_extras=True).values()))


def begin_kernel(module: Any) -> tuple[Builder, RecordReader, Word, Word]:
    """Start a kernel, and return its builder, a reader of its record, its task and its worker."""
    b = Builder(module, "kernel", VOID, [POINTER, INT64, INT64])
    record, task, worker = b.function.args
    return b, RecordReader(b, record), b.word(task), b.word(worker)
