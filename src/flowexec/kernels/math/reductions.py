"""Define the ops that reduce a tensor along some of its axes."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Reduction, RowFusion
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site, Unsupported, integers
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import (
    FLOATS,
    NUMBERS,
    REALS,
    Array,
    accumulator,
    is_float,
)
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape, unknown_shape
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import all_axes
from flowexec.kernels.define import INDEX_TYPE, builtin, type_attr
from flowexec.kernels.inputs import distinct_axes, elements, ints, known_ints, scalar_shape
from flowexec.kernels.math.accumulating import mean_of, wide_sum


def _reduction_shape(c: InferenceContext) -> None:
    dims, keep = c.input(0).dims, c.get_attr("keep_dims")
    given, count = known_ints(c, 1, "the axes", 0, 1), c.input(1).size
    if dims is None:
        return
    if given is not None:
        axes = distinct_axes(given, len(dims))
        c.set_output(
            0, [1 if i in axes else x for i, x in enumerate(dims) if keep or i not in axes]
        )
    elif isinstance(count, int) and count > len(dims):
        raise InvalidArgumentError(f"cannot reduce {count} axes of rank {len(dims)}")
    elif keep or not dims:
        c.set_output(0, [1 if dim == 1 else None for dim in dims])
    elif isinstance(count, int):
        c.set_output(0, unknown_shape(len(dims) - count))


def _lowering(how: Reduction) -> Lowering:
    """Return the lowering of a reduction, as a pooling whose window is the reduced axes."""

    def rule(site: Site, x: AbstractArray, indices: Array) -> AbstractArray:
        tape, axes = site.tape, sorted(_axes(x, indices))
        if not axes:
            raise Unsupported
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        # The columns of the pooling are the axes that lie innermost in memory.
        order = x.dense_order() or range(x.ndim)
        inner = [*itertools.takewhile(kept.__contains__, reversed(order))][::-1]
        outer = [axis for axis in kept if axis not in inner]
        cells = x.transpose([*outer, *axes, *inner])
        leading = cells.shape[: x.ndim - len(inner)]
        columns = integers.product(cells.shape[len(leading) :])
        pooled = tape.pool(how, tape.reshape(cells, [*leading, columns]), len(axes))
        result = tape.reshape(pooled, [x.shape[axis] for axis in outer + inner])
        result = result.transpose(list(map((outer + inner).index, kept)))
        return functools.reduce(AbstractArray.expand, axes * site.attrs["keep_dims"], result)

    return Lowering(rule, "sum")


def _on_sizes(combine: Callable[[Int, Int], Int]) -> Callable[[Site, Array, Array], Any]:
    def rule(site: Site, x: Array, indices: Array) -> Any:
        reduce = np.frompyfunc(combine, 2, 1, identity=None).reduce
        return reduce(x, _axes(x, indices), keepdims=site.attrs["keep_dims"])

    return rule


def _row_fusion(
    how: Reduction, attrs: Mapping[str, Any], inputs: Sequence[Facts]
) -> RowFusion | None:
    """Return the form of a reduction within a loop over rows, if it reduces only the last axis."""
    shape, axes = inputs[0].shape, inputs[1].value
    if axes is None or axes.size != 1 or axes.item() not in (-1, (shape.rank or 0) - 1):
        return None
    return RowFusion([(how, (0,))], attrs["keep_dims"])


def _reduction(
    name: str,
    types: frozenset[str] | None,
    on_dims: tuple[Callable[[Dim, Dim], Dim], int | None] | None = None,
    *,
    compiled_as: Reduction | None = None,
    on_sizes: Callable[[Int, Int], Int] | None = None,
    shape_fn: Callable[[InferenceContext], None] = _reduction_shape,
) -> Callable[[Any], Any]:
    """Register a reduction, and return a decorator for its kernel.

    If `types` is None, the op takes bools. `on_dims` holds the op on two dimensions and its
    identity element, for inference. `on_sizes` is the op on two symbolic integers, for lowering.
    """

    def value(c: InferenceContext) -> Any:
        x, axes = elements(c, 0), known_ints(c, 1, "the axes", 0, 1)
        if on_dims is None or x is None or axes is None:
            return None
        if not x.size:
            return np.full(tuple(c._outputs[0]), on_dims[1])
        return np.frompyfunc(on_dims[0], 2, 1, identity=on_dims[1]).reduce(x, tuple(axes))

    dtype, typed = ("bool", []) if types is None else ("T", [type_attr("T", types)])
    return builtin(
        name,
        inputs=[f"input: {dtype}", "reduction_indices: Tidx"],
        outputs=[f"output: {dtype}"],
        attrs=["keep_dims: bool = false", *typed, f"Tidx: {INDEX_TYPE}"],
        shape_fn=shape_fn,
        value_fn=value if on_dims else None,
        host_memory=["reduction_indices"],
        row_fusion=functools.partial(_row_fusion, compiled_as) if compiled_as else None,
        lowering=_lowering(compiled_as) if compiled_as else None,
        on_sizes=_on_sizes(on_sizes) if on_sizes else None,
    )


def _axes(x: Array | AbstractArray, indices: Array) -> tuple[int, ...]:
    return distinct_axes(ints(indices, "the axes", 0, 1), x.ndim)


def add_reduction(
    op: str, x: Any, axis: IntsLike | None, keepdims: bool, name: str | None = None
) -> Tensor:
    """Add a node of the reduction `op`, over `axis` or by default over all axes."""
    with all_or_nothing(op, name, x, axis):
        if axis is None and not keepdims and isinstance(x, Tensor) and x.shape.rank is None:
            x = add_node("Reshape", x, [-1])
        axes = (
            all_axes(x) if axis is None else axis if isinstance(axis, Tensor) else int_vector(axis)
        )
        return add_node(op, x, axes, keep_dims=keepdims, name=name)


@_reduction("Sum", NUMBERS, (d.add, 0), compiled_as="sum", on_sizes=operator.add)
def _sum(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    axes = _axes(x, indices)
    return wide_sum(xp, x, axes, keep_dims).astype(x.dtype, copy=False) if axes else x.copy()


def sum(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Return the sum over `axis`, or over all axes, in the dtype of `x`."""
    return add_reduction("Sum", x, axis, keepdims, name)


@_reduction("Mean", NUMBERS, compiled_as="mean")
def _mean(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    axes = _axes(x, indices)
    total, count = wide_sum(xp, x, axes, keep_dims), math.prod([x.shape[axis] for axis in axes])
    if not is_float(x.dtype):  # In TensorFlow, the mean of nothing is NaN for real floats only.
        count = builtins.max(count, 1)
    return mean_of(xp, total, count).astype(x.dtype, copy=False)


def mean(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Return the mean over `axis`, or over all axes. For integers it is truncated toward zero."""
    return add_reduction("Mean", x, axis, keepdims, name)


@builtin(
    "L2Loss",
    inputs=["t: T"],
    outputs=["output: T"],
    attrs=[type_attr("T", FLOATS)],
    shape_fn=scalar_shape,
)
def _half_sum_of_squares(x: Array, *, xp: ModuleType) -> Any:
    return (xp.square(x.ravel(), dtype=accumulator(x.dtype)).sum() / 2).astype(x.dtype)


@_reduction("Prod", NUMBERS, (d.multiply, 1), on_sizes=operator.mul)
def _prod(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    dense, wide = xp.asarray(x, order="C"), accumulator(x.dtype)
    product = xp.multiply.reduce(dense, _axes(x, indices), wide, keepdims=keep_dims)
    return product.astype(x.dtype, copy=False)


def prod(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Return the product over `axis`, or over all axes, in the dtype of `x`."""
    return add_reduction("Prod", x, axis, keepdims, name)


def _extreme(
    xp: ModuleType,
    reduce: Any,
    x: Array,
    axes: tuple[int, ...],
    keep_dims: bool,
    identity_element: Any,
) -> Any:
    """Apply `reduce` over `axes`, and fill the result with `identity_element` if `x` is empty.

    NumPy's `initial=` would do that, but CuPy lacks it.
    """
    if x.size:
        return reduce(axes, keepdims=keep_dims) if axes else x.copy()
    sizes = [1 if i in axes else n for i, n in enumerate(x.shape) if keep_dims or i not in axes]
    return xp.full(sizes, identity_element, x.dtype)


@_reduction("Max", REALS, (d.maximum, None), compiled_as="max", on_sizes=integers.maximum)
def _max(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else x.dtype.type(-math.inf)
    return _extreme(xp, x.max, x, _axes(x, indices), keep_dims, lowest)


def max(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Return the largest element over `axis`, or over all axes.

    An empty axis gives -inf, or the lowest value of an integer dtype.
    """
    return add_reduction("Max", x, axis, keepdims, name)


@_reduction("Min", REALS, (d.minimum, None), compiled_as="min", on_sizes=integers.minimum)
def _min(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    highest = np.iinfo(x.dtype).max if x.dtype.kind in "iu" else x.dtype.type(math.inf)
    return _extreme(xp, x.min, x, _axes(x, indices), keep_dims, highest)


def min(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Return the smallest element over `axis`, or over all axes.

    An empty axis gives inf, or the highest value of an integer dtype.
    """
    return add_reduction("Min", x, axis, keepdims, name)


def require_elements(shape: Shape, axes: list[int]) -> None:
    """Refuse to find the extremes along an axis that is known to be empty."""
    for axis in distinct_axes(axes, len(shape)) if shape else ():
        if shape[axis] == 0:
            raise InvalidArgumentError(
                f"axis {axis} is empty, so it has no largest or smallest element; give initial="
            )


def _nonempty_reduction_shape(c: InferenceContext) -> None:
    require_elements(c.input(0), known_ints(c, 1, "the axes", 0, 1) or [])
    _reduction_shape(c)


# These two serve traced NumPy code, and fail on an empty axis as NumPy does. A check in a node of
# its own would split the fused loop of a softmax. Compiled code leaves an empty axis to these
# kernels, so it needs no check.
@_reduction("fx.AMax", REALS, compiled_as="max", shape_fn=_nonempty_reduction_shape)
def _amax(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    if not x.size:
        require_elements(Shape(x.shape), ints(indices, "the axes", 0, 1))
    return _max(x, indices, xp=xp, keep_dims=keep_dims)


@_reduction("fx.AMin", REALS, compiled_as="min", shape_fn=_nonempty_reduction_shape)
def _amin(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
    if not x.size:
        require_elements(Shape(x.shape), ints(indices, "the axes", 0, 1))
    return _min(x, indices, xp=xp, keep_dims=keep_dims)


@_reduction("All", None, (d.multiply, 1), on_sizes=integers.minimum)
def _all(x: Array, indices: Array, *, keep_dims: bool) -> Any:
    return x.all(_axes(x, indices), keepdims=keep_dims)


def all(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Return whether every bool over `axis`, or over all axes, is true."""
    return add_reduction("All", x, axis, keepdims, name)


@_reduction("Any", None, (d.maximum, 0), on_sizes=integers.maximum)
def _any(x: Array, indices: Array, *, keep_dims: bool) -> Any:
    return x.any(_axes(x, indices), keepdims=keep_dims)


def any(
    x: TensorLike, axis: IntsLike | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Return whether some bool over `axis`, or over all axes, is true."""
    return add_reduction("Any", x, axis, keepdims, name)
