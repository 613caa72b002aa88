"""Convert between text and bytes, and provide the helpers that all the string ops share.

TensorFlow's models work on bytes, and ONNX's on text. A loaded model puts ToBytes or ToText after
each string input, so that callers may give either.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import unchanged_shape
from flowexec.core.types.dtypes import Array
from flowexec.kernels.define import builtin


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
