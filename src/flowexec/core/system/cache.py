"""This module keeps results that are slow to compute in the user's cache folder, across processes.

An entry is one file, which holds a checksum and then the content. Its name is a hash of the
caller's key, flowexec's own source, and the versions of Python and NumPy. Entries hold code, so an
entry is read only if no other user could have written it. A fault in the cache is treated as a
miss, and never raises an error.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from flowexec.core import IMPORTED_AT_NS

MAX_BYTES = 512 << 20
MAX_ENTRY_BYTES = MAX_BYTES // 4

_BLOCK_BYTES = 4096  # This is the least space that a file takes on disk.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CLOCK_TICK_NS = 10_000_000  # A file's times may lag the clock by this much.
_ENTRY_OR_TEMPORARY = r"[0-9a-f]{64}(\.[0-9a-f]+)?"
_PACKAGE = str(Path(__file__).parents[2])


def load(key: str) -> bytes | None:
    """Return what was stored under `key`, or None if there is no intact and private entry."""
    try:
        name = _name_of(key)
        path = private_folder("entries") / name
        if not is_private_file(path):
            return None
        with open(path, "rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(name, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction removes the entries with the oldest times first.
    return content


def store(key: str, content: bytes) -> None:
    """Store `content` under `key` if the folder allows it. If writers race, the last one wins."""
    if len(content) > MAX_ENTRY_BYTES:
        return
    with contextlib.suppress(OSError):
        _SOURCE.check_if_more_was_imported()
        name = _name_of(key)
        folder = private_folder("entries", create=True)
        _make_room(folder, _CHECKSUM_BYTES + len(content))
        temporary = folder / f"{name}.{os.urandom(8).hex()}"
        try:
            # There is no fsync, since the checksum exposes an entry that a crash has cut short.
            with open(temporary, "xb", opener=_open_privately) as file:
                file.writelines([_checksum(name, content), content])
            temporary.replace(folder / name)
        finally:
            temporary.unlink(missing_ok=True)


def _root() -> Path:
    if chosen := os.environ.get("FLOWEXEC_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    # If the user has no home folder, platformdirs raises an error. Older versions leave a `~` in
    # the path instead.
    with contextlib.suppress(RuntimeError):
        if (usual := Path(platformdirs.user_cache_dir("flowexec"))).is_absolute():
            return usual
    raise FileNotFoundError(errno.ENOENT, "the user has no home folder")


def private_folder(*names: str, create: bool = False) -> Path:
    """Return the real path of a folder in the cache that no other user can change or replace.

    Raise `OSError` if the folder is missing or is not private. The path is checked from the root
    down, so that another user cannot swap a folder after it has been checked.
    """
    folder = Path(os.path.realpath(_root().joinpath(*names)))
    for path in [*reversed(folder.parents), folder]:
        if create and not os.path.lexists(path):
            path.mkdir(mode=0o700, exist_ok=True)
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a folder")
        if not _is_private(status, is_parent=path != folder):
            raise PermissionError(errno.EACCES, f"other users can write to {path}")
    # Windows' mode bits say nothing about other users, but Windows keeps them out of a user's
    # profile.
    if sys.platform == "win32" and not folder.is_relative_to(os.path.expanduser("~")):
        raise PermissionError(errno.EACCES, f"{folder} is outside the user's profile")
    return folder


def is_private_file(path: Path) -> bool:
    """Return whether `path`, in a private folder, is a plain file that no other user can write."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and _is_private(status)


def _is_private(status: os.stat_result, *, is_parent: bool = False) -> bool:
    if sys.platform == "win32":
        return True
    # In a sticky folder such as /tmp, others can add names, but cannot replace ours.
    is_guarded = is_parent and bool(status.st_mode & stat.S_ISVTX)
    is_shared = bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    return status.st_uid in (0, os.geteuid()) and (is_guarded or not is_shared)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _name_of(key: str) -> str:
    whole_key = ascii((_SOURCE.digest(), sys.version, np.__version__, key))
    return hashlib.sha256(whole_key.encode()).hexdigest()


def _checksum(name: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(name.encode())
    checksum.update(content)
    return checksum.digest()


def _make_room(folder: Path, size: int) -> None:
    """Evict the least recently used entries, so that `size` more bytes stay within `MAX_BYTES`.

    Listing the folder is slow, so each eviction frees some slack, and the next runs only when the
    slack is used up. To count what they have written since then, processes append one byte per
    block to a shared file.
    """
    slack = MAX_BYTES // 16
    with open(folder / "written", "ab", buffering=0, opener=_open_privately) as counter:
        counter.write(bytes(_blocks(size)))
        if counter.tell() <= _blocks(slack):
            return
        counter.truncate(0)
    entries = []
    for name in os.listdir(folder):
        if re.fullmatch(_ENTRY_OR_TEMPORARY, name):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(os.path.join(folder, name))
                entries.append((status.st_mtime_ns, _blocks(status.st_size), name))
    room = _blocks(MAX_BYTES) - _blocks(slack) - _blocks(size)
    for _, blocks, name in sorted(entries, reverse=True):
        room -= blocks
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(folder / name)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


class _Source:
    """The digest of flowexec's own source.

    If the source is edited or upgraded while a process runs, the process may hold a mix of old and
    new code, which no digest describes. `digest` then raises `OSError`, which turns the cache off
    for that process.
    """

    def __init__(self) -> None:
        self._digest: str | None = None
        self._has_changed = False
        self._modules_when_checked = 0

    def digest(self) -> str:
        if self._digest is None:
            digest, paths = xxhash.xxh3_128(), list(_source_files())
            for path in paths:
                with open(path, "rb", buffering=0) as file:
                    digest.update(os.fsencode(path.removeprefix(_PACKAGE)) + b"\0")
                    digest.update(file.readall() + b"\0")
            self._check(paths)
            self._digest = digest.hexdigest()
        if self._has_changed:
            raise OSError("flowexec's source has changed since it was imported")
        return self._digest

    def check_if_more_was_imported(self) -> None:
        """Check the source again if a module may have been imported since the last check."""
        if self._digest is not None and len(sys.modules) != self._modules_when_checked:
            self._check(_source_files())

    def _check(self, paths: Iterable[str]) -> None:
        self._modules_when_checked = len(sys.modules)
        # An installer can set a file's modification time back, but not its ctime.
        latest = max(os.stat(path).st_ctime_ns for path in paths)
        if latest > IMPORTED_AT_NS - _CLOCK_TICK_NS:
            self._has_changed = True


def _source_files(folder: str = _PACKAGE) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _source_files(entry.path)


_SOURCE = _Source()
