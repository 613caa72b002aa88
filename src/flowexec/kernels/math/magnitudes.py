"""Define the ops that take the magnitude or the sign of a number, clip it, or round it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter, FusionRule
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import Extent, Tape
from flowexec.core.ops.lowering.integers import equal, select
from flowexec.core.types.dtypes import COMPLEX, FLOATS, NUMBERS, SIGNED, Array, name_of
from flowexec.graph import operators
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import in_common_dtype
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.elementwise import same_shape, unary
from flowexec.kernels.value_functions import clamped, each_element, magnitude

unary("Abs", SIGNED | FLOATS, lambda e, x: e.absolute(x), on_dims=magnitude)("absolute")


def abs(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the absolute value of each element, which for a complex number is a float."""
    return operators.absolute(x, name)


def _fuse_sign_keeping_zeros(e: Emitter, x: Element) -> Element:
    zero = e.constant(0, x)
    not_positive = e.select(e.compare("<", x, zero), e.constant(-1, x), x)
    return e.select(e.compare(">", x, zero), e.constant(1, x), not_positive)


def _fuse_sign(e: Emitter, x: Element) -> Element:
    # Adding zero keeps a NaN, and clears the sign of a zero, as NumPy does and ml-dtypes does not.
    return _fuse_sign_keeping_zeros(e, e.add(x, e.constant(0, x)))


_SIGN_RULES = dict.fromkeys(SIGNED | FLOATS, _fuse_sign) | {"bfloat16": _fuse_sign_keeping_zeros}
unary("Sign", SIGNED | FLOATS | COMPLEX, _SIGN_RULES, on_dims=lambda x: clamped(x, -1, 1))("sign")


def sign(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the sign of each element as -1, 0 or 1, or NaN for a NaN.

    The sign of a complex number other than 0 is `x / abs(x)`.
    """
    return add_node("Sign", x, name=name)


def _clip_shape(c: InferenceContext) -> None:
    shape = c.input(0)
    for bound in (c.input(1), c.input(2)):
        try:
            shape = shape.merge(bound) if bound.rank else shape
        except InvalidArgumentError:
            raise InvalidArgumentError(
                f"a bound must be a scalar or have shape {shape}, but has shape {bound}"
            ) from None
    c.set_output(0, shape)


def _fuse_clip(e: Emitter, x: Element, low: Element, high: Element) -> Element:
    x = e.select(e.compare(">", x, high), high, x)
    return e.select(e.compare("<", x, low), low, x)


def _fuse_clip_taking_bounds(e: Emitter, x: Element, low: Element, high: Element) -> Element:
    """Clip as the bfloat16 kernel does, where a zero that equals a bound takes its sign."""
    x = e.select(e.compare(">=", x, high), high, x)
    return e.select(e.compare("<=", x, low), low, x)


def _clip_rule(attrs: Mapping[str, Any]) -> FusionRule:
    return _fuse_clip_taking_bounds if name_of(attrs["T"]) == "bfloat16" else _fuse_clip


def _check_bounds(tape: Tape, x: Extent, *bounds: Extent) -> None:
    tape.require(*[select(equal(bound.rank, 0), 1, same_shape(x, bound)) for bound in bounds])


def _clipped(xp: ModuleType, x: Array, low: Array, high: Array) -> Any:
    if x.dtype.kind not in "iu":  # A bound that is NaN is ignored.
        endless = x.dtype.type(math.inf)
        low, high = xp.fmax(low, -endless), xp.fmin(high, endless)
    return xp.maximum(xp.minimum(x, high), low)


@builtin(
    "ClipByValue",
    inputs=["t: T", "clip_value_min: T", "clip_value_max: T"],
    outputs=["output: T"],
    attrs=[type_attr("T", NUMBERS)],
    shape_fn=_clip_shape,
    value_fn=each_element(clamped),
    fusion=_clip_rule,
    check_operands=_check_bounds,
)
def _clip_by_value(x: Array, low: Array, high: Array, *, xp: ModuleType) -> Any:
    if not {low.shape, high.shape} <= {(), x.shape}:
        raise InvalidArgumentError("a bound must be a scalar or have the shape of t")
    if x.dtype.kind != "c":
        return _clipped(xp, x, low, high)
    result = xp.empty(x.shape, x.dtype)
    result.real = _clipped(xp, x.real, low.real, high.real)
    result.imag = _clipped(xp, x.imag, low.imag, high.imag)
    return result


def clip(
    x: TensorLike,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
    *,
    name: str | None = None,
) -> Tensor:
    """Return `minimum(maximum(x, min), max)`. The bounds broadcast, and either may be None."""
    # ClipByValue does not broadcast, and differs from NumPy for NaN and for crossed bounds.
    with all_or_nothing("Minimum", name, x, min, max):
        if min is not None and max is not None:
            x, min, max = in_common_dtype(x, min, max)
            return add_node("Minimum", add_node("Maximum", x, min), max, name=name)
        if min is not None:
            return add_node("Maximum", x, min, name=name)
        if max is not None:
            return add_node("Minimum", x, max, name=name)
        return add_node("Identity", x, name=name)


unary("Floor", FLOATS, lambda e, x: e.floor(x))("floor")


def floor(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Round each float down to a whole number."""
    return add_node("Floor", x, name=name)


unary("Ceil", FLOATS, lambda e, x: e.negative(e.floor(e.negative(x))))("ceil")


def ceil(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Round each float up to a whole number."""
    return add_node("Ceil", x, name=name)


@unary(
    "Round",
    SIGNED | FLOATS | COMPLEX,
    dict.fromkeys(SIGNED, lambda e, x: x) | dict.fromkeys(FLOATS, lambda e, x: e.rint(x)),
    on_dims=lambda x: x,
)
def _round(x: Array, *, xp: ModuleType) -> Any:
    return x.copy() if x.dtype.kind == "i" else xp.rint(x)


def round(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Round each element to the nearest whole number, and a tie to the even one."""
    return add_node("Round", x, name=name)


unary("Rint", FLOATS, lambda e, x: e.rint(x))("rint")
