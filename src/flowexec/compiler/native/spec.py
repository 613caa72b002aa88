"""The structure of a loop. It has no sizes, constants or names, so equal ones share their code."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from flowexec.core.dtypes import DType
from flowexec.core.emitter import FusionRule
from flowexec.core.shapes import Shape


@dataclass(frozen=True)
class Operation:
    """`identity` tells which op this is, with which attrs.

    `shape(*operand_shapes)` is its shape function. Some ops refuse shapes that would broadcast.
    """

    identity: Hashable
    operands: tuple[int, ...]
    rule: FusionRule = field(compare=False)
    shape: Callable[..., Shape] = field(compare=False)


@dataclass(frozen=True)
class LoopSpec:
    """Operands and outputs are positions in: the inputs, then the scalars, then the operations."""

    inputs: tuple[DType, ...]
    scalars: tuple[DType, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[tuple[int, DType], ...]
