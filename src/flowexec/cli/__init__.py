"""`python -m flowexec`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from flowexec.cli import build
from flowexec.core.errors import OpError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m flowexec")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("build", help=build.SUMMARY, add_help=False)
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser.parse_args(words[:1])
    try:
        build.run(words[1:])
    except OpError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
