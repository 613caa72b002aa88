"""What the CPU's kernels are made from. A spec's `repr` holds all that its code depends on."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from flowexec.compiler.spec import LoopSpec
from flowexec.core.ops.lowering import Pooling
from flowexec.core.types.dtypes import DType

# How an input of an epilogue varies: it is the tile of sums, or has a number for each column, each
# row, or each element.
Varies: TypeAlias = Literal["tile", "column", "row", "element"]


class ProductSpec(NamedTuple):
    """The right side is stored in `dtype`. The left side and the sums are in `accumulator`.

    An integer on either side holds several terms: four if `accumulator` is unsigned, or else two.
    """

    dtype: DType
    accumulator: DType


class StripSpec(NamedTuple):
    """The inner loops of a product, for some machine vectors of its columns.

    If the right side `is_packed`, the distance between its terms is known to the code.
    """

    product: ProductSpec
    vectors: int
    is_packed: bool


class PoolSpec(NamedTuple):
    """The cells are stored in `dtype`, and are combined in `accumulator`."""

    how: Pooling
    dtype: DType
    accumulator: DType


class EpilogueSpec(NamedTuple):
    """A loop that runs on each tile of a sum, and takes `width` columns of it at a time.

    The sums are in the dtype `tile`, and are first rounded to the one that the loop has for them.
    """

    loop: LoopSpec
    inputs: tuple[Varies, ...]
    tile: DType
    width: int


class ForestSpec(NamedTuple):
    """The features, the thresholds and the leaves are in `dtype`."""

    dtype: DType


# The "runtime" is the register machine, and its ways in from Python.
Fixed: TypeAlias = Literal["attention", "copy", "gather", "count", "runtime"]
Spec: TypeAlias = LoopSpec | ProductSpec | StripSpec | PoolSpec | EpilogueSpec | ForestSpec | Fixed
