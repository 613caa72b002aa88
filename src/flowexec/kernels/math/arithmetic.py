"""Define the basic elementwise arithmetic. The operands of an op must have one dtype.

They broadcast, except in AddN and BiasAdd.
"""

from __future__ import annotations

from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import COMPLEX, FLOATS, NUMBERS, REALS, SIGNED
from flowexec.graph import operators
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.following import negated
from flowexec.kernels.math.elementwise import binary, unary, zero_guarded

binary("AddV2", NUMBERS, lambda e, x, y: e.add(x, y), on_dims=d.add)("add")
# Add is the older name of AddV2, which saved graphs use. It also joins strings.
binary(
    "Add",
    NUMBERS - {"uint16", "uint32", "uint64"} | {"object"},
    lambda e, x, y: e.add(x, y),
    on_dims=d.add,
)("add")


def add(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x + y`."""
    return add_node("AddV2", x, y, name=name)


binary("Sub", NUMBERS, lambda e, x, y: e.subtract(x, y), on_dims=d.subtract)("subtract")


def subtract(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x - y`."""
    return add_node("Sub", x, y, name=name)


binary("Mul", NUMBERS, lambda e, x, y: e.multiply(x, y), on_dims=d.multiply)("multiply")


def multiply(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x * y`."""
    return add_node("Mul", x, y, name=name)


zero_guarded("MulNoNan", 1, lambda e, x, y: e.multiply(x, y), lambda xp, x, y: x * y)

# TensorFlow's definition admits integers, but none of its kernels does.
binary("RealDiv", NUMBERS, lambda e, x, y: e.divide(x, y), kernel_types=FLOATS | COMPLEX)("divide")


def divide(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x / y`. Integers are divided as float64."""
    return operators.divide(x, y, name)


binary("Maximum", REALS, lambda e, x, y: e.maximum(x, y), on_dims=d.maximum)("maximum")


def maximum(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the larger of each pair of elements, or NaN if either is NaN."""
    return add_node("Maximum", x, y, name=name)


binary("Minimum", REALS, lambda e, x, y: e.minimum(x, y), on_dims=d.minimum)("minimum")


def minimum(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the smaller of each pair of elements, or NaN if either is NaN."""
    return add_node("Minimum", x, y, name=name)


unary("Neg", SIGNED | FLOATS | COMPLEX, lambda e, x: e.negative(x), on_dims=negated)("negative")


def negative(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `-x`."""
    return add_node("Neg", x, name=name)
