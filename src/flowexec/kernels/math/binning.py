"""Define the ops that find the bin of each number, and that count the numbers in each bin."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import REALS, Array, DType
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import INDEX_TYPE, builtin, type_attr
from flowexec.kernels.inputs import ints, known_size, require_rank, require_shape, require_sizes

_NUMBER_TYPE = "T: {int32, int64, float32, float64}"


def _search_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 32 * math.prod(output)


def _bucketize_shape(c: InferenceContext) -> None:
    edges = np.array(c.get_attr("boundaries"))
    if (edges[1:] < edges[:-1]).any():
        raise InvalidArgumentError(f"boundaries must be sorted, but are {edges.tolist()}")
    c.set_output(0, c.input(0))


@builtin(
    "Bucketize",
    inputs=["input: T"],
    outputs=["output: int32"],
    attrs=[_NUMBER_TYPE, "boundaries: list(float)"],
    shape_fn=_bucketize_shape,
    cost=_search_cost,
)
def _bucketize(x: Array, *, xp: ModuleType, boundaries: list[float]) -> Any:
    # TensorFlow holds the boundaries in float32, and rounds integers to that to compare them.
    keys = x if x.dtype.kind == "f" else x.astype(np.float32)
    return xp.array(boundaries, np.float32).searchsorted(keys, "right").astype(np.int32)


def _bound_dims(edges: Shape, values: Shape) -> list[Dim]:
    require_rank(edges, "sorted_inputs", 2)
    require_rank(values, "values", 2)
    if d.provably_differ(edges[0], values[0]):
        raise InvalidArgumentError(f"sorted_inputs has {edges[0]} rows, but values has {values[0]}")
    return [d.most_precise(values[0], edges[0]), values[1]]


def _define_bound(name: str, is_past: Callable[[Array, Array], Any]) -> None:
    @builtin(
        name,
        inputs=["sorted_inputs: T", "values: T"],
        outputs=["output: out_type"],
        attrs=[type_attr("T", REALS), f"out_type: {INDEX_TYPE}"],
        shape_fn=lambda c: c.set_output(0, _bound_dims(c.input(0), c.input(1))),
        cost=_search_cost,
    )
    def bisect(edges: Array, values: Array, *, xp: ModuleType, out_type: DType) -> Any:
        """Search all rows at once, which `searchsorted` cannot. Each round finds one bit."""
        _bound_dims(Shape(edges.shape), Shape(values.shape))
        length, passed = edges.shape[1], xp.zeros(values.shape, np.intp)
        for bit in reversed(range(length.bit_length())):
            further = xp.minimum(passed + (1 << bit), length)
            edge = xp.take_along_axis(edges, further - 1, 1)
            passed = xp.where(is_past(values, edge), further, passed)
        return passed.astype(out_type, copy=False)


_define_bound("LowerBound", lambda value, edge: edge < value)
_define_bound("UpperBound", lambda value, edge: ~(value < edge))  # A NaN goes last.


def _check_weights(ids: Shape, weights: Shape) -> None:
    """Refuse weights that are not shaped like `ids`, unless they are empty, which means ones."""
    if d.provably_differ(weights.size, 0):
        require_shape(weights, "weights that are not empty", ids)


def _count_rows(xp: ModuleType, ids: Array, size: Array, weights: Array, rows: int) -> Any:
    """Cut `ids` into `rows` equal parts, and return the counts of the bins in each.

    An id past the last bin is dropped.
    """
    (bins,) = ints(size, "size", 0)
    require_sizes([bins], "size")
    _check_weights(Shape(ids.shape), Shape(weights.shape))
    require_sizes([int(ids.min(initial=0))], "a value to count")
    table = ids.reshape(rows, ids.size // max(rows, 1))
    counted = table < bins
    cells = (table + xp.arange(rows)[:, None] * bins)[counted]
    amounts = weights.reshape(table.shape)[counted] if weights.size else None
    if amounts is None or amounts.dtype.kind == "f":
        totals = xp.bincount(cells, amounts, rows * bins)
    else:  # `bincount` would add them as floats.
        xp.add.at(totals := xp.zeros(rows * bins, weights.dtype), cells, amounts)
    return totals.astype(weights.dtype, copy=False).reshape(rows, bins)


def _bincount_shape(c: InferenceContext) -> None:
    _check_weights(c.input(0), c.input(2))
    c.set_output(0, [known_size(c, 1, "size")])


@builtin(
    "Bincount",
    inputs=["arr: int32", "size: int32", "weights: T"],
    outputs=["bins: T"],
    attrs=[_NUMBER_TYPE],
    shape_fn=_bincount_shape,
    host_memory=["size"],
)
def _bincount(ids: Array, size: Array, weights: Array, *, xp: ModuleType) -> Any:
    return _count_rows(xp, ids, size, weights, 1)[0]


def _dense_bincount_shape(c: InferenceContext) -> None:
    ids, bins = c.input(0), known_size(c, 1, "size")
    require_rank(ids, "input", 0, 1, 2)
    _check_weights(ids, c.input(2))
    if ids:
        c.set_output(0, [*ids[:-1], bins])


@builtin(
    "DenseBincount",
    inputs=["input: Tidx", "size: Tidx", "weights: T"],
    outputs=["output: T"],
    attrs=["Tidx: {int32, int64}", _NUMBER_TYPE, "binary_output: bool = false"],
    shape_fn=_dense_bincount_shape,
    host_memory=["size"],
)
def _dense_bincount(
    ids: Array, size: Array, weights: Array, *, xp: ModuleType, binary_output: bool
) -> Any:
    require_rank(ids.shape, "input", 0, 1, 2)
    if binary_output:
        _check_weights(Shape(ids.shape), Shape(weights.shape))
        weights = xp.empty(0, weights.dtype)
    counts = _count_rows(xp, ids, size, weights, math.prod(ids.shape[:-1]))
    if binary_output:
        xp.minimum(counts, 1, out=counts)
    return counts if ids.ndim == 2 else counts[0]
