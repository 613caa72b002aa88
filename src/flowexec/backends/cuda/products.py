"""Lower matrix products, including those of convolutions and attention, to calls of cuBLAS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flowexec.core.ops.lowering import AbstractArray, Int, Tape
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.ops.lowering.integers import at_most, less, maximum, product
from flowexec.core.types.dtypes import DType

_LARGEST_INT = 2**31 - 1


class ProductLaunch(NamedTuple):
    """A statement that calls `devices.cublas.multiply`."""

    dtype: DType
    words: Sequence[Int]
    buffers: Sequence[Buffer]


class _Matrices(NamedTuple):
    """Evenly spaced matrices with dense rows or, if transposed, columns. Gaps count elements."""

    array: AbstractArray
    is_transposed: int
    line_gap: Int
    matrix_gap: Int


def launch_product(
    tape: Tape, a: AbstractArray, b: AbstractArray, result: AbstractArray
) -> ProductLaunch:
    """Return the launch of the product that `Tape.multiply` describes, into a dense `result`.

    The windows of a convolution are first copied out as the rows of a matrix.
    """
    *batch, length, columns = b.shape
    batches, rows = product(batch), product(result.shape[len(batch) : -1])
    left = _matrices(tape, a, [batches, rows, length])
    right = _matrices(tape, b, [batches, length, columns])
    sizes = [batches, rows, length, columns]
    # cuBLAS does not promise to write the zeros of an empty sum.
    tape.require(less(0, length))
    tape.require(*[at_most(x, _LARGEST_INT) for x in [*sizes, left.line_gap, right.line_gap]])
    words = [*sizes, result.address]
    for side in left, right:
        words += [side.array.address, *side[1:]]
    return ProductLaunch(b.dtype, words, [x.buffer for x in (left.array, right.array, result)])


def _matrices(tape: Tape, x: AbstractArray, shape: list[Int]) -> _Matrices:
    """Return `x` as the matrices of `shape`, which are a copy unless cuBLAS can read them."""
    if (view := x.reshaped(shape)) is not None and less(view.strides[0], 0) == 0:
        for is_transposed, each in enumerate([view, view.swap_last_axes()]):
            (_, lines, length), (matrix_gap, line_gap, step) = each.shape, each.strides
            are_apart = lines == 1 or less(line_gap, length * x.itemsize) == 0
            if are_apart and (length == 1 or step == x.itemsize):
                line_gap = maximum(length if lines == 1 else line_gap // x.itemsize, 1)
                return _Matrices(x, is_transposed, line_gap, matrix_gap // x.itemsize)
    # A transposed matrix is copied in its own order, so that both reads and writes are dense.
    if list(x.shape[-2:]) == shape[1:] and x.strides[-2] == x.itemsize:
        copy = tape.copied(x.swap_last_axes())
        return _Matrices(copy, 1, maximum(shape[1], 1), product(shape[1:]))
    return _Matrices(tape.copied(x), 0, maximum(shape[2], 1), product(shape[1:]))
