"""Write protobuf's wire format as buffers that share memory with the weights, and scan it.

A protobuf message copies what it is given, and serialising it makes two more copies. So the library
serialises only the small fields, and this module frames the fields that lead to weights. The two
can be mixed freely, since a message is just its fields one after another. Parsing copies too, so a
file is first scanned field by field to take its weights out.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

from flowexec.core.errors import DataLossError

Chunks: TypeAlias = list[bytes | bytearray | memoryview]

_VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
# The wire types of whole fields. Of the others, two open and close a group and two do not exist.
PLAIN_TYPES = _VARINT, LENGTH_DELIMITED, *_FIXED_BYTES
_LONGEST_HEAD = 20  # A field starts with at most two varints.
# Below this size, a copy takes less memory than the buffers that it replaces.
SMALL_BYTES = 1024


def size(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def field(number: int, content: Chunks) -> Chunks:
    """Frame `content` as the message, string or bytes in field `number`."""
    length = size(content)
    chunks = [_varint(number << 3 | LENGTH_DELIMITED) + _varint(length), *content]
    return [b"".join(chunks)] if length < SMALL_BYTES else chunks


def fields(file: BinaryIO, end: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Yield the header bytes, number, wire type and remaining length of each field up to `end`.

    The caller must read or skip the remaining bytes before it asks for the next field.
    """
    while (start := file.tell()) < end:
        head = file.read(_LONGEST_HEAD)
        tag, at = read_varint(head, 0)
        number, wire_type = divmod(tag, 8)
        length = _FIXED_BYTES.get(wire_type, 0)
        if wire_type in (_VARINT, LENGTH_DELIMITED):
            value, at = read_varint(head, at)
            length = value if wire_type == LENGTH_DELIMITED else 0
        if not number or start + at + length > end:
            raise DataLossError("a field is malformed")
        file.seek(start + at)
        yield head[:at], number, wire_type, length


def read_varint(content: bytes, at: int) -> tuple[int, int]:
    """Return the varint that starts at the offset `at`, and the offset that follows it."""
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
