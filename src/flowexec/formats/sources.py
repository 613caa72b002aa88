"""Reading the file that a user names, and naming it in each error."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from flowexec.core.errors import (
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    ResourceExhaustedError,
    error_class,
)

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview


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


def read_file(path: Path, most_bytes: float = math.inf) -> bytes:
    try:
        if path.is_dir():
            raise InvalidArgumentError("it is a folder, not a file")
        _check_size(path.stat().st_size, most_bytes)
        return checked(path.read_bytes(), most_bytes)
    except (OSError, ValueError) as error:
        kind = PermissionDeniedError if isinstance(error, PermissionError) else NotFoundError
        raise kind(getattr(error, "strerror", None) or str(error)) from None


def checked(content: bytes, most_bytes: float) -> bytes:
    _check_size(len(content), most_bytes)
    if content.startswith(b"version https://git-lfs"):
        raise InvalidArgumentError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
    return content


def _check_size(size: int, most: float) -> None:
    if size > most:
        raise ResourceExhaustedError(f"it has {size:,} bytes, and the limit is {most / 1e9:.0f} GB")
