"""This module defines segments and their pieces. Each has instructions, inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from flowexec.compiler.ir import Instruction, Value
from flowexec.compiler.spec import LoopSpec
from flowexec.core.types.dtypes import Array
from flowexec.devices import CPU
from flowexec.graph.node import Node


@dataclass(eq=False)
class FusedLoop:
    """Instructions that run as one loop. Its 0-d constants are `scalars`, and not `inputs`."""

    instructions: list[Instruction]
    inputs: list[Value]
    scalars: list[Array]
    outputs: list[Value]
    spec: LoopSpec


class _Single:
    """A piece that is built around one main instruction."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self.instructions = [instruction]
        self.inputs = instruction.inputs
        self.outputs = instruction.outputs


class SizeArithmetic(_Single):
    """An instruction that is computed on symbolic integers, and so needs no kernel."""


class Layer(_Single):
    """An instruction with a lowering rule, and perhaps the one loop that reads its result.

    That loop is the *epilogue*. The result may reach it through `views` that keep every element.
    """

    def __init__(
        self,
        instruction: Instruction,
        views: Sequence[Instruction] = (),
        epilogue: FusedLoop | None = None,
    ) -> None:
        super().__init__(instruction)
        self.head_and_views, self.epilogue = [instruction, *views], epilogue
        if epilogue is not None:
            read = [
                x for instruction in self.head_and_views for x in instruction.inputs
            ] + epilogue.inputs
            self.instructions = [*self.head_and_views, *epilogue.instructions]
            self.inputs = [x for x in read if x.producer not in self.head_and_views]
            self.outputs = epilogue.outputs


class Attention(_Single):
    """A matrix product, a loop over its rows such as a softmax, and a product of those rows.

    Each of the first two parts has one output, which only the next part reads.
    """

    def __init__(self, scores: Layer, weights: FusedLoop, result: Layer) -> None:
        super().__init__(result.instruction)
        self.parts = scores, weights, result
        inner = scores.outputs + weights.outputs
        self.instructions = [x for part in self.parts for x in part.instructions]
        self.inputs = [x for part in self.parts for x in part.inputs if x not in inner]
        self.outputs = result.outputs


class Control(_Single):
    """An If or a While, with the pieces of each of its subprograms."""

    def __init__(self, instruction: Instruction, bodies: dict[str, list[Piece]]) -> None:
        super().__init__(instruction)
        self.bodies = bodies


Piece: TypeAlias = FusedLoop | SizeArithmetic | Layer | Attention | Control


def devices_of(pieces: Iterable[Piece]) -> set[str]:
    """Return the devices that the pieces need. Any back end does the host's arithmetic on sizes."""
    return {
        device
        for x in pieces
        if (device := x.instructions[0].kernel.device) != CPU or not isinstance(x, SizeArithmetic)
    }


def piece_nodes(piece: Piece) -> list[Node]:
    """Return the nodes that a piece computes, or computes a part of."""
    return list(dict.fromkeys(x.node for x in piece.instructions))


def main_node(piece: Piece) -> Node | None:
    """Return the node that does most of a piece's work, or None if all its nodes are elementwise.

    For attention this is the first product, and for a loop over rows it is the last reduction.
    """
    if not isinstance(piece, FusedLoop):
        return piece.instructions[0].node
    reductions = [x for x in piece.instructions if x.builtin and x.builtin.fusion is None]
    return reductions[-1].node if reductions else None


@dataclass(eq=False)
class Segment:
    """Pieces that run as one call, on one device. Its constants are not among its inputs."""

    pieces: list[Piece]
    instructions: list[Instruction]
    inputs: list[Value]
    outputs: list[Value]

    def values_read(self) -> set[Value]:
        """Return the values whose elements the segment reads, as opposed to only their shapes."""
        return {x for y in self.instructions if not y.reads_only_shapes() for x in y.inputs}

    @property
    def device(self) -> str:
        return next(iter(devices_of(self.pieces)), CPU)
