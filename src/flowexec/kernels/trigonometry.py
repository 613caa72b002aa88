"""Trigonometric functions."""

from __future__ import annotations

from flowexec.core.dtypes import COMPLEX, FLOATS
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.elementwise import unary

unary("Sin", FLOATS | COMPLEX, lambda e, x: e.sin(x))("sin")


def sin(x: TensorLike, *, name: str | None = None) -> Tensor:
    """The sine of each element, in radians."""
    return add_node("Sin", x, name=name)


unary("Cos", FLOATS | COMPLEX, lambda e, x: e.cos(x))("cos")


def cos(x: TensorLike, *, name: str | None = None) -> Tensor:
    """The cosine of each element, in radians."""
    return add_node("Cos", x, name=name)
