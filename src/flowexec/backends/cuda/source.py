"""The emitter of `core/emitter.py` for CUDA C++: a line for each primitive.

The source holds only numbered variables and numbers, so no text of a user's can reach it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowexec.compiler.spec import LoopSpec
from flowexec.core.arrays import QUIET
from flowexec.core.dtypes import DType
from flowexec.core.emitter import BitOperator, Comparison, Emitter, Shift
from flowexec.devices.elementwise import C_TYPES, KernelSource

_BOOL = np.dtype(bool)


class Variable(NamedTuple):
    name: str
    dtype: DType

    def __str__(self) -> str:
        return self.name


def kernel_source(spec: LoopSpec) -> KernelSource:
    """For a loop with one output and no reductions."""
    inputs = [Variable(f"in{i}", dtype) for i, dtype in enumerate(spec.inputs + spec.scalars)]
    cuda, values = CudaEmitter(), inputs.copy()
    emitter: Emitter = cuda
    for operation in spec.operations:
        assert not isinstance(operation.rule, str)
        values.append(operation.rule(emitter, *(values[i] for i in operation.operands)))
    [(position, dtype)] = spec.outputs
    body = "\n".join([*cuda.lines, f"out = {values[position]};"])
    return KernelSource(spec.inputs, spec.scalars, dtype, body)


class CudaEmitter:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def constant(self, value: float, like: Variable) -> Variable:
        return self._let(like.dtype, _literal(value, like.dtype))

    parameter = constant

    def add(self, x: Variable, y: Variable) -> Variable:
        return self._wrapping(x, "+", y)

    def subtract(self, x: Variable, y: Variable) -> Variable:
        return self._wrapping(x, "-", y)

    def multiply(self, x: Variable, y: Variable) -> Variable:
        return self._wrapping(x, "*", y)

    def divide(self, x: Variable, y: Variable) -> Variable:
        return self._let(x.dtype, f"{x} / {y}")

    def negative(self, x: Variable) -> Variable:
        if x.dtype.kind == "f":
            return self._let(x.dtype, f"-{x}")
        return self.subtract(self.constant(0, x), x)

    def absolute(self, x: Variable) -> Variable:
        if x.dtype.kind == "f":
            return self._call("fabs", x)
        return self._let(x.dtype, f"{x} < 0 ? {self.negative(x)} : {x}")

    def maximum(self, x: Variable, y: Variable) -> Variable:
        return self._pick(x, ">", y)

    def minimum(self, x: Variable, y: Variable) -> Variable:
        return self._pick(x, "<", y)

    def compare(self, comparison: Comparison, x: Variable, y: Variable) -> Variable:
        return self._let(_BOOL, f"{x} {comparison} {y}")

    def select(self, condition: Variable, x: Variable, y: Variable) -> Variable:
        return self._let(x.dtype, f"{condition} ? {x} : {y}")

    def cast(self, x: Variable, dtype: DType) -> Variable:
        return self._let(dtype, f"({C_TYPES[dtype.name]}){x}")

    def floor(self, x: Variable) -> Variable:
        return self._call("floor", x)

    def rounded(self, x: Variable) -> Variable:
        return x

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
        return self._let(x.dtype, f"{x} {operator} {y}")

    def shift(self, direction: Shift, x: Variable, count: Variable) -> Variable:
        count = self.maximum(count, self.constant(0, x))
        count = self.minimum(count, self.constant(8 * x.dtype.itemsize - 1, x))
        if direction == "<<":
            return self._wrapping(x, direction, count)
        return self._let(x.dtype, f"{x} >> {count}")

    def _let(self, dtype: DType, expression: str) -> Variable:
        result = Variable(f"v{len(self.lines)}", dtype)
        self.lines.append(f"const {C_TYPES[dtype.name]} {result} = {expression};")
        return result

    def _wrapping(self, x: Variable, operator: str, y: Variable) -> Variable:
        """C++ leaves signed overflow undefined, where NumPy wraps."""
        if x.dtype.kind != "i":
            return self._let(x.dtype, f"{x} {operator} {y}")
        ctype = C_TYPES[x.dtype.name]
        return self._let(x.dtype, f"({ctype})((unsigned {ctype}){x} {operator} {y})")

    def _pick(self, x: Variable, comparison: str, y: Variable) -> Variable:
        """Unlike `fmax` and `fmin`, it passes on a NaN."""
        is_nan = f" || {x} != {x}" * (x.dtype.kind == "f")
        return self._let(x.dtype, f"{x} {comparison} {y}{is_nan} ? {x} : {y}")

    def _call(self, function: str, *operands: Variable) -> Variable:
        dtype = operands[0].dtype
        suffix = "f" * (dtype.itemsize == 4)
        return self._let(dtype, f"{function}{suffix}({', '.join(map(str, operands))})")


def _literal(value: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return str(int(value))
    rounded = float(QUIET.copy().run(dtype.type, value))
    if math.isfinite(rounded):
        return repr(rounded) + "f" * (dtype.itemsize == 4)
    # NVRTC has no headers, and so no INFINITY or NAN.
    bits = "0x7fc00000" if math.isnan(rounded) else "0x7f800000"
    return f"{'-' * (rounded < 0)}__int_as_float({bits})"
