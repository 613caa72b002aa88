"""Define the ops that give evenly spaced numbers."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import at_most, ceiling, equal, less, maximum, select
from flowexec.core.types import dims as d
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import (
    FLOATS,
    REALS,
    Array,
    DTypeLike,
    accumulator,
    as_dtype,
    is_float,
)
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import as_tensor, common_dtype, in_dtype
from flowexec.kernels.define import INDEX_TYPE, builtin, type_attr
from flowexec.kernels.inputs import ints, known_size, require_rank
from flowexec.kernels.value_functions import magnitude, negated

_SCALARS = ("start", "limit", "delta")


def _length(start: Array, limit: Array, delta: Array) -> int:
    """Return the number of elements in a range, and refuse a `delta` that never reaches `limit`."""
    first, last, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise InvalidArgumentError("delta cannot be zero")
    if first > last if step > 0 else first < last:
        raise InvalidArgumentError(f"a delta of {step} leads from {first} away from {last}")
    if start.dtype.kind in "iu":
        return int(-((first - last) // step))
    steps = float((limit - start) / delta)  # TensorFlow also rounds this to the dtype.
    if not math.isfinite(steps):
        raise InvalidArgumentError(f"cannot count the steps of {step} from {first} to {last}")
    return math.ceil(steps)


def _scalars(c: InferenceContext) -> list[Dim]:
    return [(c.input_dims(index) or [None])[0] for index in range(3)]


def _range_shape(c: InferenceContext) -> None:
    for index, what in enumerate(_SCALARS):
        require_rank(c.input(index), what, 0)
    known = [value for index in range(3) if (value := c.input_value(index)) is not None]
    length: Dim = None
    if len(known) == 3:
        length = QUIET.copy().run(_length, *known)
    elif c.get_attr("Tidx").kind == "i":
        start, limit, delta = _scalars(c)
        length = _count_steps(d.subtract(limit, start), delta)
    c.set_output(0, [None if isinstance(length, int) and length < 0 else length])


def _count_steps(span: Dim, delta: Dim) -> Dim:
    """Return `ceil(span / delta)`. The run refuses a delta that is 0 or has the wrong sign."""
    if (exact := d.quotient(span, delta)) is not None:
        return exact
    if d.never_negative(negated(delta)):
        span, delta = negated(span), negated(delta)
    elif not d.never_negative(delta):
        span, delta = magnitude(span), magnitude(delta)
    return d.ceil_divide(span, delta)


def _range_value(c: InferenceContext) -> list[Dim]:
    (start, _, delta), (length,) = _scalars(c), c._outputs[0].as_list()
    return [d.add(start, d.multiply(index, delta)) for index in range(length or 0)]


def _lower_range(site: Site, *scalars: Array) -> AbstractArray:
    if (dtype := site.attrs["Tidx"]).kind != "i":
        raise Unsupported
    start, limit, delta = (ints(x, what, 0)[0] for x, what in zip(scalars, _SCALARS, strict=True))
    span = select(less(0, delta), limit - start, start - limit)
    site.tape.require(1 - equal(delta, 0), at_most(0, span))
    return site.tape.count(start, delta, ceiling(span, maximum(delta, -delta)), dtype)


@builtin(
    "Range",
    inputs=[f"{what}: Tidx" for what in _SCALARS],
    outputs=["output: Tidx"],
    attrs=[f"{type_attr('Tidx', REALS - {'uint8'})} = DT_INT32"],
    shape_fn=_range_shape,
    value_fn=_range_value,
    host_memory=_SCALARS,
    lowering=Lowering(_lower_range, "other"),
)
def _range(start: Array, limit: Array, delta: Array, *, xp: ModuleType) -> Any:
    for scalar, what in zip((start, limit, delta), _SCALARS, strict=True):
        require_rank(scalar.shape, what, 0)
    # Counting in a narrow dtype would stall or overflow.
    steps = xp.arange(_length(start, limit, delta)).astype(accumulator(start.dtype), copy=False)
    return (start[()] + steps * delta[()]).astype(start.dtype, copy=False)


def arange(
    start: TensorLike,
    stop: TensorLike | None = None,
    step: TensorLike = 1,
    dtype: DTypeLike | None = None,
    *,
    name: str | None = None,
) -> Tensor:
    """Return the numbers from `start` up to but not including `stop`, in steps of `step`.

    With one argument, the range runs from 0 to that argument. It is empty if `step` leads away from
    `stop`.
    """
    with all_or_nothing("Range", name, start, stop, step):
        given = [0, start, step] if stop is None else [start, stop, step]
        if dtype is None:
            dtype = common_dtype(given)
        elif is_float(as_dtype(dtype)) and _counts_in_integers(given):
            # A size that has been cast to a float is lost to inference, and may be rounded too.
            return add_node("Cast", arange(start, stop, step, "int64"), DstT=dtype, name=name)
        else:
            given = [in_dtype(x, as_dtype(dtype)) if isinstance(x, Tensor) else x for x in given]
        first, last, delta = (as_tensor(x, dtype) for x in given)
        return add_node("Range", first, _clamped_stop(first, last, delta), delta, name=name)


def _counts_in_integers(given: list[TensorLike]) -> bool:
    """Return whether `given` includes a tensor, and holds only integers that fit int64."""
    tensors = [x for x in given if isinstance(x, Tensor)]
    numbers = [d.as_int(x) for x in given if not isinstance(x, Tensor)]
    are_small = all(number is not None and abs(number) < 2**63 for number in numbers)
    return are_small and {x.dtype.kind for x in tensors} == {"i"}


def _clamped_stop(start: Tensor, stop: Tensor, step: Tensor) -> Tensor:
    """Return `stop`, or `start` if `step` leads away from `stop`, which the op would refuse."""
    # Range's shape relies on the values looked at here, so a feed cannot change them.
    first, last, delta = (
        x._facts.value.item() if x._facts.value is not None and x.shape.rank == 0 else None
        for x in (start, stop, step)
    )
    if isinstance(delta, int | float):
        rises = delta > 0
    elif not (rises := d.never_negative(delta)) and not d.never_negative(negated(delta)):
        return add_node("SelectV2", (stop > start) == (step > 0), stop, start)
    if first is not None and last is not None:
        span = last - first if rises else first - last
        if span >= 0 if isinstance(span, float) else d.never_negative(span):
            return stop
    return add_node("Maximum" if rises else "Minimum", start, stop)


def _lin_space_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "start", 0)
    require_rank(c.input(1), "stop", 0)
    if (count := known_size(c, 2, "num")) == 0:
        raise InvalidArgumentError("num must be positive")
    c.set_output(0, [count])


@builtin(
    "LinSpace",
    inputs=["start: T", "stop: T", "num: Tidx"],
    outputs=["output: T"],
    attrs=[type_attr("T", FLOATS), f"Tidx: {INDEX_TYPE}"],
    shape_fn=_lin_space_shape,
    host_memory=["start", "stop", "num"],
)
def _lin_space(start: Array, stop: Array, num: Array, *, xp: ModuleType) -> Any:
    (count,), wide = ints(num, "num", 0), accumulator(start.dtype)
    if start.ndim or stop.ndim or count < 1:
        raise InvalidArgumentError("start and stop must be scalars, and num positive")
    step = (stop.astype(wide) - start) / max(count - 1, 1)
    values = (start + xp.arange(count).astype(wide) * step).astype(start.dtype, copy=False)
    values[-1], values[0] = stop, start
    return values
