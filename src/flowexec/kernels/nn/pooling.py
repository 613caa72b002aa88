"""Define the ops that take the maximum or the mean of each window of an image or a volume.

The NumPy kernels reduce one axis at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Tape, Unsupported
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import FLOATS, SIGNED, Array
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import ints, known_ints
from flowexec.kernels.math.accumulating import finite_range
from flowexec.kernels.math.elementwise import widened
from flowexec.kernels.nn.channels import (
    DATA_FORMAT,
    DATA_FORMAT_3D,
    DataFormat,
    channels_last,
    with_layout,
)
from flowexec.kernels.nn.windows import (
    PADDING_ATTRS,
    PADDING_RULE,
    Padding,
    Slide,
    Steps,
    check_paddings,
    check_steps,
    is_padded,
    lower_windows,
    margins,
    padding_attrs,
    slides,
    slides_of,
    steps_attr,
    windows,
)

_WINDOW_ATTRS = "ksize: list(int) >= 4", "strides: list(int) >= 4"
_VOLUME_ATTRS = "ksize: list(int) >= 5", "strides: list(int) >= 5", PADDING_RULE, DATA_FORMAT_3D
_MAX_TYPES = f"{type_attr('T', FLOATS | SIGNED | {'uint8', 'uint16'})} = DT_FLOAT"


def _pooled_axes(moves: list[Slide], ksize: list[int]) -> list[tuple[int, Slide, int]]:
    """Return the index, the slide and the window size of each axis that the pooling changes."""
    axes = enumerate(zip(moves, ksize, strict=True))
    return [(i, slide, window) for i, (slide, window) in axes if window > 1 or slide.stride > 1]


def _check_window(ksize: list[int], strides: list[int], data_format: str, fixed: str) -> None:
    check_steps(ksize, "ksize", data_format, fixed)
    check_steps(strides, "strides", data_format, fixed)
    if ksize[data_format.index("C")] != strides[data_format.index("C")]:
        raise InvalidArgumentError("along the channels, the stride must be the window's size")


def _infer(
    c: InferenceContext, ksize: list[int], strides: list[int], fixed: str, amounts: list[int]
) -> None:
    data_format, padding = c.get_attr("data_format"), c.get_attr("padding")
    _check_window(ksize, strides, data_format, fixed)
    check_paddings(padding, amounts, data_format)
    if any(amount >= ksize[i // 2] for i, amount in enumerate(amounts)):
        raise InvalidArgumentError(f"the padding {amounts} must be less than the window {ksize}")
    dims = list(with_layout(c.input(0), "the input", data_format))
    for axis, slide, window in _pooled_axes(slides(strides, padding, amounts), ksize):
        dims[axis] = slide.output_size(dims[axis], window)
    c.set_output(0, dims)


def _pool_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 3 * math.prod(inputs[0])


def _pooled(
    xp: ModuleType, ufunc: Any, x: Array, moves: list[Slide], ksize: list[int], neutral: Any
) -> Any:
    if x.ndim != len(ksize):
        raise InvalidArgumentError(f"the input must have {len(ksize)} dimensions")
    axes = _pooled_axes(moves, ksize)
    for axis, slide, window in axes:
        cells = windows(xp, x, {axis: (slide, window)}, neutral)
        if xp is np:
            x = ufunc.reduce(cells, -1, initial=neutral)
        else:  # CuPy cannot reduce with `fmax`, nor from an initial value.
            x = functools.reduce(ufunc, [cells[..., i] for i in range(window)], neutral)
    return x if axes else ufunc(x, neutral)


def _lowering(how: Literal["fmax", "mean"]) -> Lowering:
    def rule(site: Site, x: AbstractArray) -> AbstractArray:
        attrs, (order, back) = site.attrs, channels_last(site.attrs["data_format"])
        images, slid = x.transpose(order), slides_of(attrs)
        moves = {i: (slid[order[i]], attrs["ksize"][order[i]]) for i in (1, 2)}
        if attrs["ksize"][order[3]] > 1:
            raise Unsupported
        if how == "mean" and is_padded(margins(images, moves)):
            return _lower_padded_mean(site.tape, images, moves).transpose(back)
        cells = lower_windows(site.tape, images, moves, finite_range(x.dtype)[0])
        return site.tape.pool(how, cells, 2).transpose(back)

    return Lowering(rule, "sum")


def _lower_padded_mean(
    tape: Tape, images: AbstractArray, moves: Mapping[int, tuple[Slide, int]]
) -> AbstractArray:
    """Lower a mean that ignores the padding, by dividing each sum by the same sum over ones."""
    wide = tape.widened(images)
    ones = tape.broadcast_to(tape.constant(np.ones((), wide.dtype)), [1, *images.shape[1:]])
    sums = [tape.pool("sum", lower_windows(tape, x, moves, 0), 2) for x in (wide, ones)]
    return tape.apply(lambda e, total, count: e.divide(total, count), sums, images.dtype)


_LOWERINGS = {"MaxPool": _lowering("fmax"), "AvgPool": _lowering("mean")}


def _pooling(name: str, attrs: list[str], argument: str = "input") -> Callable[[Any], Any]:
    def shape_fn(c: InferenceContext) -> None:
        # Only MaxPool takes explicit paddings, or pools channels.
        fixed, amounts = ("N", c.get_attr("explicit_paddings")) if name == "MaxPool" else ("NC", [])
        _infer(c, c.get_attr("ksize"), c.get_attr("strides"), fixed, amounts)

    return builtin(
        name,
        inputs=[f"{argument}: T"],
        outputs=["output: T"],
        attrs=attrs,
        shape_fn=shape_fn,
        lowering=_LOWERINGS.get(name),
        cost=_pool_cost,
    )


@_pooling("MaxPool", [_MAX_TYPES, *_WINDOW_ATTRS, *PADDING_ATTRS, DATA_FORMAT])
@_pooling("MaxPool3D", [*_VOLUME_ATTRS, type_attr("T", FLOATS)])
def _max_pool(
    x: Array,
    *,
    xp: ModuleType,
    ksize: list[int],
    strides: list[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
) -> Any:
    # TensorFlow starts from the lowest finite value, and skips a NaN.
    lowest, _ = finite_range(x.dtype)
    return _pooled(xp, xp.fmax, x, slides(strides, padding, explicit_paddings), ksize, lowest)


def _fed_window_shape(c: InferenceContext) -> None:
    ksize, strides = known_ints(c, 1, "ksize", 1), known_ints(c, 2, "strides", 1)
    if ksize is not None and strides is not None:
        _infer(c, ksize, strides, "N", [])
        return
    data_format = c.get_attr("data_format")
    dims = list(with_layout(c.input(0), "the input", data_format))
    window, steps = _positive_sizes(c, 1), _positive_sizes(c, 2)
    for axis in range(1, 4):
        stride: Any = steps[axis]
        # A window of one cell needs no padding, and the kernel lets it pass over an empty axis.
        is_same = c.get_attr("padding") == "SAME" or window[axis] == 1
        slide = Slide(stride, 1, None if is_same else (0, 0))
        dims[axis] = None if stride is None else slide.output_size(dims[axis], window[axis])
    c.set_output(0, dims)


def _positive_sizes(c: InferenceContext, index: int) -> list[Dim]:
    """Return the window or the strides in an input, with None for what the run will refuse."""
    sizes = c.input_dims(index)
    if sizes is None or len(sizes) != 4:
        return [None] * 4
    return [None if isinstance(size, int) and size < 1 else d.as_size(size) for size in sizes]


@builtin(
    "MaxPoolV2",
    inputs=["input: T", "ksize: int32", "strides: int32"],
    outputs=["output: T"],
    attrs=[_MAX_TYPES, PADDING_RULE, DATA_FORMAT],
    shape_fn=_fed_window_shape,
    host_memory=["ksize", "strides"],
    cost=_pool_cost,
)
def _max_pool_by_inputs(
    x: Array, window: Array, steps: Array, *, xp: ModuleType, padding: str, data_format: str
) -> Any:
    ksize, strides = ints(window, "ksize", 1), ints(steps, "strides", 1)
    _check_window(ksize, strides, data_format, "N")
    return _max_pool(x, xp=xp, ksize=ksize, strides=strides, padding=padding)


@_pooling("AvgPool", [*_WINDOW_ATTRS, PADDING_RULE, DATA_FORMAT, type_attr("T", FLOATS)], "value")
@_pooling("AvgPool3D", [*_VOLUME_ATTRS, type_attr("T", FLOATS)])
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
    """Return the largest element in each window of the images `x`, skipping NaN.

    `ksize` is an int or [height, width], and is also the stride unless `strides` is given.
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
    """Return the mean of each window of the images `x`, not counting the padding.

    `ksize` is an int or [height, width], and is also the stride unless `strides` is given.
    """
    return _build("AvgPool", x, ksize, strides, padding, data_format, name)
