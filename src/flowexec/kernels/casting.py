"""Ops that change a tensor's dtype."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowexec.core import dims as d
from flowexec.core.dims import Dim
from flowexec.core.dtypes import NUMBERS, Array, DType, DTypeLike, is_float
from flowexec.core.emitter import FusionRule
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, type_attr


def _cast_shape(c: InferenceContext) -> None:
    source, target = c.get_attr("SrcT"), c.get_attr("DstT")
    if source.hasobject != target.hasobject:
        raise InvalidArgumentError(
            f"cannot cast {source} to {target}; do that in an op of your own"
        )
    c.set_output(0, c.input(0))


def _cast_value(c: InferenceContext) -> list[Dim] | None:
    # A size could wrap around in a narrower type.
    keeps_sizes = c.get_attr("SrcT").kind == "i" and c.get_attr("DstT").itemsize >= 4
    return c.input_dims(0) if keeps_sizes else None


def _cast_rule(attrs: Mapping[str, Any]) -> FusionRule | None:
    return None if attrs["Truncate"] else lambda e, x: e.cast(x, attrs["DstT"])


@builtin(
    "Cast",
    inputs=["x: SrcT"],
    outputs=["y: DstT"],
    attrs=["SrcT: type", "DstT: type", "Truncate: bool = false"],
    shape_fn=_cast_shape,
    value_fn=_cast_value,
    fusion=_cast_rule,
)
def _cast(x: Array, *, DstT: DType, Truncate: bool) -> Array:
    if x.dtype.kind == "c" and DstT.kind != "c":
        x = x.real
    if Truncate and is_float(x.dtype) and is_float(DstT) and DstT.itemsize < x.itemsize:
        x = _drop_low_bits(x, _MANTISSA_BITS[x.dtype.name] - _MANTISSA_BITS[DstT.name])
    return x.astype(DstT)


_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def _drop_low_bits(x: Array, count: int) -> Array:
    bits = x.view(f"u{x.itemsize}") >> count << count
    return np.where(np.isnan(x), x, bits.view(x.dtype))


def cast(x: TensorLike, dtype: DTypeLike, *, name: str | None = None) -> Tensor:
    """`x` as `dtype`. Floats go to ints toward zero, and complex numbers to their real part."""
    return add_node("Cast", x, DstT=dtype, name=name)


def _bitcast_shape(c: InferenceContext) -> None:
    x, source, target = c.input(0), c.get_attr("T"), c.get_attr("type")
    if x.dims is None or source.itemsize == target.itemsize:
        c.set_output(0, x)
    elif source.itemsize > target.itemsize:
        c.set_output(0, [*x.dims, source.itemsize // target.itemsize])
    else:
        ratio = target.itemsize // source.itemsize
        if not x.dims or d.provably_differ(x[-1], ratio):
            raise InvalidArgumentError(
                f"one {target} is made of {ratio} {source}, so the last dimension must be"
                f" {ratio}, but the shape is {x}"
            )
        c.set_output(0, x[:-1])


@builtin(
    "Bitcast",
    inputs=["input: T"],
    outputs=["output: type"],
    attrs=[type_attr("T", NUMBERS), type_attr("type", NUMBERS)],
    shape_fn=_bitcast_shape,
    is_view=True,
)
def _bitcast(x: Array, *, type: DType) -> Array:
    if x.itemsize == type.itemsize:
        return x.view(type)
    if x.itemsize > type.itemsize:
        shape = (*x.shape, x.itemsize // type.itemsize)
    elif x.shape[-1] * x.itemsize == type.itemsize:
        shape = x.shape[:-1]
    else:
        raise InvalidArgumentError(f"the last dimension of {list(x.shape)} is not one {type}")
    return x.ravel().view(type).reshape(shape)


def bitcast(x: TensorLike, dtype: DTypeLike, *, name: str | None = None) -> Tensor:
    """The bytes of `x` read as `dtype`, in this machine's byte order, without a copy.

    A narrower dtype adds a last dimension. A wider one consumes it; it must be the ratio of sizes.
    """
    return add_node("Bitcast", x, type=dtype, name=name)
