"""Write a file atomically, and turn the operating system's errors into `OpError`s."""

from __future__ import annotations

import errno
import functools
import os
import secrets
import shutil
from pathlib import Path

from flowexec.core.errors import (
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    ResourceExhaustedError,
)

_KINDS: dict[int | None, type[OpError]] = {
    errno.ENOENT: NotFoundError,
    errno.EACCES: PermissionDeniedError,
    errno.EPERM: PermissionDeniedError,
    errno.ENOSPC: ResourceExhaustedError,
}


def write_atomically(path: Path, *parts: bytes | bytearray | memoryview) -> None:
    """Write `parts` to `path`, so that the file is either replaced whole or left as it was.

    A symbolic link is followed, and an existing file keeps its permissions.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is not an ordinary file")
    temporary = target.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        try:
            # The new content of a private file must not be readable while it is written.
            mode = 0o600 if target.exists() else 0o666
            with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise file_error(error, f"cannot write {path}: ") from None


def file_error(error: OSError, prefix: str = "") -> OpError:
    """Return the `OpError` that corresponds to `error`, with `prefix` before its message."""
    return _KINDS.get(error.errno, InvalidArgumentError)(f"{prefix}{error.strerror}")
