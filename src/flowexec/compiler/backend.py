"""What the compiler asks of a back end, which turns segments into code for one device."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from flowexec.compiler.fusion.pieces import Segment
from flowexec.compiler.ir import Instruction
from flowexec.core.ops.watching import Watch
from flowexec.core.types.dtypes import Array


class Form(enum.Enum):
    """A way to compile an instruction."""

    ELEMENTWISE = enum.auto()  # as part of a fused loop
    ROWS = enum.auto()  # as part of a fused loop that reduces rows
    SIZES = enum.auto()  # as arithmetic on symbolic integers
    LAYER = enum.auto()  # by its lowering rule
    CONTROL = enum.auto()  # together with its subgraphs


class Rejected(Exception):
    """A segment cannot be compiled while it holds these instructions."""

    def __init__(self, instructions: Collection[Instruction]) -> None:
        self.instructions = instructions


class Code(Protocol):
    """A compiled segment. It has no effects, so a call that gives None may be made another way."""

    @property
    def quick(self) -> Callable[..., Sequence[Array] | None]:
        """A function of the inputs. It gives None unless the call is short and they are dense."""

    @property
    def listing(self) -> str:
        """Source code for `explain` to show, if the back end generates any."""

    def run(
        self, inputs: Sequence[Array], failures: Sequence[object], watch: Watch | None
    ) -> Sequence[Array] | None:
        """Return the outputs, or None if the inputs break a requirement or `failures` fills."""

    def nanoseconds(self, inputs: Sequence[Array]) -> int | None:
        """Estimate how long a call would take, or return None if its inputs do not tell."""

    def warm_up(self) -> None:
        """Do now whatever a first call would do besides its work."""


class Backend(Protocol):
    def supports(self, instruction: Instruction, form: Form) -> bool:
        """Return whether it can compile the instruction in a form that its op has."""

    def prefers(self, instruction: Instruction) -> bool:
        """Return whether a move is worth compiling even if nothing around it is."""

    def compile(self, segment: Segment) -> Code:
        """Compile the segment for all the shapes that it may meet, or raise `Rejected`."""
