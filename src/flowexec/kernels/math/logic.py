"""Define logic on bools and on the bits of integers. Operands broadcast, and share one dtype."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from flowexec.core.ops.emitter import BitOperator, Shift
from flowexec.core.ops.inference import unchanged_shape
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import INTEGERS, Array
from flowexec.graph import operators
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin
from flowexec.kernels.math.elementwise import binary, broadcast_shape, unary
from flowexec.kernels.value_functions import each_element, negated_flag


def _define_logical(
    name: str, operator: BitOperator, ufunc: str, on_dims: Callable[[Dim, Dim], Dim]
) -> None:
    builtin(
        name,
        inputs=["x: bool", "y: bool"],
        outputs=["z: bool"],
        shape_fn=broadcast_shape,
        value_fn=each_element(on_dims),
        fusion=lambda attrs: lambda e, x, y: e.bitwise(operator, x, y),
    )(ufunc)


_define_logical("LogicalAnd", "&", "logical_and", lambda a, b: a if a == b else d.multiply(a, b))


def logical_and(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return whether both bools of each pair are true."""
    return add_node("LogicalAnd", x, y, name=name)


_define_logical("LogicalOr", "|", "logical_or", d.maximum)


def logical_or(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return whether either bool of each pair is true."""
    return add_node("LogicalOr", x, y, name=name)


builtin(
    "LogicalNot",
    inputs=["x: bool"],
    outputs=["y: bool"],
    shape_fn=unchanged_shape,
    value_fn=each_element(negated_flag),
    fusion=lambda attrs: lambda e, x: e.bitwise("^", x, e.constant(1, x)),
)("logical_not")


def logical_not(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return whether each bool is false."""
    return add_node("LogicalNot", x, name=name)


binary("BitwiseAnd", INTEGERS, lambda e, x, y: e.bitwise("&", x, y))("bitwise_and")


def bitwise_and(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x & y`, for integers or bools."""
    return operators.bitwise("BitwiseAnd", x, y, name=name)


binary("BitwiseOr", INTEGERS, lambda e, x, y: e.bitwise("|", x, y))("bitwise_or")


def bitwise_or(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x | y`, for integers or bools."""
    return operators.bitwise("BitwiseOr", x, y, name=name)


binary("BitwiseXor", INTEGERS, lambda e, x, y: e.bitwise("^", x, y))("bitwise_xor")


def bitwise_xor(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x ^ y`, for integers or bools."""
    return operators.bitwise("BitwiseXor", x, y, name=name)


unary(
    "Invert",
    INTEGERS,
    lambda e, x: e.bitwise("^", x, e.constant(-1, x)),
    on_dims=lambda x: d.subtract(-1, x),
)("invert")


def invert(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `~x`, for integers or bools."""
    return operators.bitwise("Invert", x, name=name)


def _define_shift(
    name: str, direction: Shift, ufunc: str, scale: Callable[[Dim, Dim], Dim]
) -> None:
    def on_dims(x: Dim, bits: Dim) -> Dim:
        return scale(x, 1 << bits) if isinstance(bits, int) and 0 <= bits < 32 else None

    @binary(name, INTEGERS, lambda e, x, y: e.shift(direction, x, y), on_dims=on_dims)
    def shift(x: Array, y: Array, *, xp: ModuleType) -> Any:
        return getattr(xp, ufunc)(x, xp.minimum(xp.maximum(y, 0), 8 * x.itemsize - 1))


_define_shift("LeftShift", "<<", "left_shift", d.multiply)


def left_shift(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x << y`, with `y` clamped to between 0 and one less than the number of bits."""
    return add_node("LeftShift", x, y, name=name)


_define_shift("RightShift", ">>", "right_shift", d.floor_divide)


def right_shift(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x >> y`, with `y` clamped as in `left_shift`. A signed integer keeps its sign."""
    return add_node("RightShift", x, y, name=name)
