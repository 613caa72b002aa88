"""Define the running sums and products."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import NUMBERS, Array
from flowexec.core.types.shapes import normalize_axis
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import flat_unless_axis
from flowexec.kernels.define import INDEX_TYPE, builtin, type_attr
from flowexec.kernels.inputs import axis_in, elements, known_ints
from flowexec.kernels.math.accumulating import running_dtype


def _scan_shape(c: InferenceContext) -> None:
    rank, axis = c.input(0).rank, known_ints(c, 1, "the axis", 0)
    if rank == 0:
        raise InvalidArgumentError("a scalar has no axis to run along")
    if rank is not None and axis is not None:
        normalize_axis(axis[0], rank)
    c.set_output(0, c.input(0))


def _define_scan(name: str, on_dims: Callable[[Dim, Dim], Dim], start: Dim) -> None:
    def value(c: InferenceContext) -> Any:
        def scan_row(row: Array) -> Array:
            order = -1 if c.get_attr("reverse") else 1
            totals = list(itertools.accumulate([start, *row[::order]], on_dims))
            return np.array(totals[:-1] if c.get_attr("exclusive") else totals[1:], object)[::order]

        x, axis = elements(c, 0), c.input_value(1)
        if x is None or axis is None or not x.size:
            return None
        return np.apply_along_axis(scan_row, axis.item(), x)

    @builtin(
        name,
        inputs=["x: T", "axis: Tidx"],
        outputs=["out: T"],
        attrs=[
            "exclusive: bool = false",
            "reverse: bool = false",
            type_attr("T", NUMBERS),
            f"Tidx: {INDEX_TYPE}",
        ],
        shape_fn=_scan_shape,
        value_fn=value,
        host_memory=["axis"],
    )
    def scan(x: Array, axis: Array, *, xp: ModuleType, exclusive: bool, reverse: bool) -> Any:
        along = axis_in(axis, "the axis", x.ndim)
        result = xp.empty(x.shape, running_dtype(x.dtype, x.shape[along]))
        terms, totals = (a.swapaxes(0, along)[:: -1 if reverse else 1] for a in (x, result))
        if exclusive:
            totals[:1] = start
            terms, totals = terms[:-1], totals[1:]
        accumulate = getattr(xp, name.lower())
        if xp is np:
            accumulate(terms, 0, result.dtype, out=totals)
        elif terms.size:  # CuPy scans in place, in a dense array.
            totals[...] = accumulate(terms, 0, result.dtype)
        return result.astype(x.dtype, copy=False)


def _build(
    op: str, x: TensorLike, axis: int | Tensor | None, name: str | None, **attrs: bool
) -> Tensor:
    with all_or_nothing(op, name, x, axis):
        x, axis = flat_unless_axis(x, axis)
        return add_node(op, x, axis, name=name, **attrs)


_define_scan("Cumsum", d.add, 0)


def cumsum(
    x: TensorLike,
    axis: int | Tensor | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the running sum along `axis`, or of `x` flattened, in the dtype of `x`.

    `exclusive` leaves each element out of its own total, and `reverse` starts from the end.
    """
    return _build("Cumsum", x, axis, name, exclusive=exclusive, reverse=reverse)


_define_scan("Cumprod", d.multiply, 1)


def cumprod(
    x: TensorLike,
    axis: int | Tensor | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the running product along `axis`, or of `x` flattened, in the dtype of `x`.

    `exclusive` leaves each element out of its own product, and `reverse` starts from the end.
    """
    return _build("Cumprod", x, axis, name, exclusive=exclusive, reverse=reverse)
