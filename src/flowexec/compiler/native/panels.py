"""The right side of a product as panels: strips of columns, each dense from top to bottom."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from flowexec.compiler.native.arena import aligned_bytes
from flowexec.compiler.native.ghosts import data_of
from flowexec.compiler.native.recording import ceiling
from flowexec.core.dtypes import Array

# By the place of a constant, so that all plans share them. An entry lasts while a tape uses it, and
# that tape keeps the constant too, so the place cannot come to mean another.
_packed: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def panels_shape(b: Array, width: int) -> tuple[int, ...]:
    return *b.shape[:-2], ceiling(b.shape[-1], width), b.shape[-2], width


def as_panels(b: Array, width: int) -> Array:
    """A view of a `b` whose columns make whole panels."""
    return b.reshape(*b.shape[:-1], b.shape[-1] // width, width).swapaxes(-2, -3)


def pack(panels: Array, b: Array, copy: Callable[[Array, Array], None]) -> None:
    """The end of a last panel that is not full is left as it is."""
    whole, rest = divmod(b.shape[-1], width := panels.shape[-1])
    if whole:
        copy(panels[..., :whole, :, :], as_panels(b[..., : whole * width], width))
    if rest:
        copy(panels[..., whole, :, :rest], b[..., whole * width :])


def packed_constant(b: Array, width: int) -> Array:
    key, shape = (data_of(b), b.shape, b.strides, b.dtype, width), panels_shape(b, width)
    if (flat := _packed.get(key)) is None:
        # By way of a memoryview, it is the owner of its views: the array that a tape keeps.
        flat = np.frombuffer(aligned_bytes(math.prod(shape) * b.itemsize).data, b.dtype)
        panels = flat.reshape(shape)
        panels[..., -1, :, :] = 0
        pack(panels, b, np.copyto)
        _packed[key] = flat
    return flat.reshape(shape)
