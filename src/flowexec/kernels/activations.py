"""The exponential, and the activation functions of neural networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.arrays import QUIET
from flowexec.core.dtypes import COMPLEX, FLOATS, REALS, Array, accumulator
from flowexec.core.emitter import Element, Emitter, FusionRule, Reduction, RowFusion
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext, unchanged_shape
from flowexec.core.lowering import Finish
from flowexec.core.shapes import normalize_axis
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import all_axes, plain_axis
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.elementwise import unary, widened
from flowexec.kernels.powers import fuse_log1p

_LAYER = "features", "activations"
# Just below zero, and above it. They keep a mean of 0 and a variance of 1 from layer to layer.
_SELU_SLOPES = 1.7580993408473768, 1.0507009873554805

unary("Exp", FLOATS | COMPLEX, lambda e, x: e.exp(x))("exp")


def exp(x: TensorLike, *, name: str | None = None) -> Tensor:
    """e to the power of each element."""
    return add_node("Exp", x, name=name)


def _fuse_small_expm1(e: Emitter, x: Element) -> Element:
    # `exp(x) - 1` is `2 t / (1 - t)`, where `t = tanh(x / 2)`. Below about 1, nothing cancels.
    t = e.tanh(e.multiply(x, e.constant(0.5, x)))
    curve = e.divide(e.add(t, t), e.subtract(e.constant(1, x), t))
    return e.select(e.compare("==", t, e.constant(0, x)), x, curve)


def _fuse_expm1(e: Emitter, x: Element) -> Element:
    large = e.subtract(e.exp(x), e.constant(1, x))
    return e.select(e.compare("<", x, e.constant(0.5, x)), _fuse_small_expm1(e, x), large)


unary("Expm1", FLOATS | COMPLEX, _fuse_expm1)("expm1")


def expm1(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`exp(x) - 1`, precise even where `x` is tiny."""
    return add_node("Expm1", x, name=name)


unary("Tanh", FLOATS | COMPLEX, lambda e, x: e.tanh(x))("tanh")


def tanh(x: TensorLike, *, name: str | None = None) -> Tensor:
    """The hyperbolic tangent of each element."""
    return add_node("Tanh", x, name=name)


def _fuse_sigmoid(e: Emitter, x: Element) -> Element:
    one, small = e.constant(1, x), e.exp(e.negative(e.absolute(x)))
    return e.divide(e.select(e.compare("<", x, e.constant(0, x)), small, one), e.add(one, small))


@unary("Sigmoid", FLOATS | COMPLEX, _fuse_sigmoid)
def _sigmoid(x: Array, *, xp: ModuleType) -> Any:
    # The exponent is never positive, so nothing overflows and the tail keeps its precision.
    wide = widened(x)
    negative = wide.real < 0
    small = xp.exp(xp.where(negative, wide, -wide))
    return (xp.where(negative, small, 1) / (1 + small)).astype(x.dtype, copy=False)


def sigmoid(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return add_node("Sigmoid", x, name=name)


def _fuse_relu(e: Emitter, x: Element) -> Element:
    return e.maximum(x, e.constant(0, x))


@unary("Relu", REALS, _fuse_relu, _LAYER, finish=lambda attrs, x: Finish(low=0))
def _relu(x: Array, *, xp: ModuleType) -> Any:
    return xp.maximum(x, x.dtype.type(0))


def relu(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`maximum(x, 0)`."""
    return add_node("Relu", x, name=name)


def _fuse_relu6(e: Emitter, x: Element) -> Element:
    return e.minimum(_fuse_relu(e, x), e.constant(6, x))


@unary("Relu6", REALS, _fuse_relu6, _LAYER, finish=lambda attrs, x: Finish(low=0, high=6))
def _relu6(x: Array, *, xp: ModuleType) -> Any:
    result = xp.asarray(xp.maximum(x, x.dtype.type(0)))
    return xp.minimum(result, x.dtype.type(6), out=result)


def relu6(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`clip(x, 0, 6)`."""
    return add_node("Relu6", x, name=name)


def _leaky_relu_rule(attrs: Mapping[str, Any]) -> FusionRule:
    def fuse(e: Emitter, x: Element) -> Element:
        slope = e.constant(QUIET.copy().run(np.float32, attrs["alpha"]).item(), x)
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
    """`x` where it is positive, and elsewhere `alpha * x`, with `alpha` rounded to float32."""
    return add_node("LeakyRelu", x, alpha=alpha, name=name)


def _fuse_elu(e: Emitter, x: Element) -> Element:
    return e.select(e.compare("<", x, e.constant(0, x)), _fuse_small_expm1(e, x), x)


@unary("Elu", FLOATS, _fuse_elu, _LAYER)
def _elu(x: Array, *, xp: ModuleType) -> Any:
    return xp.where(x < 0, xp.expm1(x), x)


def elu(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`x` where it is positive, and elsewhere `exp(x) - 1`."""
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
    """`log(1 + exp(x))`, without overflow."""
    return add_node("Softplus", x, name=name)


def _softmax_shape(c: InferenceContext) -> None:
    if c.input(0).rank == 0:
        raise InvalidArgumentError("logits must have at least one dimension")
    c.set_output(0, c.input(0))


def _of_logits(
    name: str, *steps: tuple[FusionRule | Reduction, tuple[int, ...]]
) -> Callable[[Any], Any]:
    """Its fused `steps` follow two: the largest logit, and the logits less that."""
    form = RowFusion(
        [("max", (0,)), (lambda e, x, largest: e.subtract(x, largest), (0, 1)), *steps]
    )
    return builtin(
        name,
        inputs=["logits: T"],
        outputs=[f"{name.lower()}: T"],
        attrs=[type_attr("T", FLOATS)],
        shape_fn=_softmax_shape,
        row_fusion=lambda attrs, inputs: form,
        cost=lambda inputs, output: 5 * math.prod(output),
    )


def _less_their_largest(logits: Array) -> Any:
    last = range(logits.ndim)[-1]  # NumPy would take axis -1 of a scalar.
    wide = logits.astype(accumulator(logits.dtype), order="C", copy=False)
    return wide - wide.max(last, keepdims=True) if wide.size else wide.copy()


def _along(op: str, x: TensorLike, axis: int, name: str | None) -> Tensor:
    """An op that works along the last axis, applied along any."""
    if type(axis) is int and axis == -1:
        return add_node(op, x, name=name)
    with all_or_nothing(op, name, x):
        swap = all_axes(x)
        axis = normalize_axis(plain_axis(axis), len(swap))
        swap[axis], swap[-1] = swap[-1], axis
        if axis == len(swap) - 1:
            return add_node(op, x, name=name)
        along_last = add_node(op, add_node("Transpose", x, swap))
        return add_node("Transpose", along_last, swap, name=name)


@_of_logits(
    "Softmax",
    (lambda e, x: e.exp(x), (2,)),
    ("sum", (3,)),
    (lambda e, x, total: e.divide(x, total), (3, 4)),
)
def _softmax(logits: Array, *, xp: ModuleType) -> Any:
    result = _less_their_largest(logits)
    xp.exp(result, out=result)
    result /= result.sum(-1, keepdims=True)
    return result.astype(logits.dtype, copy=False)


def softmax(x: TensorLike, axis: int = -1, *, name: str | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _along("Softmax", x, axis, name)


@_of_logits(
    "LogSoftmax",
    (lambda e, x: e.exp(x), (2,)),
    ("sum", (3,)),
    (lambda e, total: e.log(total), (4,)),
    (lambda e, x, log: e.subtract(x, log), (2, 5)),
)
def _log_softmax(logits: Array, *, xp: ModuleType) -> Any:
    result = _less_their_largest(logits)
    result -= xp.log(xp.exp(result).sum(-1, keepdims=True))
    return result.astype(logits.dtype, copy=False)


def log_softmax(x: TensorLike, axis: int = -1, *, name: str | None = None) -> Tensor:
    """`log(softmax(x, axis))`, finite even where the softmax underflows."""
    return _along("LogSoftmax", x, axis, name)
