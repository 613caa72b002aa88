"""Define the elementwise comparisons and tests. Operands broadcast, and must have one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Comparison, Element, Emitter, FusionRule
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import FLOATS, REALS, Array
from flowexec.core.types.shapes import SCALAR, broadcast
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin
from flowexec.kernels.math.elementwise import binary, broadcast_shape, unary
from flowexec.kernels.value_functions import (
    each_element,
    is_at_most,
    is_less,
    is_unequal,
    negated_flag,
)


def _equality_shape(c: InferenceContext) -> None:
    if c.get_attr("incompatible_shape_error"):
        broadcast_shape(c)
        return
    x, y = c.input(0), c.input(1)
    try:
        shape = broadcast(x, y)
    except InvalidArgumentError:
        c.set_output(0, SCALAR)
        return
    # Shapes that may yet clash leave even the rank open, since a clash gives a scalar.
    pairs = zip(reversed(x.dims or ()), reversed(y.dims or ()), strict=False)
    if all(1 in (a, b) or (a == b and a is not None) for a, b in pairs):
        c.set_output(0, shape)


def _define_equality(
    name: str, comparison: Comparison, ufunc: str, on_dims: Callable[[Dim, Dim], Dim]
) -> None:
    value = each_element(on_dims)

    def fuse(e: Emitter, x: Element, y: Element) -> Element:
        return e.compare(comparison, x, y)

    @builtin(
        name,
        inputs=["x: T", "y: T"],
        outputs=["z: bool"],
        attrs=["T: type", "incompatible_shape_error: bool = true"],
        shape_fn=_equality_shape,
        value_fn=lambda c: value(c) if c.get_attr("incompatible_shape_error") else None,
        fusion=lambda attrs: fuse if attrs["incompatible_shape_error"] else None,
    )
    def compare(x: Array, y: Array, *, xp: ModuleType, incompatible_shape_error: bool) -> Any:
        if not incompatible_shape_error:
            try:
                np.broadcast_shapes(x.shape, y.shape)
            except ValueError:
                return xp.array(comparison == "!=")
        return getattr(xp, ufunc)(x, y)


_define_equality("Equal", "==", "equal", lambda x, y: negated_flag(is_unequal(x, y)))


def equal(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x == y`."""
    return add_node("Equal", x, y, name=name)


_define_equality("NotEqual", "!=", "not_equal", is_unequal)


def not_equal(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x != y`."""
    return add_node("NotEqual", x, y, name=name)


binary("Less", REALS, lambda e, x, y: e.compare("<", x, y), result="bool", on_dims=is_less)("less")


def less(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x < y`."""
    return add_node("Less", x, y, name=name)


binary(
    "LessEqual", REALS, lambda e, x, y: e.compare("<=", x, y), result="bool", on_dims=is_at_most
)("less_equal")


def less_equal(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x <= y`."""
    return add_node("LessEqual", x, y, name=name)


binary(
    "Greater",
    REALS,
    lambda e, x, y: e.compare(">", x, y),
    result="bool",
    on_dims=lambda x, y: is_less(y, x),
)("greater")


def greater(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x > y`."""
    return add_node("Greater", x, y, name=name)


binary(
    "GreaterEqual",
    REALS,
    lambda e, x, y: e.compare(">=", x, y),
    result="bool",
    on_dims=lambda x, y: is_at_most(y, x),
)("greater_equal")


def greater_equal(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x >= y`."""
    return add_node("GreaterEqual", x, y, name=name)


unary("IsNan", FLOATS, lambda e, x: e.compare("!=", x, x), result="bool")("isnan")


def isnan(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return whether each float is NaN."""
    return add_node("IsNan", x, name=name)


def _against_infinity(comparison: Comparison) -> FusionRule:
    return lambda e, x: e.compare(comparison, e.absolute(x), e.constant(math.inf, x))


unary("IsInf", FLOATS, _against_infinity("=="), result="bool")("isinf")


def isinf(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return whether each float is infinite."""
    return add_node("IsInf", x, name=name)


unary("IsFinite", FLOATS, _against_infinity("<"), result="bool")("isfinite")


def isfinite(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return whether each float is neither infinite nor NaN."""
    return add_node("IsFinite", x, name=name)
