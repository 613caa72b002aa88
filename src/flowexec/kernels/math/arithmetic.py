"""Define the basic elementwise arithmetic. The operands of an op must have one dtype.

They broadcast, except in AddN and BiasAdd.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import FusionRule
from flowexec.core.ops.inference import InferenceContext, ShapeFn
from flowexec.core.ops.lowering import Extent, Tape
from flowexec.core.ops.lowering.integers import at_most, equal
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import COMPLEX, FLOATS, NUMBERS, REALS, SIGNED, Array, accumulator
from flowexec.core.types.shapes import Shape
from flowexec.graph import operators
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.elementwise import binary, same_shape, unary, zero_guarded
from flowexec.kernels.nn.channels import DATA_FORMAT, DataFormat, along_channels, with_channels
from flowexec.kernels.value_functions import negated

binary("AddV2", NUMBERS, lambda e, x, y: e.add(x, y), on_dims=d.add)("add")
# Add is the older name of AddV2, which saved graphs use. It also joins strings.
binary(
    "Add",
    NUMBERS - {"uint16", "uint32", "uint64"} | {"object"},
    lambda e, x, y: e.add(x, y),
    on_dims=d.add,
)("add")


def add(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x + y`."""
    return add_node("AddV2", x, y, name=name)


binary("Sub", NUMBERS, lambda e, x, y: e.subtract(x, y), on_dims=d.subtract)("subtract")


def subtract(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x - y`."""
    return add_node("Sub", x, y, name=name)


binary("Mul", NUMBERS, lambda e, x, y: e.multiply(x, y), on_dims=d.multiply)("multiply")


def multiply(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x * y`."""
    return add_node("Mul", x, y, name=name)


zero_guarded("MulNoNan", 1, lambda e, x, y: e.multiply(x, y), lambda xp, x, y: x * y)

# TensorFlow's definition admits integers, but none of its kernels does.
binary("RealDiv", NUMBERS, lambda e, x, y: e.divide(x, y), kernel_types=FLOATS | COMPLEX)("divide")


def divide(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x / y`. Integers are divided as float64."""
    return operators.divide(x, y, name)


binary("Maximum", REALS, lambda e, x, y: e.maximum(x, y), on_dims=d.maximum)("maximum")


def maximum(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the larger of each pair of elements, or NaN if either is NaN."""
    return add_node("Maximum", x, y, name=name)


binary("Minimum", REALS, lambda e, x, y: e.minimum(x, y), on_dims=d.minimum)("minimum")


def minimum(x: TensorLike, y: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the smaller of each pair of elements, or NaN if either is NaN."""
    return add_node("Minimum", x, y, name=name)


unary("Neg", SIGNED | FLOATS | COMPLEX, lambda e, x: e.negative(x), on_dims=negated)("negative")


def negative(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `-x`."""
    return add_node("Neg", x, name=name)


def _add_n_shape(c: InferenceContext) -> None:
    c.set_output(0, functools.reduce(Shape.merge, map(c.input, range(c.num_inputs))))


def _add_n_value(c: InferenceContext) -> list[Dim] | None:
    terms = [dims for dims in map(c.input_dims, range(c.num_inputs)) if dims is not None]
    return list(map(d.total, zip(*terms, strict=True))) if len(terms) == c.num_inputs else None


@builtin(
    "AddN",
    inputs=["inputs: N * T"],
    outputs=["sum: T"],
    attrs=["N: int >= 1", type_attr("T", NUMBERS)],
    shape_fn=_add_n_shape,
    value_fn=_add_n_value,
    fusion=lambda attrs: lambda e, *xs: functools.reduce(e.add, xs),
    check_operands=lambda tape, x, *others: tape.require(*[same_shape(x, y) for y in others]),
    cost=lambda inputs, output: len(inputs) * math.prod(output),
)
def _add_n(first: Array, *others: Array, xp: ModuleType) -> Array:
    if any(x.shape != first.shape for x in others):
        raise InvalidArgumentError("the inputs must have one shape")
    total = xp.empty(first.shape, accumulator(first.dtype))
    so_far = first
    for x in others:
        so_far = xp.add(so_far, x, out=total, dtype=total.dtype)
    return so_far.astype(first.dtype, copy=not others)


def add_n(xs: Iterable[TensorLike], *, name: str | None = None) -> Tensor:
    """Return the sum of the tensors `xs`, which must have one shape."""
    return add_node("AddN", xs, name=name)


def _bias_add_shape(c: InferenceContext, data_format: str) -> None:
    value = c.input(0)
    least = 2 if data_format == "NHWC" else 3
    if value.rank is not None and value.rank < least:
        raise InvalidArgumentError(
            f"in {data_format}, value must have at least {least} dimensions, but has shape {value}"
        )
    c.set_output(0, with_channels(value, data_format, bias=c.input(1)))


def _bias_add_rule(attrs: Mapping[str, Any]) -> FusionRule | None:
    # A loop lines its inputs up by their last axes.
    return None if attrs.get("data_format") == "NCHW" else lambda e, x, bias: e.add(x, bias)


def _check_bias(tape: Tape, value: Extent, bias: Extent) -> None:
    tape.require(at_most(2, value.rank), equal(bias.rank, 1))
    tape.merge(value.shape[-1:], bias.shape[-1:])


def _bias_op(name: str, shape_fn: ShapeFn, *attrs: str) -> Callable[[Any], Any]:
    return builtin(
        name,
        inputs=["value: T", "bias: T"],
        outputs=["output: T"],
        attrs=[type_attr("T", NUMBERS), *attrs],
        shape_fn=shape_fn,
        fusion=_bias_add_rule,
        check_operands=_check_bias,
    )


@_bias_op("BiasAdd", lambda c: _bias_add_shape(c, c.get_attr("data_format")), DATA_FORMAT)
@_bias_op("BiasAddV1", lambda c: _bias_add_shape(c, "NHWC"))
def _bias_add(value: Array, bias: Array, *, xp: ModuleType, data_format: str = "NHWC") -> Any:
    if value.ndim < (2 if data_format == "NHWC" else 3):
        raise InvalidArgumentError("value has too few dimensions")
    return xp.add(value, along_channels(bias, value, data_format))


def bias_add(
    x: TensorLike, bias: TensorLike, *, data_format: DataFormat = "NHWC", name: str | None = None
) -> Tensor:
    """Add a number from `bias` to each channel of `x`: its last axis, or in NCHW its second."""
    return add_node("BiasAdd", x, bias, data_format=data_format, name=name)
