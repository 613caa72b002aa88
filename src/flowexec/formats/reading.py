"""From a path or bytes to a parsed GraphDef, or else to what the file is instead."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from flowexec.core.errors import (
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    ResourceExhaustedError,
    error_class,
)
from flowexec.formats import envelope, limits
from flowexec.formats.schema import message

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

FREEZE = "freeze it into a GraphDef with TensorFlow's convert_variables_to_constants_v2"
_SAVED_MODEL = f"it is a SavedModel; load it in TensorFlow, and {FREEZE}"
_CHECKPOINT = f"it is part of a checkpoint; restore the model in TensorFlow, and {FREEZE}"
_KERAS = f"it is a Keras model or its weights; load it in Keras, and {FREEZE}"
_SIGNATURES = {
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the model with `git lfs pull`",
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
    is_saved: bool  # by flowexec, rather than exported from elsewhere


@contextlib.contextmanager
def naming(source: Source, verb: str) -> Iterator[None]:
    """Make each error in the block say which file it is about."""
    try:
        yield
    except OpError as error:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the graph"
        raise error_class(error.code)(f"cannot {verb} {name[:500]}: {error}") from None
    except MemoryError:
        raise ResourceExhaustedError(f"there is not enough memory to {verb} the graph") from None


def parse(source: Source) -> Parsed:
    content = read_bytes(source)
    if envelope.is_saved(content):
        if (graph_def := _parsed("Graph", memoryview(content)[envelope.SIZE :])) is None:
            raise InvalidArgumentError("it is damaged: it does not hold a GraphDef")
        return Parsed(graph_def, True)
    if not content:
        raise InvalidArgumentError("it is empty")
    graph_def = _parsed("Graph", content)
    if not _has_nodes(graph_def):
        if kind := _other_format(content):
            raise InvalidArgumentError(kind)
        graph_def = _from_text(content)
    return Parsed(graph_def, False)


def read_bytes(source: Source) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        _check_size(memoryview(source).nbytes)
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        advice = "; call its SerializeToString()" * hasattr(source, "SerializeToString")
        raise InvalidArgumentError(f"give a path or bytes, not a {type(source).__name__}{advice}")
    path = Path(source)
    try:
        if path.is_dir():
            is_model = any(path.glob("saved_model.pb*"))
            raise InvalidArgumentError(_SAVED_MODEL if is_model else "it is a folder, not a file")
        _check_size(path.stat().st_size)
        return path.read_bytes()
    except (OSError, ValueError) as error:
        if "{" in str(source) and "\n" in str(source):
            raise InvalidArgumentError("a str is a path; encode() the text of a graph") from None
        kind = PermissionDeniedError if isinstance(error, PermissionError) else NotFoundError
        raise kind(getattr(error, "strerror", None) or str(error)) from None


def _check_size(size: int) -> None:
    if size > limits.FILE_BYTES:
        raise ResourceExhaustedError(f"it has {size:,} bytes, and the limit is 2 GB")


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
        graph_def = text_format.Parse(content.decode("utf-8-sig"), message("Graph"))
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
