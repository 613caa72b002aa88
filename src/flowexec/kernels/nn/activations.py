"""Define the elementwise activation functions of neural networks."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.ops.emitter import Element, Emitter, FusionRule
from flowexec.core.ops.inference import unchanged_shape
from flowexec.core.types import dims as d
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dtypes import COMPLEX, FLOATS, REALS, Array
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.elementwise import unary, widened
from flowexec.kernels.math.powers import fuse_log1p, fuse_small_expm1
from flowexec.kernels.value_functions import clamped

_LAYER = "features", "activations"
# These are the slopes just below zero and above it. They keep a mean of 0 and a variance of 1 from
# layer to layer.
_SELU_SLOPES = 1.7580993408473768, 1.0507009873554805

unary("Tanh", FLOATS | COMPLEX, lambda e, x: e.tanh(x))("tanh")


def tanh(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return add_node("Tanh", x, name=name)


def _fuse_sigmoid(e: Emitter, x: Element) -> Element:
    one, small = e.constant(1, x), e.exp(e.negative(e.absolute(x)))
    return e.divide(e.select(e.compare("<", x, e.constant(0, x)), small, one), e.add(one, small))


@unary("Sigmoid", FLOATS | COMPLEX, _fuse_sigmoid)
def logistic(x: Array, *, xp: ModuleType) -> Any:
    # The exponent is never positive, so nothing overflows and the tail keeps its precision.
    wide = widened(x)
    negative = wide.real < 0
    small = xp.exp(xp.where(negative, wide, -wide))
    return (xp.where(negative, small, 1) / (1 + small)).astype(x.dtype, copy=False)


def sigmoid(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `1 / (1 + exp(-x))`."""
    return add_node("Sigmoid", x, name=name)


def _fuse_relu(e: Emitter, x: Element) -> Element:
    return e.maximum(x, e.constant(0, x))


@unary(
    "Relu",
    REALS,
    _fuse_relu,
    _LAYER,
    on_dims=lambda x: d.maximum(x, 0),
)
def _relu(x: Array, *, xp: ModuleType) -> Any:
    return xp.maximum(x, x.dtype.type(0))


def relu(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `maximum(x, 0)`."""
    return add_node("Relu", x, name=name)


def _fuse_relu6(e: Emitter, x: Element) -> Element:
    return e.minimum(_fuse_relu(e, x), e.constant(6, x))


@unary(
    "Relu6",
    REALS,
    _fuse_relu6,
    _LAYER,
    on_dims=lambda x: clamped(x, 0, 6),
)
def _relu6(x: Array, *, xp: ModuleType) -> Any:
    result = xp.asarray(xp.maximum(x, x.dtype.type(0)))
    return xp.minimum(result, x.dtype.type(6), out=result)


def relu6(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `clip(x, 0, 6)`."""
    return add_node("Relu6", x, name=name)


def _leaky_relu_rule(attrs: Mapping[str, Any]) -> FusionRule:
    def fuse(e: Emitter, x: Element) -> Element:
        slope = e.parameter(QUIET.copy().run(np.float32, attrs["alpha"]).item(), x)
        return e.select(e.compare(">", x, e.constant(0, x)), x, e.multiply(x, slope))

    return fuse


@builtin(
    "LeakyRelu",
    inputs=["features: T"],
    outputs=["activations: T"],
    attrs=["alpha: float = 0.2", f"{type_attr('T', FLOATS)} = DT_FLOAT"],
    shape_fn=unchanged_shape,
    fusion=_leaky_relu_rule,
)
def _leaky_relu(x: Array, *, xp: ModuleType, alpha: float) -> Any:
    slope = x.dtype.type(np.float32(alpha))  # In TensorFlow, a float attr is a float32.
    # `where` is slow when it cannot predict the signs.
    return xp.maximum(x, x * slope) if 0 < slope <= 1 else xp.where(x > 0, x, x * slope)


def leaky_relu(x: TensorLike, alpha: float = 0.2, *, name: str | None = None) -> Tensor:
    """Return `x` where it is positive, and `alpha * x` elsewhere. `alpha` is rounded to float32."""
    return add_node("LeakyRelu", x, alpha=alpha, name=name)


def _fuse_elu(e: Emitter, x: Element) -> Element:
    return e.select(e.compare("<", x, e.constant(0, x)), fuse_small_expm1(e, x), x)


@unary("Elu", FLOATS, _fuse_elu, _LAYER)
def _elu(x: Array, *, xp: ModuleType) -> Any:
    return xp.where(x < 0, xp.expm1(x), x)


def elu(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x` where it is positive, and `exp(x) - 1` elsewhere."""
    return add_node("Elu", x, name=name)


def _fuse_selu(e: Emitter, x: Element) -> Element:
    slopes = [e.constant(slope, x) for slope in _SELU_SLOPES]
    return e.multiply(_fuse_elu(e, x), e.select(e.compare("<", x, e.constant(0, x)), *slopes))


@unary("Selu", FLOATS, _fuse_selu, _LAYER)
def _selu(x: Array, *, xp: ModuleType) -> Any:
    wide, (below, above) = widened(x), _SELU_SLOPES
    return xp.where(wide < 0, xp.expm1(wide) * below, wide * above).astype(x.dtype, copy=False)


@unary("Softsign", FLOATS, lambda e, x: e.divide(x, e.add(e.absolute(x), e.constant(1, x))), _LAYER)
def _softsign(x: Array, *, xp: ModuleType) -> Any:
    wide = widened(x)
    return (wide / (xp.abs(wide) + 1)).astype(x.dtype, copy=False)


def _fuse_softplus(e: Emitter, x: Element) -> Element:
    excess = fuse_log1p(e, e.exp(e.negative(e.absolute(x))))
    return e.add(e.maximum(x, e.constant(0, x)), excess)


@unary("Softplus", FLOATS, _fuse_softplus, _LAYER)
def _softplus(x: Array, *, xp: ModuleType) -> Any:
    wide = widened(x)
    return (xp.maximum(wide, 0) + xp.log1p(xp.exp(-xp.abs(wide)))).astype(x.dtype, copy=False)


def softplus(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `log(1 + exp(x))`, computed so that it does not overflow."""
    return add_node("Softplus", x, name=name)
