"""Finding the user's own line among the engine's frames."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class SourceLine(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.filename, self.line).strip()
        return f"{os.path.basename(self.filename)}:{self.line}: {text}".removesuffix(": ")

    def warn(self, message: str) -> None:
        """Issue a warning that points at this line."""
        warnings.warn_explicit(message, RuntimeWarning, self.filename, self.line)


def _user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back is not None:
        frame = frame.f_back
    return frame


_shared_line = functools.lru_cache(maxsize=1024)(SourceLine)


def user_line() -> SourceLine:
    frame = _user_frame()
    return _shared_line(frame.f_code.co_filename, frame.f_lineno)


def user_module() -> str:
    return str(_user_frame().f_globals.get("__name__", "__main__"))
