"""This module defines the kernels' arguments, as records of 64-bit words. Strides are in bytes.

Every kernel that is launched is `void kernel(record, task, worker)`. It does one task of its
launch, and `worker` numbers the threads that share the launch. How a launch is cut into tasks never
changes a result. A launch with nothing to do has no tasks, so no kernel meets an empty array.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from flowexec.core.ops.lowering.integers import Int

Address = Annotated[Int, "address"]
Pair = tuple[Int, Int]
Triple = tuple[Int, Int, Int]

# A loop takes this many elements at a time, however few are left in the row. They fill several
# machine vectors, so that even a chain of dependent operations keeps the CPU busy.
LANES = 32
# A task of a product or a pooling keeps the address of each of its rows on the stack.
MAX_ROWS_PER_TASK = 384
TALLEST_TILE = 8
MAX_THREADS = 256
# A task of attention keeps a copy of the records of its stages on the stack.
MAX_ATTENTION_WORDS = 256


class Input(NamedTuple):
    """The dtype object and the flags that a short call requires of an input array."""

    dtype: Address
    flags: Int


class Output(NamedTuple):
    """The description of an output array.

    A size follows for each of the `axes`. The last `rank` of those sizes are the array's shape.
    """

    array: Address
    dtype: Address
    rank: Int
    axes: Int


class Launch(NamedTuple):
    """The header of a launch, which the kernel's record follows."""

    kernel: Int
    tasks: Int
    helpers: Int  # the most threads that may join the caller


class CopyAxis(NamedTuple):
    size: Int
    source_stride: Int
    target_stride: Int


class Copy(NamedTuple):
    """The arguments of a strided copy, which goes block by block.

    A block is some of the `rows` by a part of the `run`, the innermost axis. A `CopyAxis` follows
    for each other axis, innermost first.
    """

    source: Address
    target: Address
    itemsize: Int
    rows: CopyAxis
    run: CopyAxis
    block: Pair  # the most rows and columns in a block
    blocks: Pair  # how many there are down and across
    block_count: Int
    per_task: Int
    axis_count: Int


class Gather(NamedTuple):
    """The arguments of a gather.

    Row `i * picks + j` of the target is row `i * size + indices[i * batch_step + j]` of the source.
    """

    source: Address
    target: Address
    indices: Address
    index_bytes: Int
    picks: Int
    batch_step: Int
    size: Int
    row_bytes: Int
    rows: Int
    per_task: Int
    is_bad: Address  # a byte that is set if an index is out of range


class Count(NamedTuple):
    """The arguments of the kernel that fills a vector with evenly spaced integers."""

    target: Address
    itemsize: Int
    start: Int
    step: Int
    length: Int


class Loop(NamedTuple):
    """The arguments of a fused loop.

    An `Operand` follows for each input, and an `Address` for each output. Then come the axes that
    count the rows, at least one and innermost first. Each has a size, and a stride for each input.
    """

    first: Int
    total: Int
    row_length: Int
    per_task: Int  # elements
    scalars: Address
    # A loop over whole rows keeps the values that pass between its stages here.
    scratch: Address
    scratch_per_worker: Int
    axis_count: Int


class Operand(NamedTuple):
    data: Address
    # In a loop, the stride is along the row and is 0 or one element. In an epilogue, it is between
    # rows.
    stride: Int


class Rows(NamedTuple):
    """The layout of an operand: three axes locate a row, and two more locate the row's cells.

    A cell is one position in the window of a convolution or a pooling.
    """

    data: Address
    total: Int
    middle: Int
    inner: Int
    strides: Triple
    per_task: Int
    cells: Pair
    cell_strides: Pair


class Strips(NamedTuple):
    """The division of a product's columns into `total` strips, of which the last may differ.

    `kernels` and `widths` each have an entry for the usual strip and one for the last. A width
    counts the bytes of the sums.
    """

    total: Int
    per_task: Int
    kernels: Pair
    widths: Pair


class Product(NamedTuple):
    """The arguments of a matrix product, which an `Epilogue` follows.

    A row of `a` has `run_length` elements at each cell. `b` is cut into panels.
    """

    a: Rows
    run_length: Int
    b: Address
    panel_stride: Int
    depth_stride: Int
    strips: Strips
    blocks: Pair  # how many tasks a batch has, down and across
    # Batches have two axes.
    inner_batches: Int
    a_batch_strides: Pair
    b_batch_strides: Pair


class Pool(NamedTuple):
    """The arguments of a pooling, which an `Epilogue` follows.

    At each cell, a row of `x` and `weights` both have dense columns.
    """

    x: Rows
    weights: Address


class Epilogue(NamedTuple):
    """The arguments of the kernel that finishes and stores the tiles of a product or a pooling.

    It is called as `kernel(record, tile, tile_stride, first_row, rows, first_column,
    stop_column)`. An `Operand` follows for each input but the tile, and an `Address` for each dense
    output.
    """

    kernel: Int
    columns: Int
    scalars: Address


class Attention(NamedTuple):
    """The arguments of attention. The records of a `Product`, a `Loop` and a `Product` follow.

    A *place* is an index into the words of those three records.
    """

    rows: Int  # in each batch
    per_task: Int
    blocks: Int  # the tasks of each batch
    row_length: Int
    kernels: Triple
    starts: Triple  # the places of the second and the third record, and of the end
    # Each array between two stages has the two places that hold its address, and the bytes of a
    # row.
    scores: Triple
    weights: Triple


class Forest(NamedTuple):
    """The arguments of an ensemble of trees, whose tables are those of `fx.TreeEnsemble`.

    Each leaf that is reached is added to `scores`, in float64.
    """

    x: Operand
    rows: Int
    per_task: Int
    scores: Address
    groups: Int
    trees: Int  # in each group
    width: Int  # the scores of a leaf
    roots: Address
    features: Address
    thresholds: Address
    children: Address
    leaves: Address


def words(record: Sequence[Any]) -> Iterator[Int]:
    """Yield the words of a record, with nested records flattened."""
    for item in record:
        if isinstance(item, tuple):
            yield from words(item)
        else:
            yield item
