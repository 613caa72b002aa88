"""Opening a library's file, once it is sure that this will not bring the process down."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import struct
import tempfile
from pathlib import Path

from flowexec.core.errors import FailedPreconditionError, InvalidArgumentError
from flowexec.core.system import cpython
from flowexec.plugins.bridge import ABI_VERSION, Runtime
from flowexec.plugins.toolchain import require_linux

_REBUILD = "build it from its source with `python -m flowexec build`"
# Of a 64-bit ELF header: the machine, and the start, row size and rows of the table of sections.
_HEADER = struct.Struct("=18xH20xQ10xHH")
_MACHINES = {"x86_64": 62, "aarch64": 183}
# A name among those of the libraries that it needs. Any text or path may have the mere word.
_NEEDS_TENSORFLOW = re.compile(rb"\0libtensorflow\w*\.so[.\d]*\0")

_opened_in_place: set[Path] = set()


def open_library(path: Path, content: bytes) -> Runtime:
    """Load `content`, which was read from `path`. It is never unloaded: its threads may live on.

    It is loaded from a copy, as dlopen would answer a path that it knows with the old code, and
    as writing over a loaded file crashes the process. The copy is made beside the original, where
    `$ORIGIN` means the same. A read-only folder has no room for one, so there the first build is
    opened in place, and later ones from the folder for temporary files.
    """
    _check_interpreter()
    _check_file(content)
    with contextlib.ExitStack() as stack:
        try:
            folder = path.parent if os.access(path.parent, os.W_OK) else None
            if folder is None and path not in _opened_in_place:
                library = ctypes.PyDLL(str(path))
                _opened_in_place.add(path)
                return Runtime(library)
            copy = tempfile.NamedTemporaryFile(prefix=f".{path.name}.", dir=folder)  # noqa: SIM115
            stack.enter_context(copy).write(content)
            copy.flush()
            path = Path(copy.name)
            return Runtime(ctypes.PyDLL(str(path)))
        except (OSError, AttributeError) as error:
            raise FailedPreconditionError(str(error).removeprefix(f"{path}: ")) from None


def _check_interpreter() -> None:
    require_linux()
    if not cpython.has_gil():  # It guards the runtime's table of calls.
        raise FailedPreconditionError(
            "op libraries need the GIL, and this Python is free-threaded; set PYTHON_GIL=1"
        )
    try:
        cpython.check_layout()
    except RuntimeError as error:
        raise FailedPreconditionError(str(error)) from None


def _check_file(content: bytes) -> None:
    if not content.startswith(b"\x7fELF") or len(content) < _HEADER.size:
        raise InvalidArgumentError("it is neither a shared library nor a C or C++ source")
    machine, start, size, count = _HEADER.unpack_from(content)
    if machine != _MACHINES.get(ours := platform.machine(), machine):
        # dlopen would say that there is no such file.
        raise FailedPreconditionError(f"it was built for another CPU than {ours}; {_REBUILD}")
    if len(content) < start + size * count:
        raise InvalidArgumentError(f"the file is cut short; copy it again, or {_REBUILD}")
    marker = re.search(rb"flowexec op library, ABI (\d+);", content)
    has_its_symbols = not marker and re.search(rb"TF_New|10tensorflow", content)
    if has_its_symbols or _NEEDS_TENSORFLOW.search(content):
        raise FailedPreconditionError(f"it was built against TensorFlow; {_REBUILD}")
    if not marker:
        raise FailedPreconditionError(f"it was not built for flowexec; {_REBUILD}")
    if int(marker[1]) != ABI_VERSION:
        raise FailedPreconditionError(
            f"it was built for ABI version {int(marker[1])}, and this flowexec has version"
            f" {ABI_VERSION}; {_REBUILD}"
        )
