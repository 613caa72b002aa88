"""This module defines the interface of a back end, which compiles segments for one device."""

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
    """Raised by a back end that cannot compile a segment while it contains `instructions`."""

    def __init__(self, instructions: Collection[Instruction]) -> None:
        self.instructions = instructions


class Code(Protocol):
    """A compiled segment. It has no side effects, so a declined call can be rerun on NumPy."""

    @property
    def quick(self) -> Callable[..., Sequence[Array] | None]:
        """The fast path, a function of the inputs that returns the outputs.

        It returns None unless the call is short and the inputs are dense.
        """

    @property
    def listing(self) -> str:
        """Source code for `explain` to show, if the back end generates any."""

    def run(
        self, inputs: Sequence[Array], failures: Sequence[object], watch: Watch | None
    ) -> Sequence[Array] | None:
        """Return the outputs, or None if the inputs break a requirement or the step has failed.

        `failures` is the step's list of failures, which another thread may add to during the call.
        """

    def nanoseconds(self, inputs: Sequence[Array]) -> int | None:
        """Estimate how long a call would take, or return None if that cannot be known."""

    def warm_up(self) -> None:
        """Do the one-time setup that would otherwise delay the first call."""


def no_quick_call(*inputs: Array) -> None:
    """Decline the call. This is the `quick` function of code that has no fast path."""


class Backend(Protocol):
    """A code generator for one device."""

    def supports(self, instruction: Instruction, form: Form) -> bool:
        """Return whether the instruction can be compiled in `form`, which its op offers."""

    def prefers(self, instruction: Instruction) -> bool:
        """Return whether an op that only moves data is worth compiling even by itself."""

    def compile(self, segment: Segment) -> Code:
        """Compile the segment for all the shapes that it may meet, or raise `Rejected`."""
