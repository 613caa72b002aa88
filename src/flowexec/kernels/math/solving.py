"""Define determinants, inverses, Cholesky factors and linear solvers, for stacks of matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import most_precise, provably_differ
from flowexec.core.types.dtypes import COMPLEX, Array
from flowexec.core.types.shapes import Shape, broadcast
from flowexec.kernels.define import builtin, type_attr

_TYPE = type_attr("T", COMPLEX | {"float32", "float64"})
_ADJOINT = "adjoint: bool = false"


def _square(x: Shape) -> Shape:
    """Return the shape `x`, unless it is known not to be that of square matrices."""
    if x.rank in (0, 1) or provably_differ(x[-1], x[-2]):
        raise InvalidArgumentError(f"it needs square matrices, but got shape {x}")
    return x


def _solution(matrices: Shape, sides: Shape, broadcasts: bool) -> Shape:
    """Return the shape of the solution for `matrices` and the right-hand `sides`."""
    if sides.rank in (0, 1) or provably_differ(_square(matrices)[-1], sides[-2]):
        raise InvalidArgumentError(f"matrices of shape {matrices} cannot solve for shape {sides}")
    if matrices.dims is None or sides.dims is None:
        return Shape(None)
    batch = broadcast(matrices[:-2], sides[:-2]) if broadcasts else matrices[:-2].merge(sides[:-2])
    return Shape([*batch, most_precise(sides[-2], matrices[-1]), sides[-1]])


def _define(
    name: str, inputs: list[str], *attrs: str, broadcasts: bool = False
) -> Callable[[Any], Any]:
    def shape_fn(c: InferenceContext) -> None:
        x = _square(c.input(0))
        c.set_output(0, _solution(x, c.input(1), broadcasts) if c.num_inputs > 1 else x)

    return builtin(
        f"fx.{name}",
        inputs=[f"{x}: T" for x in inputs],
        outputs=["output: T"],
        attrs=[_TYPE, *attrs],
        shape_fn=shape_fn,
        cost=lambda inputs, output: math.prod(output) * max(inputs[0][-1:], default=1),
    )


@builtin(
    "fx.MatrixDeterminant",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=[_TYPE],
    shape_fn=lambda c: c.set_output(0, _square(c.input(0))[:-2]),
    cost=lambda inputs, output: math.prod(inputs[0]) * max(inputs[0], default=1),
)
def _determinant(x: Array) -> Any:
    return np.linalg.det(x)


def _unless_singular(solver: Callable[..., Any], x: Array, adjoint: bool, *others: Array) -> Any:
    _square(Shape(x.shape))
    try:
        return solver(x.mT.conj() if adjoint else x, *others)
    except np.linalg.LinAlgError:
        raise InvalidArgumentError("a matrix is not invertible") from None


@_define("MatrixInverse", ["input"], _ADJOINT)
def _inverse(x: Array, *, adjoint: bool) -> Any:
    return _unless_singular(np.linalg.inv, x, adjoint)


@_define("MatrixSolve", ["matrix", "rhs"], _ADJOINT)
def _solve(x: Array, sides: Array, *, adjoint: bool) -> Any:
    _solution(Shape(x.shape), Shape(sides.shape), broadcasts=False)
    return _unless_singular(np.linalg.solve, x, adjoint, sides)


@_define(
    "MatrixTriangularSolve", ["matrix", "rhs"], "lower: bool = true", _ADJOINT, broadcasts=True
)
def _solve_triangular(x: Array, sides: Array, *, lower: bool, adjoint: bool) -> Any:
    _solution(Shape(x.shape), Shape(sides.shape), broadcasts=True)
    return _unless_singular(np.linalg.solve, np.tril(x) if lower else np.triu(x), adjoint, sides)


@_define("Cholesky", ["input"])
def _cholesky(x: Array) -> Any:
    """Return the Cholesky factor of each matrix.

    As in TensorFlow, a matrix that is not positive definite gets a factor of NaN.
    """
    _square(Shape(x.shape))
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        return np.stack(list(map(_cholesky, x))) if x.ndim > 2 else np.tril(np.full_like(x, np.nan))
