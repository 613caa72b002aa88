"""Parse an ONNX file without its weights, and read the weights later from it or from files beside
it.

Protobuf would hold a copy of every weight, and make another on each access. So large tensors are
cut out as the file is scanned, and become external data whose location is the model's own file.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from flowexec.core.errors import DataLossError, ResourceExhaustedError
from flowexec.formats.folders import Folder
from flowexec.formats.graph_def import limits, wire
from flowexec.formats.sources import Source, open_source

DAMAGED = "it is damaged or cut short; download or export it again"

# For each message, the numbers of the fields that lead to tensors.
_ROUTES = {
    "Model": {7: "Graph", 25: "Function"},
    "Function": {7: "Node"},
    "Graph": {1: "Node", 5: "Tensor"},
    "Node": {5: "Attribute"},
    "Attribute": {5: "Tensor", 6: "Graph"},
}
# `raw_data`, and the packed `float_data` and `double_data`, which have the same bytes.
_DATA_FIELDS = 9, 4, 10
# These lists have a field for each item, and a tree ensemble has millions of items. A message with
# such a list has no weight to cut out, so the rest of it is left to protobuf's faster parser.
_LIST_FIELDS = {"Attribute": (7, 8, 9), "Tensor": (6,)}
_SMALL_BYTES = 4096
_OWN_FILE = ""
# Tensors may share their bytes, or be read in two layouts, so a file may be read several times
# over.
_MOST_READS = 8


class ModelFiles(contextlib.ExitStack):
    """The open files of one model, which are closed once the model is loaded."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._files: dict[str, tuple[BinaryIO, int]] = {}
        self._weight_names: Counter[str] = Counter()
        self._bytes_left = limits.REPEATED_BYTES
        self._folder = Folder(Path(source) if isinstance(source, str | os.PathLike) else None)
        self._add(_OWN_FILE, self.enter_context(open_source(source)))

    def parse(self) -> onnx.ModelProto:
        file, size = self._files[_OWN_FILE]
        file.seek(0)
        try:
            model = onnx.ModelProto.FromString(_without_weights(file, size, "Model", 0))
        except (DecodeError, DataLossError):
            raise DataLossError(DAMAGED) from None
        if not (model.HasField("graph") and model.opset_import):
            raise DataLossError(DAMAGED)
        return model

    def name_weight(self, name: str) -> str:
        """Return `name`, numbered if an earlier weight has it too, as a weight in a subgraph
        may.
        """
        self._weight_names[name] += 1
        return name if (count := self._weight_names[name]) == 1 else f"{name} ({count})"

    def read(self, location: str, offset: int, length: int) -> bytes:
        if location not in self._files:
            self._add(location, self.enter_context(self._folder.open(location))[0])
        file, size = self._files[location]
        if offset < 0 or offset + length > size:
            raise DataLossError(
                f"its weights in {location!r} are cut short: a tensor needs {length:,} bytes from"
                f" offset {offset:,}, and the file has {size:,}"
            )
        self.spend(length)
        file.seek(offset)
        return _exactly(file, length)

    def spend(self, length: int) -> None:
        """Count `length` bytes of weights against the limit for files of this size."""
        self._bytes_left -= length
        if self._bytes_left < 0:
            raise ResourceExhaustedError(
                f"its weights come to over {_MOST_READS} times its files and 1 GB more"
            )

    def _add(self, location: str, file: BinaryIO) -> None:
        self._files[location] = file, (size := file.seek(0, os.SEEK_END))
        self._bytes_left += _MOST_READS * size


def _without_weights(file: BinaryIO, end: int, kind: str, depth: int) -> bytes:
    """Return the message that runs up to `end`, with references in place of large tensors' data."""
    limits.check_nesting(depth // 3, "loops and branches")
    parts: wire.Chunks = []
    reference = b""  # This goes last, so that no field in the file overrides it.
    for head, number, wire_type, length in wire.fields(file, end):
        if wire_type not in wire.PLAIN_TYPES:
            raise DataLossError(DAMAGED)
        stop = file.tell() + length
        if number in _LIST_FIELDS.get(kind, ()):
            parts += [head, _exactly(file, end - file.tell())]
        elif length > _SMALL_BYTES and kind == "Tensor" and number in _DATA_FIELDS:
            reference = _reference(file.tell(), length)
            file.seek(stop)
        elif length > _SMALL_BYTES and (inner := _ROUTES.get(kind, {}).get(number)):
            parts += wire.field(number, [_without_weights(file, stop, inner, depth + 1)])
        else:
            parts += [head, _exactly(file, length)]
    return b"".join([*parts, reference])


def _exactly(file: BinaryIO, length: int) -> bytes:
    if len(content := file.read(length)) < length:
        raise DataLossError(DAMAGED)
    return content


def _reference(offset: int, length: int) -> bytes:
    """Return the serialised fields that mark a tensor's data as a range of the model's own file."""
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": _OWN_FILE, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()
