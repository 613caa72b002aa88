"""Define softmax and its logarithm."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import FusionRule, Reduction, RowFusion
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import FLOATS, Array, accumulator
from flowexec.core.types.shapes import normalize_axis
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.operands import holds_tensors
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import all_axes, as_tensor, plain_axis
from flowexec.kernels.define import builtin, type_attr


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
    """Apply `op`, which works along the last axis, along `axis` by transposing around it."""
    if type(axis) is int and axis == -1:
        return add_node(op, x, name=name)
    with all_or_nothing(op, name, x):
        swap = all_axes(x)
        axis = normalize_axis(plain_axis(axis), len(swap))
        swap[axis], swap[-1] = swap[-1], axis
        if axis == len(swap) - 1:
            return add_node(op, x, name=name)
        if not (hasattr(x, "dtype") or holds_tensors(x)):
            x = as_tensor(x, "float32")  # The op would make it float32, but Transpose would not.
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
    """Return `exp(x)`, scaled so that it sums to 1 along `axis`."""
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
    """Return `log(softmax(x, axis))`, which stays finite even where the softmax underflows."""
    return _along("LogSoftmax", x, axis, name)
