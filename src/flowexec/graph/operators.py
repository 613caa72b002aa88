"""Build the operators that choose their op by the dtypes or the ranks of their operands.

`Tensor`'s operators and the builders, such as `fx.matmul`, share these functions.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.array_likes import as_array
from flowexec.core.types.arrays import convert
from flowexec.core.types.dtypes import DType
from flowexec.graph.building import add_node, all_or_nothing, size_as_tensor, stacked
from flowexec.graph.size_tensors import holds_sizes
from flowexec.graph.tensor import Tensor, TensorLike

_FOR_BOOLS = {
    "BitwiseAnd": "LogicalAnd",
    "BitwiseOr": "LogicalOr",
    "BitwiseXor": "NotEqual",
    "Invert": "LogicalNot",
}


def _dtypes(*operands: TensorLike) -> list[DType]:
    """Return the dtypes of the tensors among `operands`, or of all operands if none is a tensor.

    Plain operands do not count beside a tensor, since they take its dtype.
    """
    tensors = [x.dtype for x in operands if isinstance(x, Tensor)]
    return tensors or [as_array(0 if holds_sizes(x) else x).dtype for x in operands]


def _rank(x: TensorLike) -> int | None:
    return x.shape.rank if isinstance(x, Tensor) else as_array(x).ndim


def absolute(x: TensorLike, name: str | None = None) -> Tensor:
    with all_or_nothing("Abs", name, x):
        (dtype,) = _dtypes(x := stacked(x))
        if dtype.kind == "c":
            return add_node("ComplexAbs", x, Tout=f"float{4 * dtype.itemsize}", name=name)
        return add_node("Identity" if dtype.kind == "u" else "Abs", x, name=name)


def bitwise(op: str, *operands: TensorLike, name: str | None = None) -> Tensor:
    with all_or_nothing(op, name, *operands):
        operands = tuple(map(stacked, operands))
        on_bools = all(dtype.kind == "b" for dtype in _dtypes(*operands))
        return add_node(_FOR_BOOLS[op] if on_bools else op, *operands, name=name)


def divide(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Return `x / y`. Integer operands are cast to float64 first, as they are in NumPy."""
    with all_or_nothing("RealDiv", name, x, y):
        operands = [stacked(x), stacked(y)]
        if all(dtype.kind in "iu" for dtype in _dtypes(*operands)):
            operands = list(map(_as_float64, operands))
        return add_node("RealDiv", *operands, name=name)


def _as_float64(x: TensorLike) -> TensorLike:
    if holds_sizes(x):
        return size_as_tensor(x, "float64")  # type: ignore[no-any-return]
    if isinstance(x, Tensor):
        return add_node("Cast", x, DstT="float64")
    return convert(x, np.dtype("float64"))


def reverse_axes(x: Tensor) -> Tensor:
    with all_or_nothing("Transpose", None, x):
        return add_node("Transpose", x, list(reversed(range(x.ndim))))


def matmul(
    a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, name: str | None = None
) -> Tensor:
    with all_or_nothing("MatMul", name, a, b):
        a, b = stacked(a), stacked(b)
        ranks = _rank(a), _rank(b)
        if 0 in ranks:
            raise InvalidArgumentError("a scalar has no matrix product; multiply with * instead")
        if 1 not in ranks:
            return _of_matrices(a, b, transpose_a, transpose_b, name)
        # A vector is a matrix of one row or one column, and that axis is dropped afterwards.
        if ranks[0] == 1:
            a, transpose_a = _expanded(a, 0), False
        if ranks[1] == 1:
            b, transpose_b = _expanded(b, 1), False
        added = [axis for axis, rank in zip((-2, -1), ranks, strict=True) if rank == 1]
        product = _of_matrices(a, b, transpose_a, transpose_b, None)
        return add_node("Squeeze", product, squeeze_dims=added, name=name)


def _expanded(vector: Any, axis: int) -> Any:
    """Return `vector` as a matrix, with a new axis at `axis`.

    A list stays a list and an array stays an array, so that its dtype is chosen by the usual rules.
    """
    if isinstance(vector, Tensor):
        return add_node("ExpandDims", vector, axis)
    if isinstance(vector, list | tuple | range) and vector:
        return [[item] for item in vector] if axis else [vector]
    return np.expand_dims(as_array(vector), axis)


def _of_matrices(a: Any, b: Any, transpose_a: bool, transpose_b: bool, name: str | None) -> Tensor:
    if _rank(a) == _rank(b) == 2:
        return add_node("MatMul", a, b, transpose_a=transpose_a, transpose_b=transpose_b, name=name)
    if (transpose_a or transpose_b) and any(dtype.kind == "c" for dtype in _dtypes(a, b)):
        # BatchMatMulV2 would conjugate as it transposed.
        left, right = "ki" if transpose_a else "ik", "jk" if transpose_b else "kj"
        return add_node("Einsum", [a, b], equation=f"...{left},...{right}->...ij", name=name)
    return add_node("BatchMatMulV2", a, b, adj_x=transpose_a, adj_y=transpose_b, name=name)
