"""These rules build matrix products and determinants."""

from __future__ import annotations

from flowexec.core.types.dtypes import is_float
from flowexec.formats.onnx.rules.operands import cast, widened
from flowexec.formats.onnx.rules.table import rule
from flowexec.graph.building import add_node
from flowexec.graph.operators import matmul
from flowexec.graph.tensor import Tensor
from flowexec.kernels.math.contraction import einsum


@rule("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@rule("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    y = matmul(a, b, bool(transA), bool(transB))
    if not is_float(a.dtype) and (alpha % 1 or beta % 1):
        y, c = cast(y, "float64"), None if c is None else cast(c, "float64")
    factors = [factor if is_float(y.dtype) else int(factor) for factor in (alpha, beta)]
    if alpha != 1:
        y = y * factors[0]
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * factors[1])
    return cast(y, a.dtype)


@rule("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation.replace(" ", ""), *operands)


@rule("Det")
def _determinant(x: Tensor) -> Tensor:
    return cast(add_node("fx.MatrixDeterminant", widened(x)), x.dtype)
