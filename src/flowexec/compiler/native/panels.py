"""The right side of a product as panels: strips of columns, each dense from top to bottom."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from flowexec.compiler.native.arena import aligned_bytes
from flowexec.compiler.native.ghosts import data_of, owner_of
from flowexec.compiler.native.recording import ceiling
from flowexec.core.dtypes import Array

# By the place of a constant. An entry goes when the constant does, so all plans can share it.
_packed: dict[Hashable, Array] = {}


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
    owner = owner_of(b)
    key = id(owner), data_of(b), b.shape, b.strides, b.dtype, width
    if (panels := _packed.get(key)) is None:
        shape = panels_shape(b, width)
        panels = aligned_bytes(math.prod(shape) * b.itemsize).view(b.dtype).reshape(shape)
        panels[..., -1, :, :] = 0
        pack(panels, b, np.copyto)
        _packed[key] = panels
        weakref.finalize(owner, _packed.pop, key, None).atexit = False
    return panels
