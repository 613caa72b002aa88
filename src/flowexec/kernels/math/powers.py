"""Define powers, roots, exponentials and logarithms."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import COMPLEX, FLOATS, NUMBERS, SIGNED, Array
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.math.elementwise import binary, unary, widened, zero_guarded

# Inference follows powers up to these. Beyond them, ints overflow and expressions grow long.
_HIGHEST_OF_AN_INT, _HIGHEST_OF_A_NAME = 63, 4


def _dim_power(base: Dim, exponent: Dim) -> Dim:
    highest = _HIGHEST_OF_AN_INT if isinstance(base, int) else _HIGHEST_OF_A_NAME
    if isinstance(exponent, int) and 0 <= exponent <= highest:
        return d.product([base] * exponent)
    return None


def _dim_square(x: Dim) -> Dim:
    return d.as_size(d.multiply(x, x))


# A fused loop cannot refuse a negative exponent, so integers do not fuse.
@binary(
    "Pow",
    SIGNED | FLOATS | COMPLEX,
    dict.fromkeys(FLOATS, lambda e, x, y: e.power(x, y)),
    on_dims=_dim_power,
)
def _power(x: Array, y: Array, *, xp: ModuleType) -> Any:
    if x.dtype.kind == "i" and x.size and y.min(initial=0) < 0:
        raise InvalidArgumentError("an integer has no negative power; cast it to a float first")
    result = xp.power(x, y)
    if x.dtype.kind == "f" and (is_root := y == 0.5).any():
        # For some layouts NumPy takes a square root, which differs from pow at -0.0 and -inf.
        return xp.where(is_root & ((x == 0) | (x == -math.inf)), xp.abs(x), result)
    return result


def power(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x ** y`. A negative power of an integer is an error."""
    return add_node("Pow", x, y, name=name)


unary("Square", NUMBERS, lambda e, x: e.multiply(x, x), on_dims=_dim_square)("square")


def square(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x * x`."""
    return add_node("Square", x, name=name)


def _fuse_squared_difference(e: Emitter, x: Element, y: Element) -> Element:
    difference = e.rounded(e.subtract(x, y))
    return e.multiply(difference, difference)


@binary(
    "SquaredDifference",
    FLOATS | COMPLEX | {"int32", "int64"},
    _fuse_squared_difference,
    on_dims=lambda x, y: _dim_square(d.subtract(x, y)),
)
def _squared_difference(x: Array, y: Array, *, xp: ModuleType) -> Any:
    difference = xp.subtract(x, y)
    if x.dtype.kind == "c":
        return (xp.square(difference.real) + xp.square(difference.imag)).astype(x.dtype)
    difference *= difference
    return difference


def squared_difference(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `abs(x - y) ** 2`, in the dtype of the operands."""
    return add_node("SquaredDifference", x, y, name=name)


unary("Sqrt", FLOATS | COMPLEX, lambda e, x: e.sqrt(x))("sqrt")


def sqrt(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the square root of each element."""
    return add_node("Sqrt", x, name=name)


@unary("Rsqrt", FLOATS | COMPLEX, lambda e, x: e.divide(e.constant(1, x), e.sqrt(x)))
def _rsqrt(x: Array, *, xp: ModuleType) -> Any:
    return xp.reciprocal(xp.sqrt(widened(x))).astype(x.dtype, copy=False)


def rsqrt(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `1 / sqrt(x)`."""
    return add_node("Rsqrt", x, name=name)


unary("Exp", FLOATS | COMPLEX, lambda e, x: e.exp(x))("exp")


def exp(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return e to the power of each element."""
    return add_node("Exp", x, name=name)


def fuse_small_expm1(e: Emitter, x: Element) -> Element:
    # `exp(x) - 1` is `2 t / (1 - t)`, where `t = tanh(x / 2)`. Below about 1, nothing cancels.
    t = e.tanh(e.multiply(x, e.constant(0.5, x)))
    curve = e.divide(e.add(t, t), e.subtract(e.constant(1, x), t))
    return e.select(e.compare("==", t, e.constant(0, x)), x, curve)


def _fuse_expm1(e: Emitter, x: Element) -> Element:
    large = e.subtract(e.exp(x), e.constant(1, x))
    return e.select(e.compare("<", x, e.constant(0.5, x)), fuse_small_expm1(e, x), large)


unary("Expm1", FLOATS | COMPLEX, _fuse_expm1)("expm1")


def expm1(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `exp(x) - 1`, which stays precise even where `x` is tiny."""
    return add_node("Expm1", x, name=name)


unary("Log", FLOATS | COMPLEX, lambda e, x: e.log(x))("log")


def log(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the natural logarithm of each element."""
    return add_node("Log", x, name=name)


def fuse_log1p(e: Emitter, x: Element) -> Element:
    """Emit `log(1 + x)` as the log of the rounded sum, plus its slope times the rounding error."""
    one = e.constant(1, x)
    total = e.add(x, one)
    lost = e.divide(e.subtract(x, e.subtract(total, one)), total)
    lost = e.select(e.compare("==", lost, lost), lost, e.constant(0, x))  # It is NaN at -1 and inf.
    return e.select(e.compare("==", total, one), x, e.add(e.log(total), lost))


@unary("Log1p", FLOATS | COMPLEX, fuse_log1p)
def _log1p(x: Array, *, xp: ModuleType) -> Any:
    if x.dtype.kind != "c":
        return xp.log1p(x)
    # For complex numbers NumPy adds the 1 first, and loses what is small beside it.
    result = xp.asarray(xp.log1p(x))
    log_modulus = xp.log1p(x.real * (x.real + 2) + x.imag * x.imag) / 2
    xp.copyto(result.real, log_modulus, where=xp.abs(x) < 0.5)
    return result


def log1p(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `log(1 + x)`, which stays precise even where `x` is tiny."""
    return add_node("Log1p", x, name=name)


zero_guarded("Xlogy", 0, lambda e, x, y: e.multiply(x, e.log(y)), lambda xp, x, y: x * xp.log(y))
zero_guarded(
    "Xlog1py",
    0,
    lambda e, x, y: e.multiply(x, fuse_log1p(e, y)),
    lambda xp, x, y: x * _log1p(y, xp=xp),
)
