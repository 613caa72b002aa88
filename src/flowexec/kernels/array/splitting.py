"""Define the ops that cut a tensor into several views of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site
from flowexec.core.ops.lowering.integers import equal, select
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape, normalize_axis
from flowexec.graph.building import all_or_nothing, is_list
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import add_outputs, as_tensor, static_axis
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import axis_in, elements, ints, known_ints, require_axes, require_rank


def _pieces(x: Array, axis: int, sizes: Iterable[Any]) -> list[Array]:
    before = (slice(None),) * axis
    ends = itertools.accumulate(sizes, initial=0)
    return [x[(*before, slice(start, stop))] for start, stop in itertools.pairwise(ends)]


def _set_pieces(
    c: InferenceContext, x: Shape, axis_input: int, sizes_for: Callable[[Dim], list[Dim]]
) -> None:
    """Set the shapes of the outputs, given `sizes_for`, which splits the length of an axis.

    If the axis is unknown, the outputs get the sizes that hold for every axis that could be cut.
    """
    require_axes(x, "value")
    given = known_ints(c, axis_input, "split_dim", 0)
    if not x:
        sizes_for(None)
        return
    ways, refusals = [], []
    for axis in range(len(x)) if given is None else [normalize_axis(given[0], len(x))]:
        try:
            ways.append([(*x[:axis], size, *x[axis + 1 :]) for size in sizes_for(x[axis])])
        except InvalidArgumentError as refusal:
            refusals.append(refusal)
    if not ways:
        raise refusals[0]
    for output, shapes in enumerate(zip(*ways, strict=True)):
        choices = map(set, zip(*shapes, strict=True))
        c.set_output(output, [dims.pop() if len(dims) == 1 else None for dims in choices])


def _equal_sizes(length: Dim, count: int) -> list[Dim]:
    if not isinstance(length, int):
        return [d.floor_divide(length, count)] * count
    if length % count:
        raise InvalidArgumentError(f"cannot split a dimension of {length} into {count} equal parts")
    return [length // count] * count


def _split_shape(c: InferenceContext) -> None:
    _set_pieces(c, c.input(1), 0, lambda length: _equal_sizes(length, c.num_outputs))


def _split_value(c: InferenceContext) -> list[Array] | None:
    axis, x = c.input_value(0), elements(c, 1)
    return None if axis is None or x is None else _split(axis, x, num_split=c.num_outputs)


def _lower_pieces(site: Site, x: AbstractArray, axis: int, sizes: list[Int]) -> list[AbstractArray]:
    *starts, end = itertools.accumulate(sizes, initial=0)
    site.tape.require_sizes(sizes)
    site.tape.require(equal(end, x.shape[axis]), equal(len(sizes), site.attrs["num_split"]))
    return [x.narrow(axis, start, size) for start, size in zip(starts, sizes, strict=True)]


def _lower_split(site: Site, split_dim: Array, x: AbstractArray) -> list[AbstractArray]:
    axis, count = axis_in(split_dim, "split_dim", x.ndim), site.attrs["num_split"]
    return _lower_pieces(site, x, axis, [x.shape[axis] // count] * count)


@builtin(
    "Split",
    inputs=["split_dim: int32", "value: T"],
    outputs=["output: num_split * T"],
    attrs=["num_split: int >= 1", "T: type"],
    shape_fn=_split_shape,
    value_fn=_split_value,
    host_memory=["split_dim"],
    lowering=Lowering(_lower_split),
    is_view=True,
    viewed_input=lambda output: 1,
)
def _split(split_dim: Array, x: Array, *, num_split: int) -> list[Array]:
    axis = axis_in(split_dim, "split_dim", x.ndim)
    return _pieces(x, axis, _equal_sizes(x.shape[axis], num_split))


def _given_sizes(length: Dim, sizes: Sequence[Dim]) -> list[Dim]:
    """Return `sizes`, with what the others leave of `length` in place of a -1."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if numbers.count(-1) > 1 or min(numbers, default=0) < -1:
        raise InvalidArgumentError(f"one size may be -1 and no other negative, but got {sizes}")
    # A value such as n-1 may turn out to be -1, and so stand for another size.
    dims = [size if -1 in numbers or d.never_negative(size) else None for size in sizes]
    if -1 in dims:
        dims[dims.index(-1)] = rest = d.subtract(length, d.add(d.total(dims), 1))
        fits = not isinstance(rest, int) or rest >= 0
    else:
        fits = not d.provably_differ(d.total(dims), length)
    if not fits:
        raise InvalidArgumentError(f"cannot split a dimension of {length} into sizes {sizes}")
    if len(dims) == 1:
        return [d.most_precise(length, dims[0])]
    if dims.count(None) == 1:  # Whatever its value is, that part has what the others leave.
        rest = d.subtract(length, d.total(size for size in dims if size is not None))
        dims[dims.index(None)] = None if isinstance(rest, int) and rest < 0 else rest
    return dims


def _split_v_shape(c: InferenceContext) -> None:
    count = c.num_outputs
    require_rank(c.input(1), "size_splits", 1)
    if d.provably_differ(c.input(1).size, count):
        raise InvalidArgumentError(f"num_split is {count}, but there are {c.input(1).size} sizes")
    known = c.input_value(1)  # There may be more sizes than `input_dims` follows.
    sizes = (c.input_dims(1) or [None] * count) if known is None else known.tolist()
    _set_pieces(c, c.input(0), 2, lambda length: _given_sizes(length, sizes))


def _split_v_value(c: InferenceContext) -> Any:
    x, sizes, axis = elements(c, 0), c.input_value(1), c.input_value(2)
    if x is None or sizes is None or axis is None:
        return None
    return _split_v(x, sizes, axis, num_split=c.num_outputs)


def _lower_split_v(
    site: Site, x: AbstractArray, size_splits: Array, split_dim: Array
) -> list[AbstractArray]:
    axis = axis_in(split_dim, "split_dim", x.ndim)
    given = ints(size_splits, "size_splits", 1)
    flags, rest = site.tape.open_size(given), x.shape[axis] - sum(given) - 1
    sizes = [select(flag, rest, size) for flag, size in zip(flags, given, strict=True)]
    return _lower_pieces(site, x, axis, sizes)


@builtin(
    "SplitV",
    inputs=["value: T", "size_splits: Tlen", "split_dim: int32"],
    outputs=["output: num_split * T"],
    attrs=["num_split: int >= 1", "T: type", "Tlen: {int8, int32, int64} = DT_INT64"],
    shape_fn=_split_v_shape,
    value_fn=_split_v_value,
    host_memory=["size_splits", "split_dim"],
    lowering=Lowering(_lower_split_v),
    is_view=True,
)
def _split_v(x: Array, size_splits: Array, split_dim: Array, *, num_split: int) -> list[Array]:
    if size_splits.shape != (num_split,):
        raise InvalidArgumentError(f"size_splits must hold {num_split} sizes")
    axis = axis_in(split_dim, "split_dim", x.ndim)
    return _pieces(x, axis, _given_sizes(x.shape[axis], size_splits.tolist()))


def split(
    x: TensorLike,
    indices_or_sections: int | Iterable[int | Tensor],
    axis: int = 0,
    *,
    name: str | None = None,
) -> list[Tensor]:
    """Cut `x` along `axis` into a number of equal parts, or at each position in a list."""
    with all_or_nothing("Split", name, x, indices_or_sections):
        x, axis, cuts = as_tensor(x), static_axis(axis), indices_or_sections
        if not is_list(cuts):
            return add_outputs("Split", axis, x, num_split=cuts, name=name)
        if x.shape:
            axis = normalize_axis(axis, len(x.shape))
        # SplitV would refuse a position past the end, where NumPy gives an empty part.
        ends = [None, *cuts, None]  # type: ignore[misc]
        whole = [slice(None)] * (axis if axis >= 0 else -1 - axis)
        spans = itertools.starmap(slice, itertools.pairwise(ends))
        parts = [x[(*whole, span) if axis >= 0 else (..., span, *whole)] for span in spans]
        return parts if name is None else add_outputs("IdentityN", parts, name=name)


def _unpack_shape(c: InferenceContext) -> None:
    x, count = c.input(0), c.num_outputs
    require_axes(x, "value")
    if x:
        axis = normalize_axis(c.get_attr("axis"), len(x))
        if d.provably_differ(x[axis], count):
            raise InvalidArgumentError(f"num is {count}, but axis {axis} has size {x[axis]}")
        part = Shape([*x[:axis], *x[axis + 1 :]])
        for output in range(count):
            c.set_output(output, part)


def _unpack_value(c: InferenceContext) -> list[Array] | None:
    x = elements(c, 0)
    return None if x is None else _unpack(x, num=c.num_outputs, axis=c.get_attr("axis"))


def _lower_unpack(site: Site, x: AbstractArray) -> list[AbstractArray]:
    axis, count = normalize_axis(site.attrs["axis"], x.ndim), site.attrs["num"]
    site.tape.require(equal(x.shape[axis], count))
    return [x.pick(axis, index) for index in range(count)]


@builtin(
    "Unpack",
    inputs=["value: T"],
    outputs=["output: num * T"],
    attrs=["num: int >= 0", "T: type", "axis: int = 0"],
    shape_fn=_unpack_shape,
    value_fn=_unpack_value,
    lowering=Lowering(_lower_unpack),
    is_view=True,
)
def _unpack(x: Array, *, num: int, axis: int) -> list[Array]:
    before: Any = (slice(None),) * normalize_axis(axis, x.ndim)
    if x.shape[axis] != num:
        raise InvalidArgumentError(f"cannot unpack {x.shape[axis]} parts as {num}")
    return [x[(*before, index, ...)] for index in range(num)]


def unstack(x: TensorLike, axis: int = 0, *, name: str | None = None) -> list[Tensor]:
    """Return the slices of `x` along `axis`, whose size must be known before the run."""
    with all_or_nothing("Unpack", name, x):
        x = as_tensor(x)
        count = x.shape[normalize_axis(static_axis(axis), len(x.shape))]
        if not isinstance(count, int):
            raise InvalidArgumentError(
                f"the size of axis {axis} is not known before a run; pin it with fx.ensure_shape"
            )
        return add_outputs("Unpack", x, num=count, axis=axis, name=name)
