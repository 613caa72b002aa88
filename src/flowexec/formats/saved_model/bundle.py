"""Read tensors from a checkpoint, which TensorFlow calls a tensor bundle.

The checkpoint's index maps each name to a dtype, a shape, a checksum and a place in one of the data
files. For a tensor that is stored in slices, the index lists the slices instead, and each slice has
an entry of its own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, TypeAlias

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from flowexec.core.errors import DataLossError, NotFoundError, UnimplementedError
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.ownership import filled_then_frozen, frozen_view
from flowexec.formats.folders import Folder
from flowexec.formats.graph_def import tensors
from flowexec.formats.graph_def.schema import message
from flowexec.formats.graph_def.wire import read_varint
from flowexec.formats.saved_model.sorted_table import masked, read_table

_PREFIX = "variables/variables"
_VERSION = 1

# A box is a part of a tensor, given as a range of indexes along each axis.
_Box: TypeAlias = list[range]


class Bundle:
    """The variables of the SavedModel in a folder. No file is opened until one is read."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._read: dict[tuple[bytes, bytes], Array] = {}
        self._bytes_read: dict[int, int] = {}  # by data file

    @functools.cached_property
    def _index(self) -> dict[bytes, bytes]:
        content = self._folder.read(f"{_PREFIX}.index")
        with _damage_to(f"its file '{_PREFIX}.index'"):
            return read_table(content)

    @functools.cached_property
    def _header(self) -> Any:
        header = _parsed("BundleHeader", self._index.get(b""))
        if header.version.min_consumer > _VERSION:
            raise UnimplementedError("its variables are in a later version of their format")
        return header

    def read(self, name: bytes, part: bytes = b"") -> Array:
        """Return a frozen tensor, or the slice of it that `part` specifies, as in
        `b"8 3 0,4:-"`.
        """
        if (name, part) not in self._read:
            shown = repr(name.decode(errors="replace"))
            if name not in self._index:
                raise NotFoundError(f"its checkpoint lacks the variable {shown}")
            with _damage_to(f"its variable {shown}"):
                self._read[name, part] = self._tensor(name, part)
        return self._read[name, part]

    def _tensor(self, name: bytes, part: bytes) -> Array:
        entry = _parsed("BundleEntry", self._index[name])
        sizes = tensors.read_sizes(entry.shape)
        wanted = _box_in(part, sizes) if part else list(map(range, sizes))
        stored = [(list(map(range, sizes)), entry)]
        if entry.slices:
            stored = [self._slice(name, x.extent, sizes) for x in entry.slices]
        pieces = [
            (box, piece) for box, piece in stored if box == wanted or _count(_overlap(box, wanted))
        ]
        if len(pieces) == 1 and pieces[0][0] == wanted:
            return self._stored(pieces[0][1])
        return self._assembled(wanted, tensors.read_dtype(entry.dtype), pieces)

    def _slice(self, name: bytes, extents: Any, sizes: list[int]) -> tuple[_Box, Any]:
        """Return the box and the index entry of one stored slice."""
        spans = [(x.start, x.length if x.HasField("length") else -1) for x in extents]
        entry = _parsed("BundleEntry", self._index.get(_slice_key(name, spans)))
        box = _box(spans, sizes)
        if tensors.read_sizes(entry.shape) != list(map(len, box)):
            raise DataLossError("a slice has another shape than its index says")
        return box, entry

    def _assembled(self, wanted: _Box, dtype: DType, pieces: list[tuple[_Box, Any]]) -> Array:
        """Return the box `wanted` of a tensor, copied together from the stored slices `pieces`."""
        # These checks ensure that the result is no larger than the data in the files.
        parts = [_overlap(box, wanted) for box, _ in pieces]
        if sum(map(_count, parts)) != _count(wanted):
            raise DataLossError("its slices do not cover it")
        for _, entry in pieces:
            if tensors.read_dtype(entry.dtype) != dtype:
                raise DataLossError("its slices have different dtypes")
            self._reserve(entry)
        if _any_overlap(parts):
            raise DataLossError("its slices overlap")
        with filled_then_frozen(list(map(len, wanted)), dtype) as (draft, result):
            for part, (box, entry) in zip(parts, pieces, strict=True):
                draft[_within(part, wanted)] = self._content(entry)[_within(part, box)]
        return result

    def _stored(self, entry: Any) -> Array:
        self._reserve(entry)
        return self._content(entry)

    def _file_of(self, entry: Any) -> str:
        return f"{_PREFIX}.data-{entry.shard_id:05}-of-{self._header.num_shards:05}"

    def _reserve(self, entry: Any) -> None:
        """Refuse an entry whose data cannot be in its file, before any memory is taken for it."""
        dtype, count = tensors.read_dtype(entry.dtype), math.prod(tensors.read_sizes(entry.shape))
        fits = entry.size >= count if dtype.hasobject else entry.size == count * dtype.itemsize
        if entry.offset < 0 or not fits:
            raise DataLossError(f"{count:,} {dtype} elements cannot have {entry.size:,} bytes")
        with self._folder.open(name := self._file_of(entry)) as (_, size):
            if entry.offset + entry.size > size:
                raise DataLossError(f"{name!r} has only {size:,} bytes")
        total = self._bytes_read[entry.shard_id] = self._bytes_read.get(entry.shard_id, 0)
        # A saver may read one stored tensor once for each of several slices, so some rereading is
        # allowed.
        if total + entry.size > 16 * size:
            raise DataLossError(f"too many variables share the same bytes of {name!r}")
        self._bytes_read[entry.shard_id] += entry.size

    def _content(self, entry: Any) -> Array:
        """Read the array of an index entry, and verify its checksum."""
        dtype, sizes = tensors.read_dtype(entry.dtype), tensors.read_sizes(entry.shape)
        with self._folder.open(self._file_of(entry)) as (file, _):
            file.seek(entry.offset)
            content = file.read(entry.size)
        order = ">" if self._header.is_big_endian else "<"
        if dtype.hasobject:
            flat, checksum = _strings(content, math.prod(sizes), order)
        else:
            flat, checksum = frozen_view(content, dtype), google_crc32c.value(content)
        if len(content) != entry.size or masked(checksum) != entry.crc32c:
            raise DataLossError("its checksum does not match")
        if dtype.kind == "b":
            flat = flat.view(np.uint8) != 0
        elif not dtype.hasobject and not np.dtype(f"{order}i4").isnative:
            flat = flat.byteswap()
        return flat.reshape(sizes)


@contextlib.contextmanager
def _damage_to(what: str) -> Iterator[None]:
    """Make each `DataLossError` in the block say that `what` is damaged."""
    try:
        yield
    except DataLossError as error:
        if str(error).startswith("its file"):
            raise
        raise DataLossError(f"{what} is damaged or cut short: {error}") from None


def _parsed(kind: str, content: bytes | None) -> Any:
    if content is not None:
        with contextlib.suppress(DecodeError):
            (result := message(kind)).ParseFromString(content)
            return result
    raise DataLossError("an entry of the index is missing or cannot be read")


def _strings(content: bytes, count: int, order: str) -> tuple[Array, int]:
    """Decode `count` strings, and return them with their checksum.

    `content` holds the lengths, then a checksum of the lengths, and then the strings' bytes.
    """
    lengths, at = [], 0
    for _ in range(count):
        length, at = read_varint(content, at)
        lengths.append(length)
    if at + 4 + sum(lengths) != len(content):
        raise DataLossError("the lengths of its strings do not add up")
    checksum = google_crc32c.value(np.array(lengths).astype(f"{order}u4").tobytes())
    ends = itertools.accumulate(lengths, initial=at + 4)
    items = (content[start:end] for start, end in itertools.pairwise(ends))
    return np.fromiter(items, object, count), google_crc32c.extend(checksum, content[at:])


def _box_in(part: bytes, sizes: list[int]) -> _Box:
    """Parse a slice: the whole tensor's sizes, then `start,length` or `-` for each axis."""
    try:
        *whole, text = part.split()
        pairs = [b"0,-1" if x == b"-" else x for x in text.split(b":")]
        spans = [(int(start), int(length)) for start, length in (x.split(b",") for x in pairs)]
        if list(map(int, whole)) == sizes:
            return _box(spans, sizes)
    except ValueError:
        pass
    raise DataLossError(f"it has shape {sizes}, and no slice {part[:100]!r}")


def _box(spans: list[tuple[int, int]], sizes: list[int]) -> _Box:
    pairs = list(zip(spans, sizes, strict=False))
    box = [range(size) if n == -1 else range(start, start + n) for (start, n), size in pairs]
    if len(spans) != len(sizes) or not all(
        0 <= x.start <= x.stop <= size for x, size in zip(box, sizes, strict=True)
    ):
        raise DataLossError(f"a slice lies outside its shape {sizes}")
    return box


def _overlap(a: _Box, b: _Box) -> _Box:
    return [range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)]


def _any_overlap(boxes: list[_Box]) -> bool:
    """Return whether any boxes overlap, by marking them on the coarsest grid that has all their
    edges.
    """
    edges = [
        sorted({end for x in axis for end in (x.start, x.stop)})
        for axis in zip(*boxes, strict=True)
    ]
    is_taken = np.zeros([len(x) - 1 for x in edges], bool)
    for box in boxes:
        pairs = zip(edges, box, strict=True)
        cells = tuple(slice(bisect_left(at, x.start), bisect_left(at, x.stop)) for at, x in pairs)
        if is_taken[cells].any():
            return True
        is_taken[cells] = True
    return False


def _count(box: _Box) -> int:
    return math.prod(map(len, box))


def _within(inner: _Box, outer: _Box) -> tuple[slice, ...]:
    """Return the index that selects the box `inner` from an array that holds the box `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(x.start - y.start, x.stop - y.start) for x, y in pairs)


def _slice_key(name: bytes, spans: list[tuple[int, int]]) -> bytes:
    """Return a slice's key in the index.

    The key is 0, the name, the rank and the spans, each in an encoding that preserves sort order.
    """
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    escaped = b"".join(escapes.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(spans) % 256]) if spans else b"\x00"
    return b"".join([b"\x00", escaped, b"\x00\x01", rank, *map(_signed, itertools.chain(*spans))])


def _signed(number: int) -> bytes:
    """Encode a signed number in n big-endian bytes, with the first n bits flipped."""
    size = max(number, ~number).bit_length() // 7 + 1
    flipped = ((1 << size) - 1) << 7 * size
    return (number % (1 << 8 * size) ^ flipped).to_bytes(size)
