"""This module defines `Facts`, which is everything that is known of a tensor before a step runs.

Users see an unknown size as None. Inference also gives each one a *hidden name*, so that it can
tell when two unknown sizes are the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.shapes import SCALAR, UNKNOWN, Shape, common_shape, trusted_shape

# Inference tracks the values of an integer tensor only if it has at most this many elements.
MAX_FOLLOWED = 64


class ListFacts(NamedTuple):
    """The facts that are known of a TensorList."""

    length: Dim = None
    # This is the shape that all the items set so far have in common, or None if none has been set.
    held: Shape | None = UNKNOWN
    # This is the element shape that the list was made with, or None if that is unknown. A -1 stands
    # for any size, or by itself for any rank.
    declared: tuple[Dim, ...] | int | None = None


class Facts(NamedTuple):
    """The facts that are known of a tensor.

    If the whole value is known, `value` is an array of `dtype`. If a small tensor of ints or bools
    is partly known, `value` is an object array of sizes, with bools as 0 and 1. `items` is set for
    a TensorList.

    `shape` and `value` have None for an unknown size. If there is one, `tracked` holds the same
    facts with a hidden name from `dims.new_unknown` in its place.
    """

    dtype: DType
    shape: Shape
    value: Array | None = None
    items: ListFacts | None = None
    tracked: Facts | None = None

    @classmethod
    def of(cls, array: Array) -> Facts:
        """Return a real array's facts. A GPU array gets no value, since a read would block."""
        value = array if isinstance(array, (np.ndarray, np.generic)) else None
        return cls(array.dtype, trusted_shape(array.shape) if array.ndim else SCALAR, value)

    @property
    def known_value(self) -> Array | None:
        """The value if all of it is known, and otherwise None."""
        return self.value if self.value is not None and self.value.dtype == self.dtype else None

    @property
    def tracked_shape(self) -> Shape:
        """The shape, with a hidden name for each unknown size that inference tracks."""
        return (self.tracked or self).shape

    def shape_with(self, dtype: DType) -> Facts:
        """Return the facts of another tensor that has `dtype` and this same shape."""
        if self.tracked is None or self.tracked.shape is self.shape:
            return Facts(dtype, self.shape)
        return Facts(dtype, self.shape, None, None, Facts(dtype, self.tracked.shape))


def common_facts(a: Facts, b: Facts) -> Facts:
    """Return the facts that are true of a tensor that may be either `a` or `b`.

    The shape keeps the hidden names on which the two agree.
    """
    shape = common_shape(a.tracked_shape, b.tracked_shape)
    return Facts(a.dtype, shape, None, a.items and b.items and _common_list(a.items, b.items))


def _common_list(a: ListFacts, b: ListFacts) -> ListFacts:
    shapes = [x.held for x in (a, b) if x.held is not None]
    return ListFacts(
        a.length if a.length == b.length else None,
        common_shape(shapes[0], shapes[-1]) if shapes else None,
        a.declared if a.declared == b.declared else None,
    )


def names_in(tensors: Iterable[Facts]) -> set[str]:
    """Return the names of the sizes in the shapes, values and list items of `tensors`."""
    sizes: list[object] = []
    for facts in tensors:
        dtype, shape, value, items, _ = facts.tracked or facts
        length, held, declared = items or ListFacts()
        sizes += [*(shape.dims or ()), length, *(held or ())]
        sizes += declared if isinstance(declared, tuple) else ()
        sizes += value.ravel().tolist() if value is not None and value.dtype != dtype else ()
    return {name for size in sizes if isinstance(size, Symbolic) for name in size.names}


class Tracker:
    """A converter from the inferred shapes and values of one node's outputs to `Facts`.

    It gives each unknown size a hidden name. A size whose expression is too large gets a new name
    that is based on `node_name`, or becomes unknown if `node_name` is None.
    """

    __slots__ = ("_names", "_node_name")

    def __init__(self, node_name: str | None = None) -> None:
        self._node_name = node_name
        self._names: dict[Dim, Dim] = {}

    def with_shape(self, dtype: DType, shape: Shape, items: ListFacts | None = None) -> Facts:
        """Return the facts of a tensor whose value is unknown."""
        dims, shown, is_plain = [], [], True
        for dim in shape.dims or ():
            if type(dim) is not int and (d.is_unknown(dim) or d.is_too_large(dim)):
                dim, is_plain = self._bounded(dim) or d.new_unknown(), False
                shown.append(_shown(dim))
            else:
                shown.append(dim)
            dims.append(dim)
        if is_plain:
            return Facts(dtype, shape, None, items)
        tracked = Facts(dtype, trusted_shape(tuple(dims)), None, items)
        if None not in shown:
            return tracked
        return Facts(dtype, trusted_shape(tuple(shown)), None, items, tracked)

    def with_value(self, dtype: DType, shape: Shape, answer: Any) -> Facts:
        """Return the facts of a small integer tensor, given its value function's answer."""
        if answer is None:
            return Facts(dtype, shape)
        elements = list(map(self._bounded, np.array(answer, dtype=object).ravel().tolist()))
        facts = Facts(dtype, shape, followed_value(elements, dtype, shape))
        if not any(map(_is_tracked, elements)):
            return facts
        shown = followed_value(list(map(_shown, elements)), dtype, shape)
        return Facts(dtype, shape, shown, None, facts)

    def _bounded(self, dim: Dim) -> Dim:
        """Return `dim`, or a new name or None in its place if its expression is too large."""
        if not d.is_too_large(dim):
            return dim
        if self._node_name is None or d.is_unknown(dim) or not d.never_negative(dim):
            return None
        name = f"{self._node_name}.size{len(self._names) or ''}"
        return self._names.setdefault(dim, d.named(name))


def is_generated_name(dim: Dim, node_name: str) -> bool:
    """Return whether `dim` is the name that `Tracker` gave to a size of this node."""
    return d.show(dim).rstrip("0123456789") == f"{node_name}.size"


def _is_tracked(dim: Dim) -> bool:
    return dim is not None and d.is_unknown(dim)


def _shown(dim: Dim) -> Dim:
    return None if d.is_unknown(dim) else dim


def followed_value(elements: Sequence[Dim], dtype: DType, shape: Shape) -> Array | None:
    """Return the elements of a small integer tensor in the form that `Facts` holds."""
    dims = [None if _wraps_around(dim, dtype) else dim for dim in elements]
    exact = all(isinstance(dim, int) for dim in dims)
    if not exact and all(dim is None for dim in dims):
        return None
    value = np.array(dims, dtype if exact else object).reshape(shape.dims)  # type: ignore[arg-type]
    value.setflags(write=False)
    return value


def _wraps_around(dim: Dim, dtype: DType) -> bool:
    """Return whether `dim` may overflow `dtype`, so that a step would compute another number.

    A symbolic size is assumed to fit in 32 bits or more, unless one of its coefficients is close to
    the dtype's limit.
    """
    limit = 1 << (8 * dtype.itemsize - 1)
    if not isinstance(dim, Symbolic):
        return dim is not None and not -limit <= dim < limit
    if dtype.itemsize < 4:
        return dtype.kind != "b"
    return any(abs(factor) >= limit >> 3 for _, factor in dim._terms)
