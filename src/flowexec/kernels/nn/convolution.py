"""Define convolution of images and volumes. As usual in neural networks, no filter is flipped."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, cast

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site
from flowexec.core.ops.lowering.integers import equal, less
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import FLOATS, Array
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.elementwise import widened
from flowexec.kernels.math.linalg import BLAS_ADVANTAGE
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
    checked_slides,
    lower_windows,
    padding_attrs,
    slides,
    slides_of,
    steps_attr,
    windows,
)

_PLANE_ATTRS = [
    "strides: list(int)",
    *PADDING_ATTRS,
    DATA_FORMAT,
    "dilations: list(int) = [1, 1, 1, 1]",
]
CONV2D_ATTRS = [type_attr("T", FLOATS | {"int32"}), "use_cudnn_on_gpu: bool = true", *_PLANE_ATTRS]
CONV3D_ATTRS = [
    type_attr("T", FLOATS),
    "strides: list(int) >= 5",
    PADDING_RULE,
    DATA_FORMAT_3D,
    "dilations: list(int) = [1, 1, 1, 1, 1]",
]

# At most this many elements of windows are copied out at once.
_SCRATCH = 2**20

# A rule returns the output's channels, given the input's channels and the filter's last two sizes.
_ChannelRule = Callable[[Dim, Dim, Dim], Dim]


def _grouped_channels(channels: Dim, per_group: Dim, filters: Dim) -> Dim:
    if 0 in (channels, per_group):
        raise InvalidArgumentError("the input and the filter must have at least one channel")
    if isinstance(channels, int) and isinstance(per_group, int):
        groups, spare = divmod(channels, per_group)
        if spare:
            raise InvalidArgumentError(
                f"the input has {channels} channels, which is no multiple of the filter's"
                f" {per_group}"
            )
        if isinstance(filters, int) and filters % groups:
            raise InvalidArgumentError(f"{groups} groups cannot share {filters} output channels")
    return filters


def _depthwise_channels(channels: Dim, expected: Dim, multiplier: Dim) -> Dim:
    if d.provably_differ(channels, expected):
        raise InvalidArgumentError(f"the input has {channels} channels but the filter {expected}")
    return d.multiply(d.most_precise(channels, expected), multiplier)


def filter_layout(data_format: str) -> str:
    """Return the letters of the filter's axes for a data format, such as HWIO for NHWC."""
    return data_format[1:].replace("C", "") + "IO"


def _convolution_shape(c: InferenceContext, channel_rule: _ChannelRule) -> None:
    data_format, moves = c.get_attr("data_format"), checked_slides(c)
    dims = list(with_layout(c.input(0), "the input", data_format))
    *window, inward, outward = with_layout(c.input(1), "the filter", filter_layout(data_format))
    _, *spatial, depth = channels_last(data_format)[0]
    dims[depth] = channel_rule(dims[depth], inward, outward)
    for axis, cells in zip(spatial, window, strict=True):
        dims[axis] = moves[axis].output_size(dims[axis], cells)
    c.set_output(0, dims)


def _blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into contiguous blocks of at most `most` elements, but at least one."""
    steps = [max(most // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    cuts = [
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    ]
    return itertools.product(*cuts)


def _by_matmul(xp: ModuleType, patches: Array, kernel: Array) -> Any:
    """Convolve by matrix products, with each group's windows copied into the rows of a matrix.

    The windows of a 1x1 filter are such rows already, and need no copy.
    """
    (per_group, filters), places = kernel.shape[-2:], patches.shape[: kernel.ndim - 1]
    groups, length = patches.shape[-1] // per_group, math.prod(kernel.shape[:-1])
    groups_first = -2, *range(patches.ndim - 1), -1
    weights = kernel.reshape(length, groups, -1).transpose(1, 0, 2)
    result = xp.empty((*places, filters), patches.dtype)
    most = patches.size if patches.flags.c_contiguous else _SCRATCH // (groups * length)
    for block in _blocks(places, most):
        part = patches[block]
        by_group = part.reshape(*part.shape[:-1], groups, per_group).transpose(groups_first)
        out = result[block].reshape(-1, groups, filters // groups).transpose(1, 0, 2)
        xp.matmul(xp.ascontiguousarray(by_group).reshape(groups, -1, length), weights, out=out)
    return result


def _by_channel(xp: ModuleType, patches: Array, taps: Array) -> Any:
    """Convolve each channel with a filter of its own, which no matrix product can express."""
    batch, height, width, *window, channels = patches.shape
    if patches.strides[2] != channels * patches.itemsize or width * taps.size > _SCRATCH:
        return xp.einsum("nhwijc,ijc->nhwc", patches, taps)
    # Where windows are a pixel apart, a whole row makes one long inner loop.
    rows = patches.transpose(0, 1, 3, 4, 2, 5).reshape(batch, height, *window, width * channels)
    result = xp.einsum("nhijx,ijx->nhx", rows, xp.tile(taps, width))
    return result.reshape(batch, height, width, channels)


def _convolve(xp: ModuleType, x: Array, kernel: Array, moves: list[Slide]) -> Any:
    """Compute a grouped convolution of `x`, which has its channels last."""
    *window, per_group, filters = kernel.shape
    is_depthwise = x.ndim == 4 and per_group == 1 and x.shape[3] > 1
    if is_depthwise and filters != x.shape[3]:
        x = xp.repeat(x, filters // x.shape[3], axis=3)
    view = windows(xp, x, dict(enumerate(zip(moves, window, strict=True), 1)), 0)
    depth = x.ndim - 1
    patches = view.transpose(*range(depth), *range(x.ndim, view.ndim), depth)
    if not (patches.size and filters):
        return xp.zeros((*patches.shape[:depth], filters), x.dtype)
    if is_depthwise:
        return _by_channel(xp, patches, kernel[:, :, 0])
    return _by_matmul(xp, patches, kernel)


def _lower(
    site: Site, x: AbstractArray, kernel: AbstractArray, *, is_depthwise: bool
) -> AbstractArray:
    tape, moves = site.tape, slides_of(site.attrs)
    order, back = channels_last(site.attrs["data_format"])
    images, (height, width, depth, count) = x.transpose(order), kernel.shape
    groups = 1 if is_depthwise else _group_count(images.shape[3], depth)
    tape.require(equal(depth * groups, images.shape[3]), less(0, depth), equal(count % groups, 0))
    images = images.narrow(3, 0, depth * groups)
    if is_depthwise:
        [count] = tape.merge([count], [count if isinstance(count, int) else 1])
        images = tape.reshape(images.expand(4, count), [*images.shape[:3], depth * count])
    patches = lower_windows(
        tape,
        images if is_depthwise else tape.factor(images),
        {1: (moves[order[1]], height), 2: (moves[order[2]], width)},
        0,
    )
    if is_depthwise:
        taps = tape.reshape(kernel.narrow(3, 0, count), [height, width, depth * count])
        return tape.pool("weigh", patches, 2, taps).transpose(back)
    matrix = tape.reshape(kernel, [height * width * depth, count])
    if groups == 1:
        return tape.multiply(patches, matrix, 3).transpose(back)
    by_group = tape.multiply(_groups_first(patches, groups), _groups_first(matrix, groups), 3)
    result = tape.reshape(by_group.transpose([1, 2, 3, 0, 4]), [*patches.shape[:3], count])
    return result.transpose(back)


def _group_count(channels: Int, per_group: Int) -> int:
    """Return the number of groups. For symbolic sizes it is 1, which the caller then requires."""
    is_known = isinstance(channels, int) and isinstance(per_group, int)
    return max(cast(int, channels // (per_group or 1)), 1) if is_known else 1


def _groups_first(x: AbstractArray, groups: int) -> AbstractArray:
    """Return a view of `x` with its last axis cut into `groups`, which become the first axis."""
    size = x.shape[-1] // groups
    return x.restrided([groups, *x.shape[:-1], size], [x.strides[-1] * size, *x.strides])


def _define(name: str, channel_rule: _ChannelRule, attrs: list[str], **options: Any) -> None:
    @builtin(
        name,
        inputs=["input: T", "filter: T"],
        outputs=["output: T"],
        attrs=attrs,
        shape_fn=lambda c: _convolution_shape(c, channel_rule),
        **options,
    )
    def convolution(
        x: Array,
        kernel: Array,
        *,
        xp: ModuleType,
        strides: list[int],
        padding: str,
        data_format: str,
        dilations: list[int],
        explicit_paddings: Sequence[int] = (),
    ) -> Any:
        moves = slides(strides, padding, explicit_paddings, dilations)
        order, back = channels_last(data_format)
        images = widened(x).transpose(order)
        *window, depth, count = kernel.shape
        channel_rule(images.shape[-1], depth, count)
        if channel_rule is _depthwise_channels:  # Each channel is a group of its own.
            kernel = kernel.reshape(*window, 1, depth * count)
        kernel = xp.ascontiguousarray(widened(kernel))
        result = _convolve(xp, images, kernel, [moves[axis] for axis in order[1:-1]])
        return result.transpose(back).astype(x.dtype, copy=False)


def convolution_attrs(
    strides: Steps, padding: Padding, dilations: Steps, data_format: DataFormat
) -> dict[str, Any]:
    """Convert the arguments of a convolution's builder to attrs."""
    return {
        **padding_attrs(padding, data_format),
        "strides": steps_attr(strides, "strides", data_format),
        "dilations": steps_attr(dilations, "dilations", data_format),
        "data_format": data_format,
    }


def _dense_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    products = math.prod(output) * math.prod(inputs[1][:-1])
    return max(products // BLAS_ADVANTAGE, math.prod(inputs[0]), math.prod(output))


_define(
    "Conv2D",
    _grouped_channels,
    CONV2D_ATTRS,
    lowering=Lowering(functools.partial(_lower, is_depthwise=False), "sum"),
    cost=_dense_cost,
)
_define("Conv3D", _grouped_channels, CONV3D_ATTRS, cost=_dense_cost)


def conv2d(
    x: TensorLike,
    filters: TensorLike,
    strides: Steps = 1,
    padding: Padding = "VALID",
    *,
    dilations: Steps = 1,
    data_format: DataFormat = "NHWC",
    name: str | None = None,
) -> Tensor:
    """Convolve the images `x` with `filters`, which have shape [height, width, in, out].

    If `x` has a multiple of `in` channels, each group of `in` channels gives its share of the `out`
    channels. `strides` and `dilations` are an int or [down, across]. `padding` is "VALID" for none,
    "SAME" to keep the size at a stride of 1, or [[top, bottom], [left, right]].
    """
    with all_or_nothing("Conv2D", name, x, filters):
        attrs = convolution_attrs(strides, padding, dilations, data_format)
        return add_node("Conv2D", x, filters, name=name, **attrs)


_define(
    "DepthwiseConv2dNative",
    _depthwise_channels,
    [type_attr("T", FLOATS), *_PLANE_ATTRS],
    lowering=Lowering(functools.partial(_lower, is_depthwise=True), "sum"),
    cost=lambda inputs, output: math.prod(output) * math.prod(inputs[1][:2]),
)


def depthwise_conv2d(
    x: TensorLike,
    filters: TensorLike,
    strides: Steps = 1,
    padding: Padding = "VALID",
    *,
    dilations: Steps = 1,
    data_format: DataFormat = "NHWC",
    name: str | None = None,
) -> Tensor:
    """Convolve each channel of the images `x` with filters of its own.

    `filters` has shape [height, width, channels, multiplier], and the result has
    `channels * multiplier` channels. The other arguments are those of `conv2d`.
    """
    with all_or_nothing("DepthwiseConv2dNative", name, x, filters):
        attrs = convolution_attrs(strides, padding, dilations, data_format)
        return add_node("DepthwiseConv2dNative", x, filters, name=name, **attrs)
