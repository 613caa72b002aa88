"""The maximum or the mean of each window of an image. Both go one axis at a time."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any, Literal

import numpy as np

from flowexec.core.dtypes import FLOATS, SIGNED, Array
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.channels import DATA_FORMAT, DataFormat, with_layout
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.elementwise import widened
from flowexec.kernels.windows import (
    PADDING_ATTRS,
    Padding,
    Slide,
    Steps,
    check_paddings,
    check_steps,
    padding_attrs,
    slides,
    steps_attr,
    windows,
)

_WINDOW_ATTRS = "ksize: list(int) >= 4", "strides: list(int) >= 4"


def _pooled_axes(moves: list[Slide], ksize: list[int]) -> list[tuple[int, Slide, int]]:
    return [(i, moves[i], ksize[i]) for i in range(4) if ksize[i] > 1 or moves[i].stride > 1]


def _pool_shape(c: InferenceContext, fixed: str, explicit_paddings: list[int]) -> None:
    data_format, padding = c.get_attr("data_format"), c.get_attr("padding")
    ksize = check_steps(c.get_attr("ksize"), "ksize", data_format, fixed)
    strides = check_steps(c.get_attr("strides"), "strides", data_format, fixed)
    if ksize[data_format.index("C")] != strides[data_format.index("C")]:
        raise InvalidArgumentError("along the channels, the stride must be the window's size")
    amounts = check_paddings(padding, explicit_paddings, data_format)
    if any(amount >= ksize[i // 2] for i, amount in enumerate(amounts)):
        raise InvalidArgumentError(f"the padding {amounts} must be less than the window {ksize}")
    dims = list(with_layout(c.input(0), "the input", data_format))
    for axis, slide, window in _pooled_axes(slides(strides, padding, amounts), ksize):
        dims[axis] = slide.places(dims[axis], window)
    c.set_output(0, dims)


def _pool_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 3 * math.prod(inputs[0])


def _pooled(
    xp: ModuleType, ufunc: Any, x: Array, moves: list[Slide], ksize: list[int], neutral: Any
) -> Any:
    if x.ndim != 4:
        raise InvalidArgumentError("the input must have 4 dimensions")
    axes = _pooled_axes(moves, ksize)
    for axis, slide, window in axes:
        x = ufunc.reduce(windows(xp, x, {axis: (slide, window)}, neutral), -1, initial=neutral)
    return x if axes else ufunc(x, neutral)


@builtin(
    "MaxPool",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=[
        f"{type_attr('T', FLOATS | SIGNED | {'uint8', 'uint16'})} = DT_FLOAT",
        *_WINDOW_ATTRS,
        *PADDING_ATTRS,
        DATA_FORMAT,
    ],
    shape_fn=lambda c: _pool_shape(c, "N", c.get_attr("explicit_paddings")),
    cost=_pool_cost,
)
def _max_pool(
    x: Array,
    *,
    xp: ModuleType,
    ksize: list[int],
    strides: list[int],
    padding: str,
    explicit_paddings: list[int],
) -> Any:
    # TensorFlow starts from the lowest finite value, and passes over a NaN.
    if x.dtype.kind in "iu":
        lowest = np.iinfo(x.dtype).min
    else:
        lowest = np.nextafter(x.dtype.type(-math.inf), x.dtype.type(0))
    return _pooled(xp, xp.fmax, x, slides(strides, padding, explicit_paddings), ksize, lowest)


@builtin(
    "AvgPool",
    inputs=["value: T"],
    outputs=["output: T"],
    attrs=[*_WINDOW_ATTRS, "padding: {'SAME', 'VALID'}", DATA_FORMAT, type_attr("T", FLOATS)],
    shape_fn=lambda c: _pool_shape(c, "NC", []),
    cost=_pool_cost,
)
def _avg_pool(
    x: Array, *, xp: ModuleType, ksize: list[int], strides: list[int], padding: str
) -> Any:
    moves = slides(strides, padding)
    total = _pooled(xp, xp.add, widened(x), moves, ksize, 0)
    if padding == "VALID":
        total /= math.prod(ksize)
    else:  # Padding does not count.
        plane = [size if window > 1 else 1 for size, window in zip(x.shape, ksize, strict=True)]
        total /= _pooled(xp, xp.add, xp.ones(plane, total.dtype), moves, ksize, 0)
    return total.astype(x.dtype, copy=False)


def _build(
    op: str,
    x: TensorLike,
    ksize: Steps,
    strides: Steps | None,
    padding: Padding,
    data_format: DataFormat,
    name: str | None,
) -> Tensor:
    with all_or_nothing(op, name, x):
        if op == "AvgPool" and not isinstance(padding, str):
            raise InvalidArgumentError(f"for a mean, padding is 'SAME' or 'VALID', not {padding!r}")
        attrs = padding_attrs(padding, data_format)
        attrs["ksize"] = attrs["strides"] = steps_attr(ksize, "ksize", data_format)
        if strides is not None:
            attrs["strides"] = steps_attr(strides, "strides", data_format)
        return add_node(op, x, data_format=data_format, name=name, **attrs)


def max_pool(
    x: TensorLike,
    ksize: Steps,
    strides: Steps | None = None,
    padding: Padding = "VALID",
    *,
    data_format: DataFormat = "NHWC",
    name: str | None = None,
) -> Tensor:
    """The largest element in each window of the images `x`. NaN is skipped.

    `ksize` is an int or [height, width], and is the stride too unless `strides` is given.
    `padding` is as in `conv2d`.
    """
    return _build("MaxPool", x, ksize, strides, padding, data_format, name)


def avg_pool(
    x: TensorLike,
    ksize: Steps,
    strides: Steps | None = None,
    padding: Literal["SAME", "VALID"] = "VALID",
    *,
    data_format: DataFormat = "NHWC",
    name: str | None = None,
) -> Tensor:
    """As `max_pool`, but the mean of each window. Padding does not count."""
    return _build("AvgPool", x, ksize, strides, padding, data_format, name)
