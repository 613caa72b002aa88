"""Convert users' values to arrays without silently changing them."""

from __future__ import annotations

import contextlib
import contextvars
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.array_likes import as_array, columns_of, read_array, refuse_mask
from flowexec.core.types.dtypes import Array, DType, as_dtype, is_float, name_of
from flowexec.core.types.ownership import deep_copy, frozen

# NumPy keeps its error state in a context variable. `QUIET.copy().run(fn)` silences overflow and
# NaN warnings for a tenth of what `np.errstate` costs.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")

# Every float dtype can hold a magnitude between these two without overflow or underflow.
_SAFE_FLOATS = 1e-4, 6e4


def convert(value: object, dtype: DType, dims: Sequence[object] | None = None) -> Array:
    """Return `value` as an array of `dtype`, copying it only if necessary.

    Floats may be rounded to a narrower float, but any other loss raises an error. `dims` is the
    expected shape, if it is known. It resolves what nested lists leave ambiguous: the shape of an
    empty list, and the depth at which lists become the elements of an array of objects.
    """
    if type(value) is np.ndarray and value.dtype is dtype and not dtype.hasobject:
        return value
    if (
        type(value) is float
        and dtype.kind == "f"
        and _SAFE_FLOATS[0] < abs(value) < _SAFE_FLOATS[1]
    ):
        return np.array(value, dtype)
    if dtype.kind == "i" and dtype.itemsize >= 4 and _are_few_small_ints(value):
        return np.array(value, dtype)
    rank = None if dims is None else len(dims)
    if isinstance(value, list | tuple) and not value and not is_one_object(dtype, rank):
        return np.empty(_empty_shape(dims), dtype)
    if dtype.kind == "O":
        return _as_objects(value, rank)
    if dtype.char == "B":
        value = _bytes_as_vectors(value)
    return QUIET.copy().run(_as_numbers, value, dtype)


def _are_few_small_ints(value: object) -> bool:
    """Return whether `value` is an int32 or a short list of them, as most axes and shapes are."""
    items = value if type(value) is list and 0 < len(value) <= 8 else [value]
    return all(type(item) is int and -(2**31) <= item < 2**31 for item in items)


def is_one_object(dtype: DType, rank: int | None) -> bool:
    """Return whether a tensor is an object scalar, whose element may even be an array or a list."""
    return dtype.hasobject and rank == 0


def constant_array(
    value: object, dtype: DType | None = None, dims: Sequence[object] | None = None
) -> Array:
    """Return an immutable copy of `value`, in `dtype` or else as `in_natural_dtype` would."""
    converted = in_natural_dtype(value) if dtype is None else convert(value, dtype, dims)
    return frozen(deep_copy(converted))


def in_natural_dtype(value: object) -> Array:
    """Convert `value` to an array when no dtype is asked for.

    An array keeps its dtype. Python numbers become float32 or int32 if they fit.
    """
    if _are_few_small_ints(value):
        return np.array(value, as_dtype("int32"))
    array, integers = read_array(value)
    if _may_be_huge_ints(value, array) and np.abs(array).max() >= 2**63:
        items = np.asarray(value, dtype=object)
        if _all_ints(items):
            return _exact_ints(items, as_dtype("uint64"))
    dtype = as_dtype(array.dtype)
    if not _has_dtype(value) and (narrow := _PYTHON_DEFAULTS.get(name_of(dtype))):
        with contextlib.suppress(InvalidArgumentError):
            return QUIET.copy().run(_from_numbers, array, integers, narrow)
    return convert(value, dtype)


_PYTHON_DEFAULTS = {"float64": as_dtype("float32"), "int64": as_dtype("int32")}


def _first_leaf(value: object) -> object:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _has_dtype(value: object) -> bool:
    value = _first_leaf(value)
    return not isinstance(value, int | float | list | tuple | range) or hasattr(value, "dtype")


def _empty_shape(dims: Sequence[object] | None) -> list[int]:
    """Return the shape that `[]` stands for, which is `[0, 64]` if `dims` is `[n, 64]`."""
    return [0, *(size if isinstance(size, int) else 0 for size in (dims or ())[1:])]


def _bytes_as_vectors(value: Any) -> Any:
    """Return `value` with each `bytes` object, alone or in nested lists, as a uint8 vector."""
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, list | tuple) and isinstance(_first_leaf(value), bytes | bytearray):
        return list(map(_bytes_as_vectors, value))
    return value


def _as_objects(value: Any, rank: int | None) -> Array:
    """Return `value` as an array of objects. Lists nested deeper than `rank` become elements."""
    if rank == 0 and not (isinstance(value, np.ndarray) and value.ndim == 0):
        return np.fromiter([value], object, 1).reshape(())
    if rank == 1 and type(value) is list:
        return np.fromiter(value, object, len(value))
    # Reading the whole table would first cast its columns to one dtype.
    if columns := columns_of(value):
        return np.stack([_as_objects(column, 1) for column in columns], axis=1)
    if hasattr(type(value), "__array__") and not isinstance(value, str | bytes):
        array = as_array(value)
        if array.dtype.kind in "mM" and array.size and type(array.flat[0].item()) is int:
            # Python's datetimes have no nanoseconds, so `astype` would turn these into plain ints.
            return np.fromiter(array.flat, object, array.size).reshape(array.shape)
        return array.astype(object, copy=False)
    if rank is None:
        if isinstance(value, list | tuple) and columns_of(_first_leaf(value)):
            value = [_as_objects(item, None) for item in value]
        return as_array(value, object)
    # Lists below the expected rank are elements, not dimensions.
    shape: list[int] = []
    level = [value]
    while len(shape) < rank and all(map(_is_row, level)):
        lengths = {len(row) for row in level}
        if len(lengths) > 1:
            raise InvalidArgumentError(f"rows differ in length: {sorted(lengths)}")
        shape.append(max(lengths, default=0))
        level = [item for row in level for item in row]
    return np.fromiter(level, object, len(level)).reshape(shape)


def _is_row(item: object) -> bool:
    refuse_mask(item)
    return item.ndim > 0 if isinstance(item, np.ndarray) else isinstance(item, list | tuple | range)


def _as_numbers(value: object, dtype: DType) -> Array:
    array, integers = read_array(value)
    may_be_ints = dtype.kind in "biu" and _may_be_huge_ints(value, array)
    if array.size and (array.dtype.kind == "O" or may_be_ints):
        # NumPy has no integer dtype for [2**63, 1] or 2**70, so each element is inspected.
        items = as_array(value, object)
        if _all_ints(items):
            return _exact_ints(items, dtype)
        array, integers = read_array(items.tolist())
    if array.size and not is_float(array.dtype) and array.dtype.kind not in "biufc":
        raise InvalidArgumentError(f"expected {dtype} values, got {reprlib.repr(value)}")
    return _from_numbers(array, integers, dtype)


def _from_numbers(array: Array, integers: list[Array], dtype: DType) -> Array:
    """Cast the numbers in `array` to `dtype`, or raise an error if that would lose data.

    `integers` are the original values of the ints that `array` holds as floats. Unlike floats, they
    may not be rounded.
    """
    if dtype.kind not in "biu":
        for part in integers:
            _exact_ints(part, dtype)
    if array.dtype == dtype:
        return array.view(dtype)
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if array.dtype.kind in "biu":
        return _exact_ints(array, dtype)
    if dtype.kind in "biu" or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise InvalidArgumentError(
            f"{array.dtype.name} values cannot become {dtype} without loss; cast them yourself"
        )
    rounded = array.astype(dtype)
    # On a small array, this is faster than `any`.
    if np.count_nonzero(infinite := np.isinf(rounded)):
        _refuse_where(infinite & np.isfinite(array), array, dtype)
    return rounded


def _may_be_huge_ints(value: object, array: Array) -> bool:
    """Return whether NumPy may have read `value` as floats because no integer dtype holds it."""
    return array.dtype.kind == "f" and isinstance(_first_leaf(value), int | np.integer)


def _all_ints(items: Array) -> bool:
    return all(isinstance(item, int | np.integer) for item in items.flat)


def _exact_ints(array: Array, dtype: DType) -> Array:
    """Cast the integers in `array` to `dtype`, or raise an error if any of them would change."""
    if array.dtype.hasobject:  # NumPy's own scalars would be compared as floats.
        array = np.fromiter(map(int, array.flat), object, array.size).reshape(array.shape)
    low, high = int(array.min()), int(array.max())
    if dtype.kind in "biu":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low < least or high > most:
            raise InvalidArgumentError(f"{low if low < least else high} does not fit {dtype}")
        return array.astype(dtype)
    try:
        converted = array.astype(np.float64).astype(dtype)
    except OverflowError:
        raise InvalidArgumentError(f"an integer is too large for {dtype}") from None
    if max(-low, high) > _EXACT_UP_TO[name_of(dtype)]:
        # Python compares an int with a float exactly; NumPy would round the int first.
        changed = converted.real.astype(np.float64).astype(object) != array.astype(object)
        _refuse_where(changed, array, dtype, " exactly; pass a float to let it round")
    return converted


_EXACT_UP_TO = {
    "bfloat16": 2**8,
    "float16": 2**11,
    "float32": 2**24,
    "complex64": 2**24,
    "float64": 2**53,
    "complex128": 2**53,
}


def _refuse_where(changed: Any, array: Array, dtype: DType, advice: str = "") -> None:
    if np.any(changed):
        raise InvalidArgumentError(f"{array.flat[np.argmax(changed)]} does not fit {dtype}{advice}")
