"""A spec identifies a CPU kernel. Its `repr` holds all that the generated code depends on."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from flowexec.compiler.spec import LoopSpec
from flowexec.core.ops.lowering import Pooling
from flowexec.core.types.dtypes import DType

# An input of an epilogue is the tile of sums, or has a number for each column, row or element.
Varies: TypeAlias = Literal["tile", "column", "row", "element"]


class ProductSpec(NamedTuple):
    """The spec of a matrix product, whose right side is stored in `dtype`.

    The left side and the sums are in `accumulator`. An integer on either side packs several terms:
    four if `accumulator` is unsigned, and otherwise two.
    """

    dtype: DType
    accumulator: DType


class StripSpec(NamedTuple):
    """The spec of a product's inner loops, for a strip that is `vectors` machine vectors wide.

    If the right side `is_packed`, the stride between its terms is a constant in the code.
    """

    product: ProductSpec
    vectors: int
    is_packed: bool


class PoolSpec(NamedTuple):
    """The spec of a pooling, whose cells are stored in `dtype` and combined in `accumulator`."""

    how: Pooling
    dtype: DType
    accumulator: DType


class EpilogueSpec(NamedTuple):
    """The spec of a loop that runs on each tile of sums, `width` columns at a time.

    The sums have the dtype `tile`, and are first rounded to the dtype of that input of the loop.
    """

    loop: LoopSpec
    inputs: tuple[Varies, ...]
    tile: DType
    width: int


class ForestSpec(NamedTuple):
    """The spec of an ensemble of trees, whose features, thresholds and leaves are in `dtype`."""

    dtype: DType


# These kernels have no parameters. The "runtime" is the register machine and its entry points.
Fixed: TypeAlias = Literal["attention", "copy", "gather", "count", "runtime"]
Spec: TypeAlias = LoopSpec | ProductSpec | StripSpec | PoolSpec | EpilogueSpec | ForestSpec | Fixed
