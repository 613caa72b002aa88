"""Implement `Emitter` for CUDA C++, with one line of source for each primitive.

As on the CPU, a number of 8 or 16 bits is computed in 32, and each node's result is rounded to its
dtype.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowexec.backends.cuda.kernel import Kernel
from flowexec.backends.support import computed_in
from flowexec.compiler.spec import Operation
from flowexec.core.ops.emitter import BitOperator, Comparison, Shift
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dtypes import Array, DType, name_of
from flowexec.devices.cuda_source import c_type, from_memory, to_memory

_BOOL = np.dtype(bool)


class Variable(NamedTuple):
    """A C++ expression that has no effects, and the dtype that it is computed in."""

    name: str
    dtype: DType

    def __str__(self) -> str:
        return self.name


def scalar(kernel: Kernel, value: Array) -> Variable:
    """Add a scalar argument to the kernel, and return its variable."""
    return Variable(kernel.scalar(value), computed_in(value.dtype))


def loaded(kernel: Kernel, element: str, stored: DType, dtype: DType) -> Variable:
    """Return an element of memory as a number of `dtype`. A product's sums are `stored` wider."""
    emitter = CudaEmitter(kernel, dtype)
    x = emitter.let(computed_in(stored), from_memory(element, stored))
    return x if stored == dtype else emitter.rounded(x)


def apply(kernel: Kernel, operation: Operation, operands: Sequence[Variable]) -> Variable:
    """Return the result of an elementwise operation, rounded to its dtype."""
    assert not isinstance(operation.rule, str)
    emitter = CudaEmitter(kernel, operation.dtype)
    return emitter.rounded(operation.rule(emitter, *operands))


class CudaEmitter:
    """The emitter for one op. `dtype` is the op's result, which may be narrower than a variable."""

    def __init__(self, kernel: Kernel, dtype: DType | None = None) -> None:
        self._kernel, self._dtype = kernel, dtype
        # Of two equal values, such as zeros of either sign, NumPy picks the first only in float16.
        self._or_equal = "=" * (dtype is not None and name_of(dtype) == "float16")

    def constant(self, value: float, like: Variable) -> Variable:
        return self.let(like.dtype, literal(value, like.dtype))

    parameter = constant

    def add(self, x: Variable, y: Variable) -> Variable:
        return self._wrapping(x, "+", y)

    def subtract(self, x: Variable, y: Variable) -> Variable:
        return self._wrapping(x, "-", y)

    def multiply(self, x: Variable, y: Variable) -> Variable:
        return self._wrapping(x, "*", y)

    def divide(self, x: Variable, y: Variable) -> Variable:
        return self.let(x.dtype, f"{x} / {y}")

    def negative(self, x: Variable) -> Variable:
        if x.dtype.kind == "f":
            return self.let(x.dtype, f"-{x}")
        return self.subtract(self.constant(0, x), x)

    def absolute(self, x: Variable) -> Variable:
        if x.dtype.kind == "f":
            return self._call("fabs", x)
        return self.let(x.dtype, f"{x} < 0 ? {self.negative(x)} : {x}")

    def maximum(self, x: Variable, y: Variable) -> Variable:
        return self._pick(x, f">{self._or_equal}", y)

    def minimum(self, x: Variable, y: Variable) -> Variable:
        return self._pick(x, f"<{self._or_equal}", y)

    def compare(self, comparison: Comparison, x: Variable, y: Variable) -> Variable:
        return self.let(_BOOL, f"{x} {comparison} {y}")

    def select(self, condition: Variable, x: Variable, y: Variable) -> Variable:
        return self.let(x.dtype, f"{condition} ? {x} : {y}")

    def cast(self, x: Variable, dtype: DType) -> Variable:
        return self.let(computed_in(dtype), from_memory(to_memory(x.name, dtype, x.dtype), dtype))

    def floor(self, x: Variable) -> Variable:
        return self._call("floor", x)

    def rounded(self, x: Variable) -> Variable:
        if self._dtype is None or computed_in(self._dtype) == self._dtype:
            return x
        return self.cast(x, self._dtype)

    def rint(self, x: Variable) -> Variable:
        return self._call("rint", x)

    def fmod(self, x: Variable, y: Variable) -> Variable:
        return self._call("fmod", x, y)

    def sqrt(self, x: Variable) -> Variable:
        return self._call("sqrt", x)

    def power(self, x: Variable, y: Variable) -> Variable:
        return self._call("pow", x, y)

    def exp(self, x: Variable) -> Variable:
        return self._call("exp", x)

    def log(self, x: Variable) -> Variable:
        return self._call("log", x)

    def tanh(self, x: Variable) -> Variable:
        return self._call("tanh", x)

    def sin(self, x: Variable) -> Variable:
        return self._call("sin", x)

    def cos(self, x: Variable) -> Variable:
        return self._call("cos", x)

    def polynomial(self, x: Variable, coefficients: Sequence[float]) -> Variable:
        total = self.constant(coefficients[-1], x)
        for coefficient in coefficients[-2::-1]:
            total = self._call("fma", total, x, self.constant(coefficient, x))
        return total

    def bitwise(self, operator: BitOperator, x: Variable, y: Variable) -> Variable:
        return self.let(x.dtype, f"{x} {operator} {y}")

    def shift(self, direction: Shift, x: Variable, count: Variable) -> Variable:
        count = self.maximum(count, self.constant(0, x))
        bits = 8 * (x.dtype if self._dtype is None else self._dtype).itemsize
        count = self.minimum(count, self.constant(bits - 1, x))
        if direction == "<<":
            return self._wrapping(x, direction, count)
        return self.let(x.dtype, f"{x} >> {count}")

    def let(self, dtype: DType, expression: str) -> Variable:
        """Declare a constant with the value of `expression`, and return it."""
        result = Variable(self._kernel.name("v"), dtype)
        self._kernel.write(f"const {c_type(dtype)} {result} = {expression};")
        return result

    def _wrapping(self, x: Variable, operator: str, y: Variable) -> Variable:
        """Apply an operator so that signed integers wrap, which C++ leaves undefined."""
        if x.dtype.kind != "i":
            return self.let(x.dtype, f"{x} {operator} {y}")
        ctype = c_type(x.dtype)
        return self.let(x.dtype, f"({ctype})((unsigned {ctype}){x} {operator} {y})")

    def _pick(self, x: Variable, comparison: str, y: Variable) -> Variable:
        """Return `x` if the comparison holds, or else `y`. Unlike `fmax`, this keeps a NaN."""
        is_nan = f" || {x} != {x}" * (x.dtype.kind == "f")
        return self.let(x.dtype, f"{x} {comparison} {y}{is_nan} ? {x} : {y}")

    def _call(self, function: str, *operands: Variable) -> Variable:
        dtype = operands[0].dtype
        suffix = "f" * (dtype.itemsize == 4)
        return self.let(dtype, f"{function}{suffix}({', '.join(map(str, operands))})")


def literal(value: float, dtype: DType) -> str:
    """Return C++ for the number of `dtype` that is nearest to `value`."""
    if dtype.kind != "f":
        # C++ has no literal for the lowest integer, which it would read as a negated one.
        return "~0x7fffffffffffffffLL" if value == -(2**63) else str(int(value))
    rounded = float(QUIET.copy().run(dtype.type, value))
    if math.isfinite(rounded):
        return repr(rounded) + "f" * (dtype.itemsize == 4)
    # NVRTC has no headers, and so no INFINITY or NAN.
    bits = "0x7fc00000" if math.isnan(rounded) else "0x7f800000"
    return f"{'-' * (rounded < 0)}__int_as_float({bits})"
