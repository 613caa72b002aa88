"""Putting a region's native pieces next to each other, so that each run of them is one call."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from flowexec.compiler.program import Instruction
from flowexec.compiler.statements import Piece, instructions_of

# A run may have to be written out as Python, which is slow to compile when it is long.
_MAX_INSTRUCTIONS = 1000
# Of the plain statements that are moved out of a run's way. What they give or take lives longer.
_MAX_MOVED = 8


class _Run:
    """Native pieces, with the plain instructions that go before them and those that go after."""

    def __init__(self) -> None:
        self.before: list[Instruction] = []
        self.pieces: list[Piece] = []
        self.after: list[Instruction] = []
        self._inside: set[Instruction] = set()

    def take_native(self, piece: Piece) -> bool:
        instructions = instructions_of(piece)
        if len(self._inside) + len(instructions) > _MAX_INSTRUCTIONS or any(
            other in self.after for x in instructions for other in x.dependencies()
        ):
            return False
        self.pieces.append(piece)
        self._inside.update(instructions)
        return True

    def take_plain(self, instruction: Instruction) -> bool:
        if len(self.before) + len(self.after) >= _MAX_MOVED:
            return False
        follows = any(x in self._inside or x in self.after for x in instruction.dependencies())
        (self.after if follows else self.before).append(instruction)
        return True


def find_runs(
    statements: Sequence[Piece], plain: Container[Piece]
) -> Iterator[Instruction | list[Piece]]:
    """The plain instructions and the runs of the others, in an order that they can run in."""
    run = _Run()
    for statement in statements:
        if isinstance(statement, Instruction) and statement in plain:
            if not (run.pieces and run.take_plain(statement)):
                yield from _in_order(run)
                run = _Run()
                yield statement
        elif not run.take_native(statement):
            yield from _in_order(run)
            run = _Run()
            run.take_native(statement)
    yield from _in_order(run)


def _in_order(run: _Run) -> list[Instruction | list[Piece]]:
    return [*run.before, run.pieces, *run.after] if run.pieces else []
