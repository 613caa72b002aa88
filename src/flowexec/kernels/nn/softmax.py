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
from flowexec.kernels.builders import all_axes, as_tensor, static_axis
from flowexec.kernels.define import builtin, type_attr


def _softmax_shape(c: InferenceContext) -> None:
    if c.input(0).rank == 0:
        raise InvalidArgumentError("logits must have at least one dimension")
    c.set_output(0, c.input(0))


class _RowSteps:
    """A recorder of the steps of a `RowFusion`. Each method returns the number of its result."""

    def __init__(self) -> None:
        self.steps: list[tuple[FusionRule | Reduction, tuple[int, ...]]] = []

    def _add(self, step: FusionRule | Reduction, *operands: int) -> int:
        self.steps.append((step, operands))
        return len(self.steps)

    def row_max(self, x: int) -> int:
        return self._add("max", x)

    def row_sum(self, x: int) -> int:
        return self._add("sum", x)

    def exp(self, x: int) -> int:
        return self._add(lambda e, a: e.exp(a), x)

    def log(self, x: int) -> int:
        return self._add(lambda e, a: e.log(a), x)

    def subtract(self, x: int, y: int) -> int:
        return self._add(lambda e, a, b: e.subtract(a, b), x, y)

    def divide(self, x: int, y: int) -> int:
        return self._add(lambda e, a, b: e.divide(a, b), x, y)


def _softmax_op(name: str, rule: Callable[[_RowSteps, int], int]) -> Callable[[Any], Any]:
    """Register an op on logits, which `rule(steps, logits)` computes within a loop over rows."""
    recorder = _RowSteps()
    rule(recorder, 0)  # A `RowFusion` numbers its input 0, and its result is that of its last step.
    form = RowFusion(recorder.steps)
    return builtin(
        name,
        inputs=["logits: T"],
        outputs=[f"{name.lower()}: T"],
        attrs=[type_attr("T", FLOATS)],
        shape_fn=_softmax_shape,
        row_fusion=lambda attrs, inputs: form,
        cost=lambda inputs, output: 5 * math.prod(output),
    )


def _shifted_by_max(logits: Array) -> Any:
    last = range(logits.ndim)[-1]  # NumPy would take axis -1 of a scalar.
    wide = logits.astype(accumulator(logits.dtype), order="C", copy=False)
    return wide - wide.max(last, keepdims=True) if wide.size else wide.copy()


def _along(op: str, x: TensorLike, axis: int, name: str | None) -> Tensor:
    """Apply `op`, which works along the last axis, along `axis` by transposing around it."""
    if type(axis) is int and axis == -1:
        return add_node(op, x, name=name)
    with all_or_nothing(op, name, x):
        swap = all_axes(x)
        axis = normalize_axis(static_axis(axis), len(swap))
        swap[axis], swap[-1] = swap[-1], axis
        if axis == len(swap) - 1:
            return add_node(op, x, name=name)
        if not (hasattr(x, "dtype") or holds_tensors(x)):
            x = as_tensor(x, "float32")  # The op would make it float32, but Transpose would not.
        along_last = add_node(op, add_node("Transpose", x, swap))
        return add_node("Transpose", along_last, swap, name=name)


def _softmax_rule(e: _RowSteps, x: int) -> int:
    powers = e.exp(e.subtract(x, e.row_max(x)))
    return e.divide(powers, e.row_sum(powers))


@_softmax_op("Softmax", _softmax_rule)
def _softmax(logits: Array, *, xp: ModuleType) -> Any:
    result = _shifted_by_max(logits)
    xp.exp(result, out=result)
    result /= result.sum(-1, keepdims=True)
    return result.astype(logits.dtype, copy=False)


def softmax(x: TensorLike, axis: int = -1, *, name: str | None = None) -> Tensor:
    """Return `exp(x)`, scaled so that it sums to 1 along `axis`."""
    return _along("Softmax", x, axis, name)


def _log_softmax_rule(e: _RowSteps, x: int) -> int:
    shifted = e.subtract(x, e.row_max(x))
    return e.subtract(shifted, e.log(e.row_sum(e.exp(shifted))))


@_softmax_op("LogSoftmax", _log_softmax_rule)
def _log_softmax(logits: Array, *, xp: ModuleType) -> Any:
    result = _shifted_by_max(logits)
    result -= xp.log(xp.exp(result).sum(-1, keepdims=True))
    return result.astype(logits.dtype, copy=False)


def log_softmax(x: TensorLike, axis: int = -1, *, name: str | None = None) -> Tensor:
    """Return `log(softmax(x, axis))`, which stays finite even where the softmax underflows."""
    return _along("LogSoftmax", x, axis, name)
