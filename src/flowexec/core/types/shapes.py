"""This module defines `Shape`, which is what is known of a tensor's shape before it is computed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, overload

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, DimLike, Symbolic

MAX_RANK = 64  # This is NumPy's limit.
# Broadcasting tries this many values of a name, to find those that make a size 1.
_VALUES_TRIED = 16


class Shape:
    """The shape of a tensor, as far as it is known before a run.

    Each dimension is an int, a symbolic size such as `batch` or `2*n`, or None if it is unknown.
    `Shape(["batch", None, 3])` prints as `[batch, ?, 3]`. `Shape(None)` has an unknown rank, prints
    as `[...]`, and is the only shape that is false in an `if`.
    """

    __slots__ = ("dims",)

    dims: tuple[Dim, ...] | None

    def __init__(self, dims: ShapeLike) -> None:
        if type(dims) is not list and type(dims) is not tuple:
            if dims is None or isinstance(dims, Shape):
                self.dims = None if dims is None else dims.dims
                return
            if not is_several(dims):
                raise InvalidArgumentError(f"a shape is a list of dimensions or None, not {dims!r}")
        self.dims = tuple(map(d.as_dim, dims))
        _check_rank(len(self.dims))

    @property
    def rank(self) -> int | None:
        """The number of dimensions, or None if even that is unknown."""
        return None if self.dims is None else len(self.dims)

    @property
    def is_static(self) -> bool:
        """Whether every dimension is an int."""
        return self.dims is not None and all(type(dim) is int for dim in self.dims)

    @property
    def size(self) -> Dim:
        """The number of elements: an int, a symbolic size, or None if it is unknown."""
        if self.dims is None:
            return None
        try:
            return math.prod(self.dims)  # type: ignore[arg-type]
        except TypeError:  # A dimension is unknown, but the product is still 0 if another is 0.
            return d.product(self.dims)

    @property
    def names(self) -> set[str]:
        """The names that occur in the symbolic dimensions."""
        return {name for dim in self.dims or () if isinstance(dim, Symbolic) for name in dim.names}

    def as_list(self) -> list[int | None]:
        """Return the dimensions as a list, with None for each one that is not an int."""
        return [dim if isinstance(dim, int) else None for dim in self]

    def with_rank(self, rank: int) -> Shape:
        """Return this shape with `rank` dimensions, or raise an error if it has another rank.

        A shape of unknown rank becomes `rank` unknown dimensions.
        """
        if self.dims is None:
            return unknown_shape(rank)
        if len(self.dims) != rank:
            raise InvalidArgumentError(f"expected rank {rank}, got shape {self}")
        return self

    def merge(self, other: ShapeLike) -> Shape:
        """Combine two descriptions of the same shape, keeping the more precise of each dimension.

        Raise an error if they are proven to differ.
        """
        other = as_shape(other)
        if self.dims is None or other.dims is None:
            return other if self.dims is None else self
        if self.rank != other.rank or any(map(d.provably_differ, self.dims, other.dims)):
            raise InvalidArgumentError(f"shapes {self} and {other} do not match")
        return Shape(map(d.most_precise, self.dims, other.dims))

    def _known_dims(self) -> tuple[Dim, ...]:
        if self.dims is None:
            raise InvalidArgumentError(
                "the rank of this shape is unknown; test .rank first, or pin it with"
                " fx.ensure_shape (in a shape function, with .with_rank)"
            )
        return self.dims

    def __bool__(self) -> bool:
        return self.dims is not None

    def __len__(self) -> int:
        return len(self._known_dims())

    def __iter__(self) -> Iterator[Dim]:
        return iter(self._known_dims())

    @overload
    def __getitem__(self, index: int) -> Dim: ...
    @overload
    def __getitem__(self, index: slice) -> Shape: ...
    def __getitem__(self, index: int | slice) -> Dim | Shape:
        if isinstance(index, slice):
            return self if self.dims is None else trusted_shape(self.dims[index])
        return None if self.dims is None else self.dims[index]

    def __add__(self, other: Shape | tuple[Any, ...]) -> tuple[Any, ...]:
        """Join the sizes with more sizes in a tuple, as in `x.reshape(x.shape[:-1] + (2, -1))`."""
        return (*self, *other) if isinstance(other, Shape | tuple) else NotImplemented

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*other, *self) if isinstance(other, tuple) else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shape | list | tuple):
            return NotImplemented
        try:
            return self.dims == as_shape(other).dims
        except InvalidArgumentError:
            return False

    def __hash__(self) -> int:
        return hash(self.dims)

    def __str__(self) -> str:
        return "[...]" if self.dims is None else f"[{', '.join(map(d.show, self.dims))}]"

    def __repr__(self) -> str:
        return f"Shape({self})"


ShapeLike: TypeAlias = Shape | Iterable[DimLike] | None


def is_several(value: object) -> bool:
    """Return whether `value` is an ordered collection. Text, sets, dicts and 0-d arrays are not."""
    if type(value) is list or type(value) is tuple:
        return True
    if isinstance(value, (str, bytes, set, frozenset, dict)):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", None) != 0


def _check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise InvalidArgumentError(f"a tensor has at most {MAX_RANK} dimensions, not {rank}")


UNKNOWN = Shape(None)
SCALAR = Shape(())


def trusted_shape(dims: tuple[Dim, ...]) -> Shape:
    """Return a shape without checking `dims`, which must come from an array or another shape."""
    shape = Shape.__new__(Shape)
    shape.dims = dims
    return shape


def as_shape(value: Any) -> Shape:
    return value if type(value) is Shape else Shape(value)


def unknown_shape(rank: int | None) -> Shape:
    """Return a shape of `rank` unknown dimensions, or of unknown rank if `rank` is None."""
    if rank is None:
        return UNKNOWN
    _check_rank(rank)
    return Shape([None] * rank)


def broadcast(a: Shape, b: Shape) -> Shape:
    """Return the shape that `a` and `b` broadcast to, or raise an error if they provably cannot."""
    if b.dims == () or a.dims == b.dims:
        return a
    if a.dims is None or b.dims is None:
        return UNKNOWN
    dims: list[Dim] = []
    for x, y in itertools.zip_longest(reversed(a.dims), reversed(b.dims), fillvalue=1):
        if x == y or 1 in (x, y):
            dims.append(y if x == 1 else x)
            continue
        # No size is negative, so if a tensor has the size `n-1`, then `max(n-1, 0)` equals it.
        if same := [p for p, q in ((x, y), (y, x)) if q is not None and d.positive_part(p) == q]:
            dims.append(same[0])
            continue
        # Only a size that cannot be 1 is sure to be the size of the result.
        decisive = [dim for dim in (x, y) if d.provably_differ(dim, 1)]
        if len(decisive) == 2 and d.provably_differ(x, y):
            raise InvalidArgumentError(f"shapes {a} and {b} do not broadcast: {x} against {y}")
        decisive = decisive or [p for p, q in ((x, y), (y, x)) if _is_one_with(p, q)]
        dims.append(d.most_precise(decisive[0], decisive[-1]) if decisive else None)
    return Shape(reversed(dims))


def _is_one_with(size: Dim, other: Dim) -> bool:
    """Return whether `other` is 1 in every run in which `size` is, as `min(n, 512)` is with `n`."""
    if not isinstance(size, Symbolic) or other is None:
        return False
    if size.name is not None:
        return d.substitute(other, {size.name: 1}) == 1
    gaps = d.subtract(size, other), d.subtract(other, d.minimum(size, 1))
    if all(map(d.never_negative, gaps)):
        return True
    # A size such as `max(n-1, 0)` is 1 only for a few small `n`, so each of those is tried.
    name, *others = size.names
    if others or not d.provably_differ(
        d.substitute(size, {name: d.named(name) + _VALUES_TRIED}), 1
    ):
        return False
    ones = [{name: x} for x in range(_VALUES_TRIED) if d.substitute(size, {name: x}) == 1]
    return all(d.substitute(other, sizes) == 1 for sizes in ones)


def common_shape(a: Shape, b: Shape) -> Shape:
    """Return the most precise shape that describes both `a` and `b`."""
    if a.dims is None or b.dims is None or a.rank != b.rank:
        return UNKNOWN
    return Shape([x if x == y else None for x, y in zip(a.dims, b.dims, strict=True)])


def restricted_to_names(shape: Shape, names: set[str]) -> Shape:
    """Return `shape` with None for each size that uses a name outside `names`."""
    others = dict.fromkeys(shape.names - names)
    return shape and Shape([d.substitute(size, others) for size in shape])


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` counted from the front, or raise an error if it is out of range."""
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
