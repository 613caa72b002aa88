"""This module defines the language in which an elementwise op describes its compiled form.

A *fusion rule* computes one element of the output from one element of each input:

    def _fuse_relu(e: Emitter, x: Element) -> Element:
        return e.maximum(x, e.constant(0, x))

The rule runs while code is generated, and never on data. An `Element` is an opaque handle, so a
rule computes only through the emitter's methods, and chooses with `select` rather than `if`. Each
back end implements `Emitter`, so one rule serves both the CPU and a GPU.

To use a rule, pass `fusion=lambda attrs: _fuse_relu` to `kernels.define.builtin`. The compiler then
joins the rules of neighbouring nodes into one loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from flowexec.core.types.dtypes import DType

Element: TypeAlias = Any
Comparison: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">="]
BitOperator: TypeAlias = Literal["&", "|", "^"]
Shift: TypeAlias = Literal["<<", ">>"]


class Emitter(Protocol):
    """The arithmetic that a fusion rule can use.

    The operands of a method have the same dtype, and a method that is named after a NumPy function
    follows that function's rules. No operation can trap.
    """

    def constant(self, value: float, like: Element) -> Element:
        """Return `value` as an element with the dtype of `like`."""

    def parameter(self, value: float, like: Element) -> Element:
        """Return a constant that comes from an attr. `like` must be one of the op's inputs.

        The value is passed to the compiled loop as data, so nodes that differ only in that attr
        share their code.
        """

    def add(self, x: Element, y: Element) -> Element: ...
    def subtract(self, x: Element, y: Element) -> Element: ...
    def multiply(self, x: Element, y: Element) -> Element: ...
    def negative(self, x: Element) -> Element: ...
    def absolute(self, x: Element) -> Element: ...
    def maximum(self, x: Element, y: Element) -> Element: ...
    def minimum(self, x: Element, y: Element) -> Element: ...
    def compare(self, comparison: Comparison, x: Element, y: Element) -> Element:
        """Return a bool element. If either operand is NaN, only `!=` is true."""

    def select(self, condition: Element, x: Element, y: Element) -> Element:
        """Return `x` where `condition` is true, and otherwise `y`. Both have been computed."""

    def cast(self, x: Element, dtype: DType) -> Element: ...
    def rounded(self, x: Element) -> Element:
        """Round the intermediate value `x` to the dtype of the op's result.

        Numbers of 8 or 16 bits are computed in 32 bits, and by default only the result is rounded.
        Use this to match a NumPy kernel that stores an intermediate value in the narrow dtype.
        """

    # The methods from here to `polynomial` take floats only.
    def divide(self, x: Element, y: Element) -> Element: ...
    def floor(self, x: Element) -> Element: ...
    def rint(self, x: Element) -> Element: ...
    def fmod(self, x: Element, y: Element) -> Element: ...
    def sqrt(self, x: Element) -> Element: ...
    def power(self, x: Element, y: Element) -> Element: ...
    def exp(self, x: Element) -> Element: ...
    def log(self, x: Element) -> Element: ...
    def tanh(self, x: Element) -> Element: ...
    def sin(self, x: Element) -> Element: ...
    def cos(self, x: Element) -> Element: ...
    def polynomial(self, x: Element, coefficients: Sequence[float]) -> Element:
        """Evaluate the polynomial with `coefficients`, the constant term first, at `x`.

        A back end may use fused multiply-adds, which do not round a product before adding it.
        """

    # `bitwise` takes integers or bools, and `shift` takes integers only.
    def bitwise(self, operator: BitOperator, x: Element, y: Element) -> Element: ...
    def shift(self, direction: Shift, x: Element, count: Element) -> Element:
        """Shift `x` by `count` bits, after clamping `count` between 0 and the width minus one."""


# A rule is called as `rule(emitter, *input_elements)`, and returns the output element.
FusionRule: TypeAlias = Callable[..., Element]

Reduction: TypeAlias = Literal["sum", "mean", "max", "min"]


class RowFusion(NamedTuple):
    """The compiled form of an op, such as Softmax, that works along its first input's last axis.

    Each of `steps` is a fusion rule or a reduction of the row, paired with the numbers of its
    operands. Operand 0 is the op's first input, and operand `n` is the result of the `n`th of
    `steps`, counting from 1.
    """

    steps: Sequence[tuple[FusionRule | Reduction, tuple[int, ...]]]
    # If the last of `steps` is a reduction, this says whether it leaves an axis of size 1.
    keeps_axis: bool = True
