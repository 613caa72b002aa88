"""What the CPU's kernels are made from. A spec's `repr` holds all that its code depends on."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from flowexec.compiler.spec import LoopSpec
from flowexec.core.dtypes import DType
from flowexec.core.lowering import Pooling

# How an input of an epilogue varies: it is the tile of sums, or has a number for each column, each
# row, or each element.
Varies: TypeAlias = Literal["tile", "column", "row", "element"]


class ProductSpec(NamedTuple):
    """The two sides are stored in `dtype`, and their products are added in `accumulator`."""

    dtype: DType
    accumulator: DType


class PoolSpec(NamedTuple):
    """The cells are stored in `dtype`, and are combined in `accumulator`."""

    how: Pooling
    dtype: DType
    accumulator: DType


class EpilogueSpec(NamedTuple):
    """A loop that runs on each tile of a sum, which is a panel wide and holds `tile` elements."""

    loop: LoopSpec
    inputs: tuple[Varies, ...]
    tile: DType


# The "runtime" is the register machine, and its ways in from Python.
Spec: TypeAlias = (
    LoopSpec | ProductSpec | PoolSpec | EpilogueSpec | Literal["copy", "gather", "count", "runtime"]
)
