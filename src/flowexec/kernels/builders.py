"""This module has the helpers that the builders of several families share.

A *plain* operand is one that is not a tensor, such as a number, a list or an array.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.array_likes import as_array
from flowexec.core.types.arrays import constant_array, convert, in_natural_dtype
from flowexec.core.types.dims import Symbolic, as_int
from flowexec.core.types.dtypes import DType, DTypeLike, as_dtype
from flowexec.graph.building import add_node, build, size_as_tensor, stacked
from flowexec.graph.operands import holds_tensors, promotion_rank
from flowexec.graph.positions import int_tensor
from flowexec.graph.tensor import Tensor, TensorLike

_Axis = TypeVar("_Axis")


def static_axis(axis: object) -> int:
    """Return `axis` as an int, for a builder that must know its axis before the run."""
    if (number := as_int(axis)) is None:
        raise InvalidArgumentError(f"the axis must be an int, not {axis!r}")
    return number


def all_axes(x: TensorLike) -> list[int]:
    """Return the list of all the axes of `x`, whose rank must be known."""
    if (rank := _rank(x)) is None:
        raise InvalidArgumentError(
            f"the rank of {x!r} is unknown; give the axes, or pin it with fx.ensure_shape"
        )
    return list(range(rank))


def _rank(x: Any) -> int | None:
    if isinstance(x, Tensor):
        return x.shape.rank
    if not holds_tensors(x):
        return as_array(x).ndim
    return next((rank + 1 for rank in map(_rank, x) if rank is not None), None)


def flat_unless_axis(x: TensorLike, axis: _Axis | None) -> tuple[TensorLike, _Axis | int]:
    """Return `x` and `axis`. If `axis` is None, return `x` flattened and axis 0, as NumPy does."""
    return (add_node("Reshape", x, [-1]), 0) if axis is None else (x, axis)


def as_tensor(x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return an operand as a tensor, so that a builder can look at its dtype and shape.

    A plain value becomes a constant, and is converted to `dtype` as a feed would be. A tensor must
    have `dtype` already. A list with tensors in it is stacked. Call this under `all_or_nothing`,
    since it may add nodes.
    """
    x = size_as_tensor(stacked(x), dtype or "int32")
    if isinstance(x, Tensor):
        if dtype is not None and x.dtype != as_dtype(dtype):
            raise InvalidArgumentError(
                f"{x!r} must be {as_dtype(dtype)}; nothing is promoted, so use fx.cast"
            )
        return x
    array = constant_array(x, None if dtype is None else as_dtype(dtype))
    return add_node("Const", value=array, dtype=array.dtype)


def in_dtype(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else add_node("Cast", x, DstT=dtype)


def checked_int32(x: Any, what: str) -> Tensor:
    """Convert integers of any dtype to int32. The step fails if one of them does not fit."""
    if not isinstance(x, Tensor) and holds_tensors(x):
        x = int_tensor(x)
    if not isinstance(x, Tensor) or x.dtype.kind not in "iu" or np.can_cast(x.dtype, np.int32):
        return int_tensor(x, "int32")
    limits = np.iinfo(np.int32)
    fits = (x <= limits.max) & (x >= (limits.min if x.dtype.kind == "i" else 0))
    operands = add_node("All", add_node("Reshape", fits, [-1]), 0), [f"{what} must fit int32:", x]
    with x.graph.control_dependencies([build(REGISTRY.op("Assert"), operands, {}, None)]):
        return int_tensor(x, "int32")


def common_dtype(operands: Sequence[TensorLike]) -> DType:
    """Return the dtype that `operands` would take if all of them were inputs of one node."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    plain = [0 if isinstance(x, Symbolic) else x for x in operands]
    return tensors[0].dtype if tensors else in_natural_dtype(max(plain, key=promotion_rank)).dtype


def in_common_dtype(*operands: TensorLike) -> list[TensorLike]:
    """Convert the plain operands to the common dtype, and leave tensors and sizes as they are.

    A builder needs this if its operands do not all meet in the first node that it adds.
    """
    whole = list(map(stacked, operands))
    dtype = common_dtype(whole)
    return [x if isinstance(x, Tensor | Symbolic) else convert(x, dtype) for x in whole]


def add_outputs(
    op: str, *operands: object, name: str | None = None, **attrs: object
) -> list[Tensor]:
    """Add a node as `add_node` does, and return all of its outputs."""
    return list(build(REGISTRY.op(op), operands, attrs, name).outputs)
