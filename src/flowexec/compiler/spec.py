"""What can be compiled. A spec has no sizes, constants or names, so equal ones share their code."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from flowexec.core.dtypes import DType
from flowexec.core.emitter import FusionRule, Reduction
from flowexec.core.lowering import Pooling


@dataclass(frozen=True)
class Operation:
    """`identity` tells which op this is, with which attrs."""

    identity: Hashable
    operands: tuple[int, ...]
    rule: FusionRule | Reduction = field(compare=False)

    @property
    def reduces(self) -> bool:
        return isinstance(self.rule, str)


@dataclass(frozen=True)
class LoopSpec:
    """Operands and outputs are positions in: the inputs, then the scalars, then the operations."""

    inputs: tuple[DType, ...]
    scalars: tuple[DType, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[tuple[int, DType], ...]
    length: int  # in plain operations

    @functools.cached_property
    def per_row(self) -> frozenset[int]:
        """The operations that have one result for each row. If there are any, rows stay whole."""
        first = len(self.inputs) + len(self.scalars)
        scalars, found = range(len(self.inputs), first), set[int]()
        for index, operation in enumerate(self.operations, first):
            arrays = set(operation.operands).difference(scalars)
            if operation.reduces or (arrays and arrays <= found):
                found.add(index)
        return frozenset(found)


class Arithmetic(NamedTuple):
    """A product or a pooling."""

    kind: Literal["multiply"] | Pooling
    dtype: DType


Kernel: TypeAlias = LoopSpec | Arithmetic | Literal["copy"]
