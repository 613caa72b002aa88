"""Read an ONNX model and its external data, or raise an error that says what the file is
instead.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from flowexec.core.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
)
from flowexec.core.system.notation import message_classes
from flowexec.formats.graph_def import limits, reading
from flowexec.formats.sources import read_file

# The fields that hold shapes or lead to tensors, in the notation of `core.notation`. Protobuf
# carries all the others along unread.
_MESSAGES = {
    "Model": "int64 ir_version=1 Graph graph=7 Function* functions=25",
    "Function": "Node* node=7 Attr* attribute_proto=11 Value* value_info=12",
    "Graph": "Node* node=1 Tensor* initializer=5 Value* input=11 Value* output=12"
    " Value* value_info=13 Sparse* sparse_initializer=15",
    "Node": "string* input=1 string* output=2 string op_type=4 Attr* attribute=5",
    "Attr": "Tensor t=5 Graph g=6 Tensor* tensors=10 Graph* graphs=11 Sparse sparse_tensor=22"
    " Sparse* sparse_tensors=23",
    "Tensor": "int64* dims=1 int32 data_type=2 string name=8 bytes raw_data=9"
    " Setting* external_data=13 int32 data_location=14",
    "Sparse": "Tensor values=1 Tensor indices=2",
    "Setting": "string key=1 string value=2",
    "Value": "string name=1 Type type=2",
    "Type": "TensorType tensor_type=1",
    "TensorType": "int32 elem_type=1 Shape shape=2",
    "Shape": "Dim* dim=1",
    "Dim": "int64 dim_value=1 string dim_param=2",
}
Model = message_classes("proto2", _MESSAGES, {})["Model"]


class OnnxFile(NamedTuple):
    model: Any
    external_data: dict[str, bytes]  # The keys are the locations that the model gives.
    digest: str  # This covers the content of all the files, and not the model's path.


def read_onnx(path: Path) -> OnnxFile:
    content = read_file(path, limits.FILE_BYTES)
    model = _parse(content)
    locations = {
        setting.value
        for tensor in parts(model, "Tensor")
        for setting in tensor.external_data
        if tensor.data_location and setting.key == "location"
    }
    external_data = {x: _external_data(path.parent, x) for x in sorted(map(os.fsdecode, locations))}
    digests = [hashlib.sha256(x).digest() for x in (content, *external_data.values())]
    return OnnxFile(model, external_data, hashlib.sha256(b"".join(digests)).hexdigest())


def parts(message: Any, kind: str) -> Iterator[Any]:
    """Yield every message of the type `kind` within `message`, including in subgraphs and
    functions.
    """
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from [item] if field.message_type.name == kind else parts(item, kind)


def _parse(content: bytes) -> Any:
    try:
        if (model := Model.FromString(content)).ir_version and model.HasField("graph"):
            return model
    except DecodeError:
        pass
    try:
        loader = "fx.load" if reading.parse(content).is_saved else "fx.import_graph_def"
    except OpError:
        raise DataLossError(
            "it is damaged, or is not an ONNX model; download or export it again"
        ) from None
    raise InvalidArgumentError(f"it is a GraphDef, not an ONNX model; read it with {loader}")


def _external_data(folder: Path, location: str) -> bytes:
    if PurePath(location).anchor or ".." in PurePath(location).parts:
        raise InvalidArgumentError(f"its external data, {location!r}, lies outside its folder")
    try:
        return read_file(folder / location)
    except OpError as error:
        hint = "; put it beside the model" * isinstance(error, NotFoundError)
        raise type(error)(
            f"its weights are in {location!r}, which cannot be read: {error}{hint}"
        ) from None
