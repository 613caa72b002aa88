"""Declaring a built-in op, and the pieces that ops of several families share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.arrays import as_array
from flowexec.core.dims import Dim, as_int, named
from flowexec.core.dtypes import Array
from flowexec.core.emitter import FusionRule
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext, ShapeFn, ValueFn
from flowexec.core.kernel import ArrayKernel, KernelDef, keyword_parameters
from flowexec.core.op_def import OpDef
from flowexec.core.registry import REGISTRY
from flowexec.core.shapes import Shape
from flowexec.graph.tensor import Tensor, TensorLike

INDEX_TYPE = "{int32, int64} = DT_INT32"


def builtin(
    name: str,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    attrs: Sequence[str] = (),
    shape_fn: ShapeFn | None = None,
    value_fn: ValueFn | None = None,
    host_memory: Iterable[str] = (),
    kernel_types: frozenset[str] | None = None,
    fusion: Callable[[Mapping[str, Any]], FusionRule | None] | None = None,
    is_view: bool = False,
    viewed_input: Callable[[int], int] = ArrayKernel.viewed_input,
    pure: bool = True,
    cost: Callable[[list[tuple[int, ...]], tuple[int, ...]], int] | None = None,
) -> Callable[[Any], Any]:
    """Register an op, and as its kernel either a function or the name of a ufunc.

    The function takes the input arrays, and by keyword whichever of these it names: attrs, `xp`
    (the device's array namespace), `inferred` (the first output's static shape) and `sizes` (the
    step's). It gives an array, or a flat sequence of them if the op has several outputs or a list.
    It must raise on all that its shape function would refuse, but need not explain: the shape
    function is asked again, with the real inputs. `kernel_types` narrows `T` for the kernel alone.
    """
    op = OpDef.parse(name, inputs, outputs, attrs, pure=pure, shape_fn=shape_fn, value_fn=value_fn)
    REGISTRY.add_op(op)

    def register(fn: Any) -> Any:
        wanted = [] if isinstance(fn, str) else [p.name for p in keyword_parameters(fn)]

        def bind(xp: ModuleType, node_attrs: Mapping[str, Any], inferred: Shape) -> Any:
            if isinstance(fn, str):
                return getattr(xp, fn)
            offered = {**node_attrs, "xp": xp, "inferred": inferred}
            keywords = {key: offered[key] for key in wanted if key != "sizes"}
            return functools.partial(fn, **keywords) if keywords else fn

        several = len(op.outputs) > 1 or any(arg.length_attr for arg in op.outputs)
        kernel = ArrayKernel(bind, fusion, several, is_view, viewed_input, "sizes" in wanted, cost)
        constraints = {} if kernel_types is None else {"T": kernel_types}
        REGISTRY.add_kernel(KernelDef(name, kernel, "CPU", constraints, frozenset(host_memory)))
        return fn

    return register


def type_attr(name: str, dtype_names: frozenset[str]) -> str:
    return f"{name}: {{{', '.join(sorted(dtype_names))}}}"


def require_rank(shape: Shape | tuple[int, ...], what: str, *ranks: int) -> None:
    """Refuse a static or real shape that is known to have none of `ranks`."""
    rank = len(shape) if isinstance(shape, tuple) else shape.rank
    if rank is not None and rank not in ranks:
        kinds = " or ".join(["a scalar", "a vector", "a matrix"][allowed] for allowed in ranks)
        raise InvalidArgumentError(f"{what} must be {kinds}, but has shape {Shape(shape)}")


def new_dim(c: InferenceContext, name: str) -> Dim:
    """A size that depends on the node's data, under a name that no other node has."""
    return named(f"{c._node_name}.{name}")


def ints(array: Array, what: str, *ranks: int) -> list[int]:
    """The elements of an input that holds axes or sizes."""
    require_rank(array.shape, what, *ranks)
    return list(array.ravel().tolist())


def known_ints(c: InferenceContext, index: int, what: str, *ranks: int) -> list[int] | None:
    """As `ints`, in a shape function: None unless all of them are known."""
    require_rank(c.input(index), what, *ranks)
    value = c.input_value(index)
    return None if value is None else ints(value, what, *ranks)


def elements(c: InferenceContext, index: int) -> Array | None:
    """A small integer input as an object array of dimensions, which NumPy can move about."""
    shape = c.input(index)
    dims: list[Dim] | None = c.input_dims(index) if shape.is_static else None
    return None if dims is None else np.array(dims, dtype=object).reshape(tuple(shape))


def same_elements(c: InferenceContext) -> list[Dim] | None:
    """The value function of an op that keeps its first input's elements in their order."""
    return c.input_dims(0)


def plain_axis(axis: object) -> int:
    """For a builder that needs its axis before the run."""
    if (number := as_int(axis)) is None:
        raise InvalidArgumentError(f"the axis must be an int, not {axis!r}")
    return number


def all_axes(x: TensorLike) -> list[int]:
    """For a builder whose axes default to all of them."""
    rank = x.shape.rank if isinstance(x, Tensor) else as_array(x).ndim
    if rank is None:
        raise InvalidArgumentError(
            f"the rank of {x!r} is unknown; give the axes, or pin it with fx.ensure_shape"
        )
    return list(range(rank))
