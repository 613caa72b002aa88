"""Make a streamed step emit its values in source order, and before any later failure.

The order is added to the plan and not to the graph. A call that does not stream therefore still
overlaps all that it can, and fetching one `Emit` node does not run the earlier ones.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from flowexec.compiler.ir import Instruction, Program
from flowexec.graph.node import Node
from flowexec.kernels.control.subgraph_ops import EMIT


class _Completed(NamedTuple):
    """The work that is sure to have ended once an instruction has."""

    emitters: int  # how many of the emitting instructions, counted from the first
    waits: int  # a bit for each instruction that `_may_take_long`


def order_emits(program: Program, launched: Container[Node]) -> None:
    """Add control dependencies on the emits that were written before each instruction.

    An instruction that emits or asserts waits for all the earlier emits. Any other waits for an
    emit only if it already depends on every slow instruction that the emit depends on. Independent
    waits therefore still overlap, but a slow consumer cannot let a failure overtake a ready value.
    """
    if not any(_contains(x, _sends_values) for x in program.instructions):
        return
    emitters: list[Instruction] = []
    completed: dict[Instruction, _Completed] = {}
    for position, instruction in enumerate(program.instructions):
        followed = waits = 0
        for done in map(completed.__getitem__, instruction.dependencies()):
            followed, waits = max(followed, done.emitters), waits | done.waits
        emits = _contains(instruction, _sends_values)
        count = len(emitters) if emits or _contains(instruction, _is_assertion) else followed
        while count < len(emitters) and not completed[emitters[count]].waits & ~waits:
            count += 1
        if count > followed:
            instruction.after = [*instruction.after, emitters[count - 1]]
            waits |= completed[emitters[count - 1]].waits
        if _may_take_long(instruction, launched):
            waits |= 1 << position
        completed[instruction] = _Completed(count + emits, waits)
        if emits:
            emitters.append(instruction)


def _may_take_long(instruction: Instruction, launched: Container[Node]) -> bool:
    """Return whether the instruction may loop, or wait for anything but the stream's consumer."""
    if instruction.op.name == "If":
        branches = instruction.subprograms.values()
        return any(_may_take_long(x, launched) for branch in branches for x in branch.instructions)
    if instruction.subprograms:
        return True
    return instruction.node in launched and not _sends_values(instruction)


def _sends_values(instruction: Instruction) -> bool:
    """Return whether the instruction is a streaming `Emit`. The built-in one drops values."""
    return instruction.builtin is None and instruction.op.name == EMIT


def _is_assertion(instruction: Instruction) -> bool:
    return instruction.op.name == "Assert"


def _contains(instruction: Instruction, is_wanted: Callable[[Instruction], bool]) -> bool:
    """Return whether a wanted instruction is this one or lies within its subprograms."""
    if not instruction.subprograms:
        return is_wanted(instruction)
    programs = instruction.subprograms.values()
    return any(_contains(x, is_wanted) for program in programs for x in program.instructions)
