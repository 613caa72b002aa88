"""Abstract arrays, which have sizes, strides and a place in a buffer, but no data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from flowexec.core.ops.lowering.integers import Int, product
from flowexec.core.types.dtypes import Array, DType

# The size of each axis, with its stride in each of several arrays.
Axes: TypeAlias = list[tuple[Int, tuple[Int, ...]]]


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that a call uses. That of a `constant` is the array itself, and starts at its data."""

    address: Int
    nbytes: Int
    constant: Array | None = None
    is_input: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class AbstractArray:
    """A view of a buffer. Strides and the offset are in bytes. No method checks its arguments."""

    buffer: Buffer
    dtype: DType
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    offset: Int = 0

    @classmethod
    def dense(cls, buffer: Buffer, dtype: DType, shape: Sequence[Int]) -> AbstractArray:
        return cls(buffer, dtype, tuple(shape), dense_strides(shape, dtype.itemsize))

    @property
    def address(self) -> Int:
        return self.buffer.address + self.offset

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Int:
        return product(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it is sure to be contiguous, in the order of C."""
        wanted = dense_strides(self.shape, self.itemsize)
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return all(size == 1 or own == stride for size, own, stride in axes)

    def dense_order(self) -> list[int] | None:
        """Return an order of its axes in which it is contiguous, if there is one."""
        order = [axis for axis, size in enumerate(self.shape) if size == 1]
        inner: list[int] = []
        stride: Int = self.itemsize
        while left := [axis for axis in range(self.ndim) if axis not in order + inner]:
            if not (found := [axis for axis in left if self.strides[axis] == stride]):
                return None
            inner.insert(0, found[-1])
            stride *= self.shape[found[-1]]
        return order + inner

    def restrided(self, shape: Sequence[Int], strides: Sequence[Int]) -> AbstractArray:
        return AbstractArray(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset)

    def transpose(self, order: Sequence[int]) -> AbstractArray:
        return self.restrided([self.shape[i] for i in order], [self.strides[i] for i in order])

    def swap_last_axes(self) -> AbstractArray:
        return self.transpose([*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def narrow(self, axis: int, start: Int, length: Int, step: int = 1) -> AbstractArray:
        """Return `length` elements along `axis`, from `start` on and `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def pick(self, axis: int, index: Int) -> AbstractArray:
        """Return the elements at `index` along `axis`, without that axis."""
        others = [i for i in range(self.ndim) if i != axis % self.ndim]
        return self.narrow(axis, index, 1).transpose(others)

    def expand(self, axis: int, size: Int = 1) -> AbstractArray:
        """Return it with a new axis before `axis`, along which it repeats."""
        return self.restrided(
            (*self.shape[:axis], size, *self.shape[axis:]),
            (*self.strides[:axis], 0, *self.strides[axis:]),
        )

    def reshaped(self, shape: Sequence[Int]) -> AbstractArray | None:
        """Return a view in `shape`, which has as many elements, or None if that may need a copy."""
        if self.is_dense:
            return self.restrided(shape, dense_strides(shape, self.itemsize))
        runs, strides = merged_axes(self.shape, self.strides), list[Int]()
        taken: Int = 1  # of the last run, by the axes after this one
        for size in reversed(shape):
            if not runs and size != 1:
                return None
            strides.append(runs[-1][1][0] * taken if runs else 0)
            taken *= size
            if runs and taken == runs[-1][0]:
                del runs[-1]
                taken = 1
        return None if runs else self.restrided(shape, strides[::-1])


def dense_strides(shape: Sequence[Int], itemsize: int) -> tuple[Int, ...]:
    strides: list[Int] = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def merged_axes(shape: Sequence[Int], *strides: Sequence[Int]) -> Axes:
    """Return the axes without those of size 1, joining those that all arrays walk as one."""
    axes: Axes = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        steps = tuple([each[axis] for each in strides])
        if axes and all(a == b * size for a, b in zip(axes[-1][1], steps, strict=True)):
            size = axes.pop()[0] * size
        axes.append((size, steps))
    return axes


def shared_order(arrays: Sequence[AbstractArray]) -> list[int]:
    """Return an order of axes that ends with the one along which all of `arrays` are contiguous."""
    axes = range(arrays[0].ndim)
    found = [
        [axis for axis in axes if x.shape[axis] != 1 and x.strides[axis] == x.itemsize][-1:]
        for x in arrays
    ]
    inner = {axis for own in found for axis in own}
    return sorted(axes, key=inner.__contains__) if len(inner) == 1 else list(axes)


def padded(x: AbstractArray, rank: int) -> AbstractArray:
    """Return `x` with axes of 1 in front, to make `rank` of them."""
    added = rank - x.ndim
    return x.restrided((1,) * added + x.shape, (0,) * added + x.strides) if added else x


def memory_order(shape: Sequence[Int], inputs: Sequence[AbstractArray]) -> list[int]:
    """Return the order of axes in which most of the inputs that are not broadcast are dense."""
    whole = [x for x in inputs if x.shape == tuple(shape)]
    orders = [x.dense_order() for x in whole if not x.is_dense]
    found = [order for order in orders if order is not None]
    if len(found) > len(whole) - len(orders):
        return max(found, key=found.count)
    return shared_order(whole) if whole else list(range(len(shape)))


def inverse(order: Sequence[int]) -> list[int]:
    """Return the order of axes that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)
