"""Arrays that have a shape, strides and a place in a buffer, but no data.

Each buffer is a distinct array object over the same untouched zeros. NumPy then works out every
view, and a view's `base` leads back to its buffer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flowexec.compiler.native.arena import Buffer
from flowexec.compiler.native.records import Address
from flowexec.core.dtypes import Array, DType


class Ghosts:
    def __init__(self) -> None:
        self._zeros = memoryview(b"")
        # By id. Each is kept, so that its id stays its own.
        self._owners: dict[int, tuple[Array, Buffer | None]] = {}

    def new(self, shape: Sequence[int], dtype: DType) -> Array:
        size = math.prod(shape)
        if (nbytes := size * dtype.itemsize) > len(self._zeros):
            self._zeros = np.zeros(nbytes, np.uint8).data.toreadonly()
        owner = np.frombuffer(self._zeros, dtype, size)
        self._owners[id(owner)] = owner, Buffer(nbytes)
        return owner.reshape(shape)

    def constant(self, array: Array) -> Array:
        """Vouch for an array that has data. A copy of a ghost, made by mistake, would have none."""
        owner = owner_of(array)
        self._owners[id(owner)] = owner, None
        return array

    def constants(self) -> list[Array]:
        return [owner for owner, buffer in self._owners.values() if buffer is None]

    def buffer(self, x: Array) -> Buffer | None:
        return self._owners[id(owner_of(x))][1]

    def address(self, x: Array) -> Address:
        owner, buffer = self._owners[id(owner_of(x))]
        return Address(buffer, data_of(x) - (data_of(owner) if buffer else 0))


def owner_of(x: Array) -> Array:
    """The last array among its bases."""
    owner = x
    base: Any = x.base
    while base is not None:
        owner = base if isinstance(base, np.ndarray) else owner
        base = getattr(base, "base", None)
    return owner


def data_of(x: Array) -> int:
    address: int = x.__array_interface__["data"][0]
    return address


def merged_axes(
    shape: Sequence[int], *strides: Sequence[int]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Sizes, each with a stride per array. Axes of 1 go, and those walked as one are joined."""
    size, steps = 1, (0,) * len(strides)
    for next_size, next_steps in zip(shape, zip(*strides, strict=True), strict=True):
        if next_size == 1:
            continue
        if size > 1 and any(a != b * next_size for a, b in zip(steps, next_steps, strict=True)):
            yield size, steps
            size = 1
        size, steps = size * next_size, next_steps
    if size > 1:
        yield size, steps
