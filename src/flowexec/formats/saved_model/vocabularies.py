"""Read the keys and the values of a table from a text file, by TensorFlow's rules."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dtypes import Array, DType

_LINE_NUMBER, _WHOLE_LINE = -1, -2
_INTEGER = re.compile(rb"\s*[-+]?[0-9]+\s*")


@dataclass(frozen=True)
class Vocabulary:
    """The lines of a file, with the attrs of the op that reads it."""

    name: str
    lines: list[bytes]
    delimiter: bytes
    offset: int

    @classmethod
    def of(cls, name: str, content: bytes, size: int, delimiter: bytes, offset: int) -> Vocabulary:
        """Return the first `size` lines of a file, or all of them if `size` is -1."""
        lines = [line.removesuffix(b"\r") for line in content.split(b"\n")]
        if not lines[-1]:
            lines.pop()
        if not lines:
            raise InvalidArgumentError(f"its vocabulary {name!r} is empty")
        if len(lines) < size:
            raise InvalidArgumentError(
                f"its vocabulary {name!r} should have {size:,} lines, but has {len(lines):,}"
            )
        lines = lines if size < 0 else lines[:size]
        if b"" in lines:
            raise InvalidArgumentError(
                f"line {lines.index(b'') + 1} of its vocabulary {name!r} is empty"
            )
        return cls(name, lines, delimiter[:1] or b"\t", offset)

    def column(self, index: int, dtype: DType) -> Array:
        """Return one column as an array. An `index` of -1 gives line numbers, and -2 gives whole
        lines.
        """
        if index == _LINE_NUMBER:
            if dtype.kind != "i":
                raise InvalidArgumentError(f"the line numbers of {self.name!r} cannot be {dtype}")
            return (np.arange(len(self.lines)) + self.offset).astype(dtype)
        convert, result = self._converter(dtype), np.empty(len(self.lines), dtype)
        for number, line in enumerate(self.lines):
            try:
                text = line if index == _WHOLE_LINE else line.split(self.delimiter)[index]
                result[number] = convert(text)
            except (IndexError, ValueError, OverflowError):
                where = "" if index == _WHOLE_LINE else f" in column {index}"
                raise InvalidArgumentError(
                    f"line {number + 1} of its vocabulary {self.name!r} has no {dtype}{where}"
                ) from None
        return result

    def _converter(self, dtype: DType) -> Callable[[bytes], Any]:
        def integer(text: bytes) -> int:
            if not _INTEGER.fullmatch(text):
                raise ValueError(text)
            # TensorFlow adds the offset to a column only if that is of int32.
            return int(text) + self.offset * (dtype == np.int32)

        if dtype.kind == "f":
            return lambda text: QUIET.copy().run(dtype.type, _parse_float(text))
        if dtype.kind not in "iO":
            raise UnimplementedError(f"a vocabulary cannot hold {dtype}")
        return bytes if dtype.hasobject else integer


def _parse_float(text: bytes) -> float:
    """Parse a float as TensorFlow does, which unlike Python takes hexadecimal but no underscore."""
    if b"_" in text:
        raise ValueError(text)
    return float.fromhex(text.decode()) if b"0x" in text.lower() else float(text)
