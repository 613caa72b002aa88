"""Define the ops that choose elements by a condition."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import ALL, Array
from flowexec.core.types.shapes import Shape, broadcast
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.array.filling import scalar_of
from flowexec.kernels.builders import as_tensor
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import new_dim, require_rank
from flowexec.kernels.value_functions import chosen, each_element

_BRANCHES = ("condition: bool", "t: T", "e: T")


def _selected(condition: Shape, then: Shape, otherwise: Shape) -> Shape:
    """Return the shape of Select's output.

    The condition is a scalar, a vector that picks rows, or has the shape of the branches.
    """
    shape = then.merge(otherwise)
    if condition.rank in (None, 0) or (condition.rank == 1 and not shape):
        return shape
    if condition.rank != 1 or shape.rank == 0:
        return shape.merge(condition)
    if d.provably_differ(condition[0], shape[0]):
        raise InvalidArgumentError(f"a condition of shape {condition} cannot pick rows of {shape}")
    return Shape([d.most_precise(shape[0], condition[0]), *shape[1:]])


_select_v2_value = each_element(chosen)


def _select_value(c: InferenceContext) -> Any:
    # A vector that picks rows does not broadcast as NumPy's arrays do.
    return _select_v2_value(c) if c.input(0).rank in (0, c.input(1).rank) else None


def _fuse_select(e: Emitter, condition: Element, then: Element, otherwise: Element) -> Element:
    return e.select(condition, then, otherwise)


def _lower_select(
    site: Site, condition: AbstractArray, then: AbstractArray, otherwise: AbstractArray
) -> AbstractArray:
    shape = site.tape.merge(then.shape, otherwise.shape)
    site.tape.merge(condition.shape, shape[: condition.ndim] if condition.ndim < 2 else shape)
    condition = condition.restrided(shape[: condition.ndim], condition.strides)
    for axis in range(condition.ndim, len(shape)):
        condition = condition.expand(axis)
    inputs = [condition, *[x.restrided(shape, x.strides) for x in (then, otherwise)]]
    return site.tape.apply(_fuse_select, inputs, then.dtype)


@builtin(
    "Select",
    inputs=_BRANCHES,
    outputs=["output: T"],
    attrs=["T: type"],
    shape_fn=lambda c: c.set_output(0, _selected(*map(c.input, range(3)))),
    value_fn=_select_value,
    lowering=Lowering(_lower_select, "other"),
)
def _select(condition: Array, then: Array, otherwise: Array, *, xp: ModuleType) -> Any:
    if not condition.shape == then.shape == otherwise.shape:
        _selected(Shape(condition.shape), Shape(then.shape), Shape(otherwise.shape))
        condition = condition.reshape(condition.shape + (1,) * (then.ndim - condition.ndim))
    return xp.where(condition, then, otherwise)


def _select_v2_shape(c: InferenceContext) -> None:
    c.set_output(0, broadcast(c.input(0), broadcast(c.input(1), c.input(2))))


builtin(
    "SelectV2",
    inputs=_BRANCHES,
    outputs=["output: T"],
    attrs=["T: type"],
    shape_fn=_select_v2_shape,
    value_fn=_select_v2_value,
    fusion=lambda attrs: _fuse_select,
)("where")


def where(
    condition: TensorLike, x: TensorLike, y: TensorLike, *, name: str | None = None
) -> Tensor:
    """Take each element from `x` where `condition` is true or nonzero, and from `y` elsewhere.

    All three operands broadcast.
    """
    with all_or_nothing("SelectV2", name, condition, x, y):
        mask = as_tensor(condition)
        if mask.dtype.hasobject:
            raise InvalidArgumentError("the condition must hold bools or numbers, not objects")
        if mask.dtype != bool:
            mask = mask != 0
        return add_node("SelectV2", mask, x, y, name=name)


def _where_shape(c: InferenceContext) -> None:
    x = c.input(0)
    c.set_output(0, [0 if x.size == 0 else new_dim(c, "n"), x.rank])


@builtin(
    "Where",
    inputs=["input: T"],
    outputs=["index: int64"],
    attrs=[f"{type_attr('T', ALL - {'object'})} = DT_BOOL"],
    shape_fn=_where_shape,
)
def _where(x: Array, *, xp: ModuleType) -> Any:
    return xp.argwhere(x if x.dtype == bool else x != 0).astype("int64", order="C", copy=False)


def argwhere(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the positions of the nonzero elements of `x`, as the rows of an int64 matrix.

    The number of rows depends on the data, so it gets a symbolic size of its own.
    """
    return add_node("Where", x, name=name)


def _check_band(x: Shape, lower: Shape, upper: Shape) -> None:
    if x.rank in (0, 1):
        raise InvalidArgumentError(f"the input must hold matrices, but has shape {x}")
    require_rank(lower, "num_lower", 0)
    require_rank(upper, "num_upper", 0)


def _band_shape(c: InferenceContext) -> None:
    _check_band(*map(c.input, range(3)))
    c.set_output(0, c.input(0))


@builtin(
    "MatrixBandPart",
    inputs=["input: T", "num_lower: Tindex", "num_upper: Tindex"],
    outputs=["band: T"],
    attrs=["T: type", "Tindex: {int32, int64} = DT_INT64"],
    shape_fn=_band_shape,
    host_memory=["num_lower", "num_upper"],
)
def _band(x: Array, lower: Array, upper: Array, *, xp: ModuleType) -> Any:
    _check_band(Shape(x.shape), Shape(lower.shape), Shape(upper.shape))
    rows, columns = x.shape[-2:]
    if lower > rows or upper > columns:
        raise InvalidArgumentError(
            f"a band of {lower} below and {upper} above is too wide for [{rows}, {columns}]"
        )
    # A negative count keeps the whole triangle.
    inside = xp.tri(rows, columns, columns if upper < 0 else int(upper), bool)
    if lower >= 0:
        inside &= ~xp.tri(rows, columns, -int(lower) - 1, bool)
    return xp.where(inside, x, xp.asarray(scalar_of(0, x.dtype)))
