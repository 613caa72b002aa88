"""What the builders of several families share."""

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
from flowexec.graph.operands import holds_tensors, strength
from flowexec.graph.positions import int_tensor
from flowexec.graph.tensor import Tensor, TensorLike

_Axis = TypeVar("_Axis")


def plain_axis(axis: object) -> int:
    """For a builder that needs its axis before the run."""
    if (number := as_int(axis)) is None:
        raise InvalidArgumentError(f"the axis must be an int, not {axis!r}")
    return number


def all_axes(x: TensorLike) -> list[int]:
    """For a builder whose axes default to all of them."""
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
    """For a builder that, as in NumPy, works on `x` flattened when it is given no axis."""
    return (add_node("Reshape", x, [-1]), 0) if axis is None else (x, axis)


def as_tensor(x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """For a builder that must look at an operand. Call it under `all_or_nothing`.

    A plain value becomes a constant. With `dtype`, it is converted like a feed; a tensor is not.
    A list with tensors in it is stacked.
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
    """Integers of any dtype, for an op that takes int32. One that does not fit fails the step."""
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
    """The dtype that plain `operands` would take if all were inputs of one node."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    plain = [0 if isinstance(x, Symbolic) else x for x in operands]
    return tensors[0].dtype if tensors else in_natural_dtype(max(plain, key=strength)).dtype


def in_common_dtype(*operands: TensorLike) -> list[TensorLike]:
    """For a builder whose operands do not all meet in its first node. Tensors stay as they are."""
    whole = list(map(stacked, operands))
    dtype = common_dtype(whole)
    return [x if isinstance(x, Tensor | Symbolic) else convert(x, dtype) for x in whole]


def add_outputs(
    op: str, *operands: object, name: str | None = None, **attrs: object
) -> list[Tensor]:
    """As `add_node`, for an op with several outputs."""
    return list(build(REGISTRY.op(op), operands, attrs, name).outputs)
