"""Cutting a program into the parts that the scheduler sees.

A node whose kernel is called with a context is a part by itself. Built-in nodes share a part,
a region, when they agree in two things:

- their *gate*: the called kernels that they wait for. So no node waits for a kernel that it does
  not depend on.
- their *phase*: the first launched (async or threaded) kernel that needs them. So a region ends
  where a launch can happen, and work that no launch needs comes last.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from flowexec.compiler.program import Instruction
from flowexec.graph.node import Node


@dataclass(eq=False, slots=True)
class _Gate:
    """Only some of what a gate implies is kept, as all of it would take quadratic space.

    Failing to see that two gates are the same costs a region, and nothing else.
    """

    implies: frozenset[_Gate]


def partition(
    instructions: Sequence[Instruction], launched: Container[Node]
) -> list[list[Instruction]]:
    """The parts, in the order that ready ones should run."""
    phases = _phases(instructions, launched)
    start = _Gate(frozenset())
    joins: dict[frozenset[_Gate], _Gate] = {frozenset(): start}
    gate_after: dict[Instruction, _Gate] = {}
    parts: dict[tuple[int, Hashable], list[Instruction]] = {}
    for instruction in instructions:
        gates = {gate_after[other] for other in instruction.dependencies()} - {start}
        if len(gates) > 1:
            gates = gates.difference(*(gate.implies for gate in gates))
        if len(gates) == 1:
            (gate,) = gates
        else:
            gate = joins.setdefault(frozenset(gates), _Gate(frozenset(gates)))
        phase = phases.get(instruction, len(instructions))
        if instruction.builtin is None:
            gate_after[instruction] = _Gate(frozenset({gate, *gates}))
            parts[phase, instruction] = [instruction]
        else:
            gate_after[instruction] = gate
            parts.setdefault((phase, gate), []).append(instruction)
    return [parts[key] for key in sorted(parts, key=lambda key: key[0])]


def _phases(
    instructions: Sequence[Instruction], launched: Container[Node]
) -> dict[Instruction, int]:
    phases: dict[Instruction, int] = {}
    for phase, launch in enumerate(x for x in instructions if x.node in launched):
        pending = [launch]
        while pending:
            instruction = pending.pop()
            if instruction not in phases:
                phases[instruction] = phase
                pending += instruction.dependencies()
    return phases
