"""Describe fused loops as plain data.

A spec has no sizes, attrs or names, so loops of equal structure share their compiled code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.ops.emitter import Element, Emitter, FusionRule, Reduction
from flowexec.core.types.dtypes import Array, DType


@dataclass(frozen=True, slots=True)
class _Place:
    """A reference to an operand of a formula or, if negative, to the result of a primitive."""

    number: int

    def __repr__(self) -> str:
        return f"%{self.number}"


class Formula:
    """The emitter calls of a fusion rule, recorded so that they can be printed and replayed.

    A formula takes the rule's operands, followed by one operand for each of its `parameters`.
    """

    def __init__(self, rule: FusionRule, operand_count: int) -> None:
        self.primitives: list[tuple[str, tuple[Any, ...]]] = []
        # Each parameter has a value, and the index of the operand whose dtype it takes.
        self.parameters: list[tuple[float, int]] = []
        self._operand_count = operand_count
        self._result = rule(_Recorder(self), *map(_Place, range(operand_count)))
        calls = [f"{name}{arguments}" for name, arguments in self.primitives]
        self._text = f"{{{'; '.join([*calls, repr(self._result)])}}}"

    def __repr__(self) -> str:
        return self._text

    @np.errstate(all="ignore")
    def scalars(self, dtypes: Sequence[DType]) -> list[Array]:
        """Return the parameters as 0-d arrays, given the dtypes of the rule's operands."""
        return [np.array(value).astype(dtypes[like]) for value, like in self.parameters]

    def __call__(self, emitter: Emitter, *operands: Element) -> Element:
        values = dict(enumerate(operands))
        for number, (name, arguments) in enumerate(self.primitives, 1):
            given = [values[x.number] if isinstance(x, _Place) else x for x in arguments]
            values[-number] = getattr(emitter, name)(*given)
        return values[self._result.number]


class _Recorder:
    """An emitter that appends each call to a formula instead of generating code."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula

    def parameter(self, value: float, like: _Place) -> _Place:
        self._formula.parameters.append((value, like.number))
        return _Place(self._formula._operand_count + len(self._formula.parameters) - 1)

    def __getattr__(self, primitive: str) -> Callable[..., _Place]:
        def record(*arguments: Any, like: _Place | None = None) -> _Place:
            self._formula.primitives.append((primitive, (*arguments, like) if like else arguments))
            return _Place(-len(self._formula.primitives))

        return record


class Operation(NamedTuple):
    """One operation of a fused loop: an elementwise formula, or a reduction of a row."""

    rule: Formula | Reduction
    operands: tuple[int, ...]
    # This is the dtype of the node's result, or None for an intermediate result within a node.
    dtype: DType | None

    @property
    def reduces(self) -> bool:
        return isinstance(self.rule, str)


@dataclass(frozen=True, eq=False)
class LoopSpec:
    """The structure of a fused loop.

    Its values are numbered in order: the inputs, the scalars, and then the result of each
    operation. Operands and outputs refer to values by those positions.
    """

    inputs: tuple[DType, ...]
    scalars: tuple[DType, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[tuple[int, DType], ...]
    length: int = field(default=1, repr=False)  # in units of one simple operation

    @classmethod
    def of_one(
        cls,
        rule: Formula | Reduction,
        inputs: Sequence[DType],
        output: DType,
        scalars: Sequence[DType] = (),
    ) -> LoopSpec:
        """Return the loop of one operation, whose operands are all the inputs and the scalars."""
        count = len(inputs) + len(scalars)
        operation = Operation(rule, tuple(range(count)), output)
        return cls(tuple(inputs), tuple(scalars), (operation,), ((count, output),))

    @functools.cached_property
    def per_row(self) -> frozenset[int]:
        """The positions of the operations that have one result for each row.

        A loop that has any must process whole rows.
        """
        first = len(self.inputs) + len(self.scalars)
        scalars, found = range(len(self.inputs), first), set[int]()
        for index, operation in enumerate(self.operations, first):
            arrays = set(operation.operands).difference(scalars)
            if operation.reduces or (arrays and arrays <= found):
                found.add(index)
        return frozenset(found)

    def with_input_changed(self, index: int, rule: FusionRule, added: Sequence[DType]) -> LoopSpec:
        """Return a loop with `added` inputs, in which `rule(input, *added)` replaces one input."""
        count, first = len(self.inputs), len(self.inputs) + len(self.scalars)

        def moved(position: int) -> int:
            if position == index:
                return first + len(added)
            return position + (position >= count) * len(added) + (position >= first)

        operands = index, *range(count, count + len(added))
        change = Operation(Formula(rule, len(operands)), operands, self.inputs[index])
        rest = [x._replace(operands=tuple(map(moved, x.operands))) for x in self.operations]
        outputs = tuple([(moved(position), dtype) for position, dtype in self.outputs])
        inputs = *self.inputs, *added
        return LoopSpec(inputs, self.scalars, (change, *rest), outputs, self.length + 1)

    @functools.cached_property
    def _text(self) -> str:
        operations = [f"{x.rule}{x.operands}{_code(x.dtype)}" for x in self.operations]
        outputs = [f"{index}{_code(dtype)}" for index, dtype in self.outputs]
        parts = map(_code, self.inputs), map(_code, self.scalars), operations, outputs
        return f"loop({' | '.join(map(' '.join, parts))})"

    def __repr__(self) -> str:
        """Return all that the generated code depends on. Unlike `==`, text tells 0.0 from -0.0."""
        return self._text


@functools.cache
def _code(dtype: DType | None) -> str:
    return "" if dtype is None else f":{dtype}"
