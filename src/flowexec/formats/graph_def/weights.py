"""Take the large tensors out of a binary file as it is read, so that memory holds them once.

A parsed protobuf holds a copy of the file, and each access to a field makes another copy. So the
content of a large tensor is read into a bytes object of its own, and the protobuf gets a random
token in its place.
"""

from __future__ import annotations

import secrets
from typing import Any, BinaryIO

from flowexec.core.types.dtypes import Array
from flowexec.formats.graph_def import tensors, wire
from flowexec.formats.graph_def.schema import message

_LARGE_BYTES = 2**14
_CONTENT = "tensor_content"
# For each message, the numbers and types of the fields that lead to a tensor's content.
_ROUTES = {
    "SavedModel": {2: "MetaGraph"},
    "MetaGraph": {2: "Graph"},
    "Graph": {1: "Node", 2: "Library"},
    "Library": {1: "Function"},
    "Function": {3: "Node"},
    "Node": {5: "AttrEntry"},
    "AttrEntry": {2: "Attr"},
    "Attr": {8: "Tensor"},
    "Tensor": {4: _CONTENT},
}


class Weights:
    """The contents of the large tensors of one file, by the tokens that replace them."""

    def __init__(self) -> None:
        self._contents: dict[bytes, bytes] = {}

    def array(self, tensor: Any) -> Array:
        return tensors.read_array(tensor, self.content(tensor))

    def content(self, tensor: Any) -> bytes:
        own: bytes = tensor.tensor_content
        return self._contents.get(own, own)

    def put_back(self, attr: Any) -> Any:
        """Return an Attr as it is in the file, with its tensor's content in place of the token."""
        if not attr.HasField("tensor") or attr.tensor.tensor_content not in self._contents:
            return attr
        (whole := message("Attr")).CopyFrom(attr)
        whole.tensor.tensor_content = self.content(attr.tensor)
        return whole

    def take_from(self, file: BinaryIO, size: int, kind: str) -> bytes:
        """Read a message of type `kind` and of `size` bytes, and return it with tokens for large
        tensors.
        """
        if size < _LARGE_BYTES:
            return file.read(size)
        if kind == _CONTENT:
            self._contents[token := secrets.token_bytes(16)] = file.read(size)
            return token
        kept = bytearray()
        for head, number, wire_type, length in wire.fields(file, file.tell() + size):
            if wire_type == wire.LENGTH_DELIMITED and (inner := _ROUTES[kind].get(number)):
                kept += b"".join(wire.field(number, [self.take_from(file, length, inner)]))
            else:
                kept += head + file.read(length)
        return bytes(kept)
