"""Compute an instruction on symbolic integers, for shape arithmetic and loop counters."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from flowexec.compiler.ir import Instruction
from flowexec.core.ops.emitter import BitOperator, Comparison
from flowexec.core.ops.lowering import Int, Site, Tape, Unsupported, integers
from flowexec.core.ops.lowering.integers import Expr, at_most, equal, less
from flowexec.core.types.dtypes import Array, DType


def compute_sizes(tape: Tape, instruction: Instruction, inputs: Sequence[Any]) -> list[Array]:
    """Return the outputs as object arrays. The inputs are such arrays, constants, or shapes."""
    kernel = instruction.builtin
    assert kernel is not None
    if kernel.on_sizes is not None:
        given = inputs if kernel.reads_only_shapes else map(_as_objects, inputs)
        result = kernel.on_sizes(Site(tape, instruction.attrs), *given)
    elif kernel.fusion is not None and (rule := kernel.fusion(instruction.attrs)):
        each = np.frompyfunc(functools.partial(rule, _SizeEmitter()), len(inputs), 1)
        result = each(*map(_as_objects, inputs))
    else:
        # The NumPy kernel of an op that only moves data works on symbolic elements, but its checks
        # of axes and bounds need plain numbers.
        host_inputs = itertools.compress(inputs, instruction.host_input_mask())
        if any(isinstance(x, Expr) for each in host_inputs for x in each.flat):
            raise Unsupported
        try:
            result = instruction.bind(on_host=True)(*inputs)
        except (AttributeError, TypeError):
            raise Unsupported from None
    results = list(map(_as_objects, result if kernel.gives_several else [result]))
    for value, elements in zip(instruction.outputs, results, strict=True):
        if elements.shape != value.shape.dims:
            raise Unsupported
        # NumPy's integers wrap around, so an overflow is left to the NumPy kernels. An int64 is
        # checked too, since the algebra may cancel a term before the call has computed it.
        limit = 2 if value.dtype.kind == "b" else 1 << (8 * value.dtype.itemsize - 1)
        for x in elements.flat:
            tape.require(at_most(-limit, x), at_most(x, limit - 1))
    return results


def _as_objects(values: Any) -> Array:
    elements = np.array(values, object)
    for index, x in np.ndenumerate(elements):
        if not isinstance(x, Expr | int | np.integer | np.bool_):
            raise Unsupported
        elements[index] = x if isinstance(x, Expr) else int(x)
    return elements


class _SizeEmitter:
    """An `Emitter` for symbolic integers, in which a bool is 0 or 1.

    Any primitive that it lacks raises `Unsupported`.
    """

    select = staticmethod(integers.select)
    maximum = staticmethod(integers.maximum)
    minimum = staticmethod(integers.minimum)

    def constant(self, value: float, like: Int) -> Int:
        return int(value)

    def add(self, x: Int, y: Int) -> Int:
        return x + y

    def subtract(self, x: Int, y: Int) -> Int:
        return x - y

    def multiply(self, x: Int, y: Int) -> Int:
        return x * y

    def negative(self, x: Int) -> Int:
        return -x

    def absolute(self, x: Int) -> Int:
        return integers.maximum(x, -x)

    def compare(self, comparison: Comparison, x: Int, y: Int) -> Int:
        if comparison in ("==", "!="):
            return equal(x, y) if comparison == "==" else 1 - equal(x, y)
        low, high = (x, y) if comparison.startswith("<") else (y, x)
        return at_most(low, high) if comparison.endswith("=") else less(low, high)

    def cast(self, x: Int, dtype: DType) -> Int:
        return 1 - equal(x, 0) if dtype.kind == "b" else x

    def rounded(self, x: Int) -> Int:
        return x

    def bitwise(self, operator: BitOperator, x: Int, y: Int) -> Int:
        if not {*integers.bounds(x), *integers.bounds(y)} <= {0, 1}:
            raise Unsupported
        if operator == "^":
            return 1 - equal(x, y)
        return integers.minimum(x, y) if operator == "&" else integers.maximum(x, y)

    def __getattr__(self, primitive: str) -> NoReturn:
        raise Unsupported
