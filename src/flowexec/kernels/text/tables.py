"""Look keys up in a table that is given as two tensors, of its keys and of its values.

A table that is a pair of constants needs no state, so it can be copied, saved and sent elsewhere
like any weights.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import provably_differ
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import frozen_owner
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import may_broadcast_to, require_axes, require_rank

# An index maps each element of a vector to its position among the keys, or to -1 if it is absent.
_Index = Callable[[Array], Array]

# This caches the index of each constant by its memory, until that memory is freed.
_INDEXES: dict[Hashable, _Index] = {}


def _find_objects(positions: dict[object, int], query: Array) -> Array:
    try:
        found = map(positions.get, query.tolist(), itertools.repeat(-1))
        return np.fromiter(found, np.intp, query.size)
    except TypeError as error:
        raise InvalidArgumentError(f"a key must be a string or a number: {error}") from None


def _find_numbers(ordered: Array, positions: Array, query: Array) -> Array:
    places = np.searchsorted(ordered, query, side="right") - 1
    nearest = ordered[places]
    is_found = (nearest == query) | ((nearest != nearest) & (query != query))
    return np.where(is_found, positions[places], -1)


def _new_index(keys: Array) -> _Index:
    """Return an index that holds no reference to `keys`, which it must not keep alive."""
    if keys.dtype.hasobject or not keys.size:
        try:
            return functools.partial(_find_objects, dict(zip(keys.tolist(), itertools.count())))
        except TypeError as error:
            raise InvalidArgumentError(f"a key must be a string or a number: {error}") from None
    order = np.argsort(keys, kind="stable")
    return functools.partial(_find_numbers, keys[order], order)


def _index_of(keys: Array) -> _Index:
    """Return an index of `keys`, which is built only once if they are a constant."""
    if (owner := frozen_owner(keys)) is None:  # The next step may bring other keys.
        return _new_index(keys)
    memory = id(owner), keys.ctypes.data, keys.shape, keys.strides, keys.dtype
    if (index := _INDEXES.get(memory)) is None:
        index = _INDEXES[memory] = _new_index(keys)
        weakref.finalize(owner, _INDEXES.pop, memory, None)
    return index


def _result_shape(query: Shape, keys: Shape, values: Shape, default: Shape) -> Shape:
    require_rank(keys, "keys", 1)
    require_axes(values, "values")
    if keys.dims and values.dims and provably_differ(keys[0], values[0]):
        raise InvalidArgumentError(f"there are {keys[0]} keys, but {values[0]} values")
    if query.dims is None or values.dims is None:
        return Shape(None)
    result = Shape([*query, *values[1:]])
    if not may_broadcast_to(default, result):
        raise InvalidArgumentError(f"a default of shape {default} does not broadcast to {result}")
    return result


def _lookup_shape(c: InferenceContext) -> None:
    c.set_output(0, _result_shape(*map(c.input, range(4))))


def _lookup_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 64 * math.prod(inputs[0]) + math.prod(output)


@builtin(
    "fx.Lookup",
    inputs=["query: K", "keys: K", "values: V", "default: V"],
    outputs=["output: V"],
    attrs=["K: type", "V: type"],
    shape_fn=_lookup_shape,
    cost=_lookup_cost,
)
def _lookup(query: Array, keys: Array, values: Array, default: Array) -> Array:
    """Return each query's value, or the default. NaN finds NaN, and the last equal key wins."""
    if keys.ndim != 1 or values.shape[:1] != keys.shape:
        raise InvalidArgumentError("each key needs one value")
    positions = _index_of(keys)(query.ravel())
    result = np.empty(query.shape + values.shape[1:], values.dtype)
    result[...] = np.broadcast_to(default, result.shape)
    is_found = positions >= 0
    result.reshape(query.size, *values.shape[1:])[is_found] = values[positions[is_found]]
    return result
