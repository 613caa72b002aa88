"""Reading and checking an op's inputs, in its shape function and in its kernel."""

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
    if shape == ():
        raise InvalidArgumentError(f"{what} must have at least one axis, but is a scalar")


def require_shape(shape: Shape, what: str, wanted: ShapeLike) -> None:
    """Refuse a shape that no run could make the one `wanted`."""
    wanted = Shape(wanted)
    if shape and wanted and (len(shape) != len(wanted) or any(map(provably_differ, shape, wanted))):
        raise InvalidArgumentError(f"{what} must have shape {wanted}, not {shape}")


def require_sizes(sizes: Iterable[Dim], what: str) -> None:
    for size in sizes:
        if isinstance(size, int) and size < 0:
            raise InvalidArgumentError(f"{what} cannot be negative, but got {size}")


def may_broadcast_to(shape: Shape, target: Shape) -> bool:
    """Return whether, in some run, `shape` could broadcast to `target` and leave it as it is."""
    if shape.dims is None or target.dims is None:
        return True
    pairs = zip(reversed(shape.dims), reversed(target.dims), strict=False)
    clashes = any(provably_differ(own, 1) and provably_differ(own, size) for own, size in pairs)
    return len(shape) <= len(target) and not clashes


def distinct_axes(axes: list[int], rank: int) -> tuple[int, ...]:
    """`axes`, counted from the front."""
    result = tuple([normalize_axis(axis, rank) for axis in axes])
    if len(set(result)) < len(result):
        raise InvalidArgumentError(f"the axes {axes} name one axis twice")
    return result


def ints(array: Array, what: str, *ranks: int) -> list[int]:
    """The elements of an input that holds axes or sizes."""
    require_rank(array.shape, what, *ranks)
    return list(array.ravel().tolist())


def axis_in(array: Array, what: str, rank: int) -> int:
    """A scalar input that holds an axis, counted from the front."""
    require_rank(array.shape, what, 0)
    return normalize_axis(array.item(), rank)


def known_ints(c: InferenceContext, index: int, what: str, *ranks: int) -> list[int] | None:
    """As `ints`, in a shape function: None unless all of them are known."""
    require_rank(c.input(index), what, *ranks)
    value = c.input_value(index)
    return None if value is None else ints(value, what, *ranks)


def known_size(c: InferenceContext, index: int, what: str) -> Dim:
    """A scalar input that holds a size."""
    require_rank(c.input(index), what, 0)
    (size,) = c.input_dims(index) or [None]
    require_sizes([size], what)
    return size


def known_shape(c: InferenceContext, index: int, what: str) -> Shape:
    """A vector input that holds a shape."""
    require_rank(c.input(index), what, 1)
    sizes = c.input_dims(index)
    require_sizes(sizes or (), f"a size in {what}")
    return Shape(sizes)


def elements(c: InferenceContext, index: int) -> Array | None:
    """A small integer input as an object array of dimensions, which NumPy can move about."""
    shape = c.input(index)
    dims: list[Dim] | None = c.input_dims(index) if shape.is_static else None
    return None if dims is None else np.array(dims, dtype=object).reshape(tuple(shape))


def scalar_shape(c: InferenceContext) -> None:
    c.set_output(0, SCALAR)


def same_elements(c: InferenceContext) -> list[Dim] | None:
    """The value function of an op that keeps its first input's elements in their order."""
    return c.input_dims(0)


def new_dim(c: InferenceContext, name: str) -> Dim:
    """A size that depends on the node's data, under a name that no other node has.

    The compiler estimates an output with such a size to be as large as the largest input. That
    decides only what is folded and what runs on a thread, so a larger output is still right.
    """
    return named(f"{c._node_name}.{name}")
