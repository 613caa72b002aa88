"""From a path or bytes to a parsed GraphDef, or else to what the file is instead."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from flowexec.core.errors import (
    InvalidArgumentError,
)
from flowexec.formats.graph_def import envelope, limits
from flowexec.formats.graph_def.schema import message
from flowexec.formats.sources import Source, checked, read_file

FREEZE = "freeze it into a GraphDef with TensorFlow's convert_variables_to_constants_v2"
_SAVED_MODEL = f"it is a SavedModel; load it in TensorFlow, and {FREEZE}"
_CHECKPOINT = f"it is part of a checkpoint; restore the model in TensorFlow, and {FREEZE}"
_KERAS = f"it is a Keras model or its weights; load it in Keras, and {FREEZE}"
_SIGNATURES = {
    rb"....TFL3": "it is a TFLite model; import the GraphDef that it was converted from",
    rb"\x89HDF": _KERAS,
    rb"PK\x03\x04.*?(?:config\.json|metadata\.json|\.weights\.h5)": _KERAS,
    rb"PK\x03\x04|\x1f\x8b": "it is an archive; unpack it, and give the GraphDef inside",
    rb"\s*(?:saved_model_schema_version|meta_graphs)\b": _SAVED_MODEL,
    rb"\s*(?:model_checkpoint_path|meta_info_def)\b": _CHECKPOINT,
    rb"\s*<(?:!DOCTYPE|!doctype|html)": "it is a web page; download the raw file",
}
_CHECKPOINT_INDEX_ENDING = bytes.fromhex("57fb808b247547db")
_SAMPLE_BYTES = 4096


class Parsed(NamedTuple):
    graph_def: Any
    version: int | None = None  # of flowexec's format

    @property
    def is_saved(self) -> bool:
        """Whether flowexec saved it, rather than another program."""
        return self.version is not None


def parse(source: Source) -> Parsed:
    content = _content(source)
    if version := envelope.version_of(content):
        if (graph_def := _parsed("Graph", memoryview(content)[envelope.SIZE :])) is None:
            raise InvalidArgumentError("it is damaged: it does not hold a GraphDef")
        return Parsed(graph_def, version)
    if not content:
        raise InvalidArgumentError("it is empty")
    graph_def = _parsed("Graph", content)
    if not _has_nodes(graph_def):
        if kind := _other_format(content):
            raise InvalidArgumentError(kind)
        graph_def = _from_text(content)
    return Parsed(graph_def)


def _content(source: Source) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return checked(bytes(source), limits.FILE_BYTES)
    if not isinstance(source, str | os.PathLike):
        advice = "; call its SerializeToString()" * hasattr(source, "SerializeToString")
        raise InvalidArgumentError(f"give a path or bytes, not a {type(source).__name__}{advice}")
    if any(os.path.isfile(Path(source, name)) for name in ("saved_model.pb", "saved_model.pbtxt")):
        raise InvalidArgumentError(_SAVED_MODEL)
    if "{" in str(source) and "\n" in str(source) and not os.path.exists(source):
        raise InvalidArgumentError("a str is a path; encode() the text of a graph")
    return read_file(Path(source), limits.FILE_BYTES)


def _parsed(kind: str, content: bytes | memoryview) -> Any:
    try:
        (result := message(kind)).ParseFromString(content)
    except DecodeError:
        return None
    return result


def _has_nodes(graph_def: Any) -> bool:
    """Other protobufs often parse as a GraphDef too, but not into nodes that have ops."""
    return graph_def is not None and any(node.name and node.op for node in graph_def.node)


def _other_format(content: bytes) -> str | None:
    for pattern, kind in _SIGNATURES.items():
        if re.match(pattern, content[:_SAMPLE_BYTES], re.DOTALL):
            return kind
    if content.endswith(_CHECKPOINT_INDEX_ENDING):
        return _CHECKPOINT
    model = _parsed("SavedModel", content)
    if model and any(_has_nodes(meta.graph_def) for meta in model.meta_graphs):
        return _SAVED_MODEL
    if (meta := _parsed("MetaGraph", content)) and _has_nodes(meta.graph_def):
        return _CHECKPOINT
    if (onnx := _parsed("OnnxModel", content)) and onnx.ir_version and onnx.graph:
        return "it is an ONNX model; make a node of it with fx.onnx_op(path)"
    return None


def _from_text(content: bytes) -> Any:
    neither = "it is damaged, or is neither a binary GraphDef nor a text one in UTF-8"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()  # with any line ends
        graph_def = text_format.Parse(text, message("Graph"))
    except UnicodeDecodeError:
        raise InvalidArgumentError(neither) from None
    except (text_format.ParseError, ValueError) as error:
        said = re.sub(r" : '.*?': ", ": ", str(error), count=1, flags=re.DOTALL)[:300]
        raise InvalidArgumentError(f"{neither}; as text, at {said!r}") from None
    except RecursionError:
        raise InvalidArgumentError("its text is nested too deeply") from None
    if not graph_def.node:
        raise InvalidArgumentError("it has no nodes")
    return graph_def
