"""This module has what the kernels that add or compare many numbers share."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.types.dtypes import (
    Array,
    DType,
    accumulator,
)

# NumPy adds pairwise along the last axis only. Along any other, the error of float32 grows with
# the count, until 20 million ones add up to 16,777,216.
_LONGEST_FLOAT32_SUM = 1024


def running_dtype(dtype: DType, count: int) -> DType:
    """Return a dtype that is precise enough to add `count` terms of `dtype` one after another."""
    wide = accumulator(dtype)
    is_long = wide.kind in "fc" and count > _LONGEST_FLOAT32_SUM
    return np.promote_types(wide, np.float64) if is_long else wide


def wide_sum(xp: ModuleType, x: Array, axes: tuple[int, ...], keep_dims: bool) -> Any:
    """Return the sum over `axes`, in a dtype that is wide enough to keep it precise.

    The terms are added in the same order for every memory layout of `x`.
    """
    if x.dtype.kind in "iu":
        dtype = np.dtype(f"{x.dtype.kind}8")
    else:
        dtype = running_dtype(x.dtype, math.prod([x.shape[a] for a in axes if a != x.ndim - 1]))
    return xp.add.reduce(xp.asarray(x, order="C"), axes, dtype, keepdims=keep_dims)


def mean_of(xp: ModuleType, total: Array, count: int | Array) -> Any:
    """Divide `total` by `count`, truncating integers toward zero."""
    return (total - xp.fmod(total, count)) // count if total.dtype.kind in "iu" else total / count


def finite_range(dtype: DType) -> tuple[Any, Any]:
    """Return the lowest and the highest finite value of `dtype`."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    highest = np.nextafter(dtype.type(math.inf), dtype.type(0))
    return -highest, highest
