"""This module has the rules for ops that keep the batch axis whole, though they may move it.

Most rules return an `AxisMap` for each input that may have rows, by the index of that input. A bare
call of `site.rank` makes sure that an input's rank is known.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from flowexec.core.types.shapes import normalize_axis
from flowexec.kernels.math.contraction import axis_labels
from flowexec.kernels.mixing.site import AxisMap, Rule, Site
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    Mixed,
    Mixes,
    Rows,
    Shared,
    Value,
    untraceable,
)

_Maps: TypeAlias = dict[int, AxisMap]

RULES: dict[str, Rule] = {}

ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr
    BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh Div
    DivNoNan Elu Equal Erf Erfc Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel Floor FloorDiv FloorMod Greater GreaterEqual Imag Inv Invert
    IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mod Mul MulNoNan Neg NotEqual OnesLike Pow Real RealDiv Reciprocal
    Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Square SquaredDifference Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
    ZerosLike fx.ToBytes fx.ToText fx.Ufunc""".split()  # noqa: SIM905
)
SCATTERS = frozenset(f"TensorScatter{how}" for how in ("Add", "Max", "Min", "Sub", "Update"))


def rule(ops: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    """Register a rule in `table`, for each of the ops that `ops` lists."""

    def register(fn: Rule) -> Rule:
        table.update(dict.fromkeys(ops.split(), fn))
        return fn

    return register


def _maps(ops: str) -> Callable[[Callable[[Site], _Maps]], Rule]:
    """Register a function that returns axis maps as the rule for the ops that `ops` lists."""
    return lambda fn: rule(ops)(lambda site: site.follow(fn(site)))


def kept(rank: int, but: Collection[int] = ()) -> AxisMap:
    """Map each axis to itself, apart from those that the op works along."""
    return [None if axis in but else axis for axis in range(rank)]


def dropped(rank: int, axes: Collection[int]) -> AxisMap:
    """Map the axes of an input to those of an output that lacks `axes`."""
    remaining = [axis for axis in range(rank) if axis not in axes]
    return [None if axis in axes else remaining.index(axis) for axis in range(rank)]


def _inserted(rank: int, at: int) -> AxisMap:
    """Map the axes of an input to those of an output that has a new axis at `at`."""
    at = normalize_axis(at, rank + 1)
    return [axis + (axis >= at) for axis in range(rank)]


def _leading(rank: int, count: int) -> AxisMap:
    """Map the first `count` axes to themselves. The op works along the rest."""
    return kept(rank, range(max(count, 0), rank))


def broadcast(rank: int, to: int) -> AxisMap:
    """Map the axes of an input to the last axes of an output of rank `to`."""
    return range(to - rank, to)


@rule(" ".join(ELEMENTWISE))
def _elementwise(site: Site) -> Sequence[Value]:
    others = [x for x in site.inputs if not (isinstance(x, Shared) and x.shape.rank == 0)]
    if isinstance(first := others[0], Rows) and first.rank_of is not None:
        alike = [x for x in others if isinstance(x, Rows) and x.rank_of is first.rank_of]
        if len(alike) == len(others):  # Whatever their rank is, the axes line up.
            return [min(alike, key=lambda x: x.interchangeable)]
    ranks = [site.rank(index) for index in range(len(site.inputs))]
    # An attr can make a comparison give a scalar for shapes that clash.
    if site.attr("incompatible_shape_error") is False and not site.outputs[0].shape.rank:
        raise Mixes(untraceable("its result is a scalar if the shapes clash"))
    return site.follow({index: broadcast(rank, max(ranks)) for index, rank in enumerate(ranks)})


@_maps("Select")
def _select(site: Site) -> _Maps:
    return {index: kept(site.rank(index)) for index in range(3)}


@_maps("BiasAdd BiasAddV1")
def _bias_add(site: Site) -> _Maps:
    return {0: kept(site.rank(0)), 1: [channel_axis(site)]}


def channel_axis(site: Site) -> int:
    return 1 if site.attr("data_format", "NHWC").startswith("NC") else site.rank(0) - 1


@_maps("Bitcast")
def _bitcast(site: Site) -> _Maps:
    return {0: _leading(site.rank(0), site.outputs[0].shape.rank or 0)}


@_maps(
    """AvgPool AvgPool3D Conv2D Conv3D DepthwiseConv2dNative ExtractImagePatches
    MaxPool MaxPool3D MaxPoolV2 Multinomial ResizeArea ResizeBicubic ResizeBilinear
    ResizeNearestNeighbor ScaleAndTranslate fx.TreeEnsemble"""
)
def _by_example(site: Site) -> _Maps:
    return {0: _leading(site.rank(0), 1)}


@rule("MaxPoolWithArgmax")
def _pool_with_positions(site: Site) -> Sequence[Value]:
    values, positions = site.follow({0: _leading(site.rank(0), 1)})
    if site.attr("include_batch_in_index"):
        return values, Mixed(site.node, "its indices count the rows before each")
    return values, positions


@_maps("CombinedNonMaxSuppression GRUBlockCell")
def _by_example_of_two(site: Site) -> _Maps:
    return {index: _leading(site.rank(index), 1) for index in range(2)}


@_maps("LowerBound UpperBound")
def _bound(site: Site) -> _Maps:
    return {0: _leading(site.rank(0), 1), 1: kept(site.rank(1))}


@_maps("LSTMBlockCell")
def _lstm_cell(site: Site) -> _Maps:
    return {index: _leading(site.rank(index), 1) for index in range(3)}


@_maps("BlockLSTM")
def _lstm(site: Site) -> _Maps:
    for index in (1, 2, 3):
        site.rank(index)
    return {1: [None, 1, None], 2: [1, None], 3: [1, None]}


@_maps("CropAndResize")
def _crops(site: Site) -> _Maps:
    return {index: _leading(site.rank(index), 1) for index in (1, 2)}


@_maps("DenseBincount")
def _bincount(site: Site) -> _Maps:
    counted = (0,) if site.inputs[2].shape.size == 0 else (0, 2)
    return {index: _leading(site.rank(index), site.rank(0) - 1) for index in counted}


@_maps("FFT HSVToRGB IFFT IRFFT LRN LogSoftmax MatrixDiag RFFT RGBToHSV Softmax TopK TopKV2")
def _along_last_axis(site: Site) -> _Maps:
    return {0: _leading(site.rank(0), site.rank(0) - 1)}


@_maps("fx.FFT2D fx.FFT3D fx.IFFT2D fx.IFFT3D fx.IRFFT2D fx.IRFFT3D fx.RFFT2D fx.RFFT3D")
def _along_last_axes(site: Site) -> _Maps:
    return {0: _leading(site.rank(0), site.rank(0) - (2 if site.node.op.endswith("2D") else 3))}


@_maps("fx.MatrixDeterminant MatrixBandPart MatrixDiagPart MatrixDiagPartV3")
def _by_matrix(site: Site) -> _Maps:
    return {0: _leading(site.rank(0), site.rank(0) - 2)}


@_maps("MatrixSetDiag MatrixSetDiagV3")
def _set_diagonals(site: Site) -> _Maps:
    return {index: _leading(site.rank(index), site.rank(0) - 2) for index in range(2)}


@_maps("MatrixDiagV3")
def _from_diagonals(site: Site) -> _Maps:
    is_band = len(set(site.ints(1))) > 1
    return {0: _leading(site.rank(0), site.rank(0) - 1 - is_band)}


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _batch_norm(site: Site) -> Sequence[Value]:
    """Follow the rows through a batch norm, which in training mode must have them as its channels.

    Keras writes a layer norm in that way.
    """
    rank, channel, is_training = site.rank(0), channel_axis(site), site.attr("is_training")
    others = [axis for axis in range(rank) if axis != channel]
    maps = {0: kept(rank, others if is_training else ())}
    for index in (1, 2) if is_training else (1, 2, 3, 4):
        maps[index] = [channel] * site.rank(index)
    if is_training and isinstance(x := site.inputs[0], Rows) and x.axis != channel:
        raise Mixes("in training mode, it normalises each row by the statistics of the whole batch")
    (y,) = dataclasses.replace(site, outputs=site.outputs[:1]).follow(maps)
    return [y, *[Mixed(site.node, ACROSS_ROWS)] * (len(site.outputs) - 1)]


@_maps("BatchNormWithGlobalNormalization")
def _old_batch_norm(site: Site) -> _Maps:
    return {index: broadcast(site.rank(index), site.rank(0)) for index in range(5)}


@_maps("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul")
def _product(site: Site) -> _Maps:
    rank = max(site.rank(0), site.rank(1))
    a: list[int | None] = [rank - 2, None]
    b: list[int | None] = [None, rank - 1]
    if site.attr("transpose_a") or site.attr("adj_x"):
        a.reverse()
    if site.attr("transpose_b") or site.attr("adj_y"):
        b.reverse()
    return {i: [*broadcast(site.rank(i) - 2, rank - 2), *own] for i, own in enumerate([a, b])}


@_maps("fx.MatMulInteger")
def _integer_product(site: Site) -> _Maps:
    """Map the axes of both matrices, and of the zero point that is broadcast against each."""
    rank = max(map(site.rank, range(4)))
    a, b = kept(rank, [rank - 1]), kept(rank, [rank - 2])
    return {index: axes[rank - site.rank(index) :] for index, axes in enumerate([a, b, a, b])}


@_maps("Einsum")
def _einsum(site: Site) -> _Maps:
    ranks = [site.rank(index) for index in range(len(site.inputs))]
    inputs, output = axis_labels(site.attr("equation"), ranks)
    return {
        index: [output.index(label) if output.count(label) == 1 else None for label in labels]
        for index, labels in enumerate(inputs)
    }


@rule("fx.AMax fx.AMin All Any ArgMax ArgMin Max Mean Min Prod Sum")
def _reduction(site: Site) -> Sequence[Value]:
    x, dims = site.inputs[0], site.dims(0)
    axes = site.axes(1, len(dims))
    if isinstance(x, Rows) and x.axis in axes:
        return [Mixed(site.node, ACROSS_ROWS, reduction=site.node.op)]
    return site.follow({0: (kept if site.attr("keep_dims") else dropped)(len(dims), axes)})


@_maps("Cumprod Cumsum ReverseV2")
def _along_axes(site: Site) -> _Maps:
    return {0: kept(site.rank(0), site.axes(1, site.rank(0)))}


@_maps("fx.ArgSort fx.ResizeAxis fx.Sort fx.UfuncAccumulate")
def _along_one_axis(site: Site) -> _Maps:
    return {0: kept(site.rank(0), [normalize_axis(site.attr("axis"), site.rank(0))])}


@_maps("Roll")
def _roll(site: Site) -> _Maps:
    return {0: kept(site.rank(0), site.axes(2, site.rank(0)))}


@_maps("Reverse")
def _reverse(site: Site) -> _Maps:
    return {0: kept(site.rank(0), [axis for axis, flag in enumerate(site.ints(1)) if flag])}


@_maps("ReverseSequence")
def _reverse_sequences(site: Site) -> _Maps:
    batch, sequence = (normalize_axis(site.attr(x), site.rank(0)) for x in ("batch_dim", "seq_dim"))
    return {0: kept(site.rank(0), [sequence]), 1: [batch] * site.rank(1)}


@_maps("RandomShuffle SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum")
def _along_first_axis(site: Site) -> _Maps:
    return {0: kept(site.rank(0), [0])}


@_maps("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum")
def _by_segment(site: Site) -> _Maps:
    return {0: [*[None] * site.rank(1), *range(1, 1 + site.rank(0) - site.rank(1))]}


@_maps("MirrorPad Pad PadV2")
def _pad(site: Site) -> _Maps:
    amounts = site.elements(1)
    return {0: kept(site.rank(0), [i // 2 for i, amount in enumerate(amounts) if amount != 0])}


@_maps("Transpose")
def _transpose(site: Site) -> _Maps:
    order = site.axes(1, site.rank(0))
    return {0: [order.index(axis) for axis in range(len(order))]}


@_maps("ExpandDims")
def _expand_dims(site: Site) -> _Maps:
    return {0: _inserted(site.rank(0), site.ints(1)[0])}


@_maps("Squeeze")
def _squeeze(site: Site) -> _Maps:
    if not (axes := site.attr("squeeze_dims")):
        raise Mixes("it would remove the batch axis of a batch of one row; name the axes to remove")
    return {0: dropped(site.rank(0), [normalize_axis(axis, site.rank(0)) for axis in axes])}


@_maps("Pack")
def _stack(site: Site) -> _Maps:
    return {i: _inserted(site.rank(i), site.attr("axis")) for i in range(len(site.inputs))}


@_maps("Unpack")
def _unstack(site: Site) -> _Maps:
    return {0: dropped(site.rank(0), [normalize_axis(site.attr("axis"), site.rank(0))])}


@_maps("OneHot")
def _one_hot(site: Site) -> _Maps:
    return {0: _inserted(site.rank(0), site.attr("axis"))}


@_maps("Gather GatherV2")
def _gather(site: Site) -> _Maps:
    rank, index_rank, shared = site.rank(0), site.rank(1), site.attr("batch_dims", 0)
    shared += index_rank * (shared < 0)
    axis = site.axes(2, rank)[0] if site.node.op == "GatherV2" else 0
    after = axis + index_rank - shared
    return {
        0: [*range(axis), None, *range(after, after + rank - axis - 1)],
        1: [*range(shared), *range(axis, after)],
    }


@_maps("fx.Erfinv fx.Lgamma fx.Ndtri")
def _special_function(site: Site) -> _Maps:
    return {0: kept(site.rank(0))}


@_maps("fx.AdjustContrastv2")
def _by_image(site: Site) -> _Maps:
    return {0: _leading(site.rank(0), site.rank(0) - 3)}


@_maps("fx.ImageProjectiveTransformV2 fx.ImageProjectiveTransformV3")
def _warp(site: Site) -> _Maps:
    return {index: _leading(site.rank(index), 1) for index in range(2)}


@_maps("fx.SoftmaxCrossEntropyWithLogits fx.SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(site: Site) -> _Maps:
    is_broadcast = [site.rank(index) < 2 and "Sparse" not in site.node.op for index in range(2)]
    return {i: _leading(site.rank(i), 0 if is_broadcast[i] else 1) for i in range(2)}


@_maps("fx.Cholesky fx.MatrixInverse fx.MatrixSolve fx.MatrixTriangularSolve")
def _by_system(site: Site) -> _Maps:
    ranks = [site.rank(index) for index in range(len(site.inputs))]
    maps: _Maps = {i: [*broadcast(x - 2, max(ranks) - 2), None, None] for i, x in enumerate(ranks)}
    if len(ranks) > 1:  # Each column of the right-hand side is solved for by itself.
        maps[1] = [*maps[1][:-1], max(ranks) - 1]
    return maps


@_maps("fx.Lookup")
def _lookup(site: Site) -> _Maps:
    rank = site.rank(0) + site.rank(2) - 1
    return {0: kept(site.rank(0)), 3: broadcast(site.rank(3), rank)}


@_maps("GatherNd")
def _gather_nd(site: Site) -> _Maps:
    *leading, depth = site.dims(1)
    maps: _Maps = {1: [*range(len(leading)), None]}
    if isinstance(depth, int):
        maps[0] = [*[None] * depth, *range(len(leading), len(leading) + site.rank(0) - depth)]
    return maps


@_maps(" ".join(SCATTERS))
def _scatter(site: Site) -> _Maps:
    *leading, depth = site.dims(1)
    site.rank(2)
    if not isinstance(depth, int):
        return {}
    rank = site.rank(0)
    return {0: kept(rank, range(depth)), 2: [*[None] * len(leading), *range(depth, rank)]}
