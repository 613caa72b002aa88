"""Writing a file whole, or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from pathlib import Path

from flowexec.core.errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
)


def write_atomically(path: Path, *parts: bytes) -> None:
    """Through a link, and keeping the permissions of a file that is there."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is not an ordinary file")
    draft = target.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        try:
            with draft.open("xb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        kinds = {
            errno.ENOENT: NotFoundError,
            errno.EACCES: PermissionDeniedError,
            errno.ENOSPC: ResourceExhaustedError,
        }
        kind = kinds.get(error.errno or 0, InvalidArgumentError)
        raise kind(f"cannot write {path}: {error.strerror}") from None
