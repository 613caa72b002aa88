"""The launch of a product of 8-bit integers.

Each side has its zero point taken off first, which leaves numbers that int16 holds. Neighbouring
terms of a sum are then joined into pairs, and those are the elements of an ordinary product.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from flowexec.backends.cpu import kernels, panels
from flowexec.backends.cpu.loops import run_rule
from flowexec.backends.cpu.sums import Sum, plan_product
from flowexec.backends.statements import as_constant
from flowexec.core.dtypes import Array
from flowexec.core.emitter import Element, Emitter
from flowexec.core.lowering import AbstractArray
from flowexec.core.lowering.integers import ceiling

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

_INT16, _INT32 = np.dtype(np.int16), np.dtype(np.int32)


def plan_integer_product(
    tape: CpuTape, a: AbstractArray, b: AbstractArray, a_zero: AbstractArray, b_zero: AbstractArray
) -> Sum:
    left = _left_pairs(tape, a, a_zero)
    matrix, zero = as_constant(b), as_constant(b_zero)
    if matrix is not None and zero is not None and max(matrix.ndim, zero.ndim) == 2:
        width = kernels.target().panel_bytes // _INT32.itemsize
        columns = np.broadcast_shapes(matrix.shape, zero.shape)[1]
        key = panels.place_of(matrix), zero.tobytes(), width
        packed = panels.shared(key, lambda: panels.packed(_constant_pairs(matrix, zero), width))
        outline = b.restrided([left.shape[-1], columns], [0, 0])
        return plan_product(tape, left, outline, 1, tape.constant(packed))
    return plan_product(tape, *tape.with_same_batches(left, _right_pairs(tape, b, b_zero)), 1)


def _left_pairs(tape: CpuTape, a: AbstractArray, zero: AbstractArray) -> AbstractArray:
    terms = run_rule(tape, lambda e, x, zero: e.subtract(x, zero), [a, zero], _INT16)
    terms = _dense_and_even(tape, terms, -1)
    shape, strides = (*terms.shape[:-1], ceiling(a.shape[-1], 2)), (*terms.strides[:-1], 4)
    return replace(terms, dtype=_INT32, shape=shape, strides=strides)


def _right_pairs(tape: CpuTape, b: AbstractArray, zero: AbstractArray) -> AbstractArray:
    """The second term of an odd last pair does not matter, since the left side has 0 there."""
    count, even = ceiling(b.shape[-2], 2), _dense_and_even(tape, b, -2)
    halves = [even.narrow(-2, first, count, step=2) for first in (0, 1)]
    return run_rule(tape, _pair_rule, [*halves, zero], _INT32)


def _pair_rule(e: Emitter, first: Element, second: Element, zero: Element) -> Element:
    low = e.bitwise("&", e.subtract(first, zero), e.constant(0xFFFF, zero))
    return e.bitwise("|", low, e.shift("<<", e.subtract(second, zero), e.constant(16, zero)))


def _dense_and_even(tape: CpuTape, x: AbstractArray, axis: int) -> AbstractArray:
    """Return `x` in dense memory, with a zero added along `axis` if its size there is odd."""
    shape, length = list(x.shape), x.shape[axis]
    if length % 2 == 0:
        return tape.dense(x)
    shape[axis] = 2 * ceiling(length, 2)
    result = tape.empty(shape, x.dtype)
    tape.copy(result.narrow(axis, 0, length), x)
    tape.copy(result.narrow(axis, length, length % 2), tape.constant(np.zeros((), x.dtype)))
    return result


def _constant_pairs(b: Array, zero: Array) -> Array:
    """Return the pairs of a matrix. Its terms stay bytes if all of them fit, as is usual."""
    terms = np.subtract(b, zero, dtype=np.int16)
    are_bytes = terms.min(initial=0) >= -128 and terms.max(initial=0) <= 127
    depth, columns = terms.shape
    pairs = np.zeros(((depth + 1) // 2, columns, 2), np.int8 if are_bytes else np.int16)
    pairs[:, :, 0], pairs[: depth // 2, :, 1] = terms[::2], terms[1::2]
    return pairs.view(_INT16 if are_bytes else _INT32)[:, :, 0]
