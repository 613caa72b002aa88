"""Convert operands that hold indices or sizes.

Call these functions inside `all_or_nothing`, since they add nodes.
"""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.array_likes import as_array
from flowexec.core.types.arrays import convert
from flowexec.core.types.dtypes import Array, as_dtype
from flowexec.core.types.shapes import normalize_axis
from flowexec.graph.building import add_node, size_as_tensor
from flowexec.graph.operands import holds_tensors
from flowexec.graph.size_tensors import holds_sizes
from flowexec.graph.tensor import Tensor


def int_tensor(value: Any, dtype: str | None = None) -> Tensor:
    """Return integers of any dtype, or nested lists of ints and tensors, as a tensor of `dtype`.

    Without a `dtype`, an int32 tensor is returned as it is, and anything else becomes int64.
    """
    if not holds_tensors(value):
        value = size_as_tensor(value)
    if isinstance(value, Tensor):
        if value.dtype.kind not in "iu":
            raise InvalidArgumentError(f"expected integers, got {value!r}")
        if value.dtype == dtype or (dtype is None and value.dtype in ("int32", "int64")):
            return value
        return add_node("Cast", value, DstT=dtype or "int64")
    if holds_tensors(value):
        return add_node("Pack", [int_tensor(item, dtype or "int64") for item in value])
    array = _int_array(value, dtype or "int64")
    return add_node("Const", value=array, dtype=array.dtype)


def _int_array(value: object, dtype: str) -> Array:
    array = as_array(value)
    if array.size and array.dtype.kind not in "iuO":
        raise InvalidArgumentError(f"expected integers, got {reprlib.repr(value)}")
    return convert(array, as_dtype(dtype))


def size_along(x: Tensor, axis: int) -> int | Tensor:
    """Return the size of `x` along `axis`: an int if it is known, and otherwise an int64 scalar."""
    size = x.shape[normalize_axis(axis, len(x.shape))] if x.shape else None
    return size if isinstance(size, int) else add_node("Shape", x, out_type="int64")[axis]


def counted_from_start(indices: Any, x: Tensor, axis: int) -> Tensor:
    """Return `indices` into an axis of `x` as int64, with the negative ones counted from the end.

    An index that turns out to be out of range in a step is left as it is, so that the error quotes
    the user's own number.
    """
    if isinstance(indices, Tensor) and indices.dtype.kind == "u":
        return int_tensor(indices, "int64")
    if not (holds_tensors(indices) or holds_sizes(indices)):
        indices = _int_array(indices, "int64")
        size = x.shape[normalize_axis(axis, len(x.shape))] if x.shape else None
        if isinstance(size, int):
            if (stray := indices[(indices < -size) | (indices >= size)]).size:
                raise InvalidArgumentError(
                    f"index {stray[0]} is out of range for a dimension of {size}"
                )
            indices = np.where(indices < 0, indices + size, indices)
        if not (indices < 0).any():
            return int_tensor(indices)
    positions = int_tensor(indices, "int64")
    shifted = positions + size_along(x, axis)
    from_end = add_node("SelectV2", shifted < 0, positions, shifted)
    return add_node("SelectV2", positions < 0, from_end, positions)
