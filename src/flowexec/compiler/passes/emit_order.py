"""Making a streamed step emit its values in the order of the code, and ahead of later failures.

The order is added to the plan and not to the graph. So a plain call still overlaps all that it can,
and to fetch one emit of a graph does not run those before it.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from flowexec.compiler.ir import Instruction, Program
from flowexec.graph.node import Node
from flowexec.kernels.control.holding import EMIT


class _Past(NamedTuple):
    """What is sure to have ended once an instruction has."""

    emitters: int  # how many of the first instructions that emit
    waits: int  # a bit for each instruction that `_may_take_long`


def order_emits(program: Program, launched: Container[Node]) -> None:
    """Have instructions wait for the emits that were written before them.

    One that emits or asserts waits for them all. Any other waits only for those that need no wait
    which it does not need itself. So independent waits still overlap, and yet a slow consumer
    cannot let a failure overtake a value that was ready.
    """
    if not any(_holds(x, _sends_values) for x in program.instructions):
        return
    emitters: list[Instruction] = []
    pasts: dict[Instruction, _Past] = {}
    for position, instruction in enumerate(program.instructions):
        followed = waits = 0
        for past in map(pasts.__getitem__, instruction.dependencies()):
            followed, waits = max(followed, past.emitters), waits | past.waits
        emits = _holds(instruction, _sends_values)
        count = len(emitters) if emits or _holds(instruction, _is_assertion) else followed
        while count < len(emitters) and not pasts[emitters[count]].waits & ~waits:
            count += 1
        if count > followed:
            instruction.after = [*instruction.after, emitters[count - 1]]
            waits |= pasts[emitters[count - 1]].waits
        if _may_take_long(instruction, launched):
            waits |= 1 << position
        pasts[instruction] = _Past(count + emits, waits)
        if emits:
            emitters.append(instruction)


def _may_take_long(instruction: Instruction, launched: Container[Node]) -> bool:
    """Return whether it may wait for anything but the consumer, or may repeat."""
    if instruction.op.name == "If":
        branches = instruction.subprograms.values()
        return any(_may_take_long(x, launched) for branch in branches for x in branch.instructions)
    if instruction.subprograms:
        return True
    return instruction.node in launched and not _sends_values(instruction)


def _sends_values(instruction: Instruction) -> bool:
    """The built-in kernel, which a plain call has, drops them."""
    return instruction.builtin is None and instruction.op.name == EMIT


def _is_assertion(instruction: Instruction) -> bool:
    return instruction.op.name == "Assert"


def _holds(instruction: Instruction, is_wanted: Callable[[Instruction], bool]) -> bool:
    """Return whether it is wanted itself, or has one that is in its subprograms."""
    if not instruction.subprograms:
        return is_wanted(instruction)
    programs = instruction.subprograms.values()
    return any(_holds(x, is_wanted) for program in programs for x in program.instructions)
