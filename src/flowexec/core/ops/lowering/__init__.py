"""This package defines how a built-in op that is not elementwise describes its compiled form.

A *lowering rule* does the op's work on *abstract arrays*, which have shapes and strides but no
data. It returns a view of an input, or records the statements that compute its result on a `Tape`.
This rule drops the first row:

    def _lower_rest(site: Site, x: AbstractArray) -> AbstractArray:
        site.tape.require(less(0, x.shape[0]))
        return x.narrow(0, 1, x.shape[0] - 1)

To use a rule, pass `lowering=Lowering(_lower_rest)` to `kernels.define.builtin`. Each back end
implements `Tape`. Read `integers` first, then `arrays`, and then `Tape` below.

A rule must keep to the following:

- It runs once for each plan, and its sizes are symbolic, so that one plan serves every shape. It
  cannot branch on such a size, and uses `less`, `equal` and `select` instead. An input that is
  listed in `host_memory` arrives as a real array, whose elements may be symbolic too.
- It must `require` everything that the op's NumPy kernel would check. A call that breaks a
  requirement runs on the NumPy kernels instead, which give the result or name the fault.
- It raises `Unsupported` to leave a node to its NumPy kernel in every call.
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

# "fmax" is a maximum that ignores NaN and starts from the lowest finite value. "weigh" is a
# weighted sum.
Pooling: TypeAlias = Literal["sum", "mean", "max", "min", "fmax", "weigh"]

_MOST_REPEATED = 2**32  # This is a number of elements.


class Tape(abc.ABC):
    """A recorder of the statements of one compiled call. Any method may raise `Unsupported`.

    A back end implements the abstract methods, and the other methods are written in terms of them.
    """

    @abc.abstractmethod
    def require(self, *flags: Int) -> None:
        """Make the call fall back to the NumPy kernels unless every one of `flags` is 1."""

    @abc.abstractmethod
    def empty(self, shape: Sequence[Int], dtype: DType) -> AbstractArray:
        """Return a new contiguous array whose elements are not yet set."""

    @abc.abstractmethod
    def constant(self, array: Array) -> AbstractArray:
        """Return an abstract array that has the contents of `array` in every call."""

    @abc.abstractmethod
    def stored(self, elements: Array, dtype: DType) -> AbstractArray:
        """Return an array in memory that holds the symbolic integers in `elements`."""

    @abc.abstractmethod
    def copy(self, target: AbstractArray, source: AbstractArray) -> None:
        """Write `source` to `target`. `source` has the shape of `target`, or is a scalar."""

    @abc.abstractmethod
    def apply(
        self, rule: FusionRule, inputs: Sequence[AbstractArray], dtype: DType
    ) -> AbstractArray:
        """Require that `inputs` broadcast, and return the result of an elementwise rule."""

    @abc.abstractmethod
    def multiply(self, a: AbstractArray, b: AbstractArray, depth: int = 1) -> AbstractArray:
        """Return the matrix product `a @ b`, in the dtype of `b`.

        The caller must have checked that the shapes match, and passed `a` through `factor`. The
        last `depth` axes of `a` together correspond to the rows of `b`. If `b` has batch axes, they
        are also the first axes of `a`.
        """

    @abc.abstractmethod
    def multiply_integers(
        self, a: AbstractArray, b: AbstractArray, a_zero: AbstractArray, b_zero: AbstractArray
    ) -> AbstractArray:
        """Return `(a - a_zero) @ (b - b_zero)` in int32, for 8-bit operands.

        The batch axes broadcast. The caller must have checked that the shapes match, and that
        neither zero point varies along the axis that is summed.
        """

    @abc.abstractmethod
    def pool(
        self, how: Pooling, x: AbstractArray, depth: int, weights: AbstractArray | None = None
    ) -> AbstractArray:
        """Return `x` reduced over the `depth` axes that come before its last axis.

        `weights` is for "weigh". It has the reduced axes, followed by the last axis.
        """

    @abc.abstractmethod
    def gather(
        self, x: AbstractArray, indices: AbstractArray, axis: int, is_batched: bool = False
    ) -> AbstractArray:
        """Require that `indices` are in range, and return the slices of `x` at them along `axis`.

        With `is_batched`, `indices` starts with the axes that `x` has before `axis`.
        """

    @abc.abstractmethod
    def add_leaves(self, x: AbstractArray, *tables: Array) -> AbstractArray:
        """Return the float64 sums of the leaves that the rows of `x` reach in an `fx.TreeEnsemble`.

        The caller must have checked the tables that describe the trees.
        """

    @abc.abstractmethod
    def count(self, start: Int, step: Int, length: Int, dtype: DType) -> AbstractArray:
        """Return a vector of `length` integers that begin at `start` and are `step` apart."""

    def number(self, value: Int) -> AbstractArray:
        """Return a symbolic integer as an int64 scalar in memory, so that `apply` can read it."""
        return self.stored(np.array(value, object), np.dtype(np.int64))

    def widened(self, x: AbstractArray) -> AbstractArray:
        """Return 16-bit floats as float32, and any other array as it is."""
        wide = accumulator(x.dtype)
        return x if wide == x.dtype else self.apply(lambda e, y: e.cast(y, wide), [x], wide)

    def factor(self, x: AbstractArray) -> AbstractArray:
        """Return `x` in the dtype that `multiply` needs for its left operand."""
        return self.widened(x)

    def empty_like(self, shape: Sequence[Int], *others: AbstractArray) -> AbstractArray:
        """Return a new array with the dtype and the memory layout of `others`.

        Copying those arrays into it then needs no transposition. This is how the convolutions of a
        network keep their channels last in memory, whatever ops lie between them.
        """
        order = shared_order(others)
        return self.empty([shape[i] for i in order], others[0].dtype).transpose(inverse(order))

    def require_sizes(self, sizes: Sequence[Int]) -> None:
        """Require that none of `sizes` is negative."""
        self.require(*[at_most(0, size) for size in sizes])

    def open_size(self, sizes: Sequence[Int]) -> list[Int]:
        """Require that `sizes` are valid for a reshape, and return which of them is -1.

        The result has one flag for each size. At most one size may be -1, which stands for the
        remaining elements. A sum such as `n - 1` is required not to be -1, so that its expression
        stays simple.
        """
        has_minus_one = -1 in sizes
        flags = [
            equal(size, -1) if isinstance(size, int) or (is_atom(size) and not has_minus_one) else 0
            for size in sizes
        ]
        self.require_sizes([size + flag for size, flag in zip(sizes, flags, strict=True)])
        self.require(at_most(sum(flags), 1))
        return flags

    def repeated(self, x: AbstractArray) -> AbstractArray:
        """Require that `x`, a view that repeats elements, is small enough to store, and return it.

        The NumPy kernel would have to store the result, and would fail at once if memory cannot
        hold it. Compiled code stores nothing, and could spend hours reading such a view.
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
        self.require(_broadcasts_to(a, size), _broadcasts_to(b, size))
        return size

    def broadcast_to(self, x: AbstractArray, shape: Sequence[Int]) -> AbstractArray:
        """Require that `x` broadcasts to `shape`, and return that view of it."""
        if x.shape == tuple(shape):
            return x
        if (added := len(shape) - x.ndim) < 0:
            raise Unsupported
        strides: list[Int] = [0] * added
        for own, stride, size in zip(x.shape, x.strides, shape[added:], strict=True):
            self.require(_broadcasts_to(own, size))
            strides.append(0 if own == 1 else select(equal(own, size), stride, 0))
        return x.restrided(shape, strides)

    def with_same_batches(
        self, a: AbstractArray, b: AbstractArray
    ) -> tuple[AbstractArray, AbstractArray]:
        """Return a matrix product's operands, with their batch axes broadcast if `b` has any."""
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
        """Return `x` in `shape`, which must have as many elements. `x` is copied only if needed."""
        return x.reshaped(shape) or self.dense(x).restrided(shape, dense_strides(shape, x.itemsize))


def _broadcasts_to(own: Int, size: Int) -> Int:
    """Return the flag that says whether an axis of size `own` broadcasts to `size`."""
    return maximum(equal(own, size), equal(own, 1))


class Site(NamedTuple):
    """The first argument of a lowering rule: the tape to record on, and the attrs of its node."""

    tape: Tape
    attrs: Mapping[str, Any]


class Lowering(NamedTuple):
    """An op's lowering rule, and the kind of work that the op does.

    `rule(site, *inputs)` returns the output, or a list if the op has several. `kind` is one of
    these:

    - "move" only rearranges elements, so its NumPy kernel can also be run on symbolic integers.
    - "sum" is a matrix product or a pooling. It is worth a compiled call of its own, and may take
      the loop that reads its result as an epilogue.
    - "search" is worth a compiled call of its own too, but takes no epilogue.
    - "other" is none of the above.
    """

    rule: Callable[..., Any]
    kind: Literal["sum", "search", "move", "other"] = "move"


class Extent(NamedTuple):
    """The shape of an operand of a loop. If `rank` is symbolic, `shape` has leading axes of 1."""

    shape: Sequence[Int]
    rank: Int
