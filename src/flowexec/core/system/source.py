"""Find the user's own line among flowexec's stack frames, for errors and warnings."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import warnings
from types import FrameType, TracebackType
from typing import NamedTuple

import numpy as np

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
# NumPy's own Python code may stand between a user's call and a tensor.
_NOT_THE_USERS = _PACKAGE, os.path.dirname(np.__file__) + os.sep


class SourceLine(NamedTuple):
    """A line of a source file. It prints as `file.py:12: the text of the line`."""

    filename: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.filename, self.line).strip()
        return f"{_short_name(self.filename)}:{self.line}: {text}".removesuffix(": ")


def warn_at(source: SourceLine, message: str) -> None:
    warnings.warn_explicit(message, RuntimeWarning, source.filename, source.line)


def _short_name(filename: str) -> str:
    """Return the base name of a file, or a label such as `In[3]` for a notebook's cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    # IPython 7 does not have `format_code_name`.
    name_cell = shell and getattr(shell.compile, "format_code_name", None)
    cell = name_cell and name_cell(filename)
    return str(cell[1]) if cell else os.path.basename(filename)


def users_lines(trace: TracebackType | None) -> list[SourceLine]:
    """Return the lines of a traceback, without those of flowexec, IPython and contextlib."""
    import traceback  # Only errors need it, so `import flowexec` need not wait for it.

    return [
        SourceLine(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(trace)
        if not frame.f_code.co_filename.startswith((_PACKAGE, "<flowexec"))
        and str(frame.f_globals.get("__name__")).partition(".")[0] not in ("IPython", "contextlib")
    ]


def _user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_NOT_THE_USERS) and frame.f_back is not None:
        frame = frame.f_back
    return frame


_shared_line = functools.lru_cache(maxsize=1024)(SourceLine)


def user_line() -> SourceLine:
    """Return the innermost line on the stack that is outside flowexec and NumPy."""
    frame = _user_frame()
    return _shared_line(frame.f_code.co_filename, frame.f_lineno)


def user_module() -> str:
    """Return the name of the module that `user_line` is in."""
    return str(_user_frame().f_globals.get("__name__", "__main__"))
