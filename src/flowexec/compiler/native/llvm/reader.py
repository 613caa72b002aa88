"""Reading records in generated code."""

from __future__ import annotations

import typing
from typing import Any

from flowexec.compiler.native.llvm.builder import INT64, POINTER, VOID, Builder, Word
from flowexec.compiler.native.records import Address


class RecordReader:
    """Reads one record after another. Each comes back as its own class, holding `Word`s."""

    def __init__(self, b: Builder, start: Any, bases: Any = None) -> None:
        self._b, self._bases = b, bases
        self.position = b.word(start)

    def read(self, kind: Any) -> Any:
        b = self._b
        if kind is int:
            word, self.position = b.load(self.position, typ=INT64), self.position + 8
            return b.word(word)
        if kind is Address:
            return b.word(b.read(self._bases, self.read(int), POINTER)) + self.read(int)
        if items := typing.get_args(kind):
            return list(map(self.read, items))
        return kind(*map(self.read, typing.get_type_hints(kind).values()))


def begin_kernel(module: Any, name: str) -> tuple[Builder, RecordReader, Word, Word]:
    """The builder of a new kernel, the reader of its record, its task and its seat."""
    b = Builder(module, name, VOID, [POINTER, POINTER, INT64, INT64])
    record, bases, task, seat = b.function.args
    return b, RecordReader(b, record, bases), b.word(task), b.word(seat)
