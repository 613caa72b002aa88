"""Read users' values with NumPy, and detect the changes that NumPy would make silently.

`np.asarray` drops the masks of arrays in a list, turns the nulls of an integer column into NaN, and
rounds integers that are mixed with floats.
"""

from __future__ import annotations

import contextlib
import itertools
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import Array

_SCALARS = int, float, complex, str, bytes, np.generic
_LISTS = frozenset({list, tuple})
_NULLS = (
    "a column of integers has nulls, and a tensor has none; choose a value for them, as with fillna"
    " or fill_null, or cast the column to floats to make them NaN"
)


def as_array(value: object, dtype: type | None = None) -> Array:
    """Return `np.asarray(value)`, or raise `InvalidArgumentError` if `value` is no valid array.

    That is so if it has masked elements or nulls in an integer column, or if the conversion raises.
    """
    return read_array(value, dtype)[0]


def read_array(value: object, dtype: type | None = None) -> tuple[Array, list[Array]]:
    """Return `as_array(value)`, and the exact values of any integers that became floats in it."""
    if type(value) is np.ndarray or isinstance(value, _SCALARS):
        return np.asarray(value, dtype), []
    try:
        array = np.asanyarray(value, dtype)
        refuse_mask(array)
        # An array of objects keeps its elements as they are, so those need no check.
        integers = list(_integers_in(value, array, array.ndim + (dtype is not object)))
    except InvalidArgumentError:
        raise
    except Exception as error:
        reason = f"{reprlib.repr(value)} is not an array: {str(error) or repr(error)}"
        raise InvalidArgumentError(reason) from error
    return np.asarray(array), integers if array.dtype.kind in "fc" else []


def refuse_mask(array: object) -> None:
    if isinstance(array, np.ndarray) and hasattr(array, "mask") and np.any(array.mask):
        raise InvalidArgumentError("a tensor has no mask; choose values for it with .filled()")


def columns_of(table: Any) -> list[Any] | None:
    """Return the columns of a pandas, Arrow or Polars table, or None for any other value."""
    kind = type(table)
    if not hasattr(kind, "columns"):
        return None
    if hasattr(kind, "iloc"):
        return [column for _, column in table.items()]
    if hasattr(kind, "get_columns"):
        return list(table.get_columns())
    return list(table.columns) if hasattr(kind, "column_names") else None


def _integers_in(value: object, whole: Array, depth: int) -> Iterator[Array]:
    """Yield the integers in `value` as arrays, and raise an error for masks and nulls.

    `whole` is the array that NumPy made of `value`. The search takes one level of nesting at a
    time, down to `depth`, which is quick for long lists of numbers.
    """
    level: list[Any] = [value]
    for _ in range(depth):
        if (kinds := set(map(type, level))) <= _LISTS:
            level = list(itertools.chain.from_iterable(level))
            continue
        if whole.dtype.kind in "fc" and any(issubclass(x, int | np.integer) for x in kinds):
            yield np.array([int(x) for x in level if isinstance(x, int | np.integer)], object)
        if all(issubclass(kind, _SCALARS) for kind in kinds):
            return
        parts, level = level, []
        for part in parts:
            if _is_sequence(part):
                level += part
            elif (columns := columns_of(part)) is not None:
                for column in columns:
                    own = np.asanyarray(column)
                    if own.dtype.kind not in "biufc" and whole.dtype.kind in "biufc":
                        raise InvalidArgumentError(
                            f"a column of {own.dtype} values cannot become numbers"
                        )
                    yield from _integers_of(column, own)
            elif not isinstance(part, _SCALARS):
                is_read = part is value and not whole.dtype.hasobject
                yield from _integers_of(part, whole if is_read else np.asanyarray(part))


def _is_sequence(part: object) -> bool:
    """Return whether NumPy reads `part` one item at a time."""
    kind = type(part)
    if issubclass(kind, str | bytes | memoryview | dict) or hasattr(kind, "__array__"):
        return False
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__")


def _integers_of(part: Any, array: Array) -> Iterator[Array]:
    """Yield the integers in one array or column, `part`, which NumPy has read as `array`."""
    refuse_mask(array)
    if array.dtype.kind in "iu" and array.size:
        yield np.asarray(array)
    elif isinstance(part, np.ndarray):
        return
    elif array.ndim == 1 and _has_nan(array):
        # An integer column with nulls is read as floats. An empty slice of it has no nulls, so it
        # reveals the true dtype.
        kind = "f"
        with contextlib.suppress(Exception):  # Some objects that have `__array__` cannot be sliced.
            kind = np.asarray(part[:0]).dtype.kind
        if kind in "iu":
            raise InvalidArgumentError(_NULLS)
    elif hasattr(part, "to_pylist") or hasattr(part, "to_list"):
        yield from _integers_in_cells(part, array)


def _integers_in_cells(column: Any, array: Array) -> Iterator[Array]:
    """Yield the integers in a column of lists or records, if NumPy may have read them as floats."""
    if array.dtype.hasobject:
        is_suspect = np.ndarray in set(map(type, array.flat)) and any(map(_has_nan, array.flat))
    else:
        is_suspect = array.dtype.kind == "f" and array.ndim > 1
        is_suspect = is_suspect and set(map(type, _cell_items(column[:1]))) != {float}
    items = _cell_items(column) if is_suspect else []
    if integers := [item for item in items if type(item) is int]:
        if any(item is None for item in items):
            raise InvalidArgumentError(_NULLS)
        yield np.array(integers, object)


def _cell_items(column: Any) -> list[Any]:
    pending = column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()
    items = []
    while pending:
        if isinstance(item := pending.pop(), list | dict):
            pending += item.values() if isinstance(item, dict) else item
        else:
            items.append(item)
    return items


def _has_nan(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f" and bool(np.isnan(array).any())
