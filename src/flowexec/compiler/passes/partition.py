"""Cut a program into the parts that the scheduler sees.

A node whose kernel is called with a context is a part by itself. Built-in nodes share a part, a
region, when they agree in two things:

- Their *gate* is the set of called kernels that they wait for. Agreeing in it means that no node
  waits for a kernel that it does not depend on.
- Their *phase* is the first and the last launched (async or threaded) kernel that they lead to.
  Agreeing in it ends a region where such a kernel can start, and puts all other work last.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from flowexec.compiler.ir import Instruction
from flowexec.graph.node import Node


@dataclass(eq=False, slots=True)
class _Gate:
    """A set of called kernels to wait for, with the gates that are sure to open before it.

    `implies` lists only some of those, since all of them would take quadratic space. Failing to see
    that two gates are the same costs an extra region, and nothing else.
    """

    implies: frozenset[_Gate]


def partition(
    instructions: Sequence[Instruction], launched: Container[Node]
) -> list[list[Instruction]]:
    """Return the parts, in the order of priority for those that are ready at the same time."""
    phases = _phases(instructions, launched)
    start = _Gate(frozenset())
    joins: dict[frozenset[_Gate], _Gate] = {frozenset(): start}
    gate_after: dict[Instruction, _Gate] = {}
    parts: dict[tuple[tuple[int, int], Hashable], list[Instruction]] = {}
    for instruction in instructions:
        gates = {gate_after[other] for other in instruction.dependencies()} - {start}
        if len(gates) > 1:
            gates = gates.difference(*(gate.implies for gate in gates))
        if len(gates) == 1:
            (gate,) = gates
        else:
            gate = joins.setdefault(frozenset(gates), _Gate(frozenset(gates)))
        phase = phases.get(instruction, (len(instructions), 0))
        if instruction.builtin is None:
            gate_after[instruction] = _Gate(frozenset({gate, *gates}))
            parts[phase, instruction] = [instruction]
        else:
            gate_after[instruction] = gate
            parts.setdefault((phase, gate), []).append(instruction)
    return [parts[key] for key in sorted(parts, key=lambda key: key[0][0])]


def _phases(
    instructions: Sequence[Instruction], launched: Container[Node]
) -> dict[Instruction, tuple[int, int]]:
    """Return the positions of the first and the last launched kernel that need each instruction."""
    phases: dict[Instruction, tuple[int, int]] = {}
    for position, instruction in reversed(list(enumerate(instructions))):
        if instruction.node in launched:
            phases[instruction] = position, position
        if phase := phases.get(instruction):
            for other in instruction.dependencies():
                first, last = phases.get(other, phase)
                phases[other] = min(first, phase[0]), max(last, phase[1])
    return phases
