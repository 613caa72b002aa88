"""This module has the rules for means, variances, medians and norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.dtypes import DType, accumulator, is_float, name_of
from flowexec.graph.building import add_node, int_vector
from flowexec.graph.positions import size_along
from flowexec.graph.tensor import Tensor
from flowexec.kernels.inputs import require_shape
from flowexec.numpy_api import reductions, shapes
from flowexec.numpy_api.dispatch import Unsupported, rule
from flowexec.numpy_api.elementwise import imag, real
from flowexec.numpy_api.operands import (
    Size,
    ask_numpy,
    axes_of,
    checked,
    is_inexact,
    numbers,
    product,
    result_type,
    sizes_of,
    stand_in,
    strong,
    tensor,
)
from flowexec.numpy_api.reductions import reduce, reduced_axes, result_dtype
from flowexec.numpy_api.ufuncs import apply


def _count(x: Tensor, axis: Any) -> Size:
    """Return how many elements of `x` go into each result of a reduction."""
    if (axes := reduced_axes(x, axis)) is None:
        return add_node("Size", x, out_type="int64")
    return product([size_along(x, each) for each in axes])


def _terms(a: Any, axis: Any) -> Tensor:
    """Convert the operand of a mean. Unlike a sum, a mean rejects any axis for a scalar."""
    x = numbers(a)
    if x.shape.rank == 0 and axis is not None:
        axes_of(0, axis)
    return x


def _is_wide_float(dtype: DType) -> bool:
    return name_of(dtype) in ("float32", "float64")


def _divided(total: Tensor, count: Any) -> Tensor:
    """Divide by a count, which a narrow dtype might not hold, and keep the dtype of `total`."""
    dtype = total.dtype
    wide = dtype if _is_wide_float(dtype) else np.promote_types(dtype, np.float64)
    return tensor(tensor(total, wide) / tensor(count, wide), dtype)


def _sum_over_count(x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    if _is_wide_float(x.dtype):
        return reduce("Mean", x, axis, keepdims)
    return _divided(reductions.sum(x, axis, x.dtype, keepdims=keepdims), _count(x, axis))


@rule(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: Any = False
) -> Tensor:
    x = _terms(a, axis)
    x = tensor(x, result_dtype(np.mean, x, dtype))
    # Without a dtype, NumPy adds float16 in float32, as the op does.
    if is_float(x.dtype) and dtype is None:
        return reduce("Mean", x, axis, keepdims)
    return _sum_over_count(x, axis, keepdims)


def _squared_size(x: Tensor) -> Tensor:
    if x.dtype.kind != "c":
        return add_node("Square", x)
    return add_node("Square", real(x)) + add_node("Square", imag(x))


def _inexact_dtype(x: Tensor, dtype: Any) -> DType:
    if not is_inexact(result := result_dtype(np.mean, x, dtype)):
        raise Unsupported(f"dtype= must be a float or a complex dtype, not {result}")
    return result


def _degrees_of_freedom(count: Size, ddof: Any, correction: Any) -> Any:
    if correction is not None and (isinstance(ddof, Tensor) or ddof != 0):
        raise InvalidArgumentError("give ddof or correction, but not both")
    lost = ddof if correction is None else correction
    if isinstance(count, int) and isinstance(lost, int | float):
        return max(count - lost, 0)
    return apply(np.maximum, apply(np.subtract, count, lost), 0)


@rule(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    correction: Any = None,
) -> Tensor:
    x = _terms(a, axis)
    working = _inexact_dtype(x, dtype)
    centre = _sum_over_count(tensor(x, working), axis, keepdims=axis is not None)
    squares = _squared_size(apply(np.subtract, x, centre))
    if dtype is not None:
        squares = tensor(squares, working)
    if correction is None and type(ddof) is int and ddof == 0:
        return _sum_over_count(squares, axis, keepdims)
    freedom = _degrees_of_freedom(_count(x, axis), ddof, correction)
    return _divided(reduce("Sum", squares, axis, keepdims), freedom)


@rule(np.std)
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    correction: Any = None,
) -> Tensor:
    return add_node("Sqrt", var(a, axis, dtype, out, ddof, keepdims, correction=correction))


@rule(np.nanmean)
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: Any = False
) -> Tensor:
    x = numbers(a)
    if not is_inexact(x.dtype):
        return mean(x, axis, dtype, out, keepdims)
    total = reductions.nansum(x, axis, _inexact_dtype(x, dtype), keepdims=keepdims)
    return _divided(total, reductions.sum(x == x, axis, keepdims=keepdims))


@rule(np.nanvar)
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: Any = False,
) -> Tensor:
    x = numbers(a)
    if not is_inexact(x.dtype):
        return var(x, axis, dtype, out, ddof, keepdims)
    centre, is_number = nanmean(x, axis, dtype, keepdims=axis is not None), x == x
    deviations = tensor(apply(np.subtract, x, centre), x.dtype)
    squares = _squared_size(add_node("SelectV2", is_number, deviations, 0))
    total = reductions.sum(squares, axis, dtype, keepdims=keepdims)
    freedom = apply(np.subtract, reductions.sum(is_number, axis, keepdims=keepdims), ddof)
    return add_node("SelectV2", freedom > 0, _divided(total, freedom), tensor(np.nan, total.dtype))


@rule(np.nanstd)
def nanstd(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: Any = False,
) -> Tensor:
    return add_node("Sqrt", nanvar(a, axis, dtype, out, ddof, keepdims))


def _matched(weights: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return `weights`, after a check that they have the sizes of `x` along `axes`.

    The multiplication alone would not catch a size of 1, which it would broadcast.
    """
    dims = [x.shape[axis] for axis in axes]
    require_shape(weights.shape, "weights", dims)
    if None not in dims and weights.shape == dims:
        return weights
    sizes = int_vector([size_along(x, axis) for axis in axes])
    is_equal = add_node("Shape", weights, out_type="int64") == sizes
    return shapes.reshape(checked(weights, is_equal, "the weights do not match a"), sizes)


@rule(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Tensor:
    x = numbers(a)
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    given = strong(weights)
    dtype = result_type(x, given) if is_inexact(x.dtype) else result_type(x, given, np.zeros(()))
    w, axes = tensor(given, dtype), reduced_axes(x, axis)
    if w.ndim == x.ndim:
        w = _matched(w, x, range(x.ndim))
    elif w.ndim == 1 and axis is not None and axes and len(axes) == 1:
        others = [other for other in range(x.ndim) if other != axes[0]]
        w = shapes.expand_dims(_matched(w, x, axes), others)
    else:
        raise Unsupported("weights must have the shape of a, or be a vector along one given axis")
    scale = reduce("Sum", w, axis, keepdims)
    if isinstance(given, Tensor) or not (given.size and (given.real > 0).all()):
        scale = checked(scale, scale != 0, "the weights sum to zero")
    return reduce("Sum", tensor(x, dtype) * w, axis, keepdims) / scale


@rule(np.median)
def median(a: Any, axis: Any = None, out: None = None, *, keepdims: Any = False) -> Tensor:
    x = reductions.ordered(a)
    axes = list(range(x.ndim)) if axis is None else axes_of(x.ndim, axis)
    kept = x.ndim - len(axes)
    rows = shapes.moveaxis(x, axes, range(kept, x.ndim))
    if len(axes) != 1:
        rows = shapes.reshape(rows, [*sizes_of(rows)[:kept], _count(x, axes)])
    length = size_along(rows, -1)
    result = mean(add_node("fx.Sort", rows)[..., (length - 1) // 2 : length // 2 + 1], -1)
    if is_float(x.dtype):
        has_nan = reduce("Any", add_node("IsNan", rows), -1, False)
        result = add_node("SelectV2", has_nan, tensor(np.nan, result.dtype), result)
    return shapes.expand_dims(result, axes) if keepdims else result


@rule(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Tensor:
    x = numbers(x)
    if not is_inexact(x.dtype):
        x = tensor(x, np.float64)
    if isinstance(ord, Tensor | Symbolic):
        raise Unsupported(f"ord must be a plain value, not {ord!r}")
    if axis is None and (ord is None or (ord == 2 and x.ndim == 1) or ord in ("f", "fro")):
        if ord is not None:
            ask_numpy(np.linalg.norm, stand_in(x), ord)
        # Here NumPy takes a dot product, which does not round the squares of float16.
        total = reduce("Sum", _squared_size(tensor(x, accumulator(x.dtype))), None, keepdims)
        return add_node("Sqrt", tensor(total, total.dtype if x.dtype.kind == "c" else x.dtype))
    axes = reduced_axes(x, range(x.ndim) if axis is None else axis) or []
    if len(axes) == 1:
        return _vector_norm(x, ord, axes, keepdims)
    if len(axes) == 2:
        return _matrix_norm(x, ord, axes, keepdims)
    raise InvalidArgumentError(f"this norm is over one axis or two, not {len(axes)}")


@rule(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Tensor:
    x = numbers(x)
    return _vector_norm(x if is_inexact(x.dtype) else tensor(x, np.float64), ord, axis, keepdims)


def _vector_norm(x: Tensor, order: Any, axis: Any, keepdims: Any) -> Tensor:
    if isinstance(order, str | Tensor | Symbolic):
        raise InvalidArgumentError(f"the order of a vector's norm is a plain number, not {order!r}")
    if order is None or order == 2:
        return add_node("Sqrt", reduce("Sum", _squared_size(x), axis, keepdims))
    sizes = abs(x)
    if order == np.inf:
        return reductions.max(sizes, axis, keepdims=keepdims, initial=0)
    if order == -np.inf:
        return reductions.min(sizes, axis, keepdims=keepdims)
    if order in (0, 1):
        return reduce("Sum", sizes if order else tensor(x != 0, sizes.dtype), axis, keepdims)
    total = reduce("Sum", apply(np.power, sizes, float(order)), axis, keepdims)
    return apply(np.power, total, 1 / float(order))


def _matrix_norm(x: Tensor, order: Any, axes: list[int], keepdims: Any) -> Tensor:
    if order in (None, "f", "fro"):
        return _vector_norm(x, 2, axes, keepdims)
    if order not in (1, -1, np.inf, -np.inf):
        raise Unsupported(
            f"ord={order!r} is not supported for matrices; use 'fro', 1, -1, inf or -inf, or call"
            " NumPy in an fx.op"
        )
    sums = reduce("Sum", abs(x), axes[0] if abs(order) == 1 else axes[1], True)
    if order > 0:
        return reductions.max(sums, axes, keepdims=keepdims, initial=0)
    return reductions.min(sums, axes, keepdims=keepdims)
