"""This module makes a compiled segment a statement of a region, with NumPy as its fallback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from flowexec.compiler.backend import Code
from flowexec.compiler.failures import MemberFailure, failure_of
from flowexec.compiler.fusion.pieces import Segment
from flowexec.compiler.ir import Instruction, Value
from flowexec.core.errors import CancelledError
from flowexec.core.ops.watching import Watch
from flowexec.core.types.dtypes import Array
from flowexec.core.types.sizes import Sizes
from flowexec.devices import CPU


class SegmentCall:
    """A call of a compiled segment.

    A region's code invokes it as `call.quick(*inputs) or call.run(inputs, sizes, failures)`.
    """

    def __init__(self, segment: Segment, code: Code) -> None:
        self.segment, self.code, self.quick = segment, code, code.quick
        self.instructions = segment.instructions
        self.inputs, self.outputs = segment.inputs, segment.outputs
        self._plain = PlainSegment(segment)

    def run(
        self,
        inputs: Sequence[Array],
        sizes: Sizes,
        failures: Sequence[object],
        watch: Watch | None = None,
    ) -> Sequence[Array]:
        """Run the compiled code, or the NumPy kernels if the compiled code declines the call."""
        return self.code.run(inputs, failures, watch) or self._plain.run(
            inputs, sizes, failures, watch
        )


class PlainSegment:
    """An interpreter that runs a segment on its NumPy kernels, which it binds on first use."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    @functools.cached_property
    def _bound(self) -> list[tuple[Instruction, Callable[..., Any], list[Value]]]:
        """Each instruction, with its function and the values that are dead after it."""
        instructions = self._segment.instructions
        dead = last_uses(instructions, self._segment.outputs)
        return [(x, x.bind(), values) for x, values in zip(instructions, dead, strict=True)]

    def run(
        self, inputs: Sequence[Array], sizes: Sizes, failures: Sequence[object], watch: Watch | None
    ) -> list[Array]:
        """Run the instructions one by one, so that a failure names the node at fault."""
        values = dict(zip(self._segment.inputs, inputs, strict=True))
        for instruction, function, dead in self._bound:
            if failures:
                raise CancelledError("the step has stopped")
            arguments = [
                values[x] if x.constant is None else x.constant for x in instruction.inputs
            ]
            begun = watch and watch.begin([instruction.node], arguments)
            offered = {"sizes": sizes, "failures": failures, "watched": watch and (watch, begun)}
            try:
                result = function(*arguments, **{key: offered[key] for key in instruction.keywords})
            except Exception as error:
                raise MemberFailure(failure_of(instruction, arguments, error)) from None
            several = result if instruction.gives_several and instruction.outputs else [result]
            pairs = zip(instruction.outputs, several, strict=bool(instruction.outputs))
            # NumPy returns a scalar in place of a 0-d array. CuPy never does.
            outputs = [np.asarray(x) if value.device == CPU else x for value, x in pairs]
            values.update(zip(instruction.outputs, outputs, strict=True))
            if watch is not None:
                watch.end(begun, outputs)
            for value in dead:
                del values[value]
        return [values[x] for x in self._segment.outputs]


Statement: TypeAlias = Instruction | SegmentCall


def last_uses(statements: Sequence[Statement], outputs: Sequence[Value]) -> list[list[Value]]:
    """Return, for each statement, the non-constant values that nothing needs after it."""
    needed, found = set(outputs), []
    for statement in reversed(statements):
        dead = []
        for value in statement.inputs + statement.outputs:
            if value.constant is None and value not in needed:
                needed.add(value)
                dead.append(value)
        found.append(dead)
    return found[::-1]
