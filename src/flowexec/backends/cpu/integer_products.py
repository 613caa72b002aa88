"""Build the launch of a matrix product of 8-bit integers.

Neighbouring terms of a sum are packed into words, which become the elements of an ordinary product.
There are two ways to pack them, and neither saturates:

- In *pairs*, each side has its zero point subtracted first, which leaves numbers that fit in int16.
- In *quads*, for a CPU that multiplies bytes, the terms stay bytes: unsigned on the left and signed
  on the right. The sums are corrected for the zero points afterwards.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from flowexec.backends.cpu import kernels, panels
from flowexec.backends.cpu.products import plan_product
from flowexec.backends.cpu.sums import PendingSum, launch_without_epilogue
from flowexec.backends.statements import as_constant
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.lowering import AbstractArray, Int
from flowexec.core.ops.lowering.integers import ceiling
from flowexec.core.types.dtypes import Array, DType
from flowexec.kernels.array.padding import lower_padded

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

_UINT8, _INT16, _INT32, _UINT32 = map(np.dtype, ["uint8", "int16", "int32", "uint32"])
_ONE = np.ones((), np.int8)


def plan_integer_product(
    tape: CpuTape, a: AbstractArray, b: AbstractArray, a_zero: AbstractArray, b_zero: AbstractArray
) -> PendingSum:
    """Plan `(a - a_zero) @ (b - b_zero)`, in quads if possible and otherwise in pairs."""
    matrix, zero = as_constant(b), as_constant(b_zero)
    if matrix is None or zero is None or max(matrix.ndim, zero.ndim) > 2:
        sides = _left_pairs(tape, a, a_zero), _right_pairs(tape, b, b_zero)
        return plan_product(tape, *tape.with_same_batches(*sides), 1)
    matrix, zeros = np.broadcast_arrays(matrix, zero)
    if kernels.target().multiplies_bytes and a_zero.size == 1 and a_zero.ndim <= a.ndim:
        return _in_quads(tape, a, a_zero, matrix, np.broadcast_to(zero, (1, zeros.shape[1])))
    return _times_constant(tape, _left_pairs(tape, a, a_zero), matrix, zero, 2)


def _in_quads(
    tape: CpuTape, a: AbstractArray, a_zero: AbstractArray, b: Array, b_zero: Array
) -> PendingSum:
    """Plan the product in quads, with corrections for the zero points `y` and `z`.

    For any `m`, `(a - y) @ (b - z)` is `a @ (b - m) - y * sum(b - z) - (z - m) * sum(a)`. Usually
    `b - z` fits in signed bytes, and `m` is `z`. Otherwise `m` is the middle of the range of `b`.
    """
    if a.dtype != _UINT8:
        a, a_zero = (tape.apply(_made_unsigned, [x], _UINT8) for x in (a, a_zero))
    left, zero = _joined(tape, a, _UINT32), b_zero.astype(_INT32)
    totals = b.sum(0, _INT32) - len(b) * zero
    corrections = [(a_zero, tape.constant(totals))]
    middle = zero if _are_bytes(b, zero) else np.array(np.iinfo(b.dtype).min + 128)
    if middle is not zero:
        ones = np.broadcast_to(_ONE, (len(b), 1))
        launch_without_epilogue(tape, by_row := _times_constant(tape, left, ones, np.array(0), 4))
        corrections.append((by_row.result, tape.constant((zero - middle).astype(_INT32))))
    return _times_constant(tape, left, b, middle, 4)._replace(corrections=corrections)


def _made_unsigned(e: Emitter, x: Element) -> Element:
    return e.add(x, e.constant(128, x))


def _times_constant(
    tape: CpuTape, left: AbstractArray, b: Array, zero: Array, terms: int
) -> PendingSum:
    """Plan the product with the constant `b - zero`, packed with `terms` terms in each word."""
    width = kernels.target().panel_bytes // _INT32.itemsize
    key = panels.place_of(b), zero.tobytes(), zero.dtype, zero.shape, width, terms
    packed = panels.shared(key, lambda: panels.packed(_constant_words(b, zero, terms), width))
    ready = tape.constant(packed)
    return plan_product(tape, left, ready.restrided([left.shape[-1], b.shape[1]], [0, 0]), 1, ready)


def _left_pairs(tape: CpuTape, a: AbstractArray, zero: AbstractArray) -> AbstractArray:
    terms = tape.apply(lambda e, x, zero: e.subtract(x, zero), [a, zero], _INT16)
    return _joined(tape, terms, _INT32)


def _joined(tape: CpuTape, terms: AbstractArray, word: DType) -> AbstractArray:
    """Return `terms` with neighbours along the last axis joined into words."""
    count = word.itemsize // terms.itemsize
    terms = _in_multiples(tape, terms, -1, count)
    shape = *terms.shape[:-1], ceiling(terms.shape[-1], count)
    return replace(terms, dtype=word, shape=shape, strides=(*terms.strides[:-1], word.itemsize))


def _right_pairs(tape: CpuTape, b: AbstractArray, zero: AbstractArray) -> AbstractArray:
    """Return `b - zero` with neighbouring rows packed into pairs.

    The second term of an odd last pair does not matter, since the left side has 0 there.
    """
    count, even = ceiling(b.shape[-2], 2), _in_multiples(tape, b, -2, 2)
    halves = [even.narrow(-2, first, count, step=2) for first in (0, 1)]
    return tape.apply(_pair_rule, [*halves, zero], _INT32)


def _pair_rule(e: Emitter, first: Element, second: Element, zero: Element) -> Element:
    low = e.bitwise("&", e.subtract(first, zero), e.constant(0xFFFF, zero))
    return e.bitwise("|", low, e.shift("<<", e.subtract(second, zero), e.constant(16, zero)))


def _in_multiples(tape: CpuTape, x: AbstractArray, axis: int, count: int) -> AbstractArray:
    """Return `x` in dense memory, with zeros added along `axis` up to a multiple of `count`."""
    if (length := x.shape[axis]) % count == 0:
        return tape.dense(x)
    pairs: list[tuple[Int, Int]] = [(0, 0)] * x.ndim
    pairs[axis] = 0, count * ceiling(length, count) - length
    return lower_padded(tape, x, pairs, is_dense=True)


def _are_bytes(b: Array, zero: Array) -> bool:
    """Return whether int8 holds all of `b - zero`."""
    if not b.size:
        return True
    ends = np.subtract([b.min(0), b.max(0)], zero, dtype=np.int16)
    return bool(ends.min() >= -128 and ends.max() <= 127)


def _constant_words(b: Array, zero: Array, terms: int) -> Array:
    """Return `b - zero` packed into words. The terms stay bytes if all of them fit in int8."""
    depth, columns = b.shape
    dtype = np.dtype(np.int8 if _are_bytes(b, zero) else np.int16)
    words = np.zeros((-(-depth // terms), columns, terms), dtype)
    for index in range(terms):
        part = b[index::terms]
        words[: len(part), :, index] = np.subtract(part, zero, dtype=np.int16)
    return words.view(f"i{terms * dtype.itemsize}")[:, :, 0]
