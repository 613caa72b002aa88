"""What Python tells native code: records of 64-bit words. Strides and offsets are in bytes.

Every kernel is `void kernel(record, bases, task, seat)`. It does one task of its step, and `seat`
numbers the threads that share the step. How a step is cut into tasks never changes a result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

Pair = tuple[int, int]
Triple = tuple[int, int, int]
Five = tuple[int, int, int, int, int]

# The first `bases`: null, for addresses that are absolute, and the call's arena. The data of the
# call's inputs follows, then that of its outputs.
ABSOLUTE, ARENA, FIRST_INPUT = range(3)
# The elements that a loop takes at a time, however few are left in the row. It is several machine
# vectors, so that a chain of dependent operations keeps the CPU busy.
LANES = 32
# Of a product or a pooling. A task keeps the address of each of its rows on the stack.
MAX_ROWS_PER_TASK = 384


class Address(NamedTuple):
    """`bases[base] + offset`. Until the buffers have their places, `base` is a `Buffer` or None."""

    base: Any
    offset: int

    def moved(self, nbytes: int) -> Address:
        return Address(self.base, self.offset + nbytes)


class Step(NamedTuple):
    kernel: int
    record: int
    tasks: int
    helpers: int  # the most threads that may join the caller


class Call(NamedTuple):
    """For the entry. An `Expected` follows for each input, then a template for each output."""

    steps: int
    step_count: int
    arena: int
    input_count: int
    output_count: int


class Expected(NamedTuple):
    template: int  # an array object with the right dtype and shape
    pinned_bytes: int  # how much of its data must be equal too


class Copy(NamedTuple):
    """Each task takes `per_task` of the first axis."""

    source: Address
    target: Address
    sizes: Five
    source_strides: Five
    target_strides: Five
    itemsize: int
    per_task: int


class Loop(NamedTuple):
    """Over three axes. An `Operand` follows for each input, then an `Address` for each output."""

    total: int
    middle: int
    inner: int
    per_task: int  # elements
    scalars: Address
    # Where a loop over whole rows keeps what one stage leaves for another.
    scratch: Address
    scratch_per_seat: int


class Operand(NamedTuple):
    data: Address
    strides: Triple  # the last is 0, or one element


class Rows(NamedTuple):
    """Where each row of an operand starts, by three axes, and the offsets that a row is read at."""

    data: Address
    total: int
    middle: int
    inner: int
    strides: Triple
    per_task: int
    offsets: Address
    offset_count: int


class Result(NamedTuple):
    """Dense rows, and their `Finish`.

    For each panel of columns, `operands` has a scale and a shift for each operation in turn.
    """

    data: Address
    columns: int
    operands: Address
    operation_count: int
    bounds: Address


class Product(NamedTuple):
    """A row of `a` is a run of `run_length` elements at each offset. `b` is cut into panels."""

    a: Rows
    run_length: int
    b: Address
    panel_stride: int
    depth_stride: int
    panels_per_task: int
    # Batches have two axes.
    inner_batches: int
    a_batch_strides: Pair
    b_batch_strides: Pair
    result: Result


class Pool(NamedTuple):
    """A row of `x` has a cell of dense columns at each offset. `weights` has a row for each."""

    x: Rows
    weights: Address
    result: Result
