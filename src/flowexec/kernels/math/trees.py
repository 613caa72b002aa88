"""Define ensembles of decision trees, held as tables with a row for each split and each leaf."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import less
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.array.gathering import check_range
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_rank, require_shape

# A split has a child for a feature that is below its threshold, equal to it, above it, and NaN.
OUTCOMES = 4
# The kernel takes rows in blocks, so that rows times trees times scores per leaf is at most this.
_BLOCK = 2**18
_COST_OF_A_WALK = 256
# A tree that is deeper than this may have a cycle.
_DEEPEST_COMPILED = 200


def _scores_shape(
    x: Shape, roots: Shape, features: Shape, thresholds: Shape, children: Shape, leaves: Shape
) -> Shape:
    require_rank(x, "x", 2)
    require_rank(roots, "roots", 2)
    require_rank(features, "features", 1)
    require_rank(leaves, "leaves", 2)
    require_shape(thresholds, "thresholds", [features[0]])
    require_shape(children, "children", [features[0], OUTCOMES])
    return Shape([x[0], d.multiply(roots[0], leaves[1])])


def _shape(c: InferenceContext) -> None:
    c.set_output(0, _scores_shape(*map(c.input, range(6))))


def _cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    _, roots, *_, leaves = inputs
    return output[0] * math.prod(roots) * (_COST_OF_A_WALK + leaves[-1])


def _lower(site: Site, x: AbstractArray, *inputs: AbstractArray) -> AbstractArray:
    """Lower an ensemble whose tables are constants.

    Compiled code checks nothing as it walks a tree, so every index in the tables is checked here.
    """
    tables = [y.buffer.constant for y in inputs if y.buffer.constant is not None]
    if site.attrs["combine"] != "add" or x.ndim != 2 or len(tables) < len(inputs):
        raise Unsupported
    for table, y in zip(tables, inputs, strict=True):
        if (table.shape, table.strides, 0) != (y.shape, y.strides, y.offset):
            raise Unsupported
    _scores_shape(Shape([None, None]), *[Shape(table.shape) for table in tables])
    roots, features, _, children, leaves = tables
    site.tape.require(int(features.min(initial=0) >= 0))
    site.tape.require(less(int(features.max(initial=-1)), x.shape[1]))
    nodes = roots
    for _ in range(_DEEPEST_COMPILED):
        check_range(~nodes[nodes < 0], len(leaves))
        if not len(splits := np.unique(nodes[nodes >= 0])):
            scores = site.tape.add_leaves(x, *tables)
            return site.tape.apply(lambda e, y: e.cast(y, x.dtype), [scores], x.dtype)
        check_range(splits, len(features))
        nodes = children[splits]
    raise Unsupported


@builtin(
    "fx.TreeEnsemble",
    inputs=[
        "x: T",
        "roots: int64",
        "features: int64",
        "thresholds: T",
        "children: int64",
        "leaves: T",
    ],
    outputs=["scores: T"],
    attrs=["T: {float32, float64}", "combine: {'add', 'fmax', 'fmin'}"],
    shape_fn=_shape,
    lowering=Lowering(_lower, "search"),
    cost=_cost,
)
def _ensemble(x: Array, *tables: Array, combine: str) -> Any:
    """Combine the leaves that each row of `x` reaches. A root or a child of `~i` is leaf `i`.

    Each row of `roots` is a group of trees, and the scores of the groups lie side by side.
    """
    _scores_shape(*[Shape(array.shape) for array in (x, *tables)])
    roots, *splits, leaves = tables
    scores = np.empty((len(x), len(roots), leaves.shape[1]), x.dtype)
    step = max(_BLOCK // max(roots.size * leaves.shape[1], 1), 1)
    for start in range(0, len(x), step):
        rows = np.ascontiguousarray(x[start : start + step])
        reached = _walk(rows, roots.ravel(), *splits).reshape(len(rows), *roots.shape)
        check_range(reached, len(leaves))
        scores[start : start + step] = getattr(np, combine).reduce(leaves[reached], 2, np.float64)
    return scores.reshape(len(x), len(roots) * leaves.shape[1])


def _walk(x: Array, roots: Array, features: Array, thresholds: Array, children: Array) -> Array:
    """Return the leaf that each row reaches in each tree. All walks descend one level at a time."""
    ends = np.tile(roots, len(x))
    walks = np.flatnonzero(ends >= 0)
    nodes, offsets = ends[walks], walks // max(len(roots), 1) * x.shape[1]
    for _ in range(len(features) + 1):
        if not len(walks):
            return ~ends.reshape(len(x), len(roots))
        check_range(nodes, len(features))
        check_range(columns := features.take(nodes), x.shape[1])
        values, limits = x.take(offsets + columns), thresholds.take(nodes)
        # This is 0 below the limit, 1 at it, 2 above it, and 3 for NaN.
        outcomes = 3 - 3 * (values < limits) - 2 * (values == limits) - (values > limits)
        ends[walks] = nodes = children.take(nodes * OUTCOMES + outcomes)
        if not (goes_on := nodes >= 0).all():
            walks, nodes, offsets = walks[goes_on], nodes[goes_on], offsets[goes_on]
    raise InvalidArgumentError("a tree leads back to one of its own splits")
