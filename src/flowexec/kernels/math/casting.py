"""Define the ops that change a tensor's dtype."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import FusionRule
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.array_likes import as_array
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import (
    NUMBERS,
    Array,
    DType,
    DTypeLike,
    as_dtype,
    canonical_name,
    name_of,
)
from flowexec.devices import device_of, find_gpu
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.operands import holds_tensors
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import as_tensor
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import require_axes
from flowexec.kernels.value_functions import is_unequal


def _cast_shape(c: InferenceContext) -> None:
    source, target = c.get_attr("SrcT"), c.get_attr("DstT")
    if source.hasobject != target.hasobject:
        raise InvalidArgumentError(
            f"cannot cast {source} to {target}; do that in an op of your own"
        )
    c.set_output(0, c.input(0))


def _cast_value(c: InferenceContext) -> list[Dim] | None:
    dims = c.input_dims(0) if c.get_attr("SrcT").kind in "bi" else None
    if dims is None:
        return None
    if c.get_attr("DstT").kind == "b":
        return [is_unequal(x, 0) for x in dims]
    return [int(x) if isinstance(x, bool) else x for x in dims]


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
def _cast(x: Array, *, xp: ModuleType, DstT: DType, Truncate: bool) -> Array:
    if Truncate and (count := _bits_to_drop(name_of(x.dtype), name_of(DstT))) > 0:
        x = _drop_low_bits(xp, x, count)
    if x.dtype.kind == "c" and DstT.kind != "c":
        x = x.real
    return x.astype(DstT) if xp is np else find_gpu(device_of(x)).converted(x, DstT)


_MANTISSA_BITS = {"float16": 10, "float32": 23, "float64": 52, "complex64": 23, "complex128": 52}


def _bits_to_drop(source: str, target: str) -> int:
    """Return how many low bits of the mantissa a truncating cast clears before it converts."""
    if target == "bfloat16":  # TensorFlow truncates to it from float32 only, and rounds the rest.
        return 16 if source == "float32" else 0
    known = source in _MANTISSA_BITS and target in _MANTISSA_BITS
    return _MANTISSA_BITS[source] - _MANTISSA_BITS[target] if known else 0


def _drop_low_bits(xp: ModuleType, x: Array, count: int) -> Any:
    parts = x.ravel().view(x.real.dtype)
    cut = (parts.view(f"u{parts.itemsize}") >> count << count).view(parts.dtype)
    return xp.where(xp.isnan(parts), parts, cut).view(x.dtype).reshape(x.shape)


def cast(x: TensorLike, dtype: DTypeLike, *, name: str | None = None) -> Tensor:
    """Convert `x` to `dtype`.

    A float becomes an integer by truncation toward zero. A complex number becomes real by dropping
    its imaginary part.
    """
    if holds_tensors(x):
        return add_node("Cast", x, DstT=dtype, name=name)
    with all_or_nothing("Cast", name, x):
        # Python floats would become float32 on the way, and lose digits that `dtype` may hold.
        source = {"SrcT": "float64"} if as_array(x).dtype == np.float64 else {}
        return add_node("Cast", x, DstT=dtype, name=name, **source)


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
def _bitcast(x: Any, *, xp: ModuleType, type: DType) -> Any:
    if x.itemsize == type.itemsize:
        return x.view(type)
    if x.itemsize > type.itemsize:
        shape = (*x.shape, x.itemsize // type.itemsize)
    elif x.shape[-1] * x.itemsize == type.itemsize:
        shape = x.shape[:-1]
    else:
        raise InvalidArgumentError(f"the last dimension of {list(x.shape)} is not one {type}")
    if xp is not np:
        if x.data.ptr % type.itemsize:  # A misaligned read would break the CUDA context.
            x = x.copy()
    elif 1 == x.itemsize < type.itemsize <= 8 and x.strides[-1] == -1:
        # `decode_raw` gives reversed bytes. Swapping whole words is far quicker than copying those.
        words = x[..., ::-1].ravel().view(f"u{type.itemsize}")
        return words.byteswap().view(type).reshape(shape)
    return x.ravel().view(type).reshape(shape)


def bitcast(x: TensorLike, dtype: DTypeLike, *, name: str | None = None) -> Tensor:
    """Reinterpret the bytes of `x` as `dtype`, in this machine's byte order, without a copy.

    A narrower dtype adds a last dimension. A wider dtype removes the last dimension, which must
    equal the ratio of the two item sizes.
    """
    return add_node("Bitcast", x, type=dtype, name=name)


def decode_raw(x: TensorLike, dtype: DTypeLike, *, name: str | None = None) -> Tensor:
    """Decode the numbers that are packed in the last axis of the uint8 tensor `x`.

    `dtype` gives their type and their byte order in `x`. With ">u4", for example, a shape of
    `[batch, 12]` becomes `[batch, 3]`. The result is in this machine's byte order.
    """
    with all_or_nothing("Bitcast", name, x):
        packets, native = as_tensor(x, "uint8"), as_dtype(dtype)
        require_axes(packets.shape, "x")
        if (width := native.itemsize) == 1 or native.hasobject:
            return bitcast(packets, native, name=name)
        length = packets.shape[-1]
        if isinstance(length, int) and length % width:
            raise InvalidArgumentError(
                f"one {native} takes {width} bytes, which do not divide a packet of {length}"
            )
        leading = add_node("Shape", packets, out_type="int64")[:-1]

        def regrouped(part: Tensor, *sizes: int) -> Tensor:
            count = length // width if isinstance(length, int) else -1
            return add_node("Reshape", part, add_node("ConcatV2", [leading, [count, *sizes]], 0))

        is_plain_name = isinstance(dtype, str) and canonical_name(dtype) is not None
        if is_plain_name or np.dtype(dtype).isnative:
            words = regrouped(packets, width)
        elif native.kind == "c":  # The real part comes first in either order.
            words = regrouped(add_node("ReverseV2", regrouped(packets, 2, width // 2), [-1]), width)
        else:
            words = add_node("ReverseV2", regrouped(packets, width), [-1])
        return bitcast(words, native, name=name)
