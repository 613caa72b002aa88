"""Define the ops that run NumPy's ufuncs and sorts for traced code. They have no builders."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import NUMBERS, Array, DType
from flowexec.core.types.shapes import broadcast, normalize_axis
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.elementwise import widened

_NUMBER_OR_BOOL = NUMBERS | {"bool"}


def _result_dtypes(name: str, dtypes: Sequence[DType]) -> tuple[DType, ...]:
    """Return the dtypes that the ufunc called `name` gives for inputs of `dtypes`."""
    # The name may come from a file, so it must lead to nothing but arithmetic on numbers.
    ufunc = vars(np).get(name)
    if not isinstance(ufunc, np.ufunc) or ufunc.signature is not None:
        raise InvalidArgumentError(f"NumPy has no elementwise ufunc called {name!r}")
    if any(dtype.hasobject for dtype in dtypes):
        raise InvalidArgumentError("the inputs must hold numbers or bools, not objects")
    try:
        return ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))[ufunc.nin :]
    except TypeError as error:
        raise InvalidArgumentError(str(error)) from None


def _ufunc_shape(c: InferenceContext) -> None:
    name, index = c.get_attr("ufunc"), c.get_attr("result")
    results = _result_dtypes(name, c.get_attr("Tin"))
    if index >= len(results) or results[index] != c.get_attr("Tout"):
        raise InvalidArgumentError(f"{name} has no result {index} of dtype {c.get_attr('Tout')}")
    c.set_output(0, functools.reduce(broadcast, map(c.input, range(c.num_inputs))))


@builtin(
    "fx.Ufunc",
    inputs=["inputs: Tin"],
    outputs=["output: Tout"],
    attrs=[
        "ufunc: string",
        "result: int >= 0 = 0",
        "Tin: list(type) >= 1",
        type_attr("Tout", _NUMBER_OR_BOOL),
    ],
    shape_fn=_ufunc_shape,
)
def _ufunc(*inputs: Array, ufunc: str, result: int) -> Any:
    results = getattr(np, ufunc)(*inputs)
    return results[result] if isinstance(results, tuple) else results


def _along_axis_shape(c: InferenceContext) -> None:
    if (rank := c.input(0).rank) is not None:
        normalize_axis(c.get_attr("axis"), rank)
    c.set_output(0, c.input(0))


def _accumulate_shape(c: InferenceContext) -> None:
    name, dtype = c.get_attr("ufunc"), c.get_attr("T")
    if _result_dtypes(name, [dtype, dtype]) != (dtype,):
        raise InvalidArgumentError(f"{name} does not keep the dtype {dtype}")
    _along_axis_shape(c)


@builtin(
    "fx.UfuncAccumulate",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=["ufunc: string", "axis: int = 0", type_attr("T", _NUMBER_OR_BOOL)],
    shape_fn=_accumulate_shape,
)
def _accumulate(x: Array, *, ufunc: str, axis: int) -> Any:
    return getattr(np, ufunc).accumulate(x, axis, x.dtype)


def _sort_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 32 * math.prod(output)


@builtin(
    "fx.Sort",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=["axis: int = -1", "stable: bool = false", type_attr("T", _NUMBER_OR_BOOL)],
    shape_fn=_along_axis_shape,
    cost=_sort_cost,
)
def _sort(x: Array, *, axis: int, stable: bool) -> Any:
    # NumPy's sort does not know the NaN of bfloat16, so it is given float32.
    return np.sort(widened(x), axis, stable=stable).astype(x.dtype, copy=False)


@builtin(
    "fx.ArgSort",
    inputs=["input: T"],
    outputs=["output: int64"],
    attrs=["axis: int = -1", type_attr("T", _NUMBER_OR_BOOL)],
    shape_fn=_along_axis_shape,
    cost=_sort_cost,
)
def _argsort(x: Array, *, axis: int) -> Any:
    return np.argsort(widened(x), normalize_axis(axis, x.ndim), stable=True)
