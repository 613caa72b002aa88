"""Define normalisation over a batch, and over neighbouring channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import FLOATS, Array
from flowexec.core.types.shapes import Shape
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.elementwise import widened
from flowexec.kernels.nn.channels import (
    DATA_FORMAT,
    along_channels,
    channel_axis,
    with_channels,
    with_layout,
)
from flowexec.kernels.nn.windows import Slide, windows


def _batch_norm_shape(c: InferenceContext) -> None:
    data_format = c.get_attr("data_format")
    vectors = {"scale": c.input(1), "offset": c.input(2)}
    if not c.get_attr("is_training") or c.get_attr("exponential_avg_factor") != 1:
        vectors |= {"mean": c.input(3), "variance": c.input(4)}
    y = with_channels(with_layout(c.input(0), "x", data_format), data_format, **vectors)
    c.set_output(0, y)
    for index in range(1, 5):
        c.set_output(index, [y[channel_axis(data_format)]])
    if c.num_outputs > 5:
        c.set_output(5, [])


def _moments(xp: ModuleType, x: Array, data_format: str) -> tuple[Any, Any, int]:
    """Return the mean and the variance of each channel, and the number of elements in a channel."""
    axes = tuple(axis for axis, letter in enumerate(data_format) if letter != "C")
    count = math.prod([x.shape[axis] for axis in axes])

    def mean_of(terms: Array) -> Any:
        # In float32, the error of a large mean could exceed the standard deviation.
        total = xp.add.reduce(xp.asarray(terms, order="C"), axes, np.dtype(np.float64))
        return (total / count).astype(x.dtype)

    mean = mean_of(x)
    return mean, mean_of(xp.square(x - along_channels(mean, x, data_format))), count


def batch_norm_factors(xp: ModuleType, scale: Any, variance: Array, epsilon: float) -> list[Any]:
    """Return the factors that, in turn, divide by the standard deviation and multiply by `scale`.

    They are merged into one unless that overflows or underflows. On a GPU they stay apart, since
    the host would have to wait for the device to find that out.
    """
    deviation = xp.sqrt(variance + np.float32(epsilon))
    if xp is np:
        size = np.abs(merged := scale / deviation)
        is_normal = (size >= np.finfo(size.dtype).smallest_normal) & (size < math.inf)
        if (is_normal | (scale == 0)).all():
            return [merged]
    return [1 / deviation, scale]


def _batch_norm(
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    xp: ModuleType,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> list[Array]:
    def per_channel(vector: Array) -> Array:
        return along_channels(widened(vector), x, data_format)

    if x.ndim != len(data_format):
        raise InvalidArgumentError("x must have a dimension for each letter of the data format")
    wide, used = widened(x), [mean, variance]
    reported = used
    if is_training:
        *used, count = _moments(xp, wide, data_format)
        reported = [used[0], used[1] * (count / max(count - 1, 1))]
        if (weight := exponential_avg_factor) != 1:
            reported = [
                (1 - weight) * per_channel(old).ravel() + weight * new
                for old, new in zip([mean, variance], reported, strict=True)
            ]
    y = wide - per_channel(used[0])
    for factor in batch_norm_factors(xp, per_channel(scale), per_channel(used[1]), epsilon):
        y *= factor
    y += per_channel(offset)
    statistics = [vector.astype(scale.dtype) for vector in (*reported, *used)]
    return [y.astype(x.dtype, copy=False), *statistics]


@functools.wraps(_batch_norm)  # `builtin` reads the signature.
def _batch_norm_with_spare(*inputs: Array, xp: ModuleType, **attrs: Any) -> list[Array]:
    return [*_batch_norm(*inputs, xp=xp, **attrs), xp.zeros((), inputs[1].dtype)]


def _batch_norm_op(
    name: str, vectors: str, attrs: list[str], spares: int = 2
) -> Callable[[Any], Any]:
    """Register a version of FusedBatchNorm. `vectors` is the type attr of all but `x` and `y`."""
    results = "batch_mean", "batch_variance", *(f"reserve_space_{i + 1}" for i in range(spares))
    return builtin(
        name,
        inputs=[
            "x: T",
            *(f"{what}: {vectors}" for what in ("scale", "offset", "mean", "variance")),
        ],
        outputs=["y: T", *(f"{what}: {vectors}" for what in results)],
        attrs=[
            *attrs,
            "epsilon: float = 0.0001",
            "exponential_avg_factor: float = 1.0",
            "is_training: bool = true",
        ],
        shape_fn=_batch_norm_shape,
        cost=lambda inputs, output: 3 * math.prod(output),
    )


_NARROW = type_attr("T", FLOATS - {"float64"})
_ANY_FORMAT = "data_format: {'NHWC', 'NCHW', 'NDHWC', 'NCDHW'} = 'NHWC'"

_batch_norm_op("FusedBatchNorm", "T", ["T: {float32}", DATA_FORMAT])(_batch_norm)
_batch_norm_op("FusedBatchNormV2", "U", [_NARROW, "U: {float32}", DATA_FORMAT])(_batch_norm)
_batch_norm_op("FusedBatchNormV3", "U", [_NARROW, "U: {bfloat16, float32}", _ANY_FORMAT], spares=3)(
    _batch_norm_with_spare
)


def batch_norm(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    *,
    epsilon: float = 1e-4,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"] = "NHWC",
    name: str | None = None,
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon) * scale + offset`.

    `scale`, `offset`, `mean` and `variance` are vectors with a number for each channel.
    """
    attrs: dict[str, Any] = {"epsilon": epsilon, "data_format": data_format, "is_training": False}
    vectors = scale, offset, mean, variance
    if not any(isinstance(vector, Tensor) for vector in vectors):
        attrs["U"] = "float32"  # No tensor gives the plain operands a dtype.
    return add_node("FusedBatchNormV3", x, *vectors, name=name, **attrs)


_GLOBAL_VECTORS = "m", "v", "beta", "gamma"


def _global_shape(x: Shape, *vectors: Shape) -> Shape:
    named = dict(zip(_GLOBAL_VECTORS, vectors, strict=True))
    return with_channels(with_layout(x, "t", "NHWC"), "NHWC", **named)


@builtin(
    "BatchNormWithGlobalNormalization",
    inputs=[f"{what}: T" for what in ("t", *_GLOBAL_VECTORS)],
    outputs=["result: T"],
    attrs=[type_attr("T", FLOATS), "variance_epsilon: float", "scale_after_normalization: bool"],
    shape_fn=lambda c: c.set_output(0, _global_shape(*map(c.input, range(5)))),
    cost=lambda inputs, output: 3 * math.prod(output),
)
def _global_norm(
    *inputs: Array, xp: ModuleType, variance_epsilon: float, scale_after_normalization: bool
) -> Any:
    _global_shape(*[Shape(x.shape) for x in inputs])
    x, mean, variance, offset, scale = map(widened, inputs)
    y = x - mean
    gain = scale if scale_after_normalization else 1
    for factor in batch_norm_factors(xp, gain, variance, variance_epsilon):
        y *= factor
    y += offset
    return y.astype(inputs[0].dtype, copy=False)


@builtin(
    "LRN",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=[
        "depth_radius: int >= 0 = 5",
        "bias: float = 1",
        "alpha: float = 1",
        "beta: float = 0.5",
        f"{_NARROW} = DT_FLOAT",
    ],
    shape_fn=lambda c: c.set_output(0, with_layout(c.input(0), "the input", "NHWC")),
    cost=lambda inputs, output: 20 * math.prod(output),
)
def _local_response(
    x: Array, *, xp: ModuleType, depth_radius: int, bias: float, alpha: float, beta: float
) -> Any:
    _, _, _, channels = x.shape
    wide, cells = widened(x), 2 * min(depth_radius, channels) + 1
    squares = windows(xp, xp.square(wide), {3: (Slide(1, 1, None), cells)}, 0)
    return (wide * (bias + alpha * squares.sum(-1)) ** -beta).astype(x.dtype, copy=False)
