"""Read the arguments of a NumPy call: its operands and their dtypes, its axes and its sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.array_likes import as_array
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.dtypes import Array, DType, as_dtype, is_float
from flowexec.core.types.shapes import Shape, normalize_axis
from flowexec.graph.building import add_node, as_int64, as_list, int_vector
from flowexec.graph.operands import holds_tensors
from flowexec.graph.positions import size_along
from flowexec.graph.size_tensors import may_not_fit
from flowexec.graph.tensor import Tensor
from flowexec.kernels.builders import as_tensor, in_dtype, static_axis
from flowexec.kernels.control.checks import assert_that
from flowexec.kernels.inputs import distinct_axes
from flowexec.numpy_api.dispatch import Unsupported

Operand: TypeAlias = Tensor | Array | int | float | complex | Symbolic
Size: TypeAlias = int | Tensor
_Result = TypeVar("_Result")

# These types are *weak* in NumPy's promotion: they take the precision of the other operands.
_WEAK: dict[type, type] = {int: int, float: float, complex: complex, Symbolic: int}


def ask_numpy(function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Call a NumPy function on plain values, and turn the errors that it raises into `OpError`s."""
    try:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)
    except TypeError as error:
        raise Unsupported(str(error)) from None
    except (ValueError, IndexError, OverflowError) as error:
        raise InvalidArgumentError(str(error)) from None


def read(value: Any) -> Operand:
    """Return a tensor or a weak scalar as it is, and anything else as `np.array` would read it."""
    if isinstance(value, Tensor) or type(value) in _WEAK:
        return value  # type: ignore[no-any-return]
    if holds_tensors(value):
        return add_node("Pack", promoted_arrays(value))
    array = as_array(value)
    # This is a list of symbolic sizes, such as `[w, h, w, h]`.
    if array.dtype.hasobject and Symbolic in map(type, array.flat):
        items = array.tolist()
        return add_node("Pack", promoted_arrays(items)) if array.ndim else tensor(items)
    return array.astype(as_dtype(array.dtype), copy=False)


def tensor(value: Any, dtype: Any = None) -> Tensor:
    """Convert any operand to a tensor, of `dtype` or else of the dtype that `np.array` would give.

    As in NumPy, a cast may lose data, but a Python int must fit.
    """
    value = read(value)
    dtype = None if dtype is None else np.dtype(dtype)
    if isinstance(value, Symbolic):
        return _size_tensor(value, dtype)
    if not isinstance(value, Tensor):
        if dtype is not None and not dtype.hasobject:
            _refuse_none(value)
        return as_tensor(ask_numpy(np.asarray, value, dtype))
    if dtype is None:
        return value
    if value.dtype.kind == "c" and dtype.kind == "b":  # Cast would see only the real part.
        return value != 0
    return in_dtype(value, dtype)


def _size_tensor(size: Symbolic, dtype: DType | None) -> Tensor:
    """Return a symbolic size as a tensor, with a run-time check if it may not fit `dtype`."""
    x = as_tensor(size, "int64")
    if dtype is not None and may_not_fit(size, dtype):
        fits = x >= np.iinfo(dtype).min
        if dtype.itemsize < 4:
            fits &= x <= np.iinfo(dtype).max
        x = checked(x, fits, f"the size {size} is out of bounds for {dtype}")
    return tensor(x, dtype)


def _refuse_none(value: object) -> None:
    """Raise an error if `value` holds None, which NumPy would turn into NaN or False.

    The usual cause is an unknown size.
    """
    if isinstance(value, np.ndarray) and value.dtype.hasobject and None in value.flat:
        raise InvalidArgumentError(
            "None is no number; if it is an unknown size, take that from fx.shape(x)[axis]"
        )


def numbers(value: Any) -> Tensor:
    """Convert an operand of arithmetic to a tensor, and raise an error if it holds objects."""
    x = tensor(value)
    require_numbers(x.dtype)
    return x


def require_numbers(*dtypes: DType) -> None:
    if any(dtype.hasobject for dtype in dtypes):
        raise Unsupported("it takes numbers or bools; compute on objects and text in an fx.op")


def type_of(operand: Operand) -> Any:
    """Return the dtype of an operand, or the Python type of a weak one."""
    return operand.dtype if isinstance(operand, Tensor | np.ndarray) else _WEAK[type(operand)]


def result_type(*operands: Operand) -> DType:
    types = [x() if isinstance(x, type) else x for x in map(type_of, operands)]
    return ask_numpy(np.result_type, *types)


def promoted(*values: Any) -> list[Tensor]:
    """Convert operands to their common dtype, in which Python numbers are weak."""
    operands = list(map(read, values))
    dtype = result_type(*operands)
    return [tensor(x, dtype) for x in operands]


def strong(value: Any) -> Tensor | Array:
    """Read an operand as `np.asarray` does, so that a Python number is no longer weak."""
    operand = read(value)
    if isinstance(operand, Tensor | np.ndarray):
        return operand
    return tensor(operand) if isinstance(operand, Symbolic) else as_array(operand)


def promoted_arrays(values: Any, dtype: Any = None) -> list[Tensor]:
    """Convert operands to `dtype` or else to their common dtype, treating none of them as weak."""
    operands = list(map(strong, values))
    if dtype is None:
        return promoted(*operands)
    dtype = numpy_dtype(dtype)
    for operand in operands:
        if not np.can_cast(operand.dtype, dtype, "same_kind"):
            raise Unsupported(f"{operand.dtype} is of another kind than {dtype}; use .astype")
    return [tensor(x, dtype) for x in operands]


def numpy_dtype(spelling: Any) -> DType:
    """Return the dtype that `spelling` means to NumPy, where "float" is float64 and not float32."""
    is_unknown_to_numpy = isinstance(spelling, str) and spelling == "bfloat16"
    return as_dtype(spelling if is_unknown_to_numpy else ask_numpy(np.dtype, spelling))


def is_inexact(dtype: DType) -> bool:
    return dtype.kind == "c" or is_float(dtype)


def stand_in(x: Tensor) -> Array:
    """Return an array of one element, with the dtype of `x` and, if that is known, its rank."""
    return np.ones((1,) * (x.shape.rank or 0), x.dtype)


def axis_of(x: Tensor, axis: Any) -> int:
    """Return an axis of `x` as an int, counted from the front."""
    return normalize_axis(static_axis(axis), x.ndim)


def axes_of(rank: int, axes: Any) -> list[int]:
    """Return one axis or several as a list, counted from the front."""
    return list(distinct_axes(list(map(static_axis, as_list(axes))), rank))


def along(x: Tensor, axis: int, index: Any) -> Tensor:
    """Return `x` indexed by `index` along one axis."""
    return x[(*[slice(None)] * axis, index)]


def flat(x: Tensor) -> Tensor:
    return x if x.shape.rank == 1 else add_node("Reshape", x, [-1])


def sizes_of(x: Tensor) -> list[Size]:
    return [size_along(x, axis) for axis in range(x.ndim)]


def items_of(value: Any) -> list[Any]:
    """Read an argument that is one value or several, which may be the rows of a tensor."""
    return list(value) if isinstance(value, Tensor) and value.ndim else as_list(value)


def size_argument(value: Any) -> Size:
    """Read one size, count or offset that a user gave: an int, or else an int64 scalar."""
    if isinstance(value, Tensor) and (value.shape.rank != 0 or value.dtype.kind not in "iu"):
        raise InvalidArgumentError(f"expected one integer, got {value!r}")
    size = int_vector([value])[0]
    return as_int64(size) if isinstance(size, Tensor) else int(size)


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes) if sizes else 1


def positions(start: Size, stop: Size) -> Tensor:
    return add_node("Range", start, stop, 1, Tidx="int64")


def broadcast_along(operands: Sequence[Tensor], axes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Return the operands with only some of their axes broadcast against each other.

    Each row of `axes` is a group of axes to broadcast together. It has one axis for each operand,
    or -1 for an operand that takes no part.
    """
    targets: list[dict[int, Size]] = [{} for _ in operands]
    for row in axes:
        members = [(i, operands[i], axis) for i, axis in enumerate(row) if axis >= 0]
        dims = {x.shape[axis] for _, x, axis in members}
        if len(members) < 2 or (len(dims) == 1 and None not in dims):
            continue
        size = _common_size([size_along(x, axis) for _, x, axis in members])
        for i, x, axis in members:
            if not isinstance(x.shape[axis], int) or x.shape[axis] == 1:
                targets[i][axis] = size
    return list(map(_broadcast_to_sizes, operands, targets))


def _common_size(sizes: Sequence[Size]) -> Size:
    for size in sizes:
        if isinstance(size, int) and size != 1:
            return size
    vectors = [int_vector([size]) for size in sizes if isinstance(size, Tensor)]
    common: Tensor = functools.reduce(functools.partial(add_node, "BroadcastArgs"), vectors)
    return common[0]


def _broadcast_to_sizes(x: Tensor, sizes: Mapping[int, Size]) -> Tensor:
    if not sizes:
        return x
    shape = [sizes[axis] if axis in sizes else size_along(x, axis) for axis in range(x.ndim)]
    return add_node("BroadcastTo", x, int_vector(shape))


def with_size(x: Tensor, axis: int, size: int) -> Tensor:
    """Return `x`, after a run-time check that `axis` has `size`, unless that is already known."""
    if x.shape[axis] == size:
        return x
    shape = Shape([size if other == axis else None for other in range(x.ndim)])
    return add_node("EnsureShape", x, shape=shape)


def checked(x: Tensor, condition: Tensor, failure: str) -> Tensor:
    """Return `x`, after a run-time check that fails the step unless all of `condition` is true."""
    holds = add_node("All", flat(condition), 0)
    with x.graph.control_dependencies([assert_that(holds, failure)]):
        return add_node("Identity", x)
