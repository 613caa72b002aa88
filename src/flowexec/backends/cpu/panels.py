"""The right side of a product as panels: strips of columns, each dense from top to bottom."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable

import numpy as np

from flowexec.backends.cpu.arenas import aligned_bytes, data_of
from flowexec.core.dtypes import Array
from flowexec.core.lowering import AbstractArray, Int, Tape
from flowexec.core.lowering.integers import ceiling

# By the place of a constant, so that all plans share them. An entry lasts while a program uses it,
# and that program keeps the constant too, so the place cannot come to mean another.
_packed: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def as_panels(b: AbstractArray, count: Int, width: int) -> AbstractArray:
    """Return a view of the first `count` whole panels of `b`."""
    *batch, depth, _ = b.shape
    *strides, down, across = b.strides
    return b.restrided([*batch, count, depth, width], [*strides, across * width, down, across])


def pack(tape: Tape, b: AbstractArray, width: int) -> AbstractArray:
    """Return a copy of `b` in panels. The end of a last panel that is not full is left unset."""
    *batch, depth, columns = b.shape
    panels = tape.empty([*batch, ceiling(columns, width), depth, width], b.dtype)
    whole, rest = columns // width, columns % width
    tape.copy(panels.narrow(-3, 0, whole), as_panels(b, whole, width))
    tape.copy(panels.pick(-3, whole).narrow(-1, 0, rest), b.narrow(-1, whole * width, rest))
    return panels


def packed_constant(b: Array, width: int) -> Array:
    key = data_of(b), b.shape, b.strides, b.dtype, width
    if (panels := _packed.get(key)) is None:
        *batch, depth, columns = b.shape
        whole, rest = divmod(columns, width)
        shape = *batch, whole + bool(rest), depth, width
        panels = aligned_bytes(math.prod(shape) * b.itemsize).view(b.dtype).reshape(shape)
        strips = b[..., : whole * width].reshape(*batch, depth, whole, width)
        np.copyto(panels[..., :whole, :, :], strips.swapaxes(-2, -3))
        panels[..., whole:, :, rest:] = 0
        panels[..., whole:, :, :rest] = b[..., None, :, whole * width :]
        _packed[key] = panels
    return panels
