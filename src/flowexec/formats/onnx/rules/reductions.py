"""These rules build the ops that reduce, rank, scan or normalise along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from flowexec.core.types.dtypes import is_float
from flowexec.core.types.shapes import normalize_axis, unknown_shape
from flowexec.formats.onnx.rules.operands import (
    Ints,
    along,
    axis_of,
    cast,
    count_to,
    length_of,
    moved,
    rank_of,
    reshaped,
    scalar,
    shape_of,
    size,
    vector,
    widened,
)
from flowexec.formats.onnx.rules.padding import padded
from flowexec.formats.onnx.rules.shapes import flatten
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.graph import operators
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.selecting import where
from flowexec.kernels.builders import add_outputs
from flowexec.kernels.nn.softmax import log_softmax, softmax

# This applies one of flowexec's reduction ops to a tensor, over the node's axes. The axes are kept
# as the node says, unless a third argument says otherwise.
Reduce = Callable[..., Tensor]


def _reduction(op: str) -> Callable[[Callable[[Tensor, Reduce], Tensor]], None]:
    """Register a formula as the rule for the reduction `op`, with the handling of axes that all
    share.
    """

    def register(formula: Callable[[Tensor, Reduce], Tensor]) -> None:
        @rule(op)
        def convert(
            x: Tensor, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
        ) -> Tensor:
            if axes is None or length_of(axes) == 0:
                axes = [] if noop_with_empty_axes else _all_axes(x)
            listed = vector(axes)

            def reduce(op: str, y: Tensor, keep: bool = bool(keepdims)) -> Tensor:
                return add_node(op, y, listed, keep_dims=keep)

            y = cast(formula(x, reduce), x.dtype)
            if x.shape and not y.shape:
                rank = rank_of(x) if keepdims else rank_of(x) - length_of(listed)
                y = add_node("EnsureShape", y, shape=unknown_shape(rank))
            return y

    return register


def _all_axes(x: Tensor) -> Ints:
    return list(range(rank_of(x))) if x.shape else count_to(cast(add_node("Rank", x), "int64"))


def _real(x: Tensor) -> Tensor:
    return widened(x) if is_float(x.dtype) else cast(x, "float64")


@_reduction("ReduceSum")
def _sum(x: Tensor, reduce: Reduce) -> Tensor:
    return reduce("Sum", x)


@_reduction("ReduceMean")
def _mean(x: Tensor, reduce: Reduce) -> Tensor:
    return reduce("Mean", x)


@_reduction("ReduceProd")
def _product(x: Tensor, reduce: Reduce) -> Tensor:
    return reduce("Prod", x)


@_reduction("ReduceMax")
def _max(x: Tensor, reduce: Reduce) -> Tensor:
    return reduce("Any" if x.dtype == bool else "Max", x)


@_reduction("ReduceMin")
def _min(x: Tensor, reduce: Reduce) -> Tensor:
    return reduce("All" if x.dtype == bool else "Min", x)


@_reduction("ReduceL1")
def _l1_norm(x: Tensor, reduce: Reduce) -> Tensor:
    return reduce("Sum", operators.absolute(x))


@_reduction("ReduceSumSquare")
def _sum_of_squares(x: Tensor, reduce: Reduce) -> Tensor:
    return reduce("Sum", add_node("Square", widened(x)))


@_reduction("ReduceL2")
def _l2_norm(x: Tensor, reduce: Reduce) -> Tensor:
    return add_node("Sqrt", reduce("Sum", add_node("Square", _real(x))))


@_reduction("ReduceLogSum")
def _log_sum(x: Tensor, reduce: Reduce) -> Tensor:
    return add_node("Log", reduce("Sum", _real(x)))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Tensor, reduce: Reduce) -> Tensor:
    wide = _real(x)
    largest = reduce("Max", wide, True)
    shift = where(add_node("IsFinite", largest), largest, 0)
    return add_node("Log", reduce("Sum", add_node("Exp", wide - shift))) + reduce("Sum", shift)


def _searching(op: str) -> Callable[..., Tensor]:
    def convert(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            found = size(x, axis) - 1 - add_node(op, add_node("ReverseV2", x, [axis]), axis)
        else:
            found = add_node(op, x, axis)
        return add_node("ExpandDims", found, axis) if keepdims else found

    return convert


def _scanning(op: str) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        return add_node(op, x, scalar(axis), exclusive=bool(exclusive), reverse=bool(reverse))

    return convert


rule("ArgMax")(_searching("ArgMax"))
rule("ArgMin")(_searching("ArgMin"))
rule("CumSum")(_scanning("Cumsum"))
rule("CumProd")(_scanning("Cumprod"))


@rule("TopK", ignore="sorted")
def _top_k(x: Tensor, k: Any, *, axis: int, largest: int = 1) -> list[Tensor]:
    def ordered(y: Tensor) -> Tensor:
        """Reverse the ordering of the values if the smallest are wanted. This is its own
        inverse.
        """
        if largest:
            return y
        return -y if is_float(y.dtype) else ~y

    count = scalar(k) if isinstance(k, Tensor) else k
    values, places = add_outputs("TopKV2", ordered(moved(x, axis, -1)), count, index_type="int64")
    return [moved(ordered(values), -1, axis), moved(places, -1, axis)]


def _hardmax(x: Tensor, axis: int) -> Tensor:
    # ArgMax refuses an empty axis. It picks the first maximum, so never this cell among others.
    widths = [(0, int(other == axis_of(x, axis))) for other in range(rank_of(x))]
    first = add_node("ExpandDims", add_node("ArgMax", padded(x, widths, -math.inf), axis), axis)
    return cast(first == along(count_to(size(x, axis)), axis, rank_of(x)), x.dtype)


def _along_one_axis(fn: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    """Return a rule that applies `fn` along the node's axis, as the node's opset defines that."""

    def convert(x: Tensor, *, axis: int, site: Site) -> Tensor:
        if axis == -1 or (x.shape and axis_of(x, axis) == rank_of(x) - 1):
            return fn(x, -1)
        if site.version >= 13:
            return fn(x, normalize_axis(axis, rank_of(x)))
        # Before opset 13, the op worked on that axis and all later ones together.
        return reshaped(fn(flatten(x, axis=axis), -1), shape_of(x))

    return convert


rule("Softmax")(_along_one_axis(softmax))
rule("LogSoftmax")(_along_one_axis(log_softmax))
rule("Hardmax")(_along_one_axis(_hardmax))


@rule("LogCumSumExp")
def _log_cumulative_sum_exp(x: Tensor, *, axis: int) -> Tensor:
    return cast(add_node("fx.UfuncAccumulate", widened(x), ufunc="logaddexp", axis=axis), x.dtype)
