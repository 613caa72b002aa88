"""Define the special functions that probabilistic models and signal processing use.

Those that NumPy lacks call Python's own for each element. erf and erfc are in `error_function`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from flowexec.core.ops.inference import unchanged_shape
from flowexec.core.types.dtypes import FLOATS, Array
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.elementwise import unary

_NORMAL = NormalDist()


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # `x` is a pole, or the result is too large.
        return math.inf


def _normal_quantile(p: float) -> float:
    if 0 < p < 1:
        return _NORMAL.inv_cdf(p)
    return math.copysign(math.inf, p - 0.5) if p in (0, 1) else math.nan


def _inverse_erf(x: float) -> float:
    if abs(x) < 1e-4:  # `1 - x` would lose digits here, and two terms of the series suffice.
        return math.sqrt(math.pi) / 2 * (x + math.pi / 12 * x**3)
    return math.copysign(_normal_quantile((1 - abs(x)) / 2), x) / math.sqrt(2)


def _define_from_python(name: str, function: Callable[[float], float]) -> None:
    @builtin(
        name,
        inputs=["x: T"],
        outputs=["y: T"],
        attrs=[type_attr("T", FLOATS)],
        shape_fn=unchanged_shape,
        cost=lambda inputs, output: 256 * math.prod(output),
    )
    def kernel(x: Array) -> Array:
        results = map(function, x.astype(np.float64).ravel().tolist())
        return np.fromiter(results, np.float64, x.size).astype(x.dtype).reshape(x.shape)


_define_from_python("fx.Erfinv", _inverse_erf)
_define_from_python("fx.Lgamma", _log_gamma)
_define_from_python("fx.Ndtri", _normal_quantile)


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
