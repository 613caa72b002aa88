"""Choose the reader for a model. Each reader is imported only when a model needs it."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from flowexec.core.errors import InvalidArgumentError, missing_extra
from flowexec.formats import recognising
from flowexec.formats.signatures import Request, Signature
from flowexec.formats.sources import Source, open_source, read_file, saved_model_in

# A reader adds the model's nodes to the graph in scope, with a stand-in for any that cannot run.
Reader = Callable[[Source, Request], Signature]


def reader_of(source: Source) -> tuple[Reader, Source]:
    """Detect a model's format from its content, and return the reader and the file to give it."""
    source = file_of(source)
    head = head_of(source)
    if recognising.is_onnx(head):
        try:
            from flowexec.formats.onnx.importing import read_model
        except ImportError as error:
            raise missing_extra("onnx", "a package", error) from None
        return read_model, source
    # A SavedModel may omit its version. Then only the file's name distinguishes it from a GraphDef.
    is_named = isinstance(source, str | os.PathLike) and Path(source).name == "saved_model.pb"
    if recognising.is_saved_model(head) or (is_named and head.startswith(b"\x12")):
        from flowexec.formats.saved_model import importing

        return importing.read_model, source
    from flowexec.formats.importing import interfaces

    return interfaces.read_model, source


def file_of(source: Source) -> Source:
    """Return a model's main file, as a path or bytes that can be read more than once."""
    if not isinstance(source, str | os.PathLike) or not os.path.exists(source):
        return source
    if os.path.isdir(source):
        return _file_in(Path(source))
    # The latter reads a pipe or a device into memory.
    return source if os.path.isfile(source) else read_file(Path(source))


def head_of(source: Source) -> bytes:
    """Return the first bytes of a plain file, or of the bytes that were given."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source[: recognising.HEAD_BYTES])
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return b""  # The GraphDef's reader says what is wrong.
    with open_source(source) as file:
        return file.read(recognising.HEAD_BYTES)


def _file_in(folder: Path) -> Path:
    """Return the main file of the SavedModel in `folder`, or raise an error that says what is
    there.
    """
    if file := saved_model_in(folder):
        return file
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        entries = []
    if models := [x.name for x in entries if saved_model_in(x) or x.suffix == ".onnx"]:
        raise InvalidArgumentError(f"it is a folder of models; give one of {models[:8]}")
    for entry in entries:
        if entry.is_file() and (kind := recognising.other_format(head_of(entry))):
            raise InvalidArgumentError(f"it has no saved_model.pb, and as for {entry.name}, {kind}")
    raise InvalidArgumentError("it is a folder with no saved_model.pb in it")
