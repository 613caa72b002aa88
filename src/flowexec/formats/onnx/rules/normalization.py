"""These rules build the ops that normalise. All of them compute in 32 bits or more."""

from __future__ import annotations

from collections.abc import Iterable

from flowexec.core.errors import UnimplementedError
from flowexec.formats.onnx.rules.operands import (
    along,
    axis_of,
    cast,
    product,
    rank_of,
    reshaped,
    sizes,
    widened,
)
from flowexec.formats.onnx.rules.padding import padded
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.graph import operators
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.nn.normalization import batch_norm


def _mean(x: Tensor, axes: Iterable[int]) -> Tensor:
    return add_node("Mean", x, list(axes), keep_dims=True)


def standardised(x: Tensor, axes: Iterable[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Scale `x` to mean 0 and variance 1 over `axes`. Return that, the mean and the inverse
    deviation.
    """
    wide, axes = widened(x), list(axes)
    mean = _mean(wide, axes)
    centred = wide - mean
    factor = add_node("Rsqrt", _mean(centred * centred, axes) + epsilon)
    return cast(centred * factor, x.dtype), mean, factor


def _trailing(x: Tensor, axis: int) -> Iterable[int]:
    return range(axis, 0) if axis < 0 else range(axis_of(x, axis), rank_of(x))


@rule("LayerNormalization", ignore="stash_type")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float
) -> list[Tensor]:
    y, mean, factor = standardised(x, _trailing(x, axis), epsilon)
    statistics = cast(mean, "float32"), cast(factor, "float32")
    y = cast(y, scale.dtype) * scale
    return [y if bias is None else y + bias, *statistics]


@rule("RMSNormalization SimplifiedLayerNormalization", ignore="stash_type")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    wide = widened(x)
    y = wide * add_node("Rsqrt", _mean(wide * wide, _trailing(x, axis)) + epsilon)
    return cast(cast(y, x.dtype), scale.dtype) * scale


def _by_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return x * along(scale, 1, rank_of(x)) + along(bias, 1, rank_of(x))


@rule("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return _by_channel(standardised(x, range(2, rank_of(x)), epsilon)[0], scale, bias)


@rule("GroupNormalization", ignore="stash_type")
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, site: Site
) -> Tensor:
    batch, channels, *plane = own = sizes(x)
    groups = reshaped(x, [batch, num_groups, channels // num_groups, *plane])
    y = standardised(groups, range(2, len(own) + 1), epsilon)[0]
    if site.version < 21:  # Before opset 21, each group had one scale and one bias.
        return reshaped(_by_channel(y, scale, bias), own)
    return _by_channel(reshaped(y, own), scale, bias)


@rule("BatchNormalization", ignore="momentum")
def _batch_norm(
    x: Tensor,
    *statistics: Tensor,
    epsilon: float,
    spatial: int = 1,
    training_mode: int = 0,
    site: Site,
) -> Tensor:
    if training_mode or (site.version < 14 and any(site.used[1:])):
        raise UnimplementedError("normalising by the batch's own statistics is for training")
    wide = widened(x)
    scale, bias, mean, variance = (cast(y, wide.dtype) for y in statistics)
    if spatial and x.shape.rank == 4 and wide.dtype == "float32":
        y = batch_norm(wide, scale, bias, mean, variance, epsilon=epsilon, data_format="NCHW")
        return cast(y, x.dtype)
    factor = scale * add_node("Rsqrt", variance + epsilon)
    if spatial and rank_of(x) > 2:
        factor, bias, mean = (along(y, 1, rank_of(x)) for y in (factor, bias, mean))
    return cast((wide - mean) * factor + bias, x.dtype)


@rule("MeanVarianceNormalization")
def _mean_variance_norm(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    """Build the op for any float dtype. Before opset 29, ONNX's own function takes only float32."""
    wide, axes = widened(x), axes or list(range(rank_of(x)))
    centred = wide - _mean(wide, axes)
    return cast(centred / (add_node("Sqrt", _mean(centred * centred, axes)) + epsilon), x.dtype)


@rule("LpNormalization")
def _lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    if p not in (1, 2):
        raise UnimplementedError(f"p must be 1 or 2, not {p}")
    wide = widened(x)
    total = add_node(
        "Sum", operators.absolute(wide) if p == 1 else wide * wide, axis, keep_dims=True
    )
    return cast(add_node("DivNoNan", wide, total if p == 1 else add_node("Sqrt", total)), x.dtype)


@rule("LRN")
def _local_response(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    wide, own = widened(x), sizes(x)
    before, after = (size - 1) // 2, size // 2
    squares = reshaped(wide * wide, [own[0], own[1], product(own[2:]), 1])
    squares = padded(squares, [(0, 0), (before, after), (0, 0), (0, 0)])
    mean = add_node("AvgPool", squares, ksize=[1, size, 1, 1], strides=[1] * 4, padding="VALID")
    return cast(wide / (bias + alpha * reshaped(mean, own)) ** beta, x.dtype)
