"""Ops that reduce axes away."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.dtypes import NUMBERS, REALS, Array, DType, DTypeLike, accumulator, is_float
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.core.shapes import normalize_axis, unknown_shape
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import INDEX_TYPE, all_axes, builtin, ints, known_ints, type_attr

# NumPy adds pairwise along the last axis only. Along any other, the error of float32 grows with
# the count, until 20 million ones add up to 16,777,216.
_LONGEST_FLOAT32_SUM = 1024


def _distinct_axes(axes: list[int], rank: int) -> tuple[int, ...]:
    result = tuple([normalize_axis(axis, rank) for axis in axes])
    if len(set(result)) < len(result):
        raise InvalidArgumentError(f"the axes {axes} name one axis twice")
    return result


def _reduction_shape(c: InferenceContext) -> None:
    dims, keep = c.input(0).dims, c.get_attr("keep_dims")
    given, count = known_ints(c, 1, "the axes", 0, 1), c.input(1).size
    if dims is None:
        return
    if given is not None:
        axes = _distinct_axes(given, len(dims))
        c.set_output(
            0, [1 if i in axes else x for i, x in enumerate(dims) if keep or i not in axes]
        )
    elif isinstance(count, int) and count > len(dims):
        raise InvalidArgumentError(f"cannot reduce {count} axes of rank {len(dims)}")
    elif keep or not dims:
        c.set_output(0, [1 if dim == 1 else None for dim in dims])
    elif isinstance(count, int):
        c.set_output(0, unknown_shape(len(dims) - count))


def _reduction(name: str, types: frozenset[str]) -> Callable[[Any], Any]:
    return builtin(
        name,
        inputs=["input: T", "reduction_indices: Tidx"],
        outputs=["output: T"],
        attrs=["keep_dims: bool = false", type_attr("T", types), f"Tidx: {INDEX_TYPE}"],
        shape_fn=_reduction_shape,
        host_memory=["reduction_indices"],
    )


def _axes(x: Array, indices: Array) -> tuple[int, ...]:
    return _distinct_axes(ints(indices, "the axes", 0, 1), x.ndim)


def _reduce(op: str, x: Any, axis: IntsLike | None, keepdims: bool, name: str | None) -> Tensor:
    with all_or_nothing(op, name, x, axis):
        if axis is None and not keepdims and isinstance(x, Tensor) and x.shape.rank is None:
            x = add_node("Reshape", x, [-1])
        axes = (
            all_axes(x) if axis is None else axis if isinstance(axis, Tensor) else int_vector(axis)
        )
        return add_node(op, x, axes, keep_dims=keepdims, name=name)


def _wide_sum(xp: ModuleType, x: Array, axes: tuple[int, ...], keep_dims: bool) -> Any:
    """The sum, in a dtype wide enough to trust. One order of adding serves every layout."""
    dtype = accumulator(x.dtype)
    if dtype.kind in "iu":
        dtype = np.dtype(f"{dtype.kind}8")
    elif math.prod([x.shape[a] for a in axes if a != x.ndim - 1]) > _LONGEST_FLOAT32_SUM:
        dtype = np.promote_types(dtype, np.float64)
    return xp.add.reduce(xp.asarray(x, order="C"), axes, dtype, keepdims=keep_dims)


@_reduction("Sum", NUMBERS)
def _sum(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    axes = _axes(x, indices)
    return _wide_sum(xp, x, axes, keep_dims).astype(x.dtype, copy=False) if axes else x.copy()


def sum(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The sum over `axis`, or over all axes, in the dtype of `x`."""
    return _reduce("Sum", x, axis, keepdims, name)


@_reduction("Mean", NUMBERS)
def _mean(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    axes = _axes(x, indices)
    total, count = _wide_sum(xp, x, axes, keep_dims), math.prod([x.shape[axis] for axis in axes])
    if not is_float(x.dtype):  # In TensorFlow, the mean of nothing is NaN for real floats only.
        count = builtins.max(count, 1)
    if x.dtype.kind not in "iu":
        return (total / count).astype(x.dtype, copy=False)
    return ((total - xp.fmod(total, count)) // count).astype(x.dtype)


def mean(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The mean over `axis`, or over all axes. For integers it is cut toward zero."""
    return _reduce("Mean", x, axis, keepdims, name)


@_reduction("Max", REALS)
def _max(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else x.dtype.type(-math.inf)
    return xp.maximum.reduce(x, _axes(x, indices), keepdims=keep_dims, initial=lowest)


def max(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The largest element over `axis`, or over all axes; of none, the lowest value there is."""
    return _reduce("Max", x, axis, keepdims, name)


def _argmax_shape(c: InferenceContext) -> None:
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
        raise InvalidArgumentError(f"axis {axis} is empty, so it has no largest element")
    c.set_output(0, dims[:axis] + dims[axis + 1 :])


@builtin(
    "ArgMax",
    inputs=["input: T", "dimension: Tidx"],
    outputs=["output: output_type"],
    attrs=[
        type_attr("T", REALS | {"bool"}),
        "Tidx: {int16, int32, int64} = DT_INT32",
        "output_type: {int16, uint16, int32, int64} = DT_INT64",
    ],
    shape_fn=_argmax_shape,
    host_memory=["dimension"],
)
def _argmax(x: Array, dimension: Array, *, xp: ModuleType, output_type: DType) -> Any:
    axis = normalize_axis(ints(dimension, "the axis", 0)[0], x.ndim)
    if output_type.itemsize < 8 and x.shape[axis] - 1 > np.iinfo(output_type).max:
        raise InvalidArgumentError(f"positions up to {x.shape[axis] - 1} do not fit {output_type}")
    if is_float(x.dtype) and (missing := xp.isnan(x)).any():  # TensorFlow passes over a NaN.
        x = xp.where(missing, x.dtype.type(-math.inf), x)
    return x.argmax(axis).astype(output_type, copy=False)


def argmax(
    x: TensorLike,
    axis: TensorLike | None = None,
    *,
    dtype: DTypeLike = "int64",
    name: str | None = None,
) -> Tensor:
    """Where the first largest element is along `axis`, or in `x` flattened. NaN is skipped."""
    with all_or_nothing("ArgMax", name, x, axis):
        if axis is None:
            x, axis = add_node("Reshape", x, [-1]), 0
        return add_node("ArgMax", x, axis, output_type=dtype, name=name)
