"""Putting a region's pieces next to each other, so that each run of them is one call."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import TypeAlias

from flowexec.compiler.fusion.pieces import Layer, Piece, SizeArithmetic
from flowexec.compiler.ir import Instruction, Value

# A call that breaks a requirement runs again on the plain kernels, so this bounds what is lost.
_MAX_INSTRUCTIONS = 2000
# Of the statements that are moved out of a run's way. What they give or take lives longer.
_MAX_MOVED = 8

Item: TypeAlias = Instruction | Piece


class _Run:
    """Pieces, with the other statements that go before them and those that go after."""

    def __init__(self) -> None:
        self.before: list[Item] = []
        self.pieces: list[Piece] = []
        self.after: list[Item] = []
        self._inside: set[Instruction] = set()
        self._later: set[Instruction] = set()
        self._data: set[Value] = set()  # what its kernels compute

    def take_piece(self, piece: Piece) -> bool:
        if (
            len(self._inside) + len(piece.instructions) > _MAX_INSTRUCTIONS
            or not self._later.isdisjoint(_dependencies(piece))
            # Sizes that follow from a call's inputs let it lay out all its memory at its start.
            or not self._data.isdisjoint(_read_as_sizes(piece))
        ):
            return False
        self.pieces.append(piece)
        self._inside.update(piece.instructions)
        self._data.update(() if isinstance(piece, SizeArithmetic) else piece.outputs)
        return True

    def take_other(self, item: Item) -> bool:
        if len(self.before) + len(self.after) >= _MAX_MOVED:
            return False
        if any(x in self._inside or x in self._later for x in _dependencies(item)):
            self.after.append(item)
            self._later.update(item.instructions)
        else:
            self.before.append(item)
        return True


def _dependencies(item: Item) -> Iterator[Instruction]:
    return (other for x in item.instructions for other in x.dependencies())


def _read_as_sizes(piece: Piece) -> Sequence[Value]:
    if isinstance(piece, SizeArithmetic) and not piece.instruction.reads_only_shapes():
        return piece.inputs
    return piece.instruction.steering_inputs() if isinstance(piece, Layer) else ()


def find_runs(items: Sequence[Item], apart: Container[Item]) -> Iterator[Item | list[Piece]]:
    """Yield the runs, and between them the instructions and the pieces that stay `apart`."""
    run = _Run()
    for item in _with_lists_together(items):
        if isinstance(item, Instruction) or item in apart:
            if not (run.pieces and run.take_other(item)):
                yield from _in_order(run)
                run = _Run()
                yield item
        elif not run.take_piece(item):
            yield from _in_order(run)
            run = _Run()
            run.take_piece(item)
    yield from _in_order(run)


def _in_order(run: _Run) -> list[Item | list[Piece]]:
    return [*run.before, run.pieces, *run.after] if run.pieces else []


def _with_lists_together(items: Sequence[Item]) -> Sequence[Item]:
    """Reorder the items so that a TensorList is made just before its first use.

    A compiled list cannot leave its call, so no plain statement should come between the two.
    """
    waiting: dict[Instruction, Item] = {}
    ordered: list[Item] = []

    def place(item: Item) -> None:
        for other in _dependencies(item) if waiting else ():
            if other in waiting:
                place(waiting.pop(other))
        ordered.append(item)

    for item in items:
        if isinstance(item, Layer) and item.outputs and item.outputs[0].dtype.hasobject:
            needs = [x for x in _dependencies(item) if x in waiting]
            if not any(y in waiting for x in needs for y in x.dependencies()):  # No deep chains.
                waiting[item.instruction] = item
                continue
        place(item)
    return [*ordered, *waiting.values()]
