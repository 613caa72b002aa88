"""This module opens a library's file, after checking that doing so will not crash the process."""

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
# This reads from a 64-bit ELF header the machine, and the section table's offset, entry size and
# number of entries.
_HEADER = struct.Struct("=18xH20xQ10xHH")
_MACHINES = {"x86_64": 62, "aarch64": 183}
# This matches a whole entry among the needed libraries, since any text or path may contain the word
# alone.
_NEEDS_TENSORFLOW = re.compile(rb"\0libtensorflow\w*\.so[.\d]*\0")

_opened_in_place: set[Path] = set()


def open_library(path: Path, content: bytes) -> Runtime:
    """Load `content`, which was read from `path`. It is never unloaded, as its threads may live on.

    It is loaded from a copy for two reasons: dlopen returns the old code for a path that it knows,
    and writing over a loaded file crashes the process. The copy is made beside the original, so
    that `$ORIGIN` means the same. If that folder is read-only, the first build is opened in place,
    and later ones are copied to the folder for temporary files.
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
    if not cpython.has_gil():  # The GIL guards the runtime's table of calls.
        raise FailedPreconditionError(
            "op libraries need the GIL, and this Python is free-threaded; set PYTHON_GIL=1"
        )
    try:
        cpython.check_layout()
    except RuntimeError as error:
        raise FailedPreconditionError(str(error)) from None


def _check_file(content: bytes) -> None:
    """Raise unless `content` is a whole library, built for this CPU and this version of the ABI."""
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
