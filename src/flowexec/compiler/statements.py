"""What a region is made of once it has been fused. Each has instructions, inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from flowexec.compiler.native.arena import Arenas
from flowexec.compiler.program import Instruction, Value
from flowexec.compiler.spec import Kernel, LoopSpec
from flowexec.core.lowering import Finish


@dataclass(eq=False)
class Group:
    """Instructions that run as one loop. `scalars` are its 0-d constants; `inputs`, the rest."""

    instructions: list[Instruction]
    inputs: list[Value]
    scalars: list[Value]
    outputs: list[Value]
    spec: LoopSpec


@dataclass(eq=False)
class Layer:
    """An instruction that has a lowering, then any that it takes over as its `finish`."""

    instructions: list[Instruction]
    inputs: list[Value]
    outputs: list[Value]
    finish: Finish


# A bare instruction in a segment works on shapes, and is computed once for each set of them.
Piece: TypeAlias = Group | Layer | Instruction


@dataclass(eq=False)
class Segment:
    """Pieces that run as one native call."""

    pieces: list[Piece]
    instructions: list[Instruction]
    inputs: list[Value]
    outputs: list[Value]
    # The inputs that follow from shapes, and whose values the pieces need to know.
    pinned: frozenset[Value]
    kernels: list[Kernel]
    # With less to do than this, it runs on the plain kernels, and is not compiled for that call.
    least_work: int
    arenas: Arenas
    # The same work as other statements, with these instructions left to their plain kernels.
    without: Callable[[frozenset[Instruction]], list[Statement]]


Statement: TypeAlias = Instruction | Segment


def instructions_of(statement: Statement | Piece) -> list[Instruction]:
    return [statement] if isinstance(statement, Instruction) else statement.instructions
