"""This module has the rules for sums, products, minima and maxima, and their cumulative forms."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.types.dtypes import DType, is_float
from flowexec.graph.building import add_node, as_list
from flowexec.graph.tensor import Tensor
from flowexec.kernels.builders import static_axis
from flowexec.kernels.math import searching
from flowexec.kernels.math.reductions import add_reduction, require_elements
from flowexec.numpy_api.dispatch import Unsupported, rule
from flowexec.numpy_api.operands import (
    ask_numpy,
    axes_of,
    checked,
    flat,
    is_inexact,
    numbers,
    numpy_dtype,
    stand_in,
    tensor,
)
from flowexec.numpy_api.ufuncs import apply


def reduced_axes(x: Tensor, axis: Any) -> list[int] | None:
    """Return the axes that a reduction removes, or None for all the axes of an unknown rank."""
    rank = x.shape.rank
    if axis is None:
        return None if rank is None else list(range(rank))
    axes = list(map(static_axis, as_list(axis)))
    if rank == 0 and axes in ([0], [-1]):  # NumPy accepts these axes for a scalar.
        return []
    return axes if rank is None else axes_of(rank, axes)


def reduce(op: str, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    return add_reduction(op, x, reduced_axes(x, axis), bool(keepdims))


def result_dtype(function: Callable[..., Any], x: Tensor, dtype: Any) -> DType:
    """Return the dtype of a reduction of `x` that was given `dtype`."""
    if dtype is not None:
        return numpy_dtype(dtype)
    result: DType = ask_numpy(function, stand_in(x)).dtype
    return result


def _with_initial(ufunc: np.ufunc, result: Tensor, initial: Any) -> Tensor:
    return result if initial is None else apply(ufunc, tensor(initial, result.dtype), result)


@rule(np.sum)
def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
    initial: Any = None,
) -> Tensor:
    x = numbers(a)
    x = tensor(x, result_dtype(np.sum, x, dtype))
    total = reduce("Any" if x.dtype == bool else "Sum", x, axis, keepdims)
    return _with_initial(np.add, total, initial)


@rule(np.prod)
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
    initial: Any = None,
) -> Tensor:
    x = numbers(a)
    x = tensor(x, result_dtype(np.prod, x, dtype))
    total = reduce("All" if x.dtype == bool else "Prod", x, axis, keepdims)
    return _with_initial(np.multiply, total, initial)


@rule(np.all)
def all(a: Any, axis: Any = None, out: None = None, keepdims: Any = False) -> Tensor:
    return reduce("All", tensor(numbers(a), bool), axis, keepdims)


@rule(np.any)
def any(a: Any, axis: Any = None, out: None = None, keepdims: Any = False) -> Tensor:
    return reduce("Any", tensor(numbers(a), bool), axis, keepdims)


@rule(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    return sum(tensor(numbers(a), bool), axis, keepdims=keepdims)


def ordered(a: Any) -> Tensor:
    """Convert an operand whose elements will be compared, and raise an error if it is complex."""
    if (x := numbers(a)).dtype.kind == "c":
        raise Unsupported("complex numbers have no order here; use np.abs, .real or .imag first")
    return x


def _extreme(op: str, a: Any, axis: Any, keepdims: Any, initial: Any) -> Tensor:
    x = ordered(a)
    axes = reduced_axes(x, axis)
    ufunc = np.maximum if op == "Max" else np.minimum
    if initial is None:
        require_elements(x.shape, axes or [])
        if axes is None or not builtins.all(isinstance(x.shape[i], int) for i in axes):
            op = f"fx.A{op}"  # This op fails, as NumPy does, if an axis turns out to be empty.
    result = reduce(op, tensor(x, np.uint8) if x.dtype == bool else x, axes, keepdims)
    if x.dtype == bool:
        result = tensor(result, bool)
    return _with_initial(ufunc, result, initial)


@rule(np.max, np.amax)
def max(
    a: Any, axis: Any = None, out: None = None, keepdims: Any = False, initial: Any = None
) -> Tensor:
    return _extreme("Max", a, axis, keepdims, initial)


@rule(np.min, np.amin)
def min(
    a: Any, axis: Any = None, out: None = None, keepdims: Any = False, initial: Any = None
) -> Tensor:
    return _extreme("Min", a, axis, keepdims, initial)


@rule(np.ptp)
def ptp(a: Any, axis: Any = None, out: None = None, keepdims: Any = False) -> Tensor:
    return apply(np.subtract, max(a, axis, keepdims=keepdims), min(a, axis, keepdims=keepdims))


def _search(builder: Callable[..., Tensor], x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    axis = None if axis is None or reduced_axes(x, static_axis(axis)) == [] else static_axis(axis)
    return builder(x, axis, keepdims=bool(keepdims))


def _nan_first(builder: Callable[..., Tensor], a: Any, axis: Any, keepdims: Any) -> Tensor:
    """Return the index of the first NaN, or of the first extreme where there is no NaN.

    NumPy does this, whereas `builder` alone would skip NaN.
    """
    x = ordered(a)
    found = _search(builder, x, axis, keepdims)
    if not is_float(x.dtype):
        return found
    is_nan = add_node("IsNan", x)
    first_nan = _search(searching.argmax, is_nan, axis, keepdims)
    return add_node("SelectV2", reduce("Any", is_nan, axis, keepdims), first_nan, found)


@rule(np.argmax)
def argmax(a: Any, axis: Any = None, out: None = None, *, keepdims: Any = False) -> Tensor:
    return _nan_first(searching.argmax, a, axis, keepdims)


@rule(np.argmin)
def argmin(a: Any, axis: Any = None, out: None = None, *, keepdims: Any = False) -> Tensor:
    return _nan_first(searching.argmin, a, axis, keepdims)


def accumulate(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: None = None
) -> Tensor:
    x = numbers(array)
    if dtype is None:
        dtype = ask_numpy(ufunc.accumulate, np.ones(1, x.dtype)).dtype
    x, axis = tensor(x, numpy_dtype(dtype)), static_axis(axis)
    # Cumsum and Cumprod lack bools. Unlike NumPy, they also do not round each 16-bit partial
    # result.
    if ufunc in (np.add, np.multiply) and x.dtype.itemsize > 2:
        return add_node("Cumsum" if ufunc is np.add else "Cumprod", x, axis)
    return add_node("fx.UfuncAccumulate", x, ufunc=ufunc.__name__, axis=axis)


def _scan(ufunc: np.ufunc, a: Any, axis: Any, dtype: Any) -> Tensor:
    x = numbers(a)
    if axis is None or x.shape.rank == 0:
        x = flat(x)
    return accumulate(ufunc, x, 0 if axis is None else axis, dtype)


@rule(np.cumsum)
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Tensor:
    return _scan(np.add, a, axis, dtype)


@rule(np.cumprod)
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Tensor:
    return _scan(np.multiply, a, axis, dtype)


def without_nan(a: Any, filler: float) -> Tensor:
    """Return `a` with `filler` in place of each NaN."""
    x = numbers(a)
    if not is_inexact(x.dtype):
        return x
    return add_node("SelectV2", apply(np.isnan, x), tensor(filler, x.dtype), x)


@rule(np.nansum)
def nansum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
    initial: Any = None,
) -> Tensor:
    return sum(without_nan(a, 0), axis, dtype, out, keepdims, initial)


@rule(np.nanprod)
def nanprod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
    initial: Any = None,
) -> Tensor:
    return prod(without_nan(a, 1), axis, dtype, out, keepdims, initial)


@rule(np.nancumsum)
def nancumsum(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Tensor:
    return cumsum(without_nan(a, 0), axis, dtype)


@rule(np.nancumprod)
def nancumprod(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Tensor:
    return cumprod(without_nan(a, 1), axis, dtype)


def _nan_extreme(op: str, a: Any, axis: Any, keepdims: Any) -> Tensor:
    x = ordered(a)
    result = _extreme(op, without_nan(x, -np.inf if op == "Max" else np.inf), axis, keepdims, None)
    if not is_float(x.dtype):
        return result
    is_all_nan = reduce("All", add_node("IsNan", x), axis, keepdims)
    return add_node("SelectV2", is_all_nan, tensor(np.nan, x.dtype), result)


@rule(np.nanmax)
def nanmax(a: Any, axis: Any = None, out: None = None, keepdims: Any = False) -> Tensor:
    return _nan_extreme("Max", a, axis, keepdims)


@rule(np.nanmin)
def nanmin(a: Any, axis: Any = None, out: None = None, keepdims: Any = False) -> Tensor:
    return _nan_extreme("Min", a, axis, keepdims)


def _nan_skipped(builder: Callable[..., Tensor], a: Any, axis: Any, keepdims: Any) -> Tensor:
    x = ordered(a)
    found = _search(builder, x, axis, keepdims)
    if not is_float(x.dtype):
        return found
    return checked(found, reduce("Any", x == x, axis, False), "a slice holds nothing but NaN")


@rule(np.nanargmax)
def nanargmax(a: Any, axis: Any = None, out: None = None, *, keepdims: Any = False) -> Tensor:
    return _nan_skipped(searching.argmax, a, axis, keepdims)


@rule(np.nanargmin)
def nanargmin(a: Any, axis: Any = None, out: None = None, *, keepdims: Any = False) -> Tensor:
    return _nan_skipped(searching.argmin, a, axis, keepdims)
