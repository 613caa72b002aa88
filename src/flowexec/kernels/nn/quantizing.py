"""Define fake quantisation, which rounds floats to the levels that a few bits could tell apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter, FusionRule
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_axes, require_rank
from flowexec.kernels.nn.channels import with_channels


class _Levels(NamedTuple):
    """Evenly spaced float32 values. The bounds have been moved so that 0 is one of them."""

    low: Any
    high: Any
    step: Any
    per_unit: Any
    below_zero: Any  # This is the number of levels below zero.


def _levels(xp: ModuleType, low: Any, high: Any, num_bits: int, narrow_range: bool) -> _Levels:
    first, last = int(narrow_range), 2**num_bits - 1
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    ideal_zero = xp.clip(first - low / step, first, last)
    zero = xp.floor(ideal_zero.astype(np.float64) + 0.5).astype(np.float32)
    low, high = (first - zero) * step, (last - zero) * step
    return _Levels(low, high, step, per_unit, xp.floor(-low * per_unit + 0.5))


def _quantized(xp: ModuleType, x: Array, levels: _Levels, divides: bool = False) -> Any:
    """Round each element of `x` to the nearest of `levels`.

    One of TensorFlow's ops `divides` by the step where the others multiply by its inverse, which
    can round a tie the other way.
    """
    offsets = xp.clip(x, levels.low, levels.high) - levels.low
    steps = offsets / levels.step if divides else offsets * levels.per_unit
    return xp.floor(steps - levels.below_zero + 0.5) * levels.step


def _fake_quant(
    kind: str, shape_of: Callable[[InferenceContext], Shape], **options: Any
) -> Callable[[Any], Any]:
    def shape_fn(c: InferenceContext) -> None:
        if not 2 <= (bits := c.get_attr("num_bits")) <= 16:
            raise InvalidArgumentError(f"num_bits must be from 2 to 16, not {bits}")
        c.set_output(0, shape_of(c))

    has_attrs = kind == "Args"
    return builtin(
        f"FakeQuantWithMinMax{kind}",
        inputs=["inputs: float32", *([] if has_attrs else ["min: float32", "max: float32"])],
        outputs=["outputs: float32"],
        attrs=[
            *(["min: float = -6", "max: float = 6"] if has_attrs else []),
            "num_bits: int = 8",
            "narrow_range: bool = false",
        ],
        shape_fn=shape_fn,
        cost=lambda inputs, output: 6 * math.prod(output),
        **options,
    )


def _args_shape(c: InferenceContext) -> Shape:
    if not (low := c.get_attr("min")) < (high := c.get_attr("max")):
        raise InvalidArgumentError(f"min must be below max, but they are {low} and {high}")
    return c.input(0)


def _args_rule(attrs: Mapping[str, Any]) -> FusionRule:
    def fuse(e: Emitter, x: Element) -> Element:
        settings = (attrs[name] for name in ("min", "max", "num_bits", "narrow_range"))
        levels = QUIET.copy().run(_fixed_levels, *settings)
        low, high, step, per_unit, below_zero = (e.parameter(float(n), x) for n in levels)
        offset = e.subtract(e.minimum(e.maximum(x, low), high), low)
        level = e.subtract(e.multiply(offset, per_unit), below_zero)
        return e.multiply(e.floor(e.add(level, e.constant(0.5, x))), step)

    return fuse


def _fixed_levels(low: float, high: float, num_bits: int, narrow_range: bool) -> _Levels:
    return _levels(np, np.float32(low), np.float32(high), num_bits, narrow_range)


@_fake_quant("Args", _args_shape, fusion=_args_rule)
def _by_attrs(
    x: Array, *, xp: ModuleType, min: float, max: float, num_bits: int, narrow_range: bool
) -> Any:
    return _quantized(xp, x, _fixed_levels(min, max, num_bits, narrow_range))


def _with_scalars(x: Shape, low: Shape, high: Shape) -> Shape:
    require_rank(low, "min", 0)
    require_rank(high, "max", 0)
    return x


def _with_vectors(x: Shape, low: Shape, high: Shape) -> Shape:
    require_axes(x, "inputs")
    return with_channels(x, "NHWC", min=low, max=high)


def _define_by_inputs(kind: str, rule: Callable[[Shape, Shape, Shape], Shape]) -> None:
    @_fake_quant(kind, lambda c: rule(*map(c.input, range(3))))
    def by_inputs(*inputs: Array, xp: ModuleType, num_bits: int, narrow_range: bool) -> Any:
        rule(*[Shape(array.shape) for array in inputs])
        x, low, high = inputs
        result = _quantized(xp, x, _levels(xp, low, high, num_bits, narrow_range), kind == "Vars")
        is_unset = (low == 0) & (high == 0)
        return xp.where(is_unset, 0, result) if is_unset.any() else result


_define_by_inputs("Vars", _with_scalars)
_define_by_inputs("VarsPerChannel", _with_vectors)
