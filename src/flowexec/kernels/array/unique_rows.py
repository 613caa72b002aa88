"""Finding the distinct rows of a tensor."""

from __future__ import annotations

import math

import numpy as np

from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import new_dim, require_axes
from flowexec.kernels.math.elementwise import widened


def _shape(c: InferenceContext) -> None:
    require_axes(c.input(0), "x")
    count = new_dim(c, "n")
    for output, length in enumerate([count, c.input(0)[0], count]):
        c.set_output(output, [length])


@builtin(
    "fx.UniqueRows",
    inputs=["x: T"],
    outputs=["firsts: int64", "inverse: int64", "counts: int64"],
    attrs=["T: type", "sorted: bool = true"],
    shape_fn=_shape,
    cost=lambda inputs, output: 128 * math.prod(inputs[0]),
)
def _unique_rows(x: Array, *, sorted: bool) -> list[Array]:
    """Return the first position of each distinct row, the inverse indices, and the counts."""
    require_axes(x.shape, "x")
    # NumPy can order rows of numbers only, so each element is replaced by its rank.
    ranks = np.unique(widened(x).ravel(), return_inverse=True)[1]
    rows = ranks if x.ndim == 1 else ranks.reshape(len(x), math.prod(x.shape[1:]))
    _, firsts, inverse, counts = np.unique(rows, True, True, True, None if x.ndim == 1 else 0)
    if not sorted:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return [array.ravel().astype(np.int64, copy=False) for array in (firsts, inverse, counts)]
