"""Finding the user's own line among the engine's frames."""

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
    filename: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.filename, self.line).strip()
        return f"{_short_name(self.filename)}:{self.line}: {text}".removesuffix(": ")


def warn_at(source: SourceLine, message: str) -> None:
    warnings.warn_explicit(message, RuntimeWarning, source.filename, source.line)


def _short_name(filename: str) -> str:
    """A notebook's cell is `In[3]`, rather than the name of its temporary file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = shell and getattr(shell.compile, "format_code_name", None)  # Not in IPython 7.
    cell = name_cell and name_cell(filename)
    return str(cell[1]) if cell else os.path.basename(filename)


def users_lines(trace: TracebackType | None) -> list[SourceLine]:
    """The lines of a traceback, without the engine's and the notebook's own."""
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
    frame = _user_frame()
    return _shared_line(frame.f_code.co_filename, frame.f_lineno)


def user_module() -> str:
    return str(_user_frame().f_globals.get("__name__", "__main__"))
