"""Define ArgMax, ArgMin and TopK, which find the largest or smallest elements along an axis."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import (
    REALS,
    Array,
    DType,
    DTypeLike,
    is_float,
)
from flowexec.core.types.shapes import normalize_axis, unknown_shape
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import all_axes, flat_unless_axis
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import axis_in, known_ints


def _search_shape(c: InferenceContext) -> None:
    dims, given = c.input(0).dims, known_ints(c, 1, "the axis", 0)
    if dims is None:
        return
    if not dims:
        raise InvalidArgumentError("a scalar has no axis to search")
    if given is None:
        c.set_output(0, unknown_shape(len(dims) - 1))
        return
    axis = normalize_axis(given[0], len(dims))
    if dims[axis] == 0:
        raise InvalidArgumentError(f"axis {axis} is empty, so it has no element to pick")
    c.set_output(0, dims[:axis] + dims[axis + 1 :])


def _define_search(name: str, worst: float, index_types: str, output_types: str) -> None:
    method = name.lower()

    @builtin(
        name,
        inputs=["input: T", "dimension: Tidx"],
        outputs=["output: output_type"],
        attrs=[
            type_attr("T", REALS | {"bool"}),
            f"Tidx: {index_types} = DT_INT32",
            f"output_type: {output_types} = DT_INT64",
        ],
        shape_fn=_search_shape,
        host_memory=["dimension"],
    )
    def search(x: Array, dimension: Array, *, xp: ModuleType, output_type: DType) -> Any:
        axis = axis_in(dimension, "the axis", x.ndim)
        if output_type.itemsize < 8 and (last := x.shape[axis] - 1) > np.iinfo(output_type).max:
            raise InvalidArgumentError(f"positions up to {last} do not fit {output_type}")
        if is_float(x.dtype) and (missing := xp.isnan(x)).any():  # TensorFlow skips a NaN.
            x = xp.where(missing, x.dtype.type(worst), x)
        return getattr(x, method)(axis).astype(output_type, copy=False)


def _search(
    op: str,
    x: TensorLike,
    axis: int | Tensor | None,
    keepdims: bool,
    dtype: DTypeLike,
    name: str | None,
) -> Tensor:
    with all_or_nothing(op, name, x, axis):
        operands = flat_unless_axis(x, axis)
        if not keepdims:
            return add_node(op, *operands, output_type=dtype, name=name)
        positions = add_node(op, *operands, output_type=dtype)
        if axis is None:
            return add_node("Reshape", positions, [1] * len(all_axes(x)), name=name)
        return add_node("ExpandDims", positions, axis, name=name)


_define_search("ArgMax", -math.inf, "{int16, int32, int64}", "{int16, uint16, int32, int64}")


def argmax(
    x: TensorLike,
    axis: int | Tensor | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike = "int64",
    name: str | None = None,
) -> Tensor:
    """Return the position of the first largest element along `axis`, skipping NaN.

    With no `axis`, the position is in `x` flattened.
    """
    return _search("ArgMax", x, axis, keepdims, dtype, name)


_define_search("ArgMin", math.inf, "{int32, int64}", "{int32, int64}")


def argmin(
    x: TensorLike,
    axis: int | Tensor | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike = "int64",
    name: str | None = None,
) -> Tensor:
    """Return the position of the first smallest element along `axis`, skipping NaN.

    With no `axis`, the position is in `x` flattened.
    """
    return _search("ArgMin", x, axis, keepdims, dtype, name)
