"""Define the ops that repeat a tensor."""

from __future__ import annotations

import math
import sys
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import unknown_shape
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import as_tensor
from flowexec.kernels.define import INDEX_TYPE, builtin
from flowexec.kernels.inputs import elements, ints, known_shape


def _broadcast_to_shape(c: InferenceContext) -> None:
    x, target = c.input(0), known_shape(c, 1, "shape")
    if x.dims is None or target.dims is None:
        c.set_output(0, target)
        return
    dims, added = list(target.dims), len(target.dims) - len(x.dims)
    if added < 0:
        raise InvalidArgumentError(f"cannot broadcast {x} to {target}, which has fewer axes")
    for axis, size in enumerate(x.dims, added):
        if d.provably_differ(size, 1):
            if d.provably_differ(size, dims[axis]):
                raise InvalidArgumentError(
                    f"cannot broadcast {x} to {target}: {size} against {dims[axis]}"
                )
            dims[axis] = d.most_precise(dims[axis], size)
    c.set_output(0, dims)


def _broadcast_to_value(c: InferenceContext) -> Array | None:
    x, shape = elements(c, 0), c.input_value(1)
    return None if x is None or shape is None else np.broadcast_to(x, shape)


def lower_broadcast(site: Site, x: AbstractArray, shape: Array) -> AbstractArray:
    """Lower a broadcast as a view, which is copied only if the op that reads it needs a copy."""
    site.tape.require_sizes(sizes := ints(shape, "shape", 1))
    return site.tape.repeated(site.tape.broadcast_to(x, sizes))


@builtin(
    "BroadcastTo",
    inputs=["input: T", "shape: Tidx"],
    outputs=["output: T"],
    attrs=["T: type", f"Tidx: {INDEX_TYPE}"],
    shape_fn=_broadcast_to_shape,
    value_fn=_broadcast_to_value,
    host_memory=["shape"],
    lowering=Lowering(lower_broadcast),
)
def _broadcast_to(x: Array, shape: Array, *, xp: ModuleType) -> Any:
    # The result is a copy, since the compiler assumes that a view is no larger than its input.
    return xp.broadcast_to(x, ints(shape, "shape", 1)).copy()


def broadcast_to(x: TensorLike, shape: IntsLike, *, name: str | None = None) -> Tensor:
    """Repeat `x` along new leading axes and along its axes of size 1, until it has `shape`."""
    with all_or_nothing("BroadcastTo", name, x, shape):
        return add_node("BroadcastTo", x, int_vector(shape), name=name)


def _tile_shape(c: InferenceContext) -> None:
    x, multiples = c.input(0), known_shape(c, 1, "multiples")
    if d.provably_differ(count := c.input(1).size, x.rank):
        raise InvalidArgumentError(f"multiples has {count} entries, but x has rank {x.rank}")
    if x or multiples:
        unknown = unknown_shape((x or multiples).rank)
        c.set_output(0, list(map(d.multiply, x or unknown, multiples or unknown)))


def _tile_value(c: InferenceContext) -> Array | None:
    x, multiples = elements(c, 0), c.input_value(1)
    return None if x is None or multiples is None else np.tile(x, multiples.tolist())


def _lower_tile(site: Site, x: AbstractArray, multiples: Array) -> AbstractArray:
    site.tape.require_sizes(counts := ints(multiples, "multiples", 1))
    shape = [count * size for count, size in zip(counts, x.shape, strict=True)]
    for axis, count in enumerate(counts):
        x = x.expand(2 * axis, count)
    return site.tape.reshape(site.tape.repeated(x), shape)


@builtin(
    "Tile",
    inputs=["input: T", "multiples: Tmultiples"],
    outputs=["output: T"],
    attrs=["T: type", f"Tmultiples: {INDEX_TYPE}"],
    shape_fn=_tile_shape,
    value_fn=_tile_value,
    host_memory=["multiples"],
    lowering=Lowering(_lower_tile),
)
def _tile(x: Array, multiples: Array, *, xp: ModuleType) -> Any:
    counts = ints(multiples, "multiples", 1)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise InvalidArgumentError(f"cannot tile {list(x.shape)} by {counts}")
    # NumPy's `tile` writes outside its result if the count of elements overflows.
    if math.prod(filter(None, [*counts, *x.shape])) * x.itemsize > sys.maxsize:
        raise InvalidArgumentError(f"{list(x.shape)} tiled by {counts} is too large for any array")
    return xp.tile(x, counts)


def tile(x: TensorLike, reps: IntsLike, *, name: str | None = None) -> Tensor:
    """Repeat `x` along each axis `i`, `reps[i]` times.

    If the length of `reps` and the rank of `x` are known and differ, the shorter of `reps` and the
    shape of `x` gains leading ones.
    """
    with all_or_nothing("Tile", name, x, reps):
        x, counts = as_tensor(x), int_vector(reps)
        length = counts.shape.size if isinstance(counts, Tensor) else len(counts)
        spare = length - len(x.shape) if x.shape and isinstance(length, int) else 0
        if spare > 0:
            x = x[(None,) * spare]
        elif spare < 0:
            counts = add_node("ConcatV2", [[1] * -spare, counts], 0)
        return add_node("Tile", x, counts, name=name)
