"""What the CPU's kernels are made from. A spec's `repr` holds all that its code depends on."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from flowexec.compiler.spec import LoopSpec
from flowexec.core.dtypes import DType, accumulator
from flowexec.core.lowering import Pooling

# How an input of an epilogue varies: it is the tile of sums, or has a number for each column, each
# row, or each element.
Varies: TypeAlias = Literal["tile", "column", "row", "element"]


def computed_in(dtype: DType) -> DType:
    """Return the dtype that kernels compute in. Numbers of 8 or 16 bits are widened to 32."""
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else accumulator(dtype)


class ProductSpec(NamedTuple):
    """The right side is stored in `dtype`. The left side and the sums are in `accumulator`.

    An integer on either side is a pair of terms, each half as wide.
    """

    dtype: DType
    accumulator: DType


class PoolSpec(NamedTuple):
    """The cells are stored in `dtype`, and are combined in `accumulator`."""

    how: Pooling
    dtype: DType
    accumulator: DType


class EpilogueSpec(NamedTuple):
    """A loop that runs on each tile of a sum, which is a panel wide and holds `tile` elements.

    Those are first rounded to the dtype that the loop has for that input.
    """

    loop: LoopSpec
    inputs: tuple[Varies, ...]
    tile: DType


# The "runtime" is the register machine, and its ways in from Python.
Spec: TypeAlias = (
    LoopSpec | ProductSpec | PoolSpec | EpilogueSpec | Literal["copy", "gather", "count", "runtime"]
)
