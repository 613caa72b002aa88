"""The shared libraries that op libraries link to, which a process can load only once."""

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
    origin: Path  # of the op library that brought it in
    digest: bytes


class LinkedLibraries:
    """Remembers what each one held when it was loaded, so that old code never passes for new."""

    def __init__(self) -> None:
        self._loaded: dict[Path, _Linked] = {}

    @contextlib.contextmanager
    def recording(self, origin: Path, library: Path) -> Iterator[None]:
        """Note the files that the process loads meanwhile, other than `library` itself."""
        before = _mapped_code()
        try:
            yield
        finally:
            for path in _mapped_code() - before - {library}:
                if digest := _digest(path):
                    self._loaded[path] = _Linked(origin, digest)

    def check_unchanged(self, origin: Path, content: bytes) -> None:
        """Raise if the op library in `content` would call an earlier build of one."""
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
    """Return None for a file that has gone, as the copy that an op library is loaded from has."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return None
