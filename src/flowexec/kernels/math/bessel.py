"""The Bessel function that Kaiser windows are made of."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowexec.core.types.dtypes import FLOATS, Array
from flowexec.kernels.math.elementwise import unary

# `np.i0` overflows soon after this. From here on, six terms of the asymptotic series are exact.
_LARGE = 700.0


@unary("fx.BesselI0e", FLOATS, cost=lambda inputs, output: 128 * math.prod(output))
def _scaled_i0(x: Array) -> Any:
    """Return `exp(-abs(x)) * i0(x)`, the Bessel function from which Kaiser windows are made."""
    magnitude = np.abs(x.astype(np.float64))
    small, large = np.minimum(magnitude, _LARGE), np.maximum(magnitude, _LARGE)
    series = np.ones_like(large)
    for k in range(5, 0, -1):
        series = 1 + series * (2 * k - 1) ** 2 / (8 * k * large)
    far = series / np.sqrt(2 * np.pi * large)
    return np.where(magnitude < _LARGE, np.i0(small) * np.exp(-small), far).astype(x.dtype)
