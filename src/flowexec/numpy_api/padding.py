"""This module has the rule for `np.pad`."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.graph.building import add_node, int_vector
from flowexec.graph.positions import size_along
from flowexec.graph.tensor import Tensor
from flowexec.kernels.inputs import require_sizes
from flowexec.numpy_api.dispatch import Unsupported, rule
from flowexec.numpy_api.operands import Size, checked, items_of, positions, size_argument, tensor
from flowexec.numpy_api.ufuncs import apply

_MODES = ("constant", "edge", "empty", "reflect", "symmetric", "wrap")


@rule(np.pad)
def pad(
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = None,
    reflect_type: Any = "even",
) -> Tensor:
    if mode not in _MODES or reflect_type != "even":
        asked = f"reflect_type={reflect_type!r}" if mode in _MODES else f"mode={mode!r}"
        raise Unsupported(
            f"{asked} is not supported on tensors; use one of the modes {_MODES}, or join a border"
            " with np.concatenate"
        )
    if mode != "constant" and constant_values is not None:
        raise InvalidArgumentError(f"mode {mode!r} takes no constant_values")
    x = tensor(array)
    pairs = _pairs(pad_width, max(x.ndim, 1), "pad_width")
    widths = [list(map(size_argument, pair)) for pair in pairs]
    require_sizes([width for pair in widths for width in pair if type(width) is int], "a width")
    if x.ndim == 0:
        return x
    if mode in ("constant", "empty"):
        return _with_constants(x, widths, 0 if constant_values is None else constant_values)
    for axis, (before, after) in enumerate(widths):
        if isinstance(before, Tensor) or isinstance(after, Tensor) or before or after:
            x = add_node("GatherV2", x, _sources(size_along(x, axis), before, after, mode), axis)
    return x


def _pairs(value: Any, rank: int, what: str) -> list[list[Any]]:
    """Broadcast an argument to a pair for each axis."""
    items = items_of(value)
    rows = list(map(items_of, items))
    if all(len(row) == 1 and row[0] is item for row, item in zip(rows, items, strict=True)):
        rows = [items]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise InvalidArgumentError(f"{what} must broadcast to [{rank}, 2], but is {value!r}")
    return [[row[0], row[-1]] for row in rows * (rank // len(rows))]


def _with_constants(x: Tensor, widths: list[list[Size]], values: Any) -> Tensor:
    def padded(x: Tensor, widths: list[list[Size]], value: Any) -> Tensor:
        paddings = add_node("Reshape", int_vector([w for pair in widths for w in pair]), [-1, 2])
        return add_node("PadV2", x, paddings, tensor(value, x.dtype))

    pairs = _pairs(values, x.ndim, "constant_values")
    if all(value is pairs[0][0] for pair in pairs for value in pair):
        return padded(x, widths, pairs[0][0])
    # The axes are padded in order, so that a corner gets the later axis's value, as in NumPy.
    for axis, side in np.ndindex(x.ndim, 2):
        one_side: list[list[Size]] = [[0, 0] for _ in widths]
        one_side[axis][side] = widths[axis][side]
        x = padded(x, one_side, pairs[axis][side])
    return x


def _sources(length: Size, before: Size, after: Size, mode: str) -> Tensor:
    """Return the position that each element of a padded axis is copied from."""
    if isinstance(length, int) and not length:
        raise InvalidArgumentError(f"mode {mode!r} cannot extend an empty axis")
    places = positions(-before, length + after)
    if isinstance(before, Tensor) or isinstance(after, Tensor):
        places = checked(places, apply(np.minimum, before, after) >= 0, "a width is negative")
    if mode == "edge":
        return apply(np.maximum, apply(np.minimum, places, length - 1), 0)
    if mode == "wrap":
        return places % apply(np.maximum, length, 1)
    # The mirrored positions are periodic. "symmetric" repeats each edge, which lengthens the
    # period.
    is_symmetric = int(mode == "symmetric")
    period = apply(np.maximum, 2 * (length - 1 + is_symmetric), 1)
    phase = places % period
    return apply(np.minimum, phase, period - is_symmetric - phase)
