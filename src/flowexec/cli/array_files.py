"""Feeds from .npy files, and results to an .npz file. Neither ever holds a pickle."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import tempfile
import tokenize
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from flowexec.core.dtypes import Array, DType
from flowexec.core.errors import InvalidArgumentError, PermissionDeniedError
from flowexec.core.files import write_atomically
from flowexec.formats.graph_def.tensors import as_bytes
from flowexec.formats.sources import naming, read_file


def read_feed(path: str, dtype: DType) -> Array:
    with naming(path, "read"):
        content = read_file(Path(path))
        if content.startswith(b"PK"):
            raise InvalidArgumentError("it is an archive; save each feed by itself, with np.save")
        if not content.startswith(npy.MAGIC_PREFIX):
            raise InvalidArgumentError("it is not a .npy file; write it with np.save")
        try:
            array: Array = npy.read_array(io.BytesIO(content), allow_pickle=False)
        except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
            if "allow_pickle" in str(error):
                raise InvalidArgumentError(
                    "it holds pickled objects, which are never loaded; save numbers, or text"
                    " with .astype(str)"
                ) from None
            raise InvalidArgumentError(f"it is damaged: {error}") from None
    # np.save writes bfloat16 as pairs of raw bytes.
    return array.view(dtype) if dtype.name == "bfloat16" and array.dtype == "V2" else array


def check_writable(path: str, sources: Iterable[str]) -> None:
    with naming(path, "write"), _os_errors_as_ours():
        if not os.path.basename(path) or os.path.isdir(path):
            raise InvalidArgumentError("give the name of a file, not of a folder")
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise InvalidArgumentError("it is not an ordinary file")
            if any(os.path.exists(x) and os.path.samefile(x, path) for x in sources):
                raise InvalidArgumentError("that would replace a file that this run reads")
            if not os.access(path, os.W_OK):
                raise PermissionDeniedError("it is read-only")
        if not (folder := Path(path).resolve().parent).is_dir():
            raise InvalidArgumentError(f"there is no folder {folder}")
        tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def _os_errors_as_ours() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgumentError(error.strerror) from None


def write_results(path: str, results: Mapping[str, Array]) -> None:
    """Not with np.savez, which takes names as keywords, among its own."""
    with naming(path, "write"), zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, _storable(name, array), allow_pickle=False)
    write_atomically(Path(path), content.getvalue())


def _storable(name: str, array: Array) -> Array:
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if not array.dtype.hasobject:
        return array
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise InvalidArgumentError(f"{name!r} holds objects other than text, which need a pickle")
    is_text = all(isinstance(item, str) for item in items)
    items = items if is_text else list(map(as_bytes, items))
    stored = np.array(items, str if is_text else bytes)
    if stored.tolist() != items:
        raise InvalidArgumentError(
            f"{name!r} has a string that ends in a zero byte, which NumPy's strings would lose"
        )
    return stored.reshape(array.shape)
