"""Protobuf's wire format, as a list of buffers that share memory with the weights.

A protobuf message copies what it is given, and serialising it makes two more copies. So the library
serialises only the small fields, and those that lead to weights are framed here. The two can be
mixed freely, since a message is just its fields one after another.
"""

from __future__ import annotations

import functools
from typing import TypeAlias

from flowexec.core.errors import DataLossError

Chunks: TypeAlias = list[bytes | bytearray | memoryview]

_LENGTH_DELIMITED = 2
# Below this size, a copy takes less memory than the buffers that it replaces.
SMALL_BYTES = 1024


def size(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def field(number: int, content: Chunks) -> Chunks:
    """Frame `content` as the message, string or bytes in field `number`."""
    length = size(content)
    chunks = [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(length), *content]
    return [b"".join(chunks)] if length < SMALL_BYTES else chunks


def read_varint(content: bytes, at: int) -> tuple[int, int]:
    """Return the number that starts at an offset, and the offset that follows it."""
    number = 0
    for index, digit in enumerate(content[at : at + 10]):
        number |= (digit & 0x7F) << 7 * index
        if digit < 0x80:
            return number, at + index + 1
    raise DataLossError("a number does not end")


@functools.lru_cache(maxsize=2 * SMALL_BYTES)
def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
