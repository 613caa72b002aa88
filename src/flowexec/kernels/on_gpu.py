"""List the built-in kernels that also run on CuPy, and the dtypes for which they do.

CuPy silently differs from NumPy in places: an index that is out of range wraps, and of two writes
to one element either may win. So an op is listed only once its kernel has been read with that in
mind. docs/gpu.md says why the other ops are left out.
"""

from __future__ import annotations

import dataclasses
import functools

from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dtypes import FLOATS, INTEGERS
from flowexec.devices import GPU
from flowexec.kernels.state import variables_on_gpu

DTYPES = INTEGERS | FLOATS | {"bool"}

_ANY_DTYPE = """
    Abs Acos Acosh Add AddN AddV2 All Any ArgMax ArgMin Asin Asinh Assert Atan Atan2 Atanh AvgPool
    AvgPool3D BatchNormWithGlobalNormalization BatchToSpace BatchToSpaceND BiasAdd BiasAddV1 Bitcast
    BitwiseAnd BitwiseOr BitwiseXor BroadcastArgs BroadcastTo Cast Ceil CheckNumerics ClipByValue
    Concat ConcatV2 Cos Cosh Cumprod Cumsum DepthToSpace DivNoNan Elu EnsureShape Equal Erf Erfc Exp
    ExpandDims Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel Fill Floor FloorDiv FusedBatchNorm FusedBatchNormV2
    FusedBatchNormV3 Gather GatherNd GatherV2 Greater GreaterEqual Identity IdentityN Inv Invert
    IsFinite IsInf IsNan L2Loss LRN LeakyRelu LeftShift Less LessEqual Log Log1p LogSoftmax
    LogicalAnd LogicalNot LogicalOr MatrixBandPart Max MaxPool MaxPool3D MaxPoolV2 Maximum Min
    Minimum MirrorPad Mul MulNoNan Neg NotEqual OneHot OnesLike Pack Pad PadV2
    PlaceholderWithDefault PreventGradient Prod Range Rank RealDiv Reciprocal Relu Relu6 Reshape
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor Reverse ReverseSequence ReverseV2 RightShift
    Rint Round Rsqrt Select SelectV2 Selu Shape ShapeN Sigmoid Sign Sin Sinh Size Slice Snapshot
    Softmax Softplus Softsign SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV Sqrt Square
    SquaredDifference Squeeze StopGradient StridedSlice Sub Sum Tan Tanh Tile TopK TopKV2 Transpose
    Unpack Where Xdivy Xlog1py Xlogy ZerosLike fx.AMax fx.AMin fx.Emit
"""
_PRODUCTS = """
    BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2
    DepthwiseConv2dNative Einsum MatMul
"""
# The kernels of these ops only move elements, and do no arithmetic on them.
_COPYING = """
    BatchToSpace BatchToSpaceND BroadcastTo Concat ConcatV2 DepthToSpace EnsureShape ExpandDims Fill
    Gather GatherNd GatherV2 Identity IdentityN MatrixBandPart MirrorPad OneHot Pack Pad PadV2
    PlaceholderWithDefault PreventGradient Reshape ResizeNearestNeighbor Reverse ReverseSequence
    ReverseV2 Select SelectV2 Slice Snapshot SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV
    Squeeze StopGradient StridedSlice Tile Transpose Unpack ZerosLike fx.Emit
"""
# The kernels of these ops would give other results in a wider dtype.
_IN_OWN_DTYPE = """
    Bitcast Cast FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    Range
"""

# This maps each op to the dtypes that its data may have on a GPU.
OPS: dict[str, frozenset[str]] = {
    **dict.fromkeys(_ANY_DTYPE.split(), DTYPES),
    # Products of integers do not go through cuBLAS, and have not been checked.
    **dict.fromkeys(_PRODUCTS.split(), FLOATS),
    # CuPy's `fmod` takes integers through a double, and a mean sums them in 64 bits first.
    **dict.fromkeys(["Div", "Mod", "TruncateDiv", "TruncateMod"], DTYPES - {"int64", "uint64"}),
    **dict.fromkeys(["Mean", "Pow"], FLOATS),
    # CuPy's `remainder` of floats is x - floor(x / y) * y, which loses digits.
    "FloorMod": INTEGERS,
    "Range": DTYPES - {"bfloat16"},
}
COPYING, IN_OWN_DTYPE = frozenset(_COPYING.split()), frozenset(_IN_OWN_DTYPE.split())
_DATA_ATTRS = ("T", "Ta", "Tb", "Tout")


@functools.cache
def register_gpu_kernels() -> None:
    """Register the GPU kernels. To keep imports fast, this waits until a node asks for a GPU."""
    for name, served in OPS.items():
        kernel, op = REGISTRY.builtin_kernel(name), REGISTRY.op(name)
        constraints = {
            attr: kernel.constraints.get(attr, DTYPES) & (served if attr in _DATA_ATTRS else DTYPES)
            for attr in op.type_attrs
        }
        REGISTRY.add_kernel(dataclasses.replace(kernel, device=GPU, constraints=constraints))
    for name, implementation in variables_on_gpu.KERNELS.items():
        on_host = frozenset(["cell"])
        REGISTRY.add_kernel(KernelDef(name, implementation, GPU, {"dtype": DTYPES}, on_host))
