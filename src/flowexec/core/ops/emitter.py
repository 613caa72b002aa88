"""The language in which fusion rules describe one element of an elementwise op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from flowexec.core.types.dtypes import DType

Element: TypeAlias = Any
Comparison: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">="]
BitOperator: TypeAlias = Literal["&", "|", "^"]
Shift: TypeAlias = Literal["<<", ">>"]


class Emitter(Protocol):
    """Arithmetic on elements of one dtype, with NumPy's results. Nothing here can trap."""

    def constant(self, value: float, like: Element) -> Element: ...
    def parameter(self, value: float, like: Element) -> Element:
        """Return a constant that comes from an attr. `like` is one of the op's inputs.

        It is data to the compiled loop, so nodes that differ only in it share their code.
        """

    def add(self, x: Element, y: Element) -> Element: ...
    def subtract(self, x: Element, y: Element) -> Element: ...
    def multiply(self, x: Element, y: Element) -> Element: ...
    def negative(self, x: Element) -> Element: ...
    def absolute(self, x: Element) -> Element: ...
    def maximum(self, x: Element, y: Element) -> Element: ...
    def minimum(self, x: Element, y: Element) -> Element: ...
    def compare(self, comparison: Comparison, x: Element, y: Element) -> Element: ...
    def select(self, condition: Element, x: Element, y: Element) -> Element: ...
    def cast(self, x: Element, dtype: DType) -> Element: ...
    def rounded(self, x: Element) -> Element:
        """Round `x` to the dtype of the op's result, as a kernel does that stores it on the way.

        Numbers of 8 or 16 bits are computed in 32, and otherwise only the result is rounded.
        """

    # For floats only:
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
        """The constant term comes first. Products need not be rounded before they are added."""

    # For integers, and the first for bools too:
    def bitwise(self, operator: BitOperator, x: Element, y: Element) -> Element: ...
    def shift(self, direction: Shift, x: Element, count: Element) -> Element:
        """A count that is negative, or as large as the width, is clamped."""


# Called as `rule(emitter, *input_elements)`; gives the output element.
FusionRule: TypeAlias = Callable[..., Element]

Reduction: TypeAlias = Literal["sum", "mean", "max", "min"]


class RowFusion(NamedTuple):
    """An op along the last axis of its first input, as elementwise rules and reductions of rows.

    Each step comes with its operands: 0 is that input, and `n` the result of the `n`th step.
    """

    steps: Sequence[tuple[FusionRule | Reduction, tuple[int, ...]]]
    # Whether a last step that reduces leaves an axis of size 1.
    keeps_axis: bool = True
