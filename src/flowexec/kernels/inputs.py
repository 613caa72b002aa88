"""Read and check an op's inputs, in its shape function and in its kernel.

The parameter `what` is the name that an error message gives to the input.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim, named, provably_differ
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import SCALAR, Shape, ShapeLike, normalize_axis


def require_rank(shape: Shape | tuple[int, ...], what: str, *ranks: int) -> None:
    """Refuse a static or real shape that is known to have none of `ranks`."""
    rank = len(shape) if isinstance(shape, tuple) else shape.rank
    if rank is not None and rank not in ranks:
        kinds = " or ".join(["a scalar", "a vector", "a matrix"][allowed] for allowed in ranks)
        raise InvalidArgumentError(f"{what} must be {kinds}, but has shape {Shape(shape)}")


def require_axes(shape: Shape | tuple[int, ...], what: str) -> None:
    """Refuse a shape that is known to be a scalar's."""
    if shape == ():
        raise InvalidArgumentError(f"{what} must have at least one axis, but is a scalar")


def require_shape(shape: Shape, what: str, wanted: ShapeLike) -> None:
    """Refuse a shape that cannot equal `wanted` in any run."""
    wanted = Shape(wanted)
    if shape and wanted and (len(shape) != len(wanted) or any(map(provably_differ, shape, wanted))):
        raise InvalidArgumentError(f"{what} must have shape {wanted}, not {shape}")


def require_sizes(sizes: Iterable[Dim], what: str) -> None:
    """Refuse any size that is known to be negative."""
    for size in sizes:
        if isinstance(size, int) and size < 0:
            raise InvalidArgumentError(f"{what} cannot be negative, but got {size}")


def may_broadcast_to(shape: Shape, target: Shape) -> bool:
    """Return whether, in some run, `shape` could broadcast to exactly the shape `target`."""
    if shape.dims is None or target.dims is None:
        return True
    pairs = zip(reversed(shape.dims), reversed(target.dims), strict=False)
    clashes = any(provably_differ(own, 1) and provably_differ(own, size) for own, size in pairs)
    return len(shape) <= len(target) and not clashes


def distinct_axes(axes: list[int], rank: int) -> tuple[int, ...]:
    """Return `axes` counted from the front, and refuse an axis that is named twice."""
    result = tuple([normalize_axis(axis, rank) for axis in axes])
    if len(set(result)) < len(result):
        raise InvalidArgumentError(f"the axes {axes} name one axis twice")
    return result


def ints(array: Array, what: str, *ranks: int) -> list[int]:
    """Return the elements of an input that holds axes or sizes, and must have one of `ranks`."""
    require_rank(array.shape, what, *ranks)
    return list(array.ravel().tolist())


def axis_in(array: Array, what: str, rank: int) -> int:
    """Return the axis that a scalar input holds, counted from the front."""
    require_rank(array.shape, what, 0)
    return normalize_axis(array.item(), rank)


def known_ints(c: InferenceContext, index: int, what: str, *ranks: int) -> list[int] | None:
    """Return the ints that input `index` holds, or None unless inference knows all of them."""
    require_rank(c.input(index), what, *ranks)
    value = c.input_value(index)
    return None if value is None else ints(value, what, *ranks)


def known_size(c: InferenceContext, index: int, what: str) -> Dim:
    """Return what inference knows of the size that the scalar input `index` holds."""
    require_rank(c.input(index), what, 0)
    (size,) = c.input_dims(index) or [None]
    require_sizes([size], what)
    return size


def known_shape(c: InferenceContext, index: int, what: str) -> Shape:
    """Return what inference knows of the shape that the vector input `index` holds."""
    require_rank(c.input(index), what, 1)
    sizes = c.input_dims(index)
    require_sizes(sizes or (), f"a size in {what}")
    return Shape(sizes)


def elements(c: InferenceContext, index: int) -> Array | None:
    """Return a small integer input as an object array of dimensions, or None if it is not followed.

    NumPy can then slice, join and reorder the dimensions as it would numbers.
    """
    shape = c.input(index)
    dims: list[Dim] | None = c.input_dims(index) if shape.is_static else None
    return None if dims is None else np.array(dims, dtype=object).reshape(tuple(shape))


def scalar_shape(c: InferenceContext) -> None:
    """Infer that the op's output is a scalar."""
    c.set_output(0, SCALAR)


def same_elements(c: InferenceContext) -> list[Dim] | None:
    """Return the value of an op that keeps the elements of its first input in their order."""
    return c.input_dims(0)


def new_dim(c: InferenceContext, name: str) -> Dim:
    """Return a symbolic size that depends on the node's data, under a name that no other node has.

    The compiler estimates an output with such a size to be as large as the largest input. The
    estimate decides only what is folded and what runs on a thread, so a larger output is still
    right.
    """
    return named(f"{c._node_name}.{name}")
