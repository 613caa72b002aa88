"""The language in which a built-in op that is not elementwise describes its compiled form.

A *lowering rule* runs once for each plan, and writes its work on a `Tape`. It sees abstract arrays
(`arrays`), whose sizes are symbolic (`integers`), so one plan serves every shape. An input in
`host_memory` comes as a real array, whose elements may be symbolic too.

A rule must `require` all that its plain kernel would check. A call that breaks a requirement runs
on the plain kernels, which name the fault. To leave a node to them for good, raise `Unsupported`.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from flowexec.core.ops.emitter import FusionRule
from flowexec.core.ops.lowering.arrays import AbstractArray, dense_strides, inverse, shared_order
from flowexec.core.ops.lowering.integers import (
    Int,
    Unsupported,
    at_most,
    equal,
    is_atom,
    maximum,
    product,
    select,
)
from flowexec.core.types.dtypes import Array, DType, accumulator

__all__ = ["AbstractArray", "Extent", "Int", "Lowering", "Pooling", "Site", "Tape", "Unsupported"]

# "fmax" passes over a NaN and starts from the lowest finite value. "weigh" is a weighted sum.
Pooling: TypeAlias = Literal["sum", "mean", "max", "min", "fmax", "weigh"]

_MOST_REPEATED = 2**32  # elements


class Tape(abc.ABC):
    """The statements of one compiled call. Each method may raise `Unsupported`."""

    @abc.abstractmethod
    def require(self, *flags: Int) -> None:
        """End the call here unless all of `flags` are set."""

    @abc.abstractmethod
    def empty(self, shape: Sequence[Int], dtype: DType) -> AbstractArray: ...

    @abc.abstractmethod
    def constant(self, array: Array) -> AbstractArray: ...

    @abc.abstractmethod
    def stored(self, elements: Array, dtype: DType) -> AbstractArray:
        """Return an array that holds these symbolic integers."""

    @abc.abstractmethod
    def copy(self, target: AbstractArray, source: AbstractArray) -> None:
        """Write `source` to `target`. It has the same shape, or is a scalar."""

    @abc.abstractmethod
    def apply(
        self, rule: FusionRule, inputs: Sequence[AbstractArray], dtype: DType
    ) -> AbstractArray:
        """Return the result of an elementwise rule, whose inputs are required to broadcast."""

    @abc.abstractmethod
    def multiply(self, a: AbstractArray, b: AbstractArray, depth: int = 1) -> AbstractArray:
        """Return `a @ b` in the dtype of `b`, for sides that fit each other. `a` is a `factor`.

        The last `depth` axes of `a` stand for the rows of `b`. Any batch axes of `b` are also the
        first axes of `a`.
        """

    @abc.abstractmethod
    def multiply_integers(
        self, a: AbstractArray, b: AbstractArray, a_zero: AbstractArray, b_zero: AbstractArray
    ) -> AbstractArray:
        """Return `(a - a_zero) @ (b - b_zero)` in int32, for bytes. The batch axes broadcast.

        The sides fit each other, and no zero point varies within a sum.
        """

    @abc.abstractmethod
    def pool(
        self, how: Pooling, x: AbstractArray, depth: int, weights: AbstractArray | None = None
    ) -> AbstractArray:
        """Reduce the `depth` axes before the last. `weights` has those axes, and the last."""

    @abc.abstractmethod
    def gather(
        self, x: AbstractArray, indices: AbstractArray, axis: int, is_batched: bool = False
    ) -> AbstractArray:
        """Return the slices of `x` at `indices`, and require that those are in range.

        If it `is_batched`, `indices` starts with the axes that `x` has before `axis`.
        """

    @abc.abstractmethod
    def add_leaves(self, x: AbstractArray, *tables: Array) -> AbstractArray:
        """Return in float64 what `fx.TreeEnsemble` adds up. The tables have been checked."""

    @abc.abstractmethod
    def count(self, start: Int, step: Int, length: Int, dtype: DType) -> AbstractArray:
        """Return a vector of evenly spaced integers."""

    def number(self, value: Int) -> AbstractArray:
        """Return a symbolic integer as a scalar in memory, for `apply`."""
        return self.stored(np.array(value, object), np.dtype(np.int64))

    def widened(self, x: AbstractArray) -> AbstractArray:
        """Return 16-bit floats as float32, and any other array as it is."""
        wide = accumulator(x.dtype)
        return x if wide == x.dtype else self.apply(lambda e, y: e.cast(y, wide), [x], wide)

    def factor(self, x: AbstractArray) -> AbstractArray:
        """Return `x` in the dtype that `multiply` wants for its left side."""
        return self.widened(x)

    def empty_like(self, shape: Sequence[Int], *others: AbstractArray) -> AbstractArray:
        """Return an array that is laid out like the others, so that filling it transposes nothing.

        The convolutions of a network thus keep their channels last, whatever lies between them.
        """
        order = shared_order(others)
        return self.empty([shape[i] for i in order], others[0].dtype).transpose(inverse(order))

    def require_sizes(self, sizes: Sequence[Int]) -> None:
        self.require(*[at_most(0, size) for size in sizes])

    def open_size(self, sizes: Sequence[Int]) -> list[Int]:
        """Require sizes of which one may be -1, for "the rest". Return whether each is that one.

        A sum such as `n - 1` is required to be a real size, so that it keeps its form.
        """
        is_told = -1 in sizes
        flags = [
            equal(size, -1) if isinstance(size, int) or (is_atom(size) and not is_told) else 0
            for size in sizes
        ]
        self.require_sizes([size + flag for size, flag in zip(sizes, flags, strict=True)])
        self.require(at_most(sum(flags), 1))
        return flags

    def repeated(self, x: AbstractArray) -> AbstractArray:
        """Return a view that repeats elements, and that the plain kernel would have to store.

        One that memory may not hold is left to that kernel, since to read it could take hours.
        """
        self.require(at_most(product([maximum(n, 1) for n in x.shape]), _MOST_REPEATED))
        return x

    def merge(self, a: Sequence[Int], b: Sequence[Int]) -> list[Int]:
        """Require two shapes to be equal, and return that shape in its simplest form."""
        if len(a) != len(b):
            raise Unsupported
        self.require(*map(equal, a, b))
        return [y if isinstance(y, int) else x for x, y in zip(a, b, strict=True)]

    def broadcast_shapes(self, *shapes: Sequence[Int]) -> list[Int]:
        """Require that shapes broadcast together, and return the result."""
        rank = max(map(len, shapes), default=0)
        padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
        return [functools.reduce(self._broadcast_size, each) for each in zip(*padded, strict=True)]

    def _broadcast_size(self, a: Int, b: Int) -> Int:
        if a == b or 1 in (a, b):
            return a if b == 1 else b
        size = a if isinstance(a, int) else select(equal(a, 1), b, a)
        size = b if isinstance(b, int) else size
        self.require(_stretches(a, size), _stretches(b, size))
        return size

    def broadcast_to(self, x: AbstractArray, shape: Sequence[Int]) -> AbstractArray:
        """Require that `x` broadcasts to `shape`, and return that view of it."""
        if x.shape == tuple(shape):
            return x
        if (added := len(shape) - x.ndim) < 0:
            raise Unsupported
        strides: list[Int] = [0] * added
        for own, stride, size in zip(x.shape, x.strides, shape[added:], strict=True):
            self.require(_stretches(own, size))
            strides.append(0 if own == 1 else select(equal(own, size), stride, 0))
        return x.restrided(shape, strides)

    def with_same_batches(
        self, a: AbstractArray, b: AbstractArray
    ) -> tuple[AbstractArray, AbstractArray]:
        """Return the sides of a product with their batch axes broadcast, unless `b` has none."""
        if b.ndim > 2:
            batch = self.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            a, b = (self.broadcast_to(x, [*batch, *x.shape[-2:]]) for x in (a, b))
        return a, b

    def dense(self, x: AbstractArray) -> AbstractArray:
        """Return `x` if it is sure to be contiguous, and otherwise a copy that is."""
        return x if x.is_dense else self.copied(x)

    def copied(self, x: AbstractArray) -> AbstractArray:
        self.copy(result := self.empty(x.shape, x.dtype), x)
        return result

    def reshape(self, x: AbstractArray, shape: Sequence[Int]) -> AbstractArray:
        """Return `x` in a shape that has as many elements. It is copied only if need be."""
        return x.reshaped(shape) or self.dense(x).restrided(shape, dense_strides(shape, x.itemsize))


def _stretches(own: Int, size: Int) -> Int:
    return maximum(equal(own, size), equal(own, 1))


class Site(NamedTuple):
    """What a rule is told of its node."""

    tape: Tape
    attrs: Mapping[str, Any]


class Lowering(NamedTuple):
    """`rule(site, *inputs)` gives the output, or a list of them if the op has several."""

    rule: Callable[..., Any]
    # A "sum" is a product or a pooling, which may have an epilogue. A "move" only puts elements
    # in other places, so its plain kernel can be run on symbolic integers. A "search" has no
    # epilogue, but like a sum it is worth a compiled call of its own.
    kind: Literal["sum", "search", "move", "other"] = "move"


class Extent(NamedTuple):
    """The shape of an operand of a loop. If `rank` is symbolic, axes of 1 pad it at the front."""

    shape: Sequence[Int]
    rank: Int
