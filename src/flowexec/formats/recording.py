"""Record which bytes a reader reads from a model's files, so that the cache can validate them.

A converted graph depends only on the sizes of the files and on the bytes that were read. The bytes
are hashed as the reader receives them, so the record is accurate even if a file changes during the
load.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, Self, cast

import numpy as np
import xxhash

from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import frozen_owner

# A read of at least this size may be a weight, so it gets a span of its own. Adjacent smaller reads
# are merged into one span.
WEIGHT_BYTES = 1024
_MOST_JOINED_BYTES = 1 << 20


class Span(NamedTuple):
    """A range of bytes in a file. `file` is a name in the model's folder, or None for the main
    file.
    """

    file: str | None
    offset: int
    length: int
    digest: bytes


class Place(NamedTuple):
    """The location of a weight within a span. `strides` is None if the weight is the whole span."""

    span: Span
    offset: int = 0
    strides: tuple[int, ...] | None = None


class Recording:
    """The reads of one load. `is_repeatable` is false if anything else affected the graph."""

    def __init__(self) -> None:
        # The hash is not cryptographic. A secret seed keeps anyone from planning a collision.
        self.seed = int.from_bytes(os.urandom(8))
        self.sizes: dict[str | None, int] = {}
        self.spans: dict[Span, None] = {}
        self.is_repeatable = True
        self.open_files: set[_RecordedFile] = set()
        self._by_digest: dict[bytes, Span] = {}
        # The places of the weights that a rule has transposed, by digest, shape and item size.
        self._rearranged: dict[tuple[bytes, tuple[int, ...], int], Place] = {}

    def add(self, file: str | None, offset: int, content: bytes | bytearray) -> None:
        span = Span(file, offset, len(content), digest_of(content, self.seed))
        self.spans[span] = None
        self._by_digest.setdefault(span.digest, span)

    def place_of(self, weight: Array) -> Place | None:
        """Return the place from which a frozen array can be reread, or None if there is none."""
        if weight.nbytes < WEIGHT_BYTES or weight.dtype.hasobject or not weight.flags.c_contiguous:
            return None
        digest = digest_of(weight.reshape(-1).view(np.uint8), self.seed)
        if span := self._by_digest.get(digest):
            return Place(span)
        return self._rearranged.get((digest, weight.shape, weight.itemsize))

    def add_rearranged(self, view: Array, copy: Array) -> None:
        """Remember how to rebuild `copy`, if `view` is a strided view of a whole span."""
        owner = frozen_owner(view)
        if owner is None or not isinstance(owner.base, bytes) or view.flags.c_contiguous:
            return
        if span := self._by_digest.get(digest_of(owner.base, self.seed)):
            digest = digest_of(copy.reshape(-1).view(np.uint8), self.seed)
            offset = view.ctypes.data - owner.ctypes.data
            self._rearranged[digest, copy.shape, copy.itemsize] = Place(span, offset, view.strides)


_current: contextvars.ContextVar[Recording | None]
_current = contextvars.ContextVar("flowexec_recording", default=None)


@contextlib.contextmanager
def recording_reads() -> Iterator[Recording]:
    """Record, for the duration of the block, the reads of every file that `recorded` wraps."""
    token = _current.set(recording := Recording())
    try:
        yield recording
    finally:
        _current.reset(token)
        recording.is_repeatable &= not recording.open_files  # An open file's last span is missing.


def digest_of(content: Any, seed: int) -> bytes:
    return xxhash.xxh3_128_digest(content, seed)


def recorded(file: BinaryIO, name: str | None) -> BinaryIO:
    """Wrap a newly opened file so that its reads are recorded, if a recording is in progress."""
    recording = _current.get()
    return file if recording is None else cast(BinaryIO, _RecordedFile(file, name, recording))


def note_rearranged(view: Array, copy: Array) -> None:
    """Record that `copy` has the elements of `view`, which may be a transposed weight."""
    if recording := _current.get():
        recording.add_rearranged(view, copy)


def note_unrepeatable() -> None:
    """Keep this load out of the cache, because its graph depends on more than the model's files."""
    if recording := _current.get():
        recording.is_repeatable = False


class _RecordedFile:
    """A file that records its reads. It has only the methods that the readers use.

    Its size is fixed when it is opened, even if the real file grows.
    """

    def __init__(self, file: BinaryIO, name: str | None, recording: Recording) -> None:
        self._file, self._name, self._recording = file, name, recording
        self._size = file.seek(0, os.SEEK_END)
        self._position = file.seek(0)
        recording.is_repeatable &= recording.sizes.setdefault(name, self._size) == self._size
        self._joined, self._joined_offset = bytearray(), 0
        recording.open_files.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._end_span()
        self._recording.open_files.discard(self)
        self._file.close()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset, whence = self._size + offset, os.SEEK_SET
        self._position = self._file.seek(offset, whence)
        return self._position

    def read(self, length: int = -1) -> bytes:
        offset = self._position
        left = max(self._size - offset, 0)
        length = left if length < 0 else min(length, left)
        content = self._file.read(length)
        self._position += len(content)
        if len(content) < length:
            self._recording.is_repeatable = False
        elif length >= WEIGHT_BYTES:
            self._recording.add(self._name, offset, content)
        elif content:
            self._join(offset, content)
        return content

    def _join(self, offset: int, content: bytes) -> None:
        """Merge a small read into the current span. Reads may overlap, since a parser looks
        ahead.
        """
        start = offset - self._joined_offset
        if not 0 <= start <= len(self._joined) <= _MOST_JOINED_BYTES:
            self._end_span()
            self._joined_offset, start = offset, 0
        seen = self._joined[start : start + len(content)]
        self._recording.is_repeatable &= content.startswith(seen)
        self._joined += content[len(seen) :]

    def _end_span(self) -> None:
        if self._joined:
            self._recording.add(self._name, self._joined_offset, self._joined)
            self._joined = bytearray()
