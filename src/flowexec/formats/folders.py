"""Open the files that a model refers to, and refuse any that lies outside the model's folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from flowexec.core.errors import InvalidArgumentError, NotFoundError, OpError, PermissionDeniedError
from flowexec.formats.recording import note_unrepeatable, recorded
from flowexec.formats.sources import LFS_POINTER, refuse_lfs_pointer


class Folder:
    """The folder that holds `model_file`. A model given as bytes has None, and can open no file."""

    def __init__(self, model_file: Path | None) -> None:
        self._root = model_file and Path(os.path.realpath(model_file.parent))
        # In Hugging Face's cache, each file of a model is a link into a folder named "blobs".
        store = model_file and Path(os.path.realpath(model_file)).parent
        self._store = store if store and store.name == "blobs" else None

    def path_of(self, name: str) -> str:
        """Return the path that TensorFlow would give the graph for a file of the model."""
        return os.path.join(self._root or "", name)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        """Yield an open file and its size.

        `name` is either relative to the folder or a result of `path_of`.
        """
        try:
            with recorded(self._opened(name), name) as file:
                refuse_lfs_pointer(file.read(len(LFS_POINTER)), f"its file {self._shown(name)!r}")
                size = file.seek(0, os.SEEK_END)
                file.seek(0)
                yield file, size
        except OpError:
            # The reader may carry on without this file, which a later load might find.
            note_unrepeatable()
            raise

    def read(self, name: str) -> bytes:
        with self.open(name) as (file, _):
            return file.read()

    def _shown(self, name: str) -> str:
        """Return `name` relative to the folder, for an error message."""
        return name.removeprefix(os.path.join(self._root or "", ""))

    def _opened(self, name: str) -> BinaryIO:
        if self._root is None:
            raise InvalidArgumentError(
                f"it needs its file {name!r}, so give the path of its folder rather than bytes"
            )
        shown = self._shown(name)
        try:
            path = Path(os.path.realpath(self._root / name))
            self._require_inside(Path(os.path.normpath(self._root / name)), path, shown)
            if path.exists() and not path.is_file():  # Opening a pipe could block for ever.
                raise InvalidArgumentError(f"its {shown!r} is not a plain file")
            return path.open("rb")
        except (OSError, ValueError) as error:
            kind = PermissionDeniedError if isinstance(error, PermissionError) else NotFoundError
            why = getattr(error, "strerror", None) or error
            raise kind(f"its file {shown!r} cannot be read: {why}") from None

    def _require_inside(self, written: Path, real: Path, shown: str) -> None:
        """Raise if a path leaves the folder, either as it is written or once links are resolved."""
        assert self._root is not None
        if not written.is_relative_to(self._root):
            raise PermissionDeniedError(f"it names the file {shown!r}, which is outside its folder")
        if not real.is_relative_to(self._root) and real.parent != self._store:
            raise PermissionDeniedError(
                f"its file {shown!r} is a link that leads outside its folder; if you trust it, copy"
                " the folder with `cp -rL`"
            )
