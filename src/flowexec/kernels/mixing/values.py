"""Describe how a tensor in a batched body relates to the rows of the batch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import SCALAR, UNKNOWN, Shape, common_shape
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

# This names the number of rows, and no user can write it. The name of any unknown number that
# depends on the number of rows starts with it.
COUNT_NAME = "#rows"
COUNT = d.named(COUNT_NAME)
# This starts the name of each length that calls are padded to, and of numbers that depend on one.
PADDED_NAME = "#padded"


@dataclass(frozen=True, eq=False)
class Shared:
    """A tensor that is the same whatever the batch holds, apart from the padded lengths.

    `value` is its value if that is known. Otherwise it is None, or an object array that holds the
    elements as dimensions.
    """

    shape: Shape
    value: Array | None = None

    @property
    def is_exact(self) -> bool:
        """Whether all of its value is known."""
        return self.value is not None and not self.value.dtype.hasobject


@dataclass(frozen=True, eq=False)
class Counted:
    """A small tensor, such as a shape, with some elements that depend on the number of rows.

    `value` holds its elements as dimensions.
    """

    shape: Shape
    value: Array


@dataclass(frozen=True, eq=False)
class Rows:
    """A tensor in which each slice along `axis` is computed from one row, in the same way for all.

    Other axes may be folded into `axis`, which then runs over `[outer, rows, inner]` in C order.
    Slices that are `interchangeable`, such as those of zeros or of noise, fit any such layout. If
    the rank is unknown, `axis` is 0, and `rank_of` is the first tensor that had this rank.
    """

    shape: Shape
    axis: int
    outer: Dim = 1
    inner: Dim = 1
    interchangeable: bool = False
    rank_of: Tensor | None = None

    @property
    def length(self) -> Dim:
        """The size of the axis that holds the rows."""
        return d.product([self.outer, COUNT, self.inner])

    def is_laid_out_like(self, other: Rows) -> bool:
        """Return whether each position is in the same row in both, given that the lengths agree."""
        if self.interchangeable or other.interchangeable:
            return True
        return self.outer == other.outer or self.inner == other.inner


@dataclass(frozen=True, eq=False)
class Partition:
    """A division of `count` values among `rows`, in order, with any number of them in each.

    The values of a row are computed from that row alone.
    """

    rows: Rows
    count: Dim


# Besides its values, a ragged or sparse tensor has parts that say which row each value is in. The
# "ends" of the rows are the running sum of their "lengths", and the "splits" have a 0 before those.
Role: TypeAlias = Literal["values", "indices", "row ids", "lengths", "ends", "splits"]


@dataclass(frozen=True, eq=False)
class Ragged:
    """A part of a ragged or sparse tensor whose rows are those of `partition`."""

    shape: Shape
    role: Role
    partition: Partition


@dataclass(frozen=True, eq=False)
class Items:
    """A TensorList whose length does not depend on the batch.

    `item` describes every item, and is None until something is put in the list.
    """

    item: Value | None
    shape: Shape = SCALAR


@dataclass(frozen=True, eq=False)
class Numbered:
    """A tensor that is laid out as `rows`, but also depends on each row's position in the batch.

    It may serve as the indices of a gather or a scatter. For any other use, it counts as `verdict`.
    """

    rows: Rows
    verdict: Mixed

    @property
    def shape(self) -> Shape:
        return self.rows.shape


@dataclass(frozen=True, eq=False)
class Mixed:
    """A tensor that may depend on the whole batch, because of `node`.

    If it is the `All`, `Any`, `Min` or `Max` of what each row gives, `reduction` names that op.
    """

    node: Node
    reason: str
    reduction: str | None = None
    shape: Shape = UNKNOWN


Value: TypeAlias = Shared | Counted | Rows | Ragged | Items | Numbered | Mixed


class Mixes(Exception):
    """A rule raises this, with the reason, for a node that it cannot show to keep rows apart."""


ACROSS_ROWS = "it works along the batch axis, so a row would depend on the rows of other requests"
BY_POSITION = "a row would depend on its position in the batch"
BY_COUNT = "it uses the number of rows as a value, and that changes with the requests in a batch"


def untraceable(why: str) -> str:
    """Return the reason for refusing a node through which the batch axis cannot be followed."""
    return f"the batch axis cannot be followed through it, as {why}"


def any_number(name: str) -> Dim:
    """Return an unknown element of a tensor. A lone name would claim that it is not negative."""
    return d.subtract(d.named(f"{name}+"), d.named(f"{name}-"))


def is_counted(dim: object) -> bool:
    """Return whether a size or an element depends on the number of rows."""
    return _mentions(dim, COUNT_NAME)


def is_padded(dim: object) -> bool:
    """Return whether a size or an element depends on a length that calls are padded to."""
    return _mentions(dim, PADDED_NAME)


def _mentions(dim: object, prefix: str) -> bool:
    return isinstance(dim, Symbolic) and any(name.startswith(prefix) for name in dim.names)


def has_padded_elements(value: Value) -> bool:
    known = value.value if isinstance(value, Shared | Counted) else None
    return known is not None and known.dtype.hasobject and any(map(is_padded, known.flat))


def join(a: Value, b: Value, node: Node) -> Value:
    """Describe an output of `node` that may be either `a` or `b`.

    Sizes on which the two disagree become None. If `a` already covers both, the result is `a`
    itself, which is how the rule for a loop finds its fixed point.
    """
    if a is b or isinstance(a, Mixed):
        return a
    match a, b:
        case _, Mixed():
            return b
        case Shared(), Shared():
            shape = common_shape(a.shape, b.shape)
            value = a.value if shape == a.shape and _same(a.value, b.value) else None
            return a if shape == a.shape and value is a.value else Shared(shape, value)
        case Counted(), Counted() if _same(a.value, b.value):
            return a
        case Items(), Items() if a.item is None or b.item is None:
            return a if b.item is None else b
        case Items(item=first), Items(item=second) if first and second:
            item = join(first, second, node)
            return a if item is first else Items(item)
        case Rows(), Rows() if joined := _join_rows(a, b):
            return joined
    return Mixed(node, untraceable("a value has it in one place at times, and at others not"))


def _same(a: Array | None, b: Array | None) -> bool:
    return a is b or (a is not None and b is not None and np.array_equal(a, b))


def _join_rows(a: Rows, b: Rows) -> Rows | None:
    layout = b if a.interchangeable and not b.interchangeable else a
    is_alike = a.length == b.length and a.is_laid_out_like(b)
    shape = common_shape(a.shape, b.shape)
    if a.axis != b.axis or not is_alike or (a.axis and not shape):
        return None
    rank_of = a.rank_of if a.rank_of is b.rank_of else None
    if layout is a and shape == a.shape and rank_of is a.rank_of:
        return a
    return dataclasses.replace(layout, shape=shape, rank_of=rank_of)
