"""Make keys for arrays that are equal only if a kernel could not tell the arrays apart."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from flowexec.core.ops.policies import MOST_COMPARED_BYTES
from flowexec.core.types.bulk import is_large
from flowexec.core.types.dtypes import Array
from flowexec.devices import CPU, device_of

# A key holds a digest of any contents that are larger than this.
_MAX_KEPT_BYTES = 256
_PLAIN = frozenset({str, bytes, int, bool, type(None)})


class _Opaque(Exception):
    """The signal that an array holds an object whose contents cannot be compared."""


def content_key(array: Array) -> Hashable | None:
    """Return a key of an array's contents, or None if it holds objects other than plain data."""
    try:
        return _of_array(array)
    except (_Opaque, RecursionError):
        return None


def sameness_key(array: Array) -> Hashable:
    """Return a key that is cheap at any size: a small array's contents, or a large one's address.

    The key is valid only while the array is alive.
    """
    if _is_small(array) and (key := content_key(array)) is not None:
        return key
    held: Any = array
    address = array.ctypes.data if device_of(array) == CPU else held.data.ptr
    return array.dtype, array.shape, array.strides, address


def is_compared_by_content(array: Array) -> bool:
    """Return whether an array elsewhere in memory could have the same `sameness_key`."""
    return _is_small(array) and (not array.dtype.hasobject or content_key(array) is not None)


def _is_small(array: Array) -> bool:
    if device_of(array) != CPU:  # Reading it would mean waiting for its GPU.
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
    # Text is the same whether or not it came out of a NumPy array.
    if isinstance(item, np.str_ | np.bytes_):
        item = item.item()
    # The type is part of the key, and a float goes by its digits, since Python takes 1, 1.0 and
    # True as equal, and also 0.0 and -0.0.
    kind: Any = type(item)
    if kind in _PLAIN:
        return kind, item
    if kind is float:
        return kind, item.hex()
    if kind in (list, tuple, dict):
        return kind, *map(_of_object, item.items() if kind is dict else item)
    if kind is np.ndarray or isinstance(item, np.generic):
        return kind, _of_array(np.asarray(item))
    raise _Opaque
