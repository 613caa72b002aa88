"""These rules build the ops that report a shape, or that reshape, join, split or repeat a
tensor.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.shapes import normalize_axis
from flowexec.formats.onnx.rules.operands import (
    Ints,
    Size,
    cast,
    constant_list,
    count_to,
    elements,
    inferred_elements,
    larger,
    length_of,
    product,
    rank_of,
    reshaped,
    shape_of,
    size,
    sizes,
    vector,
)
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.graph.building import (
    add_node,
    all_or_nothing,
    current_graph,
    size_as_tensor,
)
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat
from flowexec.kernels.array.selecting import where
from flowexec.kernels.builders import add_outputs


@rule("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return shape_of(x)[start:end] if start or end is not None else shape_of(x)


@rule("Size")
def _size(x: Tensor) -> Tensor:
    return add_node("Size", x, out_type="int64")


@rule("Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    target = vector(shape)
    if not isinstance(target.shape.size, int):
        copied = target if allowzero else where(target == 0, _own_sizes(x, target), target)
        return add_node("Reshape", x, copied)
    dims = inferred_elements(target)
    changes = {
        axis: change
        for axis, dim in enumerate(dims)
        if (change := _plain_size(x, target, axis, dim, allowzero)) is not None
    }
    # Constant sizes let the reshape of a weight be folded, along with the nodes after it.
    if changes or (target.node.op != "Const" and all(isinstance(dim, int) for dim in dims)):
        target = vector([changes.get(axis, n) for axis, n in enumerate(elements(target))])
    y = add_node("Reshape", x, target)
    return _with_explicit_size(y, dims.index(-1)) if -1 in dims else y


def _own_sizes(x: Tensor, target: Tensor) -> Tensor:
    """Return the shape of `x`, cut or filled with zeros to the length of `target`."""
    return concat([shape_of(x), add_node("ZerosLike", target)])[: size(target, 0)]


def _plain_size(x: Tensor, target: Tensor, axis: int, dim: Dim, allowzero: int) -> Size | None:
    """Return the size that flowexec's Reshape needs in place of ONNX's `dim`, or None for no
    change.

    In ONNX, a 0 stands for the size that `x` has on that axis. A size that was computed from shapes
    is taken literally, though, since it is 0 only for an empty tensor. Likewise, a size such as
    `2*n-1` is never taken to mean -1.
    """
    if isinstance(dim, Symbolic):
        if d.never_negative(dim) or dim in (x.shape.dims or ()):
            return None
        if d.never_negative(d.substitute(dim, {name: d.named(name) + 1 for name in dim.names})):
            return larger(target[axis], 0)
    if allowzero or (isinstance(dim, int) and dim):
        return None
    if dim == 0:
        return size(x, axis)
    return where(target[axis] == 0, _own_sizes(x, target)[axis], target[axis])


def _with_explicit_size(y: Tensor, axis: int) -> Tensor:
    """Rebuild the Reshape `y` with an explicit size for its -1, if inference did not find that
    size.

    Inference gives up if another size may be 0, but ONNX does not allow that beside a -1.
    """
    x, target = y.node.inputs
    if y.shape[axis] is not None or not x.shape:
        return y
    # Sizes on both sides cancel, so that the result does not depend on the number of rows.
    own, others = Counter(x.shape), Counter([*y.shape[:axis], *y.shape[axis + 1 :]])
    if None in own or None in others or 0 in others:
        return y
    only_own, only_others = own - others, others - own
    missing = d.floor_divide(d.product(only_own.elements()), d.product(only_others.elements()))
    if missing is None:
        return y
    current_graph()._roll_back(y.node._index)
    with all_or_nothing("Reshape", None, x, target):
        spelt = elements(target)
        spelt[axis] = size_as_tensor(missing)
        return reshaped(x, spelt)


@rule("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    if not x.shape:
        parts = shape_of(x)[:axis], shape_of(x)[axis:]
        return reshaped(x, [add_node("Prod", part, 0) for part in parts])
    if abs(axis) > rank_of(x):
        raise InvalidArgumentError(f"axis {axis} is out of range for rank {rank_of(x)}")
    own = sizes(x)
    return reshaped(x, [product(own[:axis]), product(own[axis:])])


def _marked(axes: Tensor, rank: int) -> Tensor:
    """Return a vector of `rank` bools, which are true for the axes in `axes`."""
    return add_node("Any", count_to(rank)[:, None] == _from_front(axes, rank), 1)


def _from_front(axes: Tensor, rank: int) -> Tensor:
    axes = vector(axes)
    return where(axes < 0, axes + rank, axes)


def per_axis(values: Tensor, axes: Tensor, rank: int, default: int) -> Tensor:
    """Return a vector with `values` at `axes` and `default` elsewhere, for axes known only in the
    run.
    """
    rest = np.full(rank, default, np.int64)
    return add_node("TensorScatterUpdate", rest, _from_front(axes, rank)[:, None], vector(values))


@rule("Squeeze")
def _squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None or length_of(axes) == 0:
        return add_node("Squeeze", x)
    if (given := constant_list(axes)) is not None:
        return add_node("Squeeze", x, squeeze_dims=given)
    kept = add_node("Where", ~_marked(vector(axes), rank_of(x)))
    kept = reshaped(kept, [rank_of(x) - length_of(axes)])
    return reshaped(x, add_node("GatherV2", shape_of(x), kept, 0))


@rule("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    if (given := constant_list(axes)) is None:
        is_new = _marked(vector(axes), rank_of(x) + length_of(axes))
        places = add_node("Cumsum", cast(~is_new, "int64"), 0, exclusive=True)
        own = add_node("GatherV2", concat([shape_of(x), [1]]), places, 0)
        return add_node("Reshape", x, where(is_new, 1, own))
    if len(given) > 1 and min(given) < 0:
        given = [normalize_axis(axis, rank_of(x) + len(given)) for axis in given]
    for axis in sorted(given):
        x = add_node("ExpandDims", x, axis)
    return x


@rule("Transpose")
def _transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return add_node("Transpose", x, list(reversed(range(rank_of(x)))) if perm is None else perm)


@rule("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    """Concatenate, without the empty vectors that exporters leave in even beside other ranks."""
    return concat([x for x in parts if x.shape != (0,)] or parts, axis)


@rule("Split")
def _split(
    x: Tensor, split: Ints | None = None, *, axis: int, site: Site, num_outputs: int = 0
) -> list[Tensor]:
    count = len(site.used)
    if num_outputs not in (0, count):
        raise InvalidArgumentError(f"num_outputs is {num_outputs}, but it has {count} outputs")
    if split is None and (not num_outputs or d.remainder(x.shape[axis], count) == 0):
        return add_outputs("Split", axis, x, num_split=count)
    if split is None:  # The last part may be smaller.
        part = (size(x, axis) + count - 1) // count
        split = [*[part] * (count - 1), size(x, axis) - part * (count - 1)]
    return add_outputs("SplitV", x, vector(split), axis, num_split=count)


@rule("Expand")
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    return add_node("BroadcastTo", x, add_node("BroadcastArgs", shape_of(x), vector(shape)))


@rule("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    return add_node("Tile", x, vector(repeats))


@rule("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR" and blocksize > 1:
        return add_node("DepthToSpace", x, block_size=blocksize, data_format="NCHW")
    batch, depth, height, width = sizes(x, range(4))
    channels = depth // blocksize**2
    cells = reshaped(x, [batch, channels, blocksize, blocksize, height, width])
    spread = add_node("Transpose", cells, [0, 1, 4, 2, 5, 3])
    return reshaped(spread, [batch, channels, height * blocksize, width * blocksize])


@rule("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR" and blocksize > 1:
        return add_node("SpaceToDepth", x, block_size=blocksize, data_format="NCHW")
    batch, channels, *plane = sizes(x, range(4))
    height, width = (side // blocksize for side in plane)
    cells = reshaped(x, [batch, channels, height, blocksize, width, blocksize])
    gathered = add_node("Transpose", cells, [0, 1, 3, 5, 2, 4])
    return reshaped(gathered, [batch, channels * blocksize**2, height, width])
