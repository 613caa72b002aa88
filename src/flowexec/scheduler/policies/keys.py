"""Keys that are equal only if a kernel could not tell two inputs apart."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from flowexec.core.ops.policies import MOST_COMPARED_BYTES
from flowexec.core.types.bulk import is_large
from flowexec.core.types.dtypes import Array
from flowexec.devices import CPU, device_of

# Larger contents are not kept in a key.
_MAX_KEPT_BYTES = 256
_PLAIN = frozenset({str, bytes, int, bool, type(None)})


class _Opaque(Exception):
    """An object whose contents are unknown."""


def content_key(array: Array) -> Hashable | None:
    """None if it holds objects other than plain data."""
    try:
        return _of_array(array)
    except (_Opaque, RecursionError):
        return None


def sameness_key(array: Array) -> Hashable:
    """Cheap whatever the size, and valid only while the array is alive."""
    if _is_small(array) and (key := content_key(array)) is not None:
        return key
    held: Any = array
    address = array.ctypes.data if device_of(array) == CPU else held.data.ptr
    return array.dtype, array.shape, array.strides, address


def is_compared_by_content(array: Array) -> bool:
    """Whether another array could have the same `sameness_key`."""
    return _is_small(array) and (not array.dtype.hasobject or content_key(array) is not None)


def _is_small(array: Array) -> bool:
    if device_of(array) != CPU:  # To read it would be to wait for its GPU.
        return False
    return array.nbytes <= MOST_COMPARED_BYTES and not (array.dtype.hasobject and is_large([array]))


def _of_array(array: Array) -> Hashable:
    contents: Hashable
    if array.dtype.hasobject:
        contents = tuple(map(_of_object, array.flat))
    elif array.nbytes <= _MAX_KEPT_BYTES:
        contents = array.tobytes()
    else:
        contents = hashlib.sha256(array.tobytes()).digest()
    return array.dtype, array.shape, contents


def _of_object(item: Any) -> Hashable:
    if isinstance(item, np.str_ | np.bytes_):  # It is the same text, out of a NumPy array.
        item = item.item()
    kind: Any = type(item)  # 1, 1.0 and True are equal to Python, and so are 0.0 and -0.0.
    if kind in _PLAIN:
        return kind, item
    if kind is float:
        return kind, item.hex()
    if kind in (list, tuple, dict):
        return kind, *map(_of_object, item.items() if kind is dict else item)
    if kind is np.ndarray or isinstance(item, np.generic):
        return kind, _of_array(np.asarray(item))
    raise _Opaque
