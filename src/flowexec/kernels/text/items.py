"""What the string ops share: arrays as lists of bytes, and the packages of the `text` extra."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from flowexec.core.errors import missing_extra
from flowexec.core.types.dtypes import Array, DTypeLike
from flowexec.kernels.inputs import require_rank
from flowexec.kernels.text.encoding import to_bytes


def strings_of(x: Array) -> list[bytes]:
    """Return the elements of a string tensor in C order."""
    return [item if type(item) is bytes else to_bytes(item) for item in x.ravel().tolist()]


def scalar_string(x: Array, what: str) -> bytes:
    require_rank(x.shape, what, 0)
    return to_bytes(x.item())


def vector(items: Iterable[Any], dtype: DTypeLike = object) -> Array:
    return np.fromiter(items, dtype)


def map_strings(fn: Callable[[bytes], Any], x: Array, dtype: DTypeLike = object) -> Array:
    """Return an array shaped like `x` that holds `fn` of each of its strings."""
    return vector(map(fn, strings_of(x)), dtype).reshape(x.shape)


def excerpt(string: bytes) -> str:
    """Return the start of a string, quoted for an error message."""
    return repr(string[:60].decode(errors="replace")) + "..." * (len(string) > 60)


def text_package(name: str) -> Any:
    """Import a module of the `text` extra. Shape functions call this, to fail before any step."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise missing_extra("text", "a package", error) from None
