"""The exponential, and the activation functions of neural networks."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from flowexec.core.dtypes import COMPLEX, FLOATS, REALS, Array, accumulator
from flowexec.core.emitter import Element, Emitter
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.core.shapes import normalize_axis
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import all_axes, builtin, plain_axis, type_attr
from flowexec.kernels.elementwise import unary

unary("Exp", FLOATS | COMPLEX, lambda e, x: e.exp(x))("exp")


def exp(x: TensorLike, *, name: str | None = None) -> Tensor:
    """e to the power of each element."""
    return add_node("Exp", x, name=name)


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
    wide = x.astype(accumulator(x.dtype), copy=False)
    negative = wide.real < 0
    small = xp.exp(xp.where(negative, wide, -wide))
    return (xp.where(negative, small, 1) / (1 + small)).astype(x.dtype, copy=False)


def sigmoid(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return add_node("Sigmoid", x, name=name)


@unary("Relu", REALS, lambda e, x: e.maximum(x, e.constant(0, x)), ("features", "activations"))
def _relu(x: Array, *, xp: ModuleType) -> Any:
    return xp.maximum(x, x.dtype.type(0))


def relu(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`maximum(x, 0)`."""
    return add_node("Relu", x, name=name)


def _softmax_shape(c: InferenceContext) -> None:
    if c.input(0).rank == 0:
        raise InvalidArgumentError("logits must have at least one dimension")
    c.set_output(0, c.input(0))


@builtin(
    "Softmax",
    inputs=["logits: T"],
    outputs=["softmax: T"],
    attrs=[type_attr("T", FLOATS)],
    shape_fn=_softmax_shape,
    cost=lambda inputs, output: 5 * math.prod(output),
)
def _softmax(logits: Array, *, xp: ModuleType) -> Any:
    last = range(logits.ndim)[-1]  # NumPy would take axis -1 of a scalar.
    wide = logits.astype(accumulator(logits.dtype), order="C", copy=False)
    result = wide - wide.max(last, keepdims=True, initial=-math.inf)
    xp.exp(result, out=result)
    result /= result.sum(last, keepdims=True)
    return result.astype(logits.dtype, copy=False)


def softmax(x: TensorLike, axis: int = -1, *, name: str | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    if type(axis) is int and axis == -1:
        return add_node("Softmax", x, name=name)
    with all_or_nothing("Softmax", name, x):
        swap = all_axes(x)
        axis = normalize_axis(plain_axis(axis), len(swap))
        swap[axis], swap[-1] = swap[-1], axis
        if axis == len(swap) - 1:
            return add_node("Softmax", x, name=name)
        along_last = add_node("Softmax", add_node("Transpose", x, swap))
        return add_node("Transpose", along_last, swap, name=name)
