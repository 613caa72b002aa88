"""This module defines abstract arrays, which have a shape, strides and a buffer, but no data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from flowexec.core.ops.lowering.integers import Int, product
from flowexec.core.types.dtypes import Array, DType

# Each entry is the size of an axis, with the stride of that axis in each of several arrays.
Axes: TypeAlias = list[tuple[Int, tuple[Int, ...]]]


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory that a compiled call uses.

    If `constant` is set, the block is the memory of that array, and `address` points to its data.
    """

    address: Int
    nbytes: Int
    constant: Array | None = None
    is_input: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class AbstractArray:
    """A strided view of a buffer, whose sizes may be symbolic. Strides and `offset` are in bytes.

    No method checks its arguments, so a rule must first state what it assumes with `Tape.require`.
    """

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
        """Whether the array is sure to be C-contiguous."""
        wanted = dense_strides(self.shape, self.itemsize)
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return all(size == 1 or own == stride for size, own, stride in axes)

    def dense_order(self) -> list[int] | None:
        """Return an order of the axes in which the array is contiguous, or None if none exists."""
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
        """Return a view that starts at the same address, with another shape and other strides."""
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
        """Return a view that repeats the elements along a new axis of `size` before `axis`."""
        return self.restrided(
            (*self.shape[:axis], size, *self.shape[axis:]),
            (*self.strides[:axis], 0, *self.strides[axis:]),
        )

    def reshaped(self, shape: Sequence[Int]) -> AbstractArray | None:
        """Return a view in `shape`, which has as many elements, or None if that may need a copy."""
        if self.is_dense:
            return self.restrided(shape, dense_strides(shape, self.itemsize))
        runs, strides = merged_axes(self.shape, self.strides), list[Int]()
        # This is the part of the last merged axis that the later sizes have used up.
        taken: Int = 1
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
    """Return the axes of `shape` for a loop over several arrays, given the strides of each.

    Axes of size 1 are dropped, and neighbouring axes are merged if every array's strides allow it.
    """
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
    """Return an order of axes that ends with the axis along which all `arrays` are contiguous.

    If they have no such axis in common, the axes keep their order.
    """
    axes = range(arrays[0].ndim)
    found = [
        [axis for axis in axes if x.shape[axis] != 1 and x.strides[axis] == x.itemsize][-1:]
        for x in arrays
    ]
    inner = {axis for own in found for axis in own}
    return sorted(axes, key=inner.__contains__) if len(inner) == 1 else list(axes)


def padded(x: AbstractArray, rank: int) -> AbstractArray:
    """Return `x` with enough leading axes of size 1 to have `rank` axes."""
    added = rank - x.ndim
    return x.restrided((1,) * added + x.shape, (0,) * added + x.strides) if added else x


def memory_order(shape: Sequence[Int], inputs: Sequence[AbstractArray]) -> list[int]:
    """Return the order of axes in which to lay out an elementwise result of `shape`.

    It is the order in which most of the inputs are contiguous. Broadcast inputs do not count.
    """
    whole = [x for x in inputs if x.shape == tuple(shape)]
    orders = [x.dense_order() for x in whole if not x.is_dense]
    found = [order for order in orders if order is not None]
    if len(found) > len(whole) - len(orders):
        return max(found, key=found.count)
    return shared_order(whole) if whole else list(range(len(shape)))


def inverse(order: Sequence[int]) -> list[int]:
    """Return the order of axes that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)
