"""Dataflow graphs that mix array maths with waiting. The names below are the whole public API."""

import typing as _typing

from flowexec.core.errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    Code,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    UnknownError,
)
from flowexec.core.ops.context import ComputeContext, ConstructionContext, current_context
from flowexec.core.ops.inference import InferenceContext, unchanged_shape
from flowexec.core.ops.kernel import AsyncOpKernel, OpKernel
from flowexec.core.ops.policies import Batch, Cache, Limit
from flowexec.core.types.dims import Dim
from flowexec.core.types.shapes import Shape
from flowexec.graph.function_ops import op
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.scopes import device, name_scope
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.graph.user_ops import OpBuilder, register_kernel, register_op
from flowexec.kernels.array.axes import expand_dims, squeeze, transpose
from flowexec.kernels.array.filling import full, ones, ones_like, zeros, zeros_like
from flowexec.kernels.array.gathering import gather, gather_nd, take
from flowexec.kernels.array.grouping import unique
from flowexec.kernels.array.identity import (
    async_identity,
    ensure_shape,
    identity,
    placeholder_with_default,
    stop_gradient,
)
from flowexec.kernels.array.joining import concat, stack
from flowexec.kernels.array.one_hot import one_hot
from flowexec.kernels.array.padding import pad
from flowexec.kernels.array.ranges import arange
from flowexec.kernels.array.reordering import flip
from flowexec.kernels.array.repeating import broadcast_to, tile
from flowexec.kernels.array.reshape import reshape
from flowexec.kernels.array.selecting import argwhere, where
from flowexec.kernels.array.shape_queries import rank, shape, size
from flowexec.kernels.array.sources import constant, no_op, placeholder
from flowexec.kernels.array.splitting import split, unstack
from flowexec.kernels.control.branches import cond
from flowexec.kernels.control.checks import assert_that, check_numerics
from flowexec.kernels.control.emitting import emit
from flowexec.kernels.control.loops import while_loop
from flowexec.kernels.control.mapping import map_fn
from flowexec.kernels.control.policies import batched, guarded
from flowexec.kernels.image.resizing import resize_images
from flowexec.kernels.image.suppression import non_max_suppression
from flowexec.kernels.math.arithmetic import (
    add,
    divide,
    maximum,
    minimum,
    multiply,
    negative,
    subtract,
)
from flowexec.kernels.math.casting import bitcast, cast, decode_raw
from flowexec.kernels.math.comparisons import (
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    not_equal,
)
from flowexec.kernels.math.complex_numbers import conj, imag, real
from flowexec.kernels.math.contraction import einsum
from flowexec.kernels.math.division import divide_no_nan, floor_divide, reciprocal, remainder
from flowexec.kernels.math.error_function import erf, erfc
from flowexec.kernels.math.linalg import matmul
from flowexec.kernels.math.logic import (
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    invert,
    left_shift,
    logical_and,
    logical_not,
    logical_or,
    right_shift,
)
from flowexec.kernels.math.magnitudes import abs, clip, sign
from flowexec.kernels.math.powers import (
    exp,
    expm1,
    log,
    log1p,
    power,
    rsqrt,
    sqrt,
    square,
    squared_difference,
)
from flowexec.kernels.math.ranking import top_k
from flowexec.kernels.math.reductions import all, any, max, mean, min, prod, sum
from flowexec.kernels.math.rounding import ceil, floor, round
from flowexec.kernels.math.scans import cumprod, cumsum
from flowexec.kernels.math.searching import argmax, argmin
from flowexec.kernels.math.segments import unsorted_segment_sum
from flowexec.kernels.math.sums import add_n, bias_add
from flowexec.kernels.math.trigonometry import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cos,
    cosh,
    sin,
    sinh,
    tan,
)
from flowexec.kernels.nn.activations import elu, leaky_relu, relu, relu6, sigmoid, softplus, tanh
from flowexec.kernels.nn.convolution import conv2d, depthwise_conv2d
from flowexec.kernels.nn.normalization import batch_norm
from flowexec.kernels.nn.pooling import avg_pool, max_pool
from flowexec.kernels.nn.softmax import log_softmax, softmax
from flowexec.kernels.nn.transposed_convolution import conv2d_transpose
from flowexec.kernels.state.sampling import (
    random_categorical,
    random_normal,
    random_shuffle,
    random_uniform,
    truncated_normal,
)
from flowexec.kernels.state.variables import Variable

if _typing.TYPE_CHECKING:
    from flowexec.display.explanation import explain_shape
    from flowexec.display.trace import Trace
    from flowexec.formats.importing import import_graph_def, load
    from flowexec.formats.models import load_model
    from flowexec.formats.onnx.runtime.models import onnx_op
    from flowexec.plugins.loading import OpLibrary, load_op_library
    from flowexec.session import AsyncStream, CompiledFunction, Session, Stats, Stream
    from flowexec.session.decorator import function
else:
    # Building a graph needs neither asyncio nor the compiler, which take most of the time to load.
    _LOADED_ON_USE = {
        "AsyncStream": "flowexec.session",
        "CompiledFunction": "flowexec.session",
        "OpLibrary": "flowexec.plugins.loading",
        "Session": "flowexec.session",
        "Stats": "flowexec.session",
        "Stream": "flowexec.session",
        "Trace": "flowexec.display.trace",
        "explain_shape": "flowexec.display.explanation",
        "function": "flowexec.session.decorator",
        "import_graph_def": "flowexec.formats.importing",
        "load": "flowexec.formats.importing",
        "load_model": "flowexec.formats.models",
        "load_op_library": "flowexec.plugins.loading",
        "onnx_op": "flowexec.formats.onnx.runtime.models",
    }

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        module = importlib.import_module(_LOADED_ON_USE[name])
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "AsyncOpKernel",
    "AsyncStream",
    "Batch",
    "Cache",
    "CancelledError",
    "Code",
    "CompiledFunction",
    "ComputeContext",
    "ConstructionContext",
    "DataLossError",
    "DeadlineExceededError",
    "Dim",
    "FailedPreconditionError",
    "Graph",
    "InferenceContext",
    "InternalError",
    "InvalidArgumentError",
    "Limit",
    "Node",
    "NotFoundError",
    "OpBuilder",
    "OpError",
    "OpKernel",
    "OpLibrary",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "Session",
    "Shape",
    "Stats",
    "Stream",
    "Tensor",
    "TensorLike",
    "Trace",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "Variable",
    "abs",
    "add",
    "add_n",
    "all",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argwhere",
    "assert_that",
    "async_identity",
    "avg_pool",
    "batch_norm",
    "batched",
    "bias_add",
    "bitcast",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "cast",
    "ceil",
    "check_numerics",
    "clip",
    "concat",
    "cond",
    "conj",
    "constant",
    "conv2d",
    "conv2d_transpose",
    "cos",
    "cosh",
    "cumprod",
    "cumsum",
    "current_context",
    "decode_raw",
    "depthwise_conv2d",
    "device",
    "divide",
    "divide_no_nan",
    "einsum",
    "elu",
    "emit",
    "ensure_shape",
    "equal",
    "erf",
    "erfc",
    "exp",
    "expand_dims",
    "explain_shape",
    "expm1",
    "flip",
    "floor",
    "floor_divide",
    "full",
    "function",
    "gather",
    "gather_nd",
    "greater",
    "greater_equal",
    "guarded",
    "identity",
    "imag",
    "import_graph_def",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "leaky_relu",
    "left_shift",
    "less",
    "less_equal",
    "load",
    "load_model",
    "load_op_library",
    "log",
    "log1p",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "map_fn",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "name_scope",
    "negative",
    "no_op",
    "non_max_suppression",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "onnx_op",
    "op",
    "pad",
    "placeholder",
    "placeholder_with_default",
    "power",
    "prod",
    "random_categorical",
    "random_normal",
    "random_shuffle",
    "random_uniform",
    "rank",
    "real",
    "reciprocal",
    "register_kernel",
    "register_op",
    "relu",
    "relu6",
    "remainder",
    "reshape",
    "resize_images",
    "right_shift",
    "round",
    "rsqrt",
    "shape",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "size",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "square",
    "squared_difference",
    "squeeze",
    "stack",
    "stop_gradient",
    "subtract",
    "sum",
    "take",
    "tan",
    "tanh",
    "tile",
    "top_k",
    "transpose",
    "truncated_normal",
    "unchanged_shape",
    "unique",
    "unsorted_segment_sum",
    "unstack",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]
