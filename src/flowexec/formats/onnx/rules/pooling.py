"""These rules build pooling. Common forms use the pooling ops, and the rest combine strided
slices.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import UnimplementedError
from flowexec.core.types.dtypes import is_float
from flowexec.formats.onnx.rules.operands import (
    cast,
    count_to,
    product,
    rank_of,
    reshaped,
    size,
    sizes,
    sliced,
    transposed,
    vector,
    widened,
)
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.formats.onnx.rules.windows import Pads, Windows, pad_spatial, plain_pads
from flowexec.graph import operators
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.selecting import where

_MOST_CELLS = 1024


def overhang(windows: Windows, ceil_mode: int) -> Pads:
    """Return the extra padding for `ceil_mode`, which lets a last window run past the padded input.

    That window must still start within the input.
    """
    if not ceil_mode or windows.auto_pad not in ("", "NOTSET"):
        return [(0, 0)] * len(windows.kernel)
    triples = zip(windows.strides, windows.extents, windows.explicit, strict=True)
    return [(0, min(stride - 1, extent - 1 - after)) for stride, extent, (_, after) in triples]


def _added(a: Pads, b: Pads) -> Pads:
    return [(x[0] + y[0], x[1] + y[1]) for x, y in zip(a, b, strict=True)]


def _cells(x: Tensor, windows: Windows) -> list[Tensor]:
    """Return, for each cell of the window, a slice with its value in every window. `x` must be
    padded.
    """
    if math.prod(windows.kernel) > _MOST_CELLS:
        raise UnimplementedError(f"in this form, a window may have at most {_MOST_CELLS} cells")
    choices = [
        [slice(start, start + 1 - extent or None, stride) for start in range(0, extent, gap)]
        for extent, stride, gap in zip(
            windows.extents, windows.strides, windows.dilations, strict=True
        )
    ]
    return [sliced(x, dict(enumerate(parts, 2))) for parts in itertools.product(*choices)]


def _has_op(windows: Windows) -> bool:
    """Return whether flowexec's pooling ops can slide such windows."""
    return len(windows.kernel) <= 3 and max(windows.dilations) == 1


def _pooled(op: str, x: Tensor, windows: Windows, **attrs: Any) -> Tensor:
    if len(windows.kernel) == 1:
        y = _pooled(op, add_node("ExpandDims", x, 2), windows.as_plane(), **attrs)
        return add_node("Squeeze", y, squeeze_dims=[2])
    steps = {"ksize": [1, 1, *windows.kernel], "strides": [1, 1, *windows.strides]}
    if len(windows.kernel) == 3:
        op += "3D"
    return add_node(op, x, data_format=windows.layout, **{"padding": "VALID", **steps, **attrs})


@rule("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: list[int],
    site: Site,
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
) -> list[Tensor]:
    windows = Windows.of(kernel_shape, strides, dilations, pads, auto_pad)
    lowest = -math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    if _has_op(windows) and not site.uses(1) and auto_pad == "SAME_UPPER":
        return [_pooled("MaxPool", x, windows, padding="SAME")]
    widths = _added(windows.pads(x), overhang(windows, ceil_mode))
    if _has_op(windows) and not site.uses(1):
        amounts = plain_pads([(0, 0)] * (2 - len(widths)) + widths)
        if len(widths) < 3 and amounts and 0 < max(amounts) < min(kernel_shape):
            return [_pooled("MaxPool", x, windows, padding="EXPLICIT", explicit_paddings=amounts)]
        return [_pooled("MaxPool", pad_spatial(x, widths, lowest), windows)]
    cells = _cells(pad_spatial(x, widths, lowest), windows)
    largest = functools.reduce(functools.partial(add_node, "Maximum"), cells)
    if not site.uses(1):
        return [largest]
    places = _cells(pad_spatial(_flat_positions(x, storage_order), widths, -1), windows)
    found = places[-1]
    for cell, place in zip(cells[-2::-1], places[-2::-1], strict=True):
        found = where((cell == largest) & (place >= 0), place, found)
    return [largest, found]


def _flat_positions(x: Tensor, by_columns: int) -> Tensor:
    """Return each element's index in the flattened `x`, with the spatial axes column-major if
    asked.
    """
    own, rank = sizes(x), rank_of(x)
    order = [0, 1, *reversed(range(2, rank))] if by_columns else range(rank)
    return transposed(reshaped(count_to(product(own)), [own[axis] for axis in order]), order)


def _window_mean(x: Tensor, windows: Windows) -> Tensor:
    if _has_op(windows):
        return _pooled("AvgPool", x, windows)
    return add_node("AddN", _cells(x, windows)) / math.prod(windows.kernel)


@rule("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    count_include_pad: int = 0,
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = Windows.of(kernel_shape, strides, dilations, pads, auto_pad)
    if _has_op(windows) and auto_pad == "SAME_UPPER" and not count_include_pad:
        return _pooled("AvgPool", x, windows, padding="SAME")
    own, extra = windows.pads(x), overhang(windows, ceil_mode)
    if count_include_pad and max(windows.dilations) > 1 and any(after for _, after in extra):
        raise UnimplementedError(
            "with dilations, ceil_mode and count_include_pad, runtimes disagree on what a window"
            " that runs over the end is divided by"
        )
    wide, widths = widened(x), _added(own, extra)
    mean = _window_mean(pad_spatial(wide, widths), windows)
    counted, ignored = (own, extra) if count_include_pad else ([(0, 0)] * len(own), widths)
    if (amounts := plain_pads(ignored)) is None or any(amounts):
        plane = [size(x, axis) + before + after for axis, (before, after) in enumerate(counted, 2)]
        mask = add_node("Fill", vector([1, 1, *plane]), np.ones((), wide.dtype))
        mean = mean / _window_mean(pad_spatial(mask, ignored), windows)
    return cast(mean, x.dtype)


def _norm(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    return cast(total(operators.absolute(widened(x)) ** p) ** (1 / p), x.dtype)


@rule("LpPool")
def _lp_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: list[int],
    p: int,
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = Windows.of(kernel_shape, strides, dilations, pads, auto_pad)
    whole = pad_spatial(x, _added(windows.pads(x), overhang(windows, ceil_mode)))
    return _norm(whole, p, lambda powers: _window_mean(powers, windows) * math.prod(kernel_shape))


def _over_spatial_axes(op: str, x: Tensor) -> Tensor:
    return add_node(op, x, list(range(2, rank_of(x))), keep_dims=True)


@rule("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return _over_spatial_axes("Mean", x)


@rule("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return _over_spatial_axes("Max", x)


@rule("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return _norm(x, p, functools.partial(_over_spatial_axes, "Sum"))


@rule("MaxUnpool")
def _max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = Windows.of(kernel_shape, strides, None, pads, "NOTSET")
    sides = zip(sizes(x)[2:], windows.strides, kernel_shape, windows.explicit, strict=True)
    plane = [(count - 1) * stride + side - sum(pair) for count, stride, side, pair in sides]
    shape = vector([*sizes(x)[:2], *plane] if output_shape is None else output_shape)
    zeros = add_node("Fill", add_node("Prod", shape, [0], keep_dims=True), np.zeros((), x.dtype))
    flat = add_node("TensorScatterUpdate", zeros, reshaped(places, [-1, 1]), reshaped(x, [-1]))
    return reshaped(flat, shape)
