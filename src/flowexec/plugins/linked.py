"""This module tracks the shared libraries that op libraries link to.

A process loads each of those only once, so a rebuilt one would silently run its old code.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flowexec.core.errors import FailedPreconditionError

# An upgrade of the system's own libraries is no reason to refuse a load.
_SYSTEM_FOLDERS = "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/"


class _Linked(NamedTuple):
    origin: Path  # This is the op library that caused it to be loaded.
    digest: bytes


class LinkedLibraries:
    """A hash of each shared library as it was when an op library caused it to be loaded."""

    def __init__(self) -> None:
        self._loaded: dict[Path, _Linked] = {}

    @contextlib.contextmanager
    def recording(self, origin: Path, library: Path) -> Iterator[None]:
        """Record the files that the process loads during the block, other than `library` itself."""
        before = _mapped_code()
        try:
            yield
        finally:
            for path in _mapped_code() - before - {library}:
                if digest := _digest(path):
                    self._loaded[path] = _Linked(origin, digest)

    def check_unchanged(self, origin: Path, content: bytes) -> None:
        """Raise if the op library in `content` needs a library that has changed since it was
        loaded.
        """
        for path, linked in self._loaded.items():
            name = os.fsencode(path.name.partition(".so")[0] + ".so")
            is_needed = linked.origin == origin or re.search(rb"[\0/]" + re.escape(name), content)
            if is_needed and _digest(path) not in (None, linked.digest):
                raise FailedPreconditionError(
                    f"it links to {path}, which has changed since this process loaded it; restart"
                    " Python to use the new build"
                )


def _mapped_code() -> set[Path]:
    """Return the files whose code is in this process, apart from the system's."""
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:  # Some sandboxes have no /proc.
        return set()
    paths = re.findall(r"^\S+ ..x. [^/\n]*(/.*)$", maps, re.MULTILINE)
    return {Path(path) for path in paths if not path.startswith(_SYSTEM_FOLDERS)}


def _digest(path: Path) -> bytes | None:
    """Return a file's hash, or None if it is gone, like the temporary copy of an op library."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return None
