"""Make stand-ins for arrays of which only the shape and the dtype matter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flowexec.core.types.dtypes import Array, DType


def template(shape: Sequence[int], dtype: DType) -> Array:
    """Return a read-only array of `shape` and `dtype` that takes the memory of one element."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))
