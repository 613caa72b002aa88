"""This package is the `flowexec` command.

Each subcommand is a module with a `run` function, and is imported only when it is run: `inspect`,
`run`, `bench` and `build`. The first three open their model through `models`. `feeding` and
`array_files` read the inputs, `result_files` writes the results, and `terminal` parses and prints.

Feeds and results are never pickles, and a result never replaces a file that the command reads.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from flowexec.cli import terminal
from flowexec.core.errors import OpError, suggestion

_COMMANDS = {
    "inspect": "show a model's inputs, outputs, ops, weights and unsupported nodes",
    "run": "run a model on arrays from .npy files",
    "bench": "time a model's load and its calls, and show its memory and costliest nodes",
    "build": "compile C and C++ ops into a library for fx.load_op_library",
}
_INTERRUPTED = 130  # as a shell reports SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    An expected error is printed without a traceback.
    """
    try:
        try:
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        finally:
            terminal.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return 0
    except KeyboardInterrupt:
        terminal.show_error("interrupted")
        return _INTERRUPTED
    except (OpError, OSError, MemoryError) as error:
        terminal.show_error(f"error: {_message(error)}")
        return 1
    return 0


def _dispatch(words: list[str]) -> None:
    """Import the subcommand that the first word names, and run it on the other words."""
    parser = terminal.Parser(prog="flowexec", epilog="Each command has its own --help.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    if words and words[0] not in _COMMANDS and (hint := suggestion(words[0], _COMMANDS)):
        parser.error(f"there is no command {words[0]!r}{hint}")
    name = parser.parse_args(words[:1]).command
    summary = _COMMANDS[name]
    own_parser = terminal.Parser(
        prog=f"flowexec {name}", description=f"{summary[0].upper()}{summary[1:]}."
    )
    importlib.import_module(f"flowexec.cli.{name}").run(own_parser, words[1:])


def _message(error: Exception) -> str:
    """Return an error's text, without the details that mean nothing on the command line."""
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    if isinstance(error, OpError):
        # A command runs a single step, and no line of the user's code made the node.
        error.step_id = None
        error._details = tuple(x for x in error._details if not x.startswith("created at "))
    return str(error)
