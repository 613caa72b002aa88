"""Declaring a built-in op, and the pieces that ops of several families share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.arrays import as_array, constant_array, in_natural_dtype
from flowexec.core.dims import Dim, as_int, named
from flowexec.core.dtypes import Array, DType, DTypeLike, as_dtype
from flowexec.core.emitter import FusionRule
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext, ShapeFn, ValueFn
from flowexec.core.kernel import ArrayKernel, KernelDef, keyword_parameters
from flowexec.core.op_def import OpDef
from flowexec.core.registry import REGISTRY
from flowexec.core.shapes import Shape, normalize_axis
from flowexec.graph.building import add_node, build
from flowexec.graph.positions import holds_tensors, int_tensor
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
    A function that serves several ops gives a default to each attr that some of them lack.
    """
    op = OpDef.parse(name, inputs, outputs, attrs, pure=pure, shape_fn=shape_fn, value_fn=value_fn)
    REGISTRY.add_op(op)

    def register(fn: Any) -> Any:
        wanted = [] if isinstance(fn, str) else [p.name for p in keyword_parameters(fn)]

        def bind(xp: ModuleType, node_attrs: Mapping[str, Any], inferred: Shape) -> Any:
            if isinstance(fn, str):
                return getattr(xp, fn)
            offered = {**node_attrs, "xp": xp, "inferred": inferred}
            keywords = {key: offered[key] for key in wanted if key in offered}
            return functools.partial(fn, **keywords) if keywords else fn

        kernel = ArrayKernel(
            bind, fusion, op.gives_several, is_view, viewed_input, "sizes" in wanted, cost
        )
        constraints = {} if kernel_types is None else {"T": kernel_types}
        REGISTRY.add_kernel(KernelDef(name, kernel, "CPU", constraints, frozenset(host_memory)))
        return fn

    return register


def type_attr(name: str, dtype_names: frozenset[str]) -> str:
    return f"{name}: {{{', '.join(sorted(dtype_names))}}}"


def no_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """The cost of an op that reads only the shapes of its inputs."""
    return 0


def output_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """The cost of an op that may read only a little of a large input."""
    return math.prod(output)


def scalar_of(number: int, dtype: DType) -> Array:
    """0 or 1 in `dtype`. The zero of objects is empty text, as it is in TensorFlow."""
    return np.array("" if dtype.hasobject and not number else number, dtype)


def require_rank(shape: Shape | tuple[int, ...], what: str, *ranks: int) -> None:
    """Refuse a static or real shape that is known to have none of `ranks`."""
    rank = len(shape) if isinstance(shape, tuple) else shape.rank
    if rank is not None and rank not in ranks:
        kinds = " or ".join(["a scalar", "a vector", "a matrix"][allowed] for allowed in ranks)
        raise InvalidArgumentError(f"{what} must be {kinds}, but has shape {Shape(shape)}")


def require_axes(shape: Shape | tuple[int, ...], what: str) -> None:
    if shape == ():
        raise InvalidArgumentError(f"{what} must have at least one axis, but is a scalar")


def require_sizes(sizes: Iterable[Dim], what: str) -> None:
    for size in sizes:
        if isinstance(size, int) and size < 0:
            raise InvalidArgumentError(f"{what} cannot be negative, but got {size}")


def new_dim(c: InferenceContext, name: str) -> Dim:
    """A size that depends on the node's data, under a name that no other node has.

    The compiler expects an output with such a size to be no larger than the largest input.
    """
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


def distinct_axes(axes: list[int], rank: int) -> tuple[int, ...]:
    """`axes`, counted from the front."""
    result = tuple([normalize_axis(axis, rank) for axis in axes])
    if len(set(result)) < len(result):
        raise InvalidArgumentError(f"the axes {axes} name one axis twice")
    return result


def known_size(c: InferenceContext, index: int, what: str) -> Dim:
    """A scalar input that holds a size."""
    require_rank(c.input(index), what, 0)
    (size,) = c.input_dims(index) or [None]
    require_sizes([size], what)
    return size


def known_shape(c: InferenceContext, index: int, what: str) -> Shape:
    """A vector input that holds a shape."""
    require_rank(c.input(index), what, 1)
    sizes = c.input_dims(index)
    require_sizes(sizes or (), f"a size in {what}")
    return Shape(sizes)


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


def as_tensor(x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """For a builder that must look at an operand. Call it under `all_or_nothing`.

    A plain value becomes a constant. With `dtype`, it is converted like a feed; a tensor is not.
    """
    if isinstance(x, Tensor):
        if dtype is not None and x.dtype != as_dtype(dtype):
            raise InvalidArgumentError(
                f"{x!r} must be {as_dtype(dtype)}; nothing is promoted, so use fx.cast"
            )
        return x
    array = constant_array(x, None if dtype is None else as_dtype(dtype))
    return add_node("Const", value=array, dtype=array.dtype)


def in_dtype(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else add_node("Cast", x, DstT=dtype)


def checked_int32(x: Any, what: str) -> Tensor:
    """Integers of any dtype, for an op that takes int32. One that does not fit fails the step."""
    if not isinstance(x, Tensor) and holds_tensors(x):
        x = int_tensor(x)
    if not isinstance(x, Tensor) or x.dtype.kind not in "iu" or np.can_cast(x.dtype, np.int32):
        return int_tensor(x, "int32")
    limits = np.iinfo(np.int32)
    fits = (x <= limits.max) & (x >= (limits.min if x.dtype.kind == "i" else 0))
    operands = add_node("All", add_node("Reshape", fits, [-1]), 0), [f"{what} must fit int32:", x]
    with x.graph.control_dependencies([build(REGISTRY.op("Assert"), operands, {}, None)]):
        return int_tensor(x, "int32")


def common_dtype(operands: Sequence[TensorLike]) -> DType:
    """The dtype of the first operand that has one, or else the natural one for all of them."""
    typed = [x for x in operands if isinstance(x, Tensor | np.ndarray | np.generic)]
    return as_dtype(typed[0].dtype) if typed else in_natural_dtype(list(operands)).dtype


def add_outputs(
    op: str, *operands: object, name: str | None = None, **attrs: object
) -> list[Tensor]:
    """As `add_node`, for an op with several outputs."""
    return list(build(REGISTRY.op(op), operands, attrs, name).outputs)


def all_axes(x: TensorLike) -> list[int]:
    """For a builder whose axes default to all of them."""
    rank = x.shape.rank if isinstance(x, Tensor) else as_array(x).ndim
    if rank is None:
        raise InvalidArgumentError(
            f"the rank of {x!r} is unknown; give the axes, or pin it with fx.ensure_shape"
        )
    return list(range(rank))
