"""From a path or bytes to a parsed GraphDef, or else to what the file is instead."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from flowexec.core.errors import DataLossError, InvalidArgumentError
from flowexec.formats import recognising
from flowexec.formats.graph_def import envelope, limits
from flowexec.formats.graph_def.schema import message
from flowexec.formats.graph_def.weights import Weights
from flowexec.formats.sources import Source, open_source, saved_model_in

CHECKPOINT_INDEX_ENDING = bytes.fromhex("57fb808b247547db")

_SAVED_MODEL = "it is a SavedModel; open it with fx.load_model"
_ONNX = "it is an ONNX model; open it with fx.load_model, or make a node of it with fx.onnx_op"


class Parsed(NamedTuple):
    message: Any
    weights: Weights
    version: int | None = None  # of flowexec's format

    @property
    def is_saved(self) -> bool:
        """Whether flowexec saved it, rather than another program."""
        return self.version is not None


def parse(source: Source) -> Parsed:
    with _opened(source) as file:
        if version := envelope.version_of(file):
            if (parsed := parse_binary("Graph", file, envelope.SIZE)) is None:
                raise InvalidArgumentError("it is damaged: it does not hold a GraphDef")
            return parsed._replace(version=version)
        if (parsed := parse_binary("Graph", file)) and _has_nodes(parsed.message):
            return parsed
        if kind := _other_format(file):
            raise InvalidArgumentError(kind)
        neither = "it is damaged, or is neither a binary GraphDef nor a text one in UTF-8"
        parsed = parse_text("Graph", file, neither)
    if not parsed.message.node:
        raise InvalidArgumentError("it has no nodes")
    return parsed


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[BinaryIO]:
    if isinstance(source, str | os.PathLike):
        if saved_model_in(Path(source)):
            raise InvalidArgumentError(_SAVED_MODEL)
        if "{" in str(source) and "\n" in str(source) and not os.path.exists(source):
            raise InvalidArgumentError("a str is a path; encode() the text of a graph")
    with open_source(source, limits.FILE_BYTES) as file:
        yield file


def parse_binary(kind: str, file: BinaryIO, start: int = 0) -> Parsed | None:
    """Return the message of type `kind` that fills a file from `start`, or None if none does."""
    size, weights = file.seek(0, os.SEEK_END) - start, Weights()
    file.seek(start)
    try:
        (result := message(kind)).ParseFromString(weights.take_from(file, size, kind))
    except (DecodeError, DataLossError):
        return None
    return Parsed(result, weights)


def parse_text(
    kind: str, file: BinaryIO, refusal: str, prepare: Callable[[str], str] = str
) -> Parsed:
    try:
        file.seek(0)
        text = io.TextIOWrapper(io.BytesIO(file.read()), "utf-8-sig").read()  # with any line ends
        return Parsed(text_format.Parse(prepare(text), message(kind)), Weights())
    except UnicodeDecodeError:
        raise InvalidArgumentError(refusal) from None
    except (text_format.ParseError, ValueError) as error:
        said = re.sub(r" : '.*?': ", ": ", str(error), count=1, flags=re.DOTALL)[:300]
        raise InvalidArgumentError(f"{refusal}; as text, at {said!r}") from None
    except RecursionError:
        raise InvalidArgumentError("its text is nested too deeply") from None


def _has_nodes(graph_def: Any) -> bool:
    """Other protobufs often parse as a GraphDef too, but not into nodes that have ops."""
    return any(node.name and node.op for node in graph_def.node)


def _other_format(file: BinaryIO) -> str | None:
    file.seek(0)
    if not (head := file.read(recognising.HEAD_BYTES)):
        return "it is empty"
    if kind := recognising.other_format(head):
        return kind
    file.seek(max(file.seek(0, os.SEEK_END) - len(CHECKPOINT_INDEX_ENDING), 0))
    if file.read() == CHECKPOINT_INDEX_ENDING:
        return recognising.EXPORT_CHECKPOINT
    if recognising.is_saved_model(head):
        return _SAVED_MODEL
    if (meta := parse_binary("MetaGraph", file)) and _has_nodes(meta.message.graph_def):
        return recognising.EXPORT_CHECKPOINT
    return _ONNX if recognising.is_onnx(head) else None
