"""Define the kinds of division other than `/`.

A compiled loop cannot refuse a zero divisor, so the ops that divide integers fuse only for floats.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.lowering import Int, Site
from flowexec.core.ops.lowering.integers import equal, less, select
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import COMPLEX, FLOATS, NUMBERS, REALS, Array
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.math.elementwise import binary, unary, zero_guarded
from flowexec.kernels.value_functions import negated


def _refuse_zero(x: Array, y: Array) -> None:
    if x.size and not y.all():
        raise InvalidArgumentError("integer division by zero")


def _on_sizes(divide: Callable[[Int, Int], Int]) -> Callable[[Site, Array, Array], Any]:
    def rule(site: Site, x: Array, y: Array) -> Any:
        site.tape.require(*[1 - equal(divisor, 0) for divisor in y.flat])
        return np.frompyfunc(divide, 2, 1)(x, y)

    return rule


def _toward_zero(x: Int, y: Int) -> Int:
    return select(equal(less(x, 0), less(y, 0)), x // y, -(-x // y))


@binary(
    "FloorDiv",
    REALS,
    dict.fromkeys(FLOATS, lambda e, x, y: e.floor(e.rounded(e.divide(x, y)))),
    on_dims=d.floor_divide,
    on_sizes=_on_sizes(operator.floordiv),
)
def _floor_divide(x: Array, y: Array, *, xp: ModuleType) -> Any:
    if x.dtype.kind not in "iu":
        return xp.floor(xp.divide(x, y))
    _refuse_zero(x, y)
    return xp.floor_divide(x, y)


def floor_divide(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x // y`, which for floats is `floor(x / y)`. An integer divisor of 0 is an error."""
    return add_node("FloorDiv", x, y, name=name)


def _fuse_remainder(e: Emitter, x: Element, y: Element) -> Element:
    rest, zero = e.fmod(x, y), e.constant(0, x)
    y_is_negative = e.compare("<", y, zero)
    signs_differ = e.bitwise("^", e.compare("<", rest, zero), y_is_negative)
    signed_zero = e.select(y_is_negative, e.constant(-0.0, x), zero)
    moved = e.select(signs_differ, e.add(rest, y), rest)
    return e.select(e.compare("==", rest, zero), signed_zero, moved)


@binary(
    "FloorMod",
    REALS,
    dict.fromkeys(FLOATS, _fuse_remainder),
    on_dims=d.remainder,
    on_sizes=_on_sizes(operator.mod),
)
def _remainder(x: Array, y: Array, *, xp: ModuleType) -> Any:
    if x.dtype.kind in "iu":
        _refuse_zero(x, y)
    return xp.remainder(x, y)


def remainder(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x % y`, which has the sign of `y`. An integer divisor of 0 is an error."""
    return add_node("FloorMod", x, y, name=name)


def _truncated_quotient(dim: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int) and divisor < 0:
        return negated(_truncated_quotient(dim, -divisor))
    if (exact := d.quotient(dim, divisor)) is not None or not d.never_negative(divisor):
        return exact
    above, below = (d.floor_divide(d.maximum(x, 0), divisor) for x in (dim, negated(dim)))
    return d.subtract(above, below)


def _truncated_remainder(dim: Dim, divisor: Dim) -> Dim:
    return d.subtract(dim, d.multiply(_truncated_quotient(dim, divisor), divisor))


@binary(
    "Div",
    NUMBERS,
    dict.fromkeys(FLOATS, lambda e, x, y: e.divide(x, y)),
    on_dims=_truncated_quotient,
    on_sizes=_on_sizes(_toward_zero),
)
def _divide(x: Array, y: Array, *, xp: ModuleType) -> Any:
    if x.dtype.kind not in "iu":
        return xp.divide(x, y)
    return xp.floor_divide(xp.subtract(x, _fmod(x, y, xp=xp)), y)


def _fuse_truncate_divide(e: Emitter, x: Element, y: Element) -> Element:
    ratio = e.rounded(e.divide(x, y))
    upward = e.negative(e.floor(e.negative(ratio)))
    return e.select(e.compare("<", ratio, e.constant(0, x)), upward, e.floor(ratio))


@binary(
    "TruncateDiv",
    REALS,
    dict.fromkeys(FLOATS, _fuse_truncate_divide),
    on_dims=_truncated_quotient,
    on_sizes=_on_sizes(_toward_zero),
)
def _truncate_divide(x: Array, y: Array, *, xp: ModuleType) -> Any:
    quotient = _divide(x, y, xp=xp)
    return quotient if x.dtype.kind in "iu" else xp.trunc(quotient)


def _fmod(x: Array, y: Array, *, xp: ModuleType) -> Any:
    if x.dtype.kind in "iu":
        _refuse_zero(x, y)
    return xp.fmod(x, y)


for _name in ("Mod", "TruncateMod"):
    binary(
        _name,
        FLOATS | {"int32", "int64"},
        dict.fromkeys(FLOATS, lambda e, x, y: e.fmod(x, y)),
        on_dims=_truncated_remainder,
        on_sizes=_on_sizes(lambda x, y: x - _toward_zero(x, y) * y),
    )(_fmod)


zero_guarded("DivNoNan", 1, lambda e, x, y: e.divide(x, y), lambda xp, x, y: x / y)
zero_guarded("Xdivy", 0, lambda e, x, y: e.divide(x, y), lambda xp, x, y: x / y)


def divide_no_nan(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x / y`, but 0 wherever `y` is 0."""
    return add_node("DivNoNan", x, y, name=name)


for _name in ("Reciprocal", "Inv"):
    unary(_name, FLOATS | COMPLEX, lambda e, x: e.divide(e.constant(1, x), x))("reciprocal")


def reciprocal(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `1 / x`, for floats and complex numbers."""
    return add_node("Reciprocal", x, name=name)
