"""This module reads feeds from .npy files, never as pickles, and checks the paths to be written."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import tempfile
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path

from numpy.lib import format as npy

from flowexec.core.errors import InvalidArgumentError, PermissionDeniedError
from flowexec.core.types.dtypes import Array, DType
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
    """Raise unless `path` can be written, and is not one of the `sources` that the command
    reads.
    """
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
