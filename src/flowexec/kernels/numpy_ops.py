"""The ops that traced NumPy code needs and TensorFlow lacks. They have no builders."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.dtypes import NUMBERS, REALS, Array, DType
from flowexec.core.emitter import Reduction
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.core.shapes import Shape, broadcast, normalize_axis
from flowexec.kernels import reductions
from flowexec.kernels.define import INDEX_TYPE, builtin, type_attr
from flowexec.kernels.elementwise import widened
from flowexec.kernels.inputs import distinct_axes, ints, known_ints

_NUMBER_OR_BOOL = NUMBERS | {"bool"}


def _result_dtypes(name: str, dtypes: Sequence[DType]) -> tuple[DType, ...]:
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
    "Ufunc",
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
    "UfuncAccumulate",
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
    "Sort",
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
    "ArgSort",
    inputs=["input: T"],
    outputs=["output: int64"],
    attrs=["axis: int = -1", type_attr("T", _NUMBER_OR_BOOL)],
    shape_fn=_along_axis_shape,
    cost=_sort_cost,
)
def _argsort(x: Array, *, axis: int) -> Any:
    return np.argsort(widened(x), normalize_axis(axis, x.ndim), stable=True)


def require_elements(shape: Shape, axes: list[int]) -> None:
    """Refuse to find the extremes along an axis that is known to be empty."""
    for axis in distinct_axes(axes, len(shape)) if shape else ():
        if shape[axis] == 0:
            raise InvalidArgumentError(
                f"axis {axis} is empty, so it has no largest or smallest element; give initial="
            )


def _extreme_shape(c: InferenceContext) -> None:
    require_elements(c.input(0), known_ints(c, 1, "the axes", 0, 1) or [])
    reductions._reduction_shape(c)


def _define_extreme(name: str, how: Reduction) -> None:
    """Define Max or Min over again, to fail on an empty axis.

    A check in a node of its own would split the fused loop of a softmax. Native code leaves empty
    tensors to this kernel, so it needs no check.
    """

    @builtin(
        name,
        inputs=["input: T", "reduction_indices: Tidx"],
        outputs=["output: T"],
        attrs=["keep_dims: bool = false", type_attr("T", REALS), f"Tidx: {INDEX_TYPE}"],
        shape_fn=_extreme_shape,
        host_memory=["reduction_indices"],
        row_fusion=functools.partial(reductions._row_fusion, how),
        lowering=reductions._lowering(how),
    )
    def extreme(x: Array, indices: Array, *, xp: ModuleType, keep_dims: bool) -> Any:
        if not x.size:
            require_elements(Shape(x.shape), ints(indices, "the axes", 0, 1))
        kernel = reductions._max if how == "max" else reductions._min
        return kernel(x, indices, xp=xp, keep_dims=keep_dims)


_define_extreme("AMax", "max")
_define_extreme("AMin", "min")
