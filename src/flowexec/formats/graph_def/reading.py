"""Parse a path or bytes as a GraphDef, or raise an error that says what the file is instead."""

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
    """A parsed message, and the large tensors that were taken out of it."""

    message: Any
    weights: Weights
    version: int | None = None  # The version of flowexec's format, if flowexec wrote it.

    @property
    def is_saved(self) -> bool:
        """Whether flowexec, rather than another program, wrote the file."""
        return self.version is not None


def parse(source: Source) -> Parsed:
    """Parse a saved graph, a binary GraphDef or a text GraphDef."""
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
    """Parse the rest of a file from `start` as a message of type `kind`, or return None."""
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
    """Parse a file in protobuf's text format, after passing its text through `prepare`.

    If the file does not parse, the error starts with `refusal`.
    """
    try:
        file.seek(0)
        # The wrapper also normalises line ends.
        text = io.TextIOWrapper(io.BytesIO(file.read()), "utf-8-sig").read()
        return Parsed(text_format.Parse(prepare(text), message(kind)), Weights())
    except UnicodeDecodeError:
        raise InvalidArgumentError(refusal) from None
    except (text_format.ParseError, ValueError) as error:
        said = re.sub(r" : '.*?': ", ": ", str(error), count=1, flags=re.DOTALL)[:300]
        raise InvalidArgumentError(f"{refusal}; as text, at {said!r}") from None
    except RecursionError:
        raise InvalidArgumentError("its text is nested too deeply") from None


def _has_nodes(graph_def: Any) -> bool:
    """Return whether any node has a name and an op.

    Other protobufs often parse as a GraphDef too, but they do not give such nodes.
    """
    return any(node.name and node.op for node in graph_def.node)


def _other_format(file: BinaryIO) -> str | None:
    """Return a description of a file that is not a GraphDef, if its format is recognised."""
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
