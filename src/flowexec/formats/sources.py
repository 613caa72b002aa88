"""Open the file that a user gives, and put its name in every error about it."""

from __future__ import annotations

import contextlib
import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from flowexec.core.errors import (
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    ResourceExhaustedError,
    error_class,
)
from flowexec.formats.recording import recorded

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def naming(source: Source, verb: str) -> Iterator[None]:
    """Make each error in the block say which file it is about."""
    try:
        yield
    except OpError as error:
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        # A string of several lines is more likely a graph's text than its path.
        name = "the graph" if path is None or "\n" in str(path) else path
        raise error_class(error.code)(f"cannot {verb} {name[:500]}: {error}") from None
    except MemoryError:
        raise ResourceExhaustedError(f"there is not enough memory to {verb} the graph") from None


def saved_model_in(folder: Path) -> Path | None:
    """Return the file that holds the graphs of the SavedModel in `folder`, if it has one."""
    files = (folder / name for name in ("saved_model.pb", "saved_model.pbtxt"))
    return next(filter(os.path.isfile, files), None)


def open_source(source: Source, most_bytes: float = math.inf) -> BinaryIO:
    """Open a source as a seekable file. A pipe or a device is first read into memory."""
    return recorded(_opened(source, most_bytes), None)


def _opened(source: Source, most_bytes: float) -> BinaryIO:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(checked(bytes(source), most_bytes))
    if not isinstance(source, str | os.PathLike):
        advice = "; call its SerializeToString()" * hasattr(source, "SerializeToString")
        raise InvalidArgumentError(f"give a path or bytes, not a {type(source).__name__}{advice}")
    if not os.path.isfile(path := Path(source)):
        return io.BytesIO(read_file(path, most_bytes))
    with _reading():
        _check_size(path.stat().st_size, most_bytes)
        with path.open("rb") as file:
            refuse_lfs_pointer(file.read(len(LFS_POINTER)), "it")
        return path.open("rb")


def read_file(path: Path, most_bytes: float = math.inf) -> bytes:
    with _reading():
        if path.is_dir():
            raise InvalidArgumentError("it is a folder, not a file")
        _check_size(path.stat().st_size, most_bytes)
        return checked(path.read_bytes(), most_bytes)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        kind = PermissionDeniedError if isinstance(error, PermissionError) else NotFoundError
        raise kind(getattr(error, "strerror", None) or str(error)) from None


def checked(content: bytes, most_bytes: float) -> bytes:
    """Return `content`, unless it is too large or is a Git LFS pointer."""
    _check_size(len(content), most_bytes)
    refuse_lfs_pointer(content, "it")
    return content


def refuse_lfs_pointer(head: bytes, what: str) -> None:
    if head.startswith(LFS_POINTER):
        raise InvalidArgumentError(
            f"{what} is a Git LFS pointer; fetch the file with `git lfs pull`"
        )


def _check_size(size: int, most: float) -> None:
    if size > most:
        raise ResourceExhaustedError(f"it has {size:,} bytes, and the limit is {most / 1e9:.0f} GB")
