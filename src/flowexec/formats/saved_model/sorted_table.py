"""Read LevelDB's sorted table, which is the format of `variables.index`.

The file holds blocks of keys and values, and then a footer. The footer locates the index block,
whose values locate the other blocks. A key is stored as the length of the prefix that it shares
with the previous key, and the bytes that follow. After each block come a byte that names its
compression, and a checksum.
"""

from __future__ import annotations

from collections.abc import Iterator

import google_crc32c

from flowexec.core.errors import DataLossError, FailedPreconditionError
from flowexec.formats.graph_def.reading import CHECKPOINT_INDEX_ENDING
from flowexec.formats.graph_def.wire import read_varint

_FOOTER_BYTES = 48
_PLAIN, _SNAPPY = 0, 1
# In a table that TensorFlow wrote, neither Snappy nor shared prefixes compress by a larger factor.
_MOST_SAVED = 32


def masked(checksum: int) -> int:
    """Return a CRC-32C as it is stored, which is rotated and offset."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32


def read_table(content: bytes) -> dict[bytes, bytes]:
    if len(content) < _FOOTER_BYTES or not content.endswith(CHECKPOINT_INDEX_ENDING):
        raise DataLossError("it does not end as an index does")
    footer = content[-_FOOTER_BYTES:]
    _, _, offset, size = _numbers(footer, 0, 4)[0]
    table: dict[bytes, bytes] = {}
    end = 0
    for _, place in _pairs(_block(content, offset, size)):
        offset, size = _numbers(place, 0, 2)[0]
        if offset < end:
            raise DataLossError("its blocks overlap")
        table.update(_pairs(_block(content, offset, size)))
        end = offset + size
    return table


def _numbers(content: bytes, at: int, count: int) -> tuple[list[int], int]:
    """Read `count` varints from the offset `at`, and return them with the offset that follows."""
    numbers = []
    for _ in range(count):
        number, at = read_varint(content, at)
        numbers.append(number)
    return numbers, at


def _block(content: bytes, offset: int, size: int) -> bytes:
    block, stored = content[offset : offset + size + 1], content[offset + size + 1 :][:4]
    if len(stored) < 4 or masked(google_crc32c.value(block)) != int.from_bytes(stored, "little"):
        raise DataLossError("the checksum of a block does not match")
    if block[-1] not in (_PLAIN, _SNAPPY):
        raise DataLossError(f"a block has the unknown compression {block[-1]}")
    return block[:-1] if block[-1] == _PLAIN else _decompressed(block[:-1])


def _decompressed(block: bytes) -> bytes:
    try:
        import cramjam
    except ImportError:
        raise FailedPreconditionError(
            "the index of its variables is compressed, which needs cramjam:"
            " pip install 'flowexec[snappy]'"
        ) from None
    if read_varint(block, 0)[0] > _MOST_SAVED * len(block):
        raise DataLossError("a compressed block declares more than it can hold")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError:
        raise DataLossError("a block cannot be decompressed") from None


def _pairs(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    # A block ends with the offsets of the keys that are stored whole, and their number.
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    key, at, room = b"", 0, _MOST_SAVED * len(block)
    while at < end:
        (shared, own, size), at = _numbers(block, at, 3)
        if shared > len(key) or (room := room - shared) < 0:
            break
        key = key[:shared] + block[at : at + own]
        yield key, block[at + own : at + own + size]
        at += own + size
    if at != end:
        raise DataLossError("a block is malformed")
