"""What a kernel is told: records of 64-bit words. Strides are in bytes.

Every kernel is `void kernel(record, task, seat)`. It does one task of its launch, and `seat`
numbers the threads that share the launch. How a launch is cut into tasks never changes a result.
A launch with nothing to do has no tasks, so no kernel meets an empty array.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from flowexec.core.ops.lowering.integers import Int

Address = Annotated[Int, "address"]
Pair = tuple[Int, Int]
Triple = tuple[Int, Int, Int]

# The elements that a loop takes at a time, however few are left in the row. It is several machine
# vectors, so that a chain of dependent operations keeps the CPU busy.
LANES = 32
# Of a product or a pooling. A task keeps the address of each of its rows on the stack.
MAX_ROWS_PER_TASK = 384
TALLEST_TILE = 8
MAX_THREADS = 256
# A task of attention keeps a copy of the records of its stages on the stack.
MAX_ATTENTION_WORDS = 256


class Input(NamedTuple):
    """What a short call requires of an array: its dtype object, and some of its flags."""

    dtype: Address
    flags: Int


class Output(NamedTuple):
    """How to make an array. A size follows for each of the `axes`, and the last `rank` count."""

    array: Address
    dtype: Address
    rank: Int
    axes: Int


class Launch(NamedTuple):
    """The kernel's record follows."""

    kernel: Int
    tasks: Int
    helpers: Int  # the most threads that may join the caller


class CopyAxis(NamedTuple):
    size: Int
    source_stride: Int
    target_stride: Int


class Copy(NamedTuple):
    """A block is some `rows` by part of a `run`. The other axes follow, innermost first."""

    source: Address
    target: Address
    itemsize: Int
    rows: CopyAxis
    run: CopyAxis
    block: Pair  # the most rows and elements of one
    blocks: Pair  # how many there are down and across
    block_count: Int
    per_task: Int
    axis_count: Int


class Gather(NamedTuple):
    """Row `i * picks + j` of the target is row `i * size + indices[k]` of the source.

    There, `k` is `i * batch_step + j`.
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
    target: Address
    itemsize: Int
    start: Int
    step: Int
    length: Int


class Loop(NamedTuple):
    """An `Operand` follows for each input, and an `Address` for each output.

    Then come the axes that count the rows, innermost first: a size, and a stride for each input.
    There is at least one.
    """

    first: Int
    total: Int
    row_length: Int
    per_task: Int  # elements
    scalars: Address
    # Where a loop over whole rows keeps what one stage leaves for another.
    scratch: Address
    scratch_per_seat: Int
    axis_count: Int


class Operand(NamedTuple):
    data: Address
    stride: Int  # Along a loop's row, it is 0 or one element. In an epilogue, it is between rows.


class Rows(NamedTuple):
    """Where each row of an operand starts, by three axes, and its cells, by two more."""

    data: Address
    total: Int
    middle: Int
    inner: Int
    strides: Triple
    per_task: Int
    cells: Pair
    cell_strides: Pair


class Strips(NamedTuple):
    """The columns of a product go in strips: `total` of them, of which the last may differ.

    Each has a kernel, and a width in bytes of sums.
    """

    total: Int
    per_task: Int
    kernels: Pair
    widths: Pair


class Product(NamedTuple):
    """A row of `a` has `run_length` elements at each cell. `b` is cut into panels.

    An `Epilogue` follows.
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
    """A row of `x` has dense columns at each cell, as `weights` has. An `Epilogue` follows."""

    x: Rows
    weights: Address


class Epilogue(NamedTuple):
    """What finishes and writes the tiles of a sum.

    It is `kernel(record, tile, tile_stride, first_row, rows, first_column, stop_column)`.
    An `Operand` follows for each input but the tile, and an `Address` for each dense output.
    """

    kernel: Int
    columns: Int
    scalars: Address


class Attention(NamedTuple):
    """The records of a `Product`, a `Loop` and a `Product` follow. Places count their words."""

    rows: Int  # in each batch
    per_task: Int
    blocks: Int  # the tasks of each batch
    row_length: Int
    kernels: Triple
    starts: Triple  # the places of the second and the third record, and of the end
    # What one stage leaves for the next: two places that hold its address, and the bytes of a row.
    scores: Triple
    weights: Triple


class Forest(NamedTuple):
    """The tables are those of `fx.TreeEnsemble`. Each leaf is added to `scores`, in float64."""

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
    for item in record:
        if isinstance(item, tuple):
            yield from words(item)
        else:
            yield item
