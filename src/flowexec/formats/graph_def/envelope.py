"""Write and check the header of a saved file, which holds a format version and a checksum.

The checksum is needed because a GraphDef that is cut between two nodes still parses. Other readers
see the header as one unknown field, and skip it.

    c2 3e 2a    field 1000, of 42 bytes:
    "flowexec", the version as 2 bytes big-endian, and the SHA-256 of all that follows the field
"""

from __future__ import annotations

import hashlib
from typing import BinaryIO

from flowexec.core.errors import DataLossError, UnimplementedError

VERSION = 2

_MAGIC = b"\xc2\x3e\x2aflowexec"
_DIGEST_AT, SIZE = len(_MAGIC) + 2, len(_MAGIC) + 34
_BLOCK_BYTES = 2**18


def header(*payload: bytes | bytearray | memoryview) -> bytes:
    checksum = hashlib.sha256()
    for chunk in payload:
        checksum.update(chunk)
    return _MAGIC + VERSION.to_bytes(2) + checksum.digest()


def version_of(file: BinaryIO) -> int | None:
    """Return a file's format version, or None if flowexec did not write the file.

    Raise if the version is too new or the checksum does not match.
    """
    content = file.read(SIZE)
    if not content or not _MAGIC.startswith(content[: len(_MAGIC)]):
        return None
    version = int.from_bytes(content[len(_MAGIC) : _DIGEST_AT])
    if len(content) >= SIZE and not 1 <= version <= VERSION:
        raise UnimplementedError(
            f"it has format version {version}, and this flowexec reads up to {VERSION};"
            " upgrade flowexec"
        )
    checksum = hashlib.sha256()
    while block := file.read(_BLOCK_BYTES):
        checksum.update(block)
    if content[_DIGEST_AT:] != checksum.digest():
        raise DataLossError("it is damaged or cut short: its checksum does not match")
    return version
