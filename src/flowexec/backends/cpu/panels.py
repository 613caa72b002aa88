"""Pack the right side of a matrix product into panels.

A *panel* is a band of columns, a few machine vectors wide, that is dense from top to bottom.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from flowexec.backends.cpu import kernels
from flowexec.backends.cpu.arenas import aligned_bytes, data_of
from flowexec.core.ops.lowering import AbstractArray, Int, Tape
from flowexec.core.ops.lowering.integers import ceiling
from flowexec.core.types.dtypes import Array, DType

# Packed constants are keyed by address, so that all plans share them. An entry lasts while a
# program uses it. That program keeps the original constant alive too, so its address cannot be
# reused.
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


def panel_dtype(dtype: DType) -> DType:
    """Return the dtype in which to store the panels of a matrix of `dtype`.

    A product widens a panel each time that it reads it, so widening must take only an instruction
    or two.
    """
    is_slow = dtype == np.float16 and not kernels.target().converts_float16
    return np.dtype(np.float32) if is_slow else dtype


def packed_constant(b: Array, width: int) -> Array:
    """Return the panels of a constant, which are shared with every program that uses it."""
    dtype = panel_dtype(b.dtype)
    return shared((place_of(b), width), lambda: packed(b.astype(dtype, copy=False), width))


def place_of(constant: Array) -> Hashable:
    """Return a key for a constant's memory and layout, which is valid while the constant lives."""
    return data_of(constant), constant.shape, constant.strides, constant.dtype


def shared(key: Hashable, make: Callable[[], Array]) -> Array:
    """Return the panels that some program holds under this key, or make them if none does."""
    if (panels := _packed.get(key)) is None:
        panels = _packed[key] = make()
    return panels


def packed(b: Array, width: int) -> Array:
    """Return a real array as aligned panels, with the last one padded with zeros."""
    *batch, depth, columns = b.shape
    whole, rest = divmod(columns, width)
    shape = *batch, whole + bool(rest), depth, width
    panels = aligned_bytes(math.prod(shape) * b.itemsize).view(b.dtype).reshape(shape)
    strips = b[..., : whole * width].reshape(*batch, depth, whole, width)
    np.copyto(panels[..., :whole, :, :], strips.swapaxes(-2, -3))
    panels[..., whole:, :, rest:] = 0
    panels[..., whole:, :, :rest] = b[..., None, :, whole * width :]
    return panels
