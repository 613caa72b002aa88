"""Define the ops that view or replace an evenly spaced part of a tensor.

`tensor[...]` builds a StridedSlice.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import (
    at_most,
    ceiling,
    equal,
    less,
    maximum,
    minimum,
    select,
)
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape, unknown_shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import elements, ints, may_broadcast_to, require_rank
from flowexec.kernels.value_functions import negated, rearranged

_VECTORS = ("begin", "end", "strides")
_OPEN: Any = object()  # This stands for a bound that is known only in the run.
# No tensor is this long, so such a bound is as good as none. Exporters write one for "the end".
_ENDLESS = 2**62

_Item: TypeAlias = int | slice | EllipsisType | None


class _Masks(NamedTuple):
    begin_mask: int
    end_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    shrink_axis_mask: int


def _numpy_index(masks: _Masks, vectors: Sequence[Sequence[Any]]) -> list[_Item]:
    """Convert the masks and the vectors `begin`, `end` and `strides` to a NumPy index.

    The index always has an ellipsis, so that it gives an array and never a NumPy scalar.
    """
    if len(set(map(len, vectors))) > 1:
        raise InvalidArgumentError(f"begin, end and strides have lengths {[*map(len, vectors)]}")
    if masks.ellipsis_mask.bit_count() > 1:
        raise InvalidArgumentError("only one ellipsis is allowed")
    index: list[_Item] = []
    for position, (begin, end, stride) in enumerate(zip(*vectors, strict=True)):
        no_begin, no_end, ellipsis, new_axis, shrink = (mask >> position & 1 for mask in masks)
        if ellipsis or new_axis:
            index.append(... if ellipsis else None)
        elif stride == 0:
            raise InvalidArgumentError(f"strides[{position}] is zero")
        elif not shrink:
            index.append(slice(None if no_begin else begin, None if no_end else end, stride))
        elif isinstance(stride, int) and stride < 0:
            raise InvalidArgumentError(f"strides[{position}] is negative, but picks one element")
        else:
            index.append(begin)
    return index if ... in index else [*index, ...]


def index_of(c: InferenceContext, vectors: Sequence[Sequence[Any]]) -> list[_Item]:
    """Return a node's begin, end and strides as a NumPy index. They may hold named sizes."""
    return _numpy_index(_Masks(*map(c.get_attr, _Masks._fields)), vectors)


def _static_index(c: InferenceContext) -> list[_Item] | None:
    """Return what inference knows of a node's index, with `_OPEN` for each unknown bound."""
    for position, what in enumerate(_VECTORS, 1):
        require_rank(c.input(position), what, 1)
    vectors = [c.input_dims(position) for position in (1, 2, 3)]
    length = next((len(vector) for vector in vectors if vector is not None), None)
    if length is None:
        return None
    entries = [[None] * length if vector is None else vector for vector in vectors]
    bounds = [[_OPEN if x is None else x for x in vector] for vector in entries]
    return index_of(c, bounds)


def _sliced_size(size: Dim, item: slice) -> Dim:
    """Return the number of elements that the slice `item` takes from an axis of `size`."""
    start, stop, step = item.start, item.stop, item.step
    if size == 0:
        return 0
    if size is None or _OPEN in (start, stop, step):
        return None
    if all(isinstance(x, int | None) for x in (size, start, stop, step)):
        return len(range(*item.indices(size)))
    if d.never_negative(negated(step)):  # A backward slice is as long as its mirror image.
        start, stop = (None if x is None else d.subtract(-1, x) for x in (start, stop))
        step = negated(step)
    first = 0 if start is None else _position(start, size)
    last = size if stop is None else _position(stop, size)
    span = d.subtract(d.minimum(last, size), d.maximum(first, 0))
    if not d.never_negative(step):
        return None
    return d.ceil_divide(d.maximum(span, 0), step)  # The run refuses a step of 0.


def _position(bound: Dim, size: Dim) -> Dim:
    """Return a bound counted from the front. It may lie beyond either end."""
    if isinstance(bound, int):
        if abs(bound) >= _ENDLESS:
            return size if bound > 0 else 0
        return bound if bound >= 0 else d.add(bound, size)
    # Every slice of an empty axis is empty, so the sign of the bound matters only on others.
    has_elements = d.minimum(size, 1)
    # Where `size-2` is negative, it lies at or before the start whichever end it counts from.
    lowest = 0, d.subtract(has_elements, 1), d.subtract(size, 2)
    if any(d.never_negative(d.subtract(bound, low)) for low in lowest):
        return bound
    if d.never_negative(negated(d.add(bound, has_elements))):
        return d.add(bound, size)
    # This is 1 where the bound is negative, and 0 elsewhere.
    is_from_the_end = d.minimum(d.maximum(negated(bound), 0), 1)
    return d.add(bound, d.multiply(is_from_the_end, size))


def _strided_slice_shape(c: InferenceContext) -> None:
    x, index = c.input(0), _static_index(c)
    if x.dims is None or index is None:
        return
    spare = len(x.dims) - sum(item is not None and item is not ... for item in index)
    if spare < 0:
        raise InvalidArgumentError(f"{len(x.dims) - spare} indices are too many for shape {x}")
    sizes, dims = iter(x.dims), list[Dim]()
    for item in index:
        if item is None:
            dims.append(1)
        elif item is ...:
            dims += [next(sizes) for _ in range(spare)]
        elif isinstance(item, slice):
            dims.append(_sliced_size(next(sizes), item))
        elif (
            isinstance(size := next(sizes), int)
            and isinstance(item, int)
            and not -size <= item < size
        ):
            raise InvalidArgumentError(f"index {item} is out of range for a dimension of {size}")
    c.set_output(0, dims)


def _strided_slice_value(c: InferenceContext) -> Array | None:
    x = elements(c, 0)
    if x is None or any(c.input_value(position) is None for position in (1, 2, 3)):
        return None
    return x[tuple(_static_index(c) or ())]


def _lower_strided_slice(site: Site, x: AbstractArray, *vectors: Array) -> AbstractArray:
    bounds = [ints(vector, what, 1) for vector, what in zip(vectors, _VECTORS, strict=True)]
    if not all(isinstance(stride, int) for stride in bounds[2]):
        raise Unsupported
    index = _numpy_index(_Masks(*[site.attrs[mask] for mask in _Masks._fields]), bounds)
    spare, axis = x.ndim - sum(item is not None and item is not ... for item in index), 0
    if spare < 0:
        raise Unsupported
    for item in index:
        if item is ...:
            axis += spare
        elif item is None:
            x, axis = x.expand(axis), axis + 1
        elif isinstance(item, slice):
            x, axis = _lower_range(x, axis, item), axis + 1
        else:
            position = _from_the_front(item, x.shape[axis])
            site.tape.require(at_most(0, position), less(position, x.shape[axis]))
            x = x.pick(axis, position)
    return x


def _from_the_front(position: Int, size: Int) -> Int:
    return select(less(position, 0), position + size, position)


def _from_the_end(bound: Int, size: Int) -> Int:
    """Return the position that a negative bound stands for.

    Compiled code evaluates this for every bound, so a positive one is first clamped to 0.
    """
    return minimum(bound, 0) + size


def _lower_range(x: AbstractArray, axis: int, item: slice) -> AbstractArray:
    size, step = x.shape[axis], item.step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Int | None, default: Int) -> Int:
        if bound is None:
            return default
        if isinstance(bound, int) and abs(bound) >= _ENDLESS:
            return high if bound > 0 else low
        return select(
            less(bound, 0), maximum(_from_the_end(bound, size), low), minimum(bound, high)
        )

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamped(item.start, first), clamped(item.stop, last)
    span = maximum(stop - start if step > 0 else start - stop, 0)
    return x.narrow(axis, start, ceiling(span, abs(step)), step)


@builtin(
    "StridedSlice",
    inputs=["input: T", "begin: Index", "end: Index", "strides: Index"],
    outputs=["output: T"],
    attrs=["T: type", "Index: {int16, int32, int64}", *(f"{m}: int = 0" for m in _Masks._fields)],
    shape_fn=_strided_slice_shape,
    value_fn=_strided_slice_value,
    host_memory=_VECTORS,
    lowering=Lowering(_lower_strided_slice),
    is_view=True,
)
def _strided_slice(
    x: Array,
    *vectors: Array,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Array:
    masks = _Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    bounds = [ints(vector, what, 1) for vector, what in zip(vectors, _VECTORS, strict=True)]
    return x[tuple(_numpy_index(masks, bounds))]


def _slice_update_shape(c: InferenceContext) -> None:
    _strided_slice_shape(c)
    _require_fit(c.input(4), c._outputs[0])
    c.set_output(0, c.input(0))


def _require_fit(value: Shape, part: Shape) -> None:
    if not may_broadcast_to(value, part):
        raise InvalidArgumentError(f"a value of shape {value} cannot fill a slice of shape {part}")


@builtin(
    "fx.TensorStridedSliceUpdate",
    inputs=["input: T", "begin: Index", "end: Index", "strides: Index", "value: T"],
    outputs=["output: T"],
    attrs=["T: type", "Index: {int32, int64}", *(f"{m}: int = 0" for m in _Masks._fields)],
    shape_fn=_slice_update_shape,
)
def _slice_update(
    x: Array,
    *others: Array,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Array:
    masks = _Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    part = _strided_slice(result := x.copy(), *others[:3], **masks._asdict())
    _require_fit(Shape(others[3].shape), Shape(part.shape))
    part[...] = others[3]
    return result


def _slice_length(length: Dim, begin: Dim, size: Dim) -> Dim:
    """Return how many of `length` elements Slice takes. A size of -1 stands for all the rest."""
    if isinstance(begin, int) and begin < 0:
        raise InvalidArgumentError(f"begin cannot be negative, but got {begin}")
    if isinstance(size, int) and size < -1:
        raise InvalidArgumentError(f"a size cannot be below -1, but got {size}")
    least = sum(x for x in (begin, size) if isinstance(x, int) and x > 0)
    if isinstance(length, int) and least > length:
        raise InvalidArgumentError(
            f"a slice of size {d.show(size)} from {d.show(begin)} runs past a dimension of {length}"
        )
    if size == -1:
        return d.subtract(length, begin)
    if d.never_negative(size):
        return size
    # A size such as n-1 may turn out to be -1, and so stand for all the rest.
    rest = d.subtract(length, begin)
    spare = d.subtract(rest, size)
    gain = spare if isinstance(spare, int) else d.add(rest, 1)
    return d.add(size, d.multiply(d.maximum(negated(size), 0), gain))


def _slice_shape(c: InferenceContext) -> None:
    x = c.input(0)
    for index, what in [(1, "begin"), (2, "size")]:
        require_rank(c.input(index), what, 1)
    count = c.input(1).merge(c.input(2)).size
    if d.provably_differ(count, x.rank):
        raise InvalidArgumentError(f"begin and size have {count} entries, but x has rank {x.rank}")
    dims = x.dims if x else unknown_shape(count if isinstance(count, int) else None).dims
    if dims is not None:
        begins, sizes = (c.input_dims(index) or [None] * len(dims) for index in (1, 2))
        c.set_output(0, list(map(_slice_length, dims, begins, sizes)))


def _slice(x: Array, begin: Array, size: Array) -> Array:
    index = [
        slice(start, start + _slice_length(length, start, count))  # type: ignore[operator]
        for length, start, count in zip(
            x.shape, ints(begin, "begin", 1), ints(size, "size", 1), strict=True
        )
    ]
    return x[(*index, ...)]


def _lower_slice(site: Site, x: AbstractArray, begin: Array, size: Array) -> AbstractArray:
    bounds = zip(x.shape, ints(begin, "begin", 1), ints(size, "size", 1), strict=True)
    for axis, (length, start, count) in enumerate(bounds):
        taken = select(equal(count, -1), length - start, count)
        site.tape.require_sizes([start, taken, length - start - taken])
        x = x.narrow(axis, start, taken)
    return x


builtin(
    "Slice",
    inputs=["input: T", "begin: Index", "size: Index"],
    outputs=["output: T"],
    attrs=["T: type", "Index: {int32, int64}"],
    shape_fn=_slice_shape,
    value_fn=lambda c: rearranged(c, _slice, [0]),
    host_memory=["begin", "size"],
    lowering=Lowering(_lower_slice),
    is_view=True,
)(_slice)
