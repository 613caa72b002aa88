"""Convert between text and bytes, and provide the helpers that all the string ops share.

TensorFlow's models work on bytes, and ONNX's on text. A loaded model puts ToBytes or ToText after
each string input, so that callers may give either.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, missing_extra
from flowexec.core.ops.inference import unchanged_shape
from flowexec.core.types.dtypes import Array, DTypeLike
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_rank


def each(fn: Callable[..., Any], *arrays: Array) -> Array:
    """Return an array of objects that holds `fn` of each element. The arrays broadcast."""
    out = np.empty(np.broadcast_shapes(*(x.shape for x in arrays)), object)
    np.frompyfunc(fn, len(arrays), 1)(*arrays, out=out)
    return out


def string_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """Return the cost of an op that calls Python for each string of its first input."""
    return 256 * math.prod(inputs[0])


def to_bytes(item: object) -> bytes:
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise _not_a_string(item)
    try:
        return item.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"a string is not valid Unicode: {error}") from None


def to_text(item: object) -> str:
    if isinstance(item, str):
        return item
    if not isinstance(item, bytes):
        raise _not_a_string(item)
    try:
        return item.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"a string is not valid UTF-8: {error}") from None


def _not_a_string(item: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"expected str or bytes, but got {type(item).__name__}")


_ELEMENTWISE: dict[str, Any] = {
    "inputs": ["input: string"],
    "outputs": ["output: string"],
    "shape_fn": unchanged_shape,
    "cost": string_cost,
}


@builtin("fx.ToBytes", **_ELEMENTWISE)
def _to_bytes(x: Array) -> Array:
    return each(to_bytes, x)


@builtin("fx.ToText", **_ELEMENTWISE)
def _to_text(x: Array) -> Array:
    return each(to_text, x)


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
