"""The product of quantised matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import equal
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape, broadcast
from flowexec.kernels.define import builtin
from flowexec.kernels.math.linalg import batch_matmul_cost, stacked_product

# A sum of this many products of differences between bytes is still exact in float32.
_EXACT_TERMS = 2**24 // 255**2


def _product_shape(a: Shape, b: Shape, a_zero: Shape, b_zero: Shape) -> Shape:
    for what, matrices, zero, inner in (("a", a, a_zero, -1), ("b", b, b_zero, -2)):
        if matrices.rank in (0, 1):
            raise InvalidArgumentError(f"{what} must hold matrices, but has shape {matrices}")
        if zero and len(zero) >= -inner and d.provably_differ(zero[inner], 1):
            raise InvalidArgumentError(f"the zero point of {what} cannot vary within a sum")
    if d.provably_differ(a[-1], b[-2]):
        raise InvalidArgumentError(f"a has {a[-1]} columns but b has {b[-2]} rows")
    a, b = broadcast(a, a_zero), broadcast(b, b_zero)
    return Shape([*broadcast(a[:-2], b[:-2]), a[-2], b[-1]] if a and b else None)


def _shape(c: InferenceContext) -> None:
    c.set_output(0, _product_shape(*map(c.input, range(4))))


def _lower(
    site: Site, a: AbstractArray, b: AbstractArray, a_zero: AbstractArray, b_zero: AbstractArray
) -> AbstractArray:
    if min(a.ndim, b.ndim) < 2:
        raise Unsupported
    tape = site.tape
    [length] = tape.merge(a.shape[-1:], b.shape[-2:-1])
    tape.require(*[equal(size, 1) for size in (*a_zero.shape[-1:], *b_zero.shape[-2:-1])])
    a_zero = a_zero.narrow(-1, 0, 1) if a_zero.ndim >= 1 else a_zero
    b_zero = b_zero.narrow(-2, 0, 1) if b_zero.ndim >= 2 else b_zero
    return tape.multiply_integers(a.narrow(-1, 0, length), b.narrow(-2, 0, length), a_zero, b_zero)


@builtin(
    "fx.MatMulInteger",
    inputs=["a: Ta", "b: Tb", "a_zero: Ta", "b_zero: Tb"],
    outputs=["product: int32"],
    attrs=["Ta: {int8, uint8}", "Tb: {int8, uint8}"],
    shape_fn=_shape,
    lowering=Lowering(_lower, "sum"),
    cost=lambda inputs, output: batch_matmul_cost(inputs[:2], output),
)
def _integer_product(a: Array, b: Array, a_zero: Array, b_zero: Array) -> Any:
    """Return `(a - a_zero) @ (b - b_zero)` for quantised matrices.

    BLAS has no integer products, so this adds up float32 products that are short enough to be
    exact.
    """
    shape: Any = _product_shape(*[Shape(x.shape) for x in (a, b, a_zero, b_zero)]).dims
    total = np.zeros(shape, np.int32)
    for start in range(0, a.shape[-1], _EXACT_TERMS):
        part = slice(start, start + _EXACT_TERMS)
        left = np.subtract(a[..., part], a_zero, dtype=np.float32)
        right = np.subtract(b[..., part, :], b_zero, dtype=np.float32)
        total += stacked_product(np, left, right).astype(np.int32)
    return total
