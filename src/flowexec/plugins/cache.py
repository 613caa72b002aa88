"""This module caches libraries built from source, under a hash of everything that went into
them.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import platform
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from flowexec.core.errors import FailedPreconditionError
from flowexec.core.system import cache
from flowexec.plugins import toolchain


def built_library(source: Path, flags: Sequence[str]) -> Path:
    """Return the path of the library for `source`, building it unless the cache has it.

    Only a compiler knows which headers a source reads, so each build stores a list of those files.
    A library is reused if the files of some list still have the same contents.
    """
    content = source.read_bytes()
    folder = _folder(str(source), content.hex(), os.getcwd() if flags else "", *flags)
    for listing in filter(cache.is_private_file, folder.glob("*.json")):
        library = folder / f"{_digest_of(map(Path, json.loads(listing.read_bytes())))}.so"
        if cache.is_private_file(library):
            return library
    with _scratch_in(folder) as scratch:
        library, listing = Path(scratch, source.with_suffix(".so").name), Path(scratch, "read")
        listing.touch()
        runtime = runtime_object(flags, toolchain.LANGUAGES[source.suffix])
        others, options = toolchain.split_sources(flags)
        built = toolchain.build([source, *others], library, options, runtime)
        files = sorted(path.absolute() for path in built.files_read)
        digest, started = _digest_of(files), listing.stat().st_mtime_ns
        # If a file was saved during the build, the library may not match it, so the build is
        # repeated.
        is_stale = any(started < x.stat().st_mtime_ns <= library.stat().st_mtime_ns for x in files)
        if not is_stale and source.read_bytes() == content:
            listing.write_text(json.dumps(list(map(str, files))))
            _keep(listing, folder / f"{digest}.json")
            return _keep(library, folder / f"{digest}.so")
    return built_library(source, flags)


def runtime_object(flags: Sequence[str], language: toolchain.Language = toolchain.C) -> Path:
    """Return the path of the compiled runtime, compiling it unless the cache has it."""
    flags = toolchain.debugging_flags(flags)
    target = _folder("runtime", *flags) / "flowexec_runtime.o"
    if not cache.is_private_file(target):
        with _scratch_in(target.parent) as scratch:
            toolchain.compile_runtime(fresh := Path(scratch, target.name), flags, language)
            _keep(fresh, target)
    return target


def _folder(*key: str) -> Path:
    """Return the cache's folder for `key`, with these compilers and this version of our sources."""
    compilers = toolchain.C.compiler(), toolchain.CPP.compiler()
    whole_key = json.dumps([_our_digest(), platform.machine(), compilers, key])
    name = hashlib.sha256(whole_key.encode()).hexdigest()[:32]
    try:
        return cache.private_folder("plugins", name, create=True)
    except OSError as error:
        raise _unusable(error) from None


def _scratch_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder to build in.

    Only a build writes to the cache, so a cache that already has its libraries may be read-only.
    """
    try:
        return tempfile.TemporaryDirectory(dir=folder)
    except OSError as error:
        raise _unusable(error) from None


def _unusable(error: OSError) -> FailedPreconditionError:
    why = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return FailedPreconditionError(
        f"cannot keep builds in the cache ({why}); set FLOWEXEC_CACHE_DIR to a folder of your own"
    )


def _keep(built: Path, target: Path) -> Path:
    """Move a file into the cache, without the access that the umask gave to other users."""
    built.chmod(built.stat().st_mode & 0o700)
    return built.replace(target)


@functools.cache
def _our_digest() -> str:
    """Return a hash of flowexec's own inputs to a build: its flags, runtime and headers."""
    return _digest_of(
        [
            Path(toolchain.__file__),
            *sorted(toolchain.RUNTIME.iterdir()),
            *sorted(toolchain.INCLUDE.rglob("*.h")),
        ]
    )


def _digest_of(files: Iterable[Path]) -> str:
    parts = [hashlib.sha256(x.read_bytes()).digest() if x.is_file() else b"gone" for x in files]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]
