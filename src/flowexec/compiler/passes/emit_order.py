"""Making a streamed step emit its values in the order of the code.

The order is added to the plan and not to the graph. So a plain call still overlaps all that it can,
and to fetch one emit of a graph does not run those before it.
"""

from __future__ import annotations

from collections.abc import Callable

from flowexec.compiler.ir import Instruction, Program
from flowexec.kernels.control.holding import EMIT


def order_emits(program: Program) -> None:
    """Have each instruction that emits or asserts wait for the last one before it that emits.

    An assertion waits so that its failure cannot overtake the values that were written before it.
    """
    latest: Instruction | None = None
    for instruction in program.instructions:
        emits = _holds(instruction, _sends_values)
        if latest is not None and (emits or _holds(instruction, _is_assertion)):
            instruction.after = [*dict.fromkeys([*instruction.after, latest])]
        if emits:
            latest = instruction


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
