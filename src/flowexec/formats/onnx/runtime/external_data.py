"""Give ONNX Runtime a model's external data in such a way that it never opens the user's files.

By default it maps those files into memory, so exporting a model over them would change the loaded
model. It can take the data from memory instead, but only for the main graph's initializers.
"""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flowexec.core.errors import DataLossError
from flowexec.core.system.files import file_error
from flowexec.formats.graph_def import limits
from flowexec.formats.onnx.runtime.files import OnnxFile, parts

# Shape inference reads small initializers, such as a Reshape's sizes, before any data is supplied.
_SMALL_BYTES = 1024
# Room for the lengths that precede a tensor's data and each message around it.
_FRAMING_BYTES = 1024
# The width of an element, by the number of its type in ONNX. The types not listed have 8 bits.
_BITS = {
    **dict.fromkeys([25, 26], 2),
    **dict.fromkeys([21, 22, 23], 4),
    **dict.fromkeys([27, 28], 6),
    **dict.fromkeys([4, 5, 10, 16], 16),
    **dict.fromkeys([1, 6, 12], 32),
    **dict.fromkeys([7, 11, 13, 14], 64),
    15: 128,
}


@contextlib.contextmanager
def detached(file: OnnxFile) -> Iterator[str | None]:
    """Copy into `file.model` the external tensors that cannot be supplied from memory.

    Those that do not fit in a protobuf go to a temporary folder. This yields the folder's path, or
    None if there is no folder. A session that was opened on the folder keeps its mappings after the
    folder is deleted.
    """
    if not file.external_data:
        yield None
        return
    # Holding the messages keeps their ids valid.
    main = {id(tensor): tensor for tensor in file.model.graph.initializer}
    external = [
        (tensor, _data(tensor, file.external_data))
        for tensor in parts(file.model, "Tensor")
        if tensor.data_location
    ]
    room, left_over = limits.FILE_BYTES - file.model.ByteSize(), []
    for tensor, data in sorted(external, key=lambda pair: len(pair[1])):
        if id(tensor) in main and len(data) > _SMALL_BYTES:
            continue
        if (room := room - len(data) - _FRAMING_BYTES) < 0:
            left_over.append((tensor, data))
            continue
        tensor.raw_data = bytes(data)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    if not left_over:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="flowexec-", ignore_cleanup_errors=True) as folder:
        for index, (tensor, data) in enumerate(left_over):
            try:
                Path(folder, str(index)).write_bytes(data)
            except OSError as error:
                raise file_error(error, f"its weights cannot be copied to {folder}: ") from None
            tensor.ClearField("external_data")
            tensor.external_data.add(key="location", value=str(index))
        yield folder


def _data(tensor: Any, files: Mapping[str, bytes]) -> memoryview:
    """Return the part of its file that holds `tensor`."""
    settings = {setting.key: setting.value for setting in tensor.external_data}
    try:
        content = files[location := os.fsdecode(settings["location"])]
        start = int(settings.get("offset") or 0)
        length = int(settings.get("length") or 0) or _size(tensor)
    except (KeyError, ValueError):
        raise DataLossError(
            f"it is damaged: tensor {tensor.name!r} does not say where its data is"
        ) from None
    if min(start, length) < 0 or start + length > len(content):
        raise DataLossError(
            f"its weights in {location!r} are cut short: tensor {tensor.name!r} needs {length:,}"
            f" bytes from offset {start:,}, and the file has {len(content):,}"
        )
    return memoryview(content)[start : start + length]


def _size(tensor: Any) -> int:
    """Return a tensor's size in bytes, for when its length is not given and others may follow
    it.
    """
    return -(-math.prod(tensor.dims) * _BITS.get(tensor.data_type, 8) // 8)
