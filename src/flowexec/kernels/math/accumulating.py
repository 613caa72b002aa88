"""What the kernels that add or compare many numbers have in common."""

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
    """The dtype in which `count` terms can be added one after another."""
    wide = accumulator(dtype)
    is_long = wide.kind in "fc" and count > _LONGEST_FLOAT32_SUM
    return np.promote_types(wide, np.float64) if is_long else wide


def wide_sum(xp: ModuleType, x: Array, axes: tuple[int, ...], keep_dims: bool) -> Any:
    """The sum, in a dtype wide enough to trust. One order of adding serves every layout."""
    if x.dtype.kind in "iu":
        dtype = np.dtype(f"{x.dtype.kind}8")
    else:
        dtype = running_dtype(x.dtype, math.prod([x.shape[a] for a in axes if a != x.ndim - 1]))
    return xp.add.reduce(xp.asarray(x, order="C"), axes, dtype, keepdims=keep_dims)


def mean_of(xp: ModuleType, total: Array, count: int | Array) -> Any:
    """For integers it is cut toward zero."""
    return (total - xp.fmod(total, count)) // count if total.dtype.kind in "iu" else total / count


def finite_range(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value short of infinity."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    highest = np.nextafter(dtype.type(math.inf), dtype.type(0))
    return -highest, highest
