"""Reorder a region so that its pieces form long runs, each of which becomes one compiled call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from flowexec.compiler.fusion.pieces import Control, Layer, Piece, SizeArithmetic, devices_of
from flowexec.compiler.ir import Instruction, Value

# A call that breaks a requirement is rerun on the NumPy kernels, so this bounds the lost work.
_MAX_INSTRUCTIONS = 2000
# This many instructions may be moved out of a run's way. Moving one keeps its arrays alive longer.
_MAX_MOVED = 8

Item: TypeAlias = Instruction | Piece


class _Run:
    """A run of pieces, with the uncompiled instructions that were moved before it and after it."""

    def __init__(self) -> None:
        self.before: list[Instruction] = []
        self.pieces: list[Piece] = []
        self.after: list[Instruction] = []
        self._inside: set[Instruction] = set()
        self._later: set[Instruction] = set()
        self._data: set[Value] = set()  # what its kernels compute
        self._devices: set[str] = set()  # one at most

    def take_pieces(self, pieces: Sequence[Piece]) -> bool:
        """Add all the pieces or none, and return whether they fit. An empty run takes any."""
        instructions, devices = _instructions(pieces), self._devices | devices_of(pieces)
        if self.pieces and (
            len(self._inside) + len(instructions) > _MAX_INSTRUCTIONS
            or len(devices) > 1
            or not self._later.isdisjoint(_dependencies(pieces))
            # No size may depend on data that the run computes, so that a call can lay out all its
            # memory at its start.
            or not all(self._data.isdisjoint(_read_as_sizes(x)) for x in pieces)
        ):
            return False
        self.pieces += pieces
        self._devices = devices
        self._inside.update(instructions)
        self._data.update(x for y in pieces if not isinstance(y, SizeArithmetic) for x in y.outputs)
        return True

    def take_other(self, item: Instruction) -> bool:
        """Move an uncompiled instruction out of the run's way, or return False at the limit."""
        if len(self.before) + len(self.after) >= _MAX_MOVED:
            return False
        if any(x in self._inside or x in self._later for x in item.dependencies()):
            self.after.append(item)
            self._later.add(item)
        else:
            self.before.append(item)
        return True


def _instructions(items: Sequence[Item]) -> list[Instruction]:
    return [x for item in items for x in item.instructions]


def _dependencies(items: Sequence[Item]) -> Iterator[Instruction]:
    return (other for x in _instructions(items) for other in x.dependencies())


def _read_as_sizes(piece: Piece) -> Sequence[Value]:
    """Return the inputs whose elements a piece uses as sizes or axes."""
    if isinstance(piece, SizeArithmetic) and not piece.instruction.reads_only_shapes():
        return piece.inputs
    return piece.instruction.host_inputs() if isinstance(piece, Layer) else ()


def find_runs(items: Sequence[Item]) -> Iterator[Instruction | list[Piece]]:
    """Yield the runs, and between them the instructions that are in no piece."""
    run = _Run()
    for entry in _indivisible(items):
        if not isinstance(entry, list):
            if not (run.pieces and run.take_other(entry)):
                yield from _in_order(run)
                run = _Run()
                yield entry
        elif not run.take_pieces(entry):
            yield from _in_order(run)
            run = _Run()
            run.take_pieces(entry)
    yield from _in_order(run)


def _indivisible(items: Sequence[Item]) -> Iterator[Instruction | list[Piece]]:
    """Yield each uncompiled instruction, and the pieces in lists that a run must not split."""
    for block in _with_lists_together(items):
        pieces = [x for x in block if not isinstance(x, Instruction)]
        if len(pieces) == len(block) and len(devices_of(pieces)) <= 1:
            yield pieces
        else:
            yield from [x if isinstance(x, Instruction) else [x] for x in block]


def _in_order(run: _Run) -> list[Instruction | list[Piece]]:
    return [*run.before, run.pieces, *run.after] if run.pieces else []


def _with_lists_together(items: Sequence[Item]) -> list[list[Item]]:
    """Return the items in blocks, in an order that they can run in.

    A compiled TensorList cannot leave its call. So all the pieces that make or use one list form a
    block, with whatever must run between them. Any other item is a block by itself.
    """
    blocks = [[item] for item in items]
    for users in _users_of_lists(items):
        places = [i for i, block in enumerate(blocks) if not users.isdisjoint(block)]
        window = slice(places[0], places[-1] + 1)
        blocks[window] = _gathered(blocks[window], users)
    return blocks


def _users_of_lists(items: Sequence[Item]) -> list[set[Item]]:
    """Return the pieces that use each TensorList or one derived from it. The sets may overlap."""
    users: dict[Value, set[Item]] = {}
    for item in items:
        if isinstance(item, Layer | Control):
            found = [users[x] for x in item.inputs if x in users] or [set()]
            for each in found:
                each.add(item)
            users |= {x: found[0] for x in item.outputs if x.dtype.hasobject}
    return list({id(each): each for each in users.values()}.values())


def _gathered(blocks: list[list[Item]], users: set[Item]) -> list[list[Item]]:
    """Join the blocks of `users`, and move each block that need not run among them outside."""
    needed: set[Instruction] = set()
    earlier, later = list[list[Item]](), list[list[Item]]()
    for block in reversed(blocks):
        if users.isdisjoint(block) and needed.isdisjoint(_instructions(block)):
            later.append(block)
        else:
            earlier.append(block)
            needed.update(_dependencies(block))
    inside: set[Instruction] = set()
    before, joined = list[list[Item]](), list[Item]()
    for block in reversed(earlier):
        if users.isdisjoint(block) and inside.isdisjoint(_dependencies(block)):
            before.append(block)
        else:
            joined += block
            inside.update(_instructions(block))
    return [*before, joined, *reversed(later)]
