"""Define the trigonometric and hyperbolic functions. The inverses have no fusion rule."""

from __future__ import annotations

from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.types.dtypes import COMPLEX, FLOATS
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.math.elementwise import binary, unary

unary("Sin", FLOATS | COMPLEX, lambda e, x: e.sin(x))("sin")


def sin(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the sine of each element, which is an angle in radians."""
    return add_node("Sin", x, name=name)


unary("Cos", FLOATS | COMPLEX, lambda e, x: e.cos(x))("cos")


def cos(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the cosine of each element, which is an angle in radians."""
    return add_node("Cos", x, name=name)


unary("Tan", FLOATS | COMPLEX, lambda e, x: e.divide(e.sin(x), e.cos(x)))("tan")


def tan(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the tangent of each element, which is an angle in radians."""
    return add_node("Tan", x, name=name)


unary("Asin", FLOATS | COMPLEX)("arcsin")


def arcsin(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the inverse sine of each element, from -π/2 to π/2."""
    return add_node("Asin", x, name=name)


unary("Acos", FLOATS | COMPLEX)("arccos")


def arccos(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the inverse cosine of each element, from 0 to π."""
    return add_node("Acos", x, name=name)


unary("Atan", FLOATS | COMPLEX)("arctan")


def arctan(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the inverse tangent of each element, from -π/2 to π/2."""
    return add_node("Atan", x, name=name)


binary("Atan2", FLOATS, args=("y", "x"))("arctan2")


def arctan2(y: TensorLike, x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the angle of each point `(x, y)`, from -π to π."""
    return add_node("Atan2", y, x, name=name)


def _fuse_cosh(e: Emitter, x: Element) -> Element:
    half, size = e.constant(0.5, x), e.absolute(x)
    # `exp(x)` overflows a little before its half does, so a large one is computed as `exp(x/2)**2`.
    is_large = e.compare(">", size, e.constant(80, x))
    power = e.exp(e.select(is_large, e.multiply(size, half), size))
    rising = e.multiply(power, half)
    return e.select(is_large, e.multiply(rising, power), e.add(rising, e.divide(half, power)))


unary("Sinh", FLOATS | COMPLEX, lambda e, x: e.multiply(e.tanh(x), _fuse_cosh(e, x)))("sinh")


def sinh(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the hyperbolic sine of each element."""
    return add_node("Sinh", x, name=name)


unary("Cosh", FLOATS | COMPLEX, _fuse_cosh)("cosh")


def cosh(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the hyperbolic cosine of each element."""
    return add_node("Cosh", x, name=name)


unary("Asinh", FLOATS | COMPLEX)("arcsinh")


def arcsinh(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the inverse hyperbolic sine of each element."""
    return add_node("Asinh", x, name=name)


unary("Acosh", FLOATS | COMPLEX)("arccosh")


def arccosh(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the inverse hyperbolic cosine of each element, from 0 upward."""
    return add_node("Acosh", x, name=name)


unary("Atanh", FLOATS | COMPLEX)("arctanh")


def arctanh(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the inverse hyperbolic tangent of each element."""
    return add_node("Atanh", x, name=name)
