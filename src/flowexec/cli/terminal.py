"""This module parses the command's arguments, and prints text safely in any terminal or
encoding.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, TextIO

from flowexec.core.errors import suggestion
from flowexec.display.wording import aligned, printable


class Parser(argparse.ArgumentParser):
    """An argument parser that suggests a correction for a misspelt option."""

    def __init__(self, **settings: Any) -> None:
        self._known_options: list[str] = []
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self._known_options += action.option_strings
        return action

    def parse_all(self, words: Sequence[str]) -> argparse.Namespace:
        """Parse `words`, and exit with a usage error if any is left over."""
        options, rest = self.parse_known_args(words)
        for word in rest:
            if word.startswith("-"):
                option = word.partition("=")[0]
                hint = suggestion(option, self._known_options)
                self.error(f"there is no option {option}{hint}")
        if rest:
            self.error(f"unexpected {rest[0]!r}; give one MODEL, and one value to each option")
        return options

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def seconds(word: str) -> float:
    """Parse an option that is a length of time."""
    with contextlib.suppress(ValueError):
        if float(word) > 0:
            return float(word)
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {word!r}")


def table(rows: Iterable[Sequence[str]], indent: str = "") -> list[str]:
    return [indent + line for line in aligned(list(map(printable, row)) for row in rows)]


def show(lines: Iterable[str]) -> None:
    _write(sys.stdout, lines)


def show_error(message: str) -> None:
    _write(sys.stderr, message.expandtabs().split("\n"))


def flush() -> None:
    """Flush stdout. If that fails, point stdout at the null device and raise."""
    try:
        print(end="", flush=True)
    except OSError:
        # Python would otherwise try again as it exits, and report that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    """Print lines, escaping control characters and whatever the stream's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)
