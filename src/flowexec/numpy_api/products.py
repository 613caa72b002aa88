"""This module has the rules for matrix products and `einsum`."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dims import as_int
from flowexec.core.types.dtypes import name_of
from flowexec.graph import operators
from flowexec.graph.tensor import Tensor
from flowexec.kernels.math import contraction
from flowexec.numpy_api import shapes
from flowexec.numpy_api.dispatch import rule
from flowexec.numpy_api.operands import (
    ask_numpy,
    axes_of,
    broadcast_along,
    flat,
    numpy_dtype,
    promoted_arrays,
    require_numbers,
    stand_in,
    strong,
    tensor,
)
from flowexec.numpy_api.ufuncs import apply, loop_dtypes

# NumPy numbers the labels of a sublist in this order, and sorts an implied output by it.
_LABELS = string.ascii_uppercase + string.ascii_lowercase
# The ops lack these dtypes, so they compute in wider ones. A wider integer wraps to the same bits
# when it is cast back, and a count of the true terms is zero only if none is true.
_COMPUTED_IN = {"bool": "float32", "int8": "int32", "int16": "int32"}


def _multiplied(build: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
    """Call `build`, the builder of a product, in a dtype that its op has, and cast the result back.

    All the operands must have the same dtype.
    """
    require_numbers(dtype := operands[0].dtype)
    working = _COMPUTED_IN.get(name_of(dtype), dtype)
    return tensor(build(*[tensor(x, working) for x in operands]), dtype)


def _by_equation(equation: str, operands: Sequence[Tensor]) -> Tensor:
    return _multiplied(lambda *tensors: contraction.einsum(equation, *tensors), operands)


@rule(np.linalg.matmul)
def matmul(x1: Any, x2: Any, *, dtype: Any = None) -> Tensor:
    operands = [strong(x1), strong(x2)]
    dtypes = loop_dtypes(np.matmul, operands, dtype)
    x, y = map(tensor, operands, dtypes)
    if not x.shape and y.ndim in (1, 2):  # `@` would fail in the run if x turned out a vector.
        return _by_equation("...i,i->..." if y.ndim == 1 else "...i,ij->...j", [x, y])
    if 0 in (x.ndim, y.ndim):
        raise InvalidArgumentError("a scalar has no matrix product; use np.multiply")
    return _multiplied(operators.matmul, [x, y])


def _conjugate(x: Tensor) -> Tensor:
    return apply(np.conjugate, x) if x.dtype.kind == "c" else x


def matvec(x1: Any, x2: Any) -> Tensor:
    return _by_equation("...ij,...j->...i", promoted_arrays([x1, x2]))


def vecmat(x1: Any, x2: Any) -> Tensor:
    x, y = promoted_arrays([x1, x2])
    return _by_equation("...i,...ij->...j", [_conjugate(x), y])


@rule(np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Tensor:
    x, y = (shapes.moveaxis(x, axis, -1) for x in promoted_arrays([x1, x2]))
    return _by_equation("...i,...i->...", [_conjugate(x), y])


@rule(np.vdot)
def vdot(a: Any, b: Any) -> Tensor:
    x, y = map(flat, promoted_arrays([a, b]))
    return matmul(_conjugate(x), y)


@rule(np.dot)
def dot(a: Any, b: Any, out: None = None) -> Tensor:
    x, y = promoted_arrays([a, b])
    if x.ndim == 0 or y.ndim == 0:
        return apply(np.multiply, x, y)
    return tensordot(x, y, (-1, max(y.ndim - 2, 0)))


@rule(np.inner)
def inner(a: Any, b: Any) -> Tensor:
    x, y = promoted_arrays([a, b])
    if x.ndim == 0 or y.ndim == 0:
        return apply(np.multiply, x, y)
    return tensordot(x, y, (-1, -1))


@rule(np.outer)
def outer(a: Any, b: Any, out: None = None) -> Tensor:
    x, y = map(flat, promoted_arrays([a, b]))
    return apply(np.multiply, x[:, None], y)


@rule(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    x, y = promoted_arrays([a, b])
    if (count := as_int(axes)) is not None:
        axes = range(-count, 0), range(count)
    if isinstance(axes, Tensor) or len(axes) != 2:
        raise InvalidArgumentError(f"axes is an int, or the axes of a and of b, not {axes!r}")
    x_axes, y_axes = axes_of(x.ndim, axes[0]), axes_of(y.ndim, axes[1])
    if len(x_axes) != len(y_axes):
        raise InvalidArgumentError(f"{len(x_axes)} axes of a cannot meet {len(y_axes)} of b")
    # A matrix product can be compiled, whereas Einsum cannot.
    if x_axes == [x.ndim - 1] and y.ndim <= 2:
        return matmul(x, shapes.moveaxis(y, y_axes, 0))
    left, right = list(_LABELS[: x.ndim]), list(_LABELS[x.ndim :][: y.ndim])
    for x_axis, y_axis in zip(x_axes, y_axes, strict=True):
        right[y_axis] = left[x_axis]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return _by_equation(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", [x, y])


def _term(sublist: Any) -> str:
    if any(label is not ... and as_int(label) not in range(len(_LABELS)) for label in sublist):
        raise InvalidArgumentError(f"a label is ... or an int from 0 to 51, but got {sublist!r}")
    return "".join("..." if label is ... else _LABELS[label] for label in sublist)


@rule(np.einsum)
def einsum(*arguments: Any, dtype: Any = None, optimize: Any = False) -> Tensor:
    if isinstance(arguments[0], str):
        equation, values = arguments[0].replace(" ", ""), arguments[1:]
    else:  # Each operand is followed by its labels, and those of the output may come last.
        values = arguments[: len(arguments) // 2 * 2 : 2]
        equation = ",".join(map(_term, arguments[1::2]))
        equation += f"->{_term(arguments[-1])}" if len(arguments) % 2 else ""
    dtype = None if dtype is None else numpy_dtype(dtype)
    operands = promoted_arrays(values, dtype)
    if all(x.shape for x in operands):
        # NumPy's einsum lacks bfloat16, and here it is asked only about the equation.
        ask_numpy(np.einsum, equation, *[stand_in(x).astype(bool) for x in operands])
        operands = _broadcast_by_label(equation, operands)
    return _by_equation(equation, operands)


def _broadcast_by_label(equation: str, operands: list[Tensor]) -> list[Tensor]:
    """Return the operands with the axes that share a label broadcast against each other.

    NumPy broadcasts any labelled axis of size 1, whereas Einsum broadcasts only under an ellipsis.
    """
    inputs = equation.partition("->")[0]
    terms, _ = contraction.axis_labels(f"{inputs}->...", [x.ndim for x in operands])
    axes = [
        [term.index(label) if term.count(label) == 1 else -1 for term in terms]
        for label in sorted(set(inputs) - {",", "."})
    ]
    return broadcast_along(operands, axes)
