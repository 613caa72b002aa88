"""Matrix products."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from flowexec.core import dims as d
from flowexec.core.dtypes import NUMBERS, Array, accumulator
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, require_rank, type_attr

# BLAS does about this many multiply-adds in the time of one elementwise operation.
_BLAS_ADVANTAGE = 8


def _matmul_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "a", 2)
    require_rank(c.input(1), "b", 2)
    rows, columns = c.input(0).with_rank(2)[:: -1 if c.get_attr("transpose_a") else 1]
    inner, width = c.input(1).with_rank(2)[:: -1 if c.get_attr("transpose_b") else 1]
    if d.provably_differ(columns, inner):
        raise InvalidArgumentError(f"a has {columns} columns but b has {inner} rows")
    c.set_output(0, [rows, width])


def _matmul_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    # (m*k) * (k*n) * (m*n) is the square of m*k*n, however a and b are transposed.
    sizes = [math.prod(shape) for shape in (*inputs, output)]
    return max(math.isqrt(math.prod(sizes)) // _BLAS_ADVANTAGE, *sizes)


@builtin(
    "MatMul",
    inputs=["a: T", "b: T"],
    outputs=["product: T"],
    attrs=[
        "transpose_a: bool = false",
        "transpose_b: bool = false",
        type_attr("T", NUMBERS - {"int8", "int16"}),
        "grad_a: bool = false",
        "grad_b: bool = false",
    ],
    shape_fn=_matmul_shape,
    cost=_matmul_cost,
)
def _matmul(a: Array, b: Array, *, xp: ModuleType, transpose_a: bool, transpose_b: bool) -> Any:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgumentError("a and b must be matrices")
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    if a.itemsize > 2:
        return xp.matmul(a, b)
    wide = accumulator(a.dtype)
    return xp.matmul(a.astype(wide), b.astype(wide)).astype(a.dtype)


def matmul(
    a: TensorLike,
    b: TensorLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """`a @ b`: an [m, k] matrix times a [k, n] one, each transposed first if asked."""
    return add_node("MatMul", a, b, transpose_a=transpose_a, transpose_b=transpose_b, name=name)
